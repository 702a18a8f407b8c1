"""Where the ids are in each kind of token file, and of which type. Every size that a file states is checked."""

import math
import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from launcher.config.training import TokenType
from launcher.data.cache.blocks import BlockFile
from launcher.data.sources.binary import refuse_lfs_pointer
from launcher.data.sources.compression import reading
from launcher.data.sources.token_names import LLMC_CHOICES, LLMC_TYPES, NPY_SIGNATURE, index_beside
from launcher.data.token_files.megatron import MegatronIndex
from launcher.errors import InputError, first_line

LLMC_HEADER_BYTES = 1024
COPY_AGAIN = "Was it cut short, or is it still being written? Copy or make it again."


@dataclass(frozen=True)
class TokenFile:
    file: BlockFile
    dtype: np.dtype[Any]
    count: int
    """Of ids."""
    start: int = 0
    """The first id's byte."""
    has_header: bool = True
    """Otherwise nothing in it says what `dtype` is."""
    index: MegatronIndex | None = None
    width: int | None = None
    """Of an array's rows, each of which is a document."""

    @property
    def documents(self) -> int | None:
        """None unless the file itself says where they start."""
        if self.index:
            return self.index.documents
        return self.count // self.width if self.width else None

    def ids(self, first: int, count: int) -> NDArray[np.integer[Any]]:
        size = self.dtype.itemsize
        return np.frombuffer(self.file.read(self.start + first * size, count * size), self.dtype)

    def document_starts(self, first: int, end: int) -> list[int]:
        """Those from id `first` to before `end`."""
        if self.index:
            return self.index.document_starts(first, end)
        return list(range(first + -first % self.width, end, self.width)) if self.width else []


def open_token_file(path: str, token_dtype: TokenType | None, vocabulary: int) -> TokenFile:
    """Raises InputError."""
    with reading(path), open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        head = file.read(LLMC_HEADER_BYTES + 1)
        refuse_lfs_pointer(path, head)
        if index_path := index_beside(path):
            index = MegatronIndex(index_path, path, size)
            return TokenFile(_reader(path), index.dtype, size // index.dtype.itemsize, index=index)
        if head.startswith(NPY_SIGNATURE):
            return _of_npy(path, file, size)
    if head[:4] == LLMC_CHOICES:
        raise InputError(f"{path} holds llm.c's multiple-choice questions, not a stream of tokens.", "Leave it out.")
    if head[:4] in LLMC_TYPES:
        return _of_llmc(path, head, size)
    if not token_dtype and vocabulary > 2**16:
        raise InputError(
            f"{path} does not say how wide its ids are, and a vocabulary of {vocabulary:,} does not fit 16 bits.",
            "Name the type that it was written with, such as --token_dtype uint32. If that was uint16, ids from "
            "65,536 on became other tokens, and the file has to be made again.",
        )
    dtype = np.dtype(token_dtype or "uint16").newbyteorder("<")
    if size % dtype.itemsize:
        hint = f"Name the right type with --token_dtype. {COPY_AGAIN}"
        raise InputError(f"{path} has {size:,} bytes, which is no whole number of {dtype.name} ids.", hint)
    return TokenFile(_reader(path), dtype, size // dtype.itemsize, has_header=False)


def _reader(path: str) -> BlockFile:
    return BlockFile(Path(path).absolute(), None)


def _of_llmc(path: str, head: bytes, size: int) -> TokenFile:
    known_version, type_name = LLMC_TYPES[head[:4]]
    _, version, count = struct.unpack_from("<3i", head.ljust(12, b"\0"))
    if size >= LLMC_HEADER_BYTES and version != known_version:
        hint = "Write it with llm.c's own data_common.py."
        raise InputError(f"{path} has version {version} of llm.c's format, and only {known_version} is known.", hint)
    return _of_stated_size(TokenFile(_reader(path), np.dtype(type_name), count, LLMC_HEADER_BYTES), path, size)


def _of_npy(path: str, file: IO[bytes], size: int) -> TokenFile:
    file.seek(0)
    try:
        is_first_version = np.lib.format.read_magic(file) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        shape, is_by_column, dtype = read(file)
    except ValueError as error:
        raise InputError(f"{path} has a damaged header: {first_line(error)}", COPY_AGAIN) from None
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or (is_by_column and len(shape) == 2):
        order = ", stored by column" if is_by_column else ""
        raise InputError(
            f"{path} holds {dtype.name} of shape {shape}{order}, which are not token ids.",
            "Save integers of shape (tokens,) or (sequences, length), through numpy.ascontiguousarray.",
        )
    width = shape[1] if len(shape) == 2 and shape[1] > 1 else None
    return _of_stated_size(TokenFile(_reader(path), dtype, math.prod(shape), file.tell(), width=width), path, size)


def _of_stated_size(tokens: TokenFile, path: str, size: int) -> TokenFile:
    expected = tokens.start + tokens.count * tokens.dtype.itemsize
    if size != expected:
        problem = f"{path} has {size:,} bytes, but its header says {tokens.count:,} ids, which take {expected:,}."
        raise InputError(problem, COPY_AGAIN if size < expected else "Were several files joined? Name them by a glob.")
    return tokens
