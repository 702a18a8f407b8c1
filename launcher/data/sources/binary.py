"""Telling a file that holds no text from one that does. Almost any bytes can be decoded as something."""

import codecs
import re
import unicodedata

from launcher.errors import InputError

ARRAY_ENDINGS = (".bin", ".ds", ".dat", ".raw", ".tok", ".tokens", ".ids", ".mmap", ".memmap", ".npy", ".idx")
WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
LFS_POINTER = re.compile(rb"version https://git-lfs\.github\.com/spec/v1\r?\n(.*\n)*oid sha256:")
LARGEST_POINTER = 1024

JUDGED_CHARS = 2**16
# Not among them are those that logs and manual pages use: bell, backspace and escape.
CONTROL = re.compile(r"[\0-\x06\x0e-\x19\x1c-\x1f]")
# Text may separate its fields with a control character or two. Numbers use many kinds, or little else.
MANY_KINDS = 6
SOME_SHARE, LARGE_SHARE = 0.01, 0.4
NULS_WITHIN_CHARS = 64


class MayBeTokensError(InputError):
    """A file is neither text nor any known kind of binary file, and is named like an array."""


def refuse_lfs_pointer(path: str, sample: bytes) -> None:
    if len(sample) <= LARGEST_POINTER and LFS_POINTER.match(sample):
        raise InputError(
            f"{path} is only a Git LFS pointer; the data itself has not been downloaded.",
            "Run `git lfs pull` in its repository.",
        )


def starts_with_nuls(sample: bytes, encoding: str) -> bool:
    """As a binary header does, or UTF-16 that is read as something else. One alone may have strayed into a text."""
    return sample[: 4 * NULS_WITHIN_CHARS].decode(encoding, "replace")[:NULS_WITHIN_CHARS].count("\0") > 1


def is_text(sample: bytes, encoding: str, ending: str, is_vouched_for: bool) -> bool:
    """`is_vouched_for` is whether the user named the encoding, or the ending is that of a text format."""
    text = sample[: 4 * JUDGED_CHARS].decode(encoding, "replace")[:JUDGED_CHARS]
    controls = CONTROL.findall(text)
    # Small ids in 16 or 32 bits are, byte for byte, UTF-16 or UTF-32 with no byte-order mark.
    may_be_ids = encoding.startswith(("utf-16", "utf-32")) and not sample.startswith(WIDE_MARKS)
    if ending in ARRAY_ENDINGS and (may_be_ids or "\0" in text):
        return False
    if starts_with_nuls(sample, encoding) or len(controls) > LARGE_SHARE * len(text):
        return False
    if may_be_ids:
        if not is_vouched_for:
            return False
        controls += [char for char in text if unicodedata.category(char) in ("Cn", "Co")]  # Unassigned, or private.
    return len(controls) <= SOME_SHARE * len(text) or len(set(controls)) < MANY_KINDS


def not_text(path: str, ending: str, media_type: str | None, known_endings: str) -> InputError:
    if ending in ARRAY_ENDINGS and not media_type:
        return MayBeTokensError(
            f"{path} is not a text file; it may hold token ids, as nanoGPT's train.bin does.",
            "If so, make it a source of its own, not compressed, and name their type with --token_dtype. "
            "If it is text, rename it to end in .txt, and name its encoding with --data_encoding.",
        )
    if media_type:
        as_ids = " If it holds token ids, name their type with --token_dtype." if ending in ARRAY_ENDINGS else ""
        return InputError(
            f"{path} is not a text file, but {media_type}.", f"Unpack or convert it to one of {known_endings}.{as_ids}"
        )
    return InputError(
        f"{path} is not a text file.",
        f"Unpack or convert it to one of {known_endings}. "
        "If it is text, give it such an ending, and name its encoding with --data_encoding, such as utf-8.",
    )
