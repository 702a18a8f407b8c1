"""A `.pt` file that is written a tensor at a time. torch.save needs them all in memory.

It is a zip archive without compression: a pickle of the dictionary, in which each tensor names its storage, and a
record of bytes for each storage.
"""

import pickle
import struct
import sys
import zipfile
from collections import OrderedDict
from typing import IO, Any

import torch
from torch import Tensor

from launcher import progress
from launcher.pretrain.model.tensor_files import LazyWeights, bytes_of

ALIGNMENT = 64
"""Of each record's bytes, which a reader may map into memory."""
HEADER_BYTES = 30 + 20 + 4
"""Before them, besides the name and the padding: zip's header, its 64-bit sizes, and the padding's own header."""
PICKLE_PROTOCOL = 2
STORAGE_TYPES = {
    torch.float32: torch.FloatStorage,
    torch.float16: torch.HalfStorage,
    torch.bfloat16: torch.BFloat16Storage,
}


def write_pt(file: IO[bytes], weights: LazyWeights, dtype: torch.dtype) -> None:
    """What torch.load gives back is a dictionary of these tensors, in `dtype`."""
    with zipfile.ZipFile(file, "w") as archive:

        def record(name: str) -> IO[bytes]:
            entry = zipfile.ZipInfo(f"archive/{name}")
            padding = -(file.tell() + HEADER_BYTES + len(entry.filename)) % ALIGNMENT
            entry.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
            return archive.open(entry, "w", force_zip64=True)

        with record("data.pkl") as out:
            shapes = {name: torch.empty(one.meta.shape, dtype=dtype, device="meta") for name, one in weights.items()}
            _ShapePickler(out).dump(shapes)
        for name, text in (("byteorder", sys.byteorder), ("version", "3\n")):
            with record(name) as out:
                out.write(text.encode())
        for number, tensor in enumerate(weights.values()):
            with record(f"data/{number}") as out:
                out.write(bytes_of(tensor.read().to(dtype)))
            progress.report(phase=progress.current_phase())


class _Storage(tuple[object, ...]):
    """As torch.load asks for one: "storage", its type, its record, its device and its length."""


class _ShapePickler(pickle.Pickler):
    """Gives the tensors the records 0, 1 and so on, as it meets them."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, PICKLE_PROTOCOL)
        self.records = 0

    def reducer_override(self, tensor: Any) -> Any:
        if not isinstance(tensor, Tensor):
            return NotImplemented
        storage = _Storage(("storage", STORAGE_TYPES[tensor.dtype], str(self.records), "cpu", tensor.numel()))
        self.records += 1
        return torch._utils._rebuild_tensor_v2, (storage, 0, tuple(tensor.shape), tensor.stride(), False, OrderedDict())

    def persistent_id(self, storage: Any) -> tuple[object, ...] | None:
        return tuple(storage) if isinstance(storage, _Storage) else None
