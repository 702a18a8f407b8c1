"""Telling files of token ids from files of records. Every dry run imports this, so it loads no array library."""

import os
import re
import struct

from launcher.config.dataset import DataSource
from launcher.data.sources.binary import ARRAY_ENDINGS, MayBeTokensError
from launcher.data.sources.compression import reading
from launcher.data.sources.left_out import Reason, some_of
from launcher.data.sources.readers import has_data_name, inspect_file
from launcher.data.sources.walk import Listing
from launcher.errors import InputError

TOKEN_ENDINGS = (".bin", ".npy")
"""Files of the other ARRAY_ENDINGS are taken for tokens only if token_dtype says so."""
MASK_NAME = re.compile(r"(?<![a-z])(masks?|labels?)(?![a-z])", re.IGNORECASE)
NPY_SIGNATURE = b"\x93NUMPY"
LLMC_TYPES = {struct.pack("<i", 20240520): (1, "<u2"), struct.pack("<i", 20240801): (7, "<u4")}
"""The version, and the ids' type, by a file's first bytes."""
LLMC_CHOICES = struct.pack("<i", 20240522)


def index_beside(path: str) -> str | None:
    """Megatron's .idx for a .bin."""
    index = path.removesuffix(".bin") + ".idx"
    return index if path.endswith(".bin") and os.path.lexists(index) else None


def megatron_tokens(path: str) -> str | None:
    """The .bin that is meant by an .idx, or by the prefix of both, which is how Megatron names a dataset."""
    prefix = path.removesuffix(".idx")
    if not os.path.isfile(f"{prefix}.idx") or (prefix == path and os.path.lexists(path)):
        return None
    if not os.path.lexists(f"{prefix}.bin"):
        raise InputError(f"{prefix}.idx is only an index, and {prefix}.bin is not there.", "Put it beside the index.")
    return f"{prefix}.bin"


def take_token_files(listing: Listing, source: DataSource) -> bool:
    """Whether a source is one of token files. If so, `listing` is changed to hold those alone.

    A folder that has records too, as nanoGPT's has its input.txt, stands for the records.
    """
    endings = ARRAY_ENDINGS if source.options.token_dtype else TOKEN_ENDINGS
    unread = [path for path, reason in listing.left_out.items() if reason is Reason.OTHER_KIND]
    named = [path for path in listing.files or unread if path.lower().endswith((*endings, ".idx"))]
    files = list(dict.fromkeys(megatron_tokens(path) or path for path in named))
    if not files or not _holds_tokens(max(files[:2], key=_size), source):
        for path in unread:
            if path.lower().endswith(TOKEN_ENDINGS):
                listing.left_out[path] = Reason.MAY_BE_TOKENS
        return False

    others = sorted(set(listing.files).difference(named))
    if records := list(filter(has_data_name, others)):
        problem = f"{source.path} ({source.where}) has both token files and records: {some_of([files[0], *records])}."
        raise InputError(problem, "Make a source of each kind.")
    _check_are_alike(files)
    options = source.options
    if options.transforms or options.do_compact or options.oversize_rule != "segment" or source.num_samples:
        problem = f"{source.path} ({source.where}) holds token ids, which have no records to transform, cut or choose."
        raise InputError(problem, "Leave out transforms, oversize_rule, do_compact and num_samples.")
    for path in named:
        listing.left_out.pop(path, None)
    listing.left_out |= dict.fromkeys(others, Reason.OTHER_KIND)
    listing.files = files
    return True


def _check_are_alike(files: list[str]) -> None:
    """With no header, any file would pass for ids."""
    bare = [path for path in files if path.endswith(".bin") and not index_beside(path)]
    if bare and any(map(index_beside, files)):
        hint = "Was its preparation cut short? Make it again, or name the others by a glob."
        raise InputError(f"{bare[0]} has no .idx beside it, as the source's other files have.", hint)
    masks = [path for path in files if MASK_NAME.search(os.path.basename(path))]
    if 0 < len(masks) < len(files):
        hint = "Every token of a token file is a target. To train so, name the files of ids by a glob."
        raise InputError(f"{masks[0]} is named like a mask or labels, and not like token ids.", hint)


def _size(path: str) -> int:
    return os.path.getsize(path) if os.path.isfile(path) else 0


def _holds_tokens(path: str, source: DataSource) -> bool:
    if not os.path.isfile(path):
        return False
    if source.options.token_dtype or index_beside(path):
        return True
    with reading(path), open(path, "rb") as file:
        head = file.read(len(NPY_SIGNATURE))
    if head == NPY_SIGNATURE or head[:4] in (*LLMC_TYPES, LLMC_CHOICES):
        return True
    try:
        inspect_file(path, source)
    except InputError as error:  # Any other is raised again when the file is read.
        return isinstance(error, MayBeTokensError)
    return False
