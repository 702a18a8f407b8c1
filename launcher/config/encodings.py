"""Which encoding a text file was saved in."""

import itertools
import re
from typing import NamedTuple

UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
SEVEN_BIT = ("iso2022_jp_2", "iso2022_jp_ext", "iso2022_jp_2004", "iso2022_kr")
# Given all of its hundred encodings to choose from, chardet misreads short files.
CANDIDATES = (*UNICODE, *SEVEN_BIT, "ascii", "cp1252", "gb18030", "cp949", "cp932", "euc_jp", "big5")
# One damaged byte makes chardet rule UTF-8 out for the whole file. So it is shown only as much as it needs, and
# damage further on spoils only its own record.
NON_ASCII_BYTES_SHOWN = 1024


class Content(NamedTuple):
    encoding: str | None
    """Python's name for it. None if the file is not text."""
    media_type: str | None = None
    """Of a binary format that is known by its first bytes, such as application/zip."""


def detect_content(sample: bytes) -> Content:
    """What a file that starts with `sample` holds."""
    import chardet

    non_ascii = re.finditer(rb"[\x80-\xff]", sample)
    enough = next(itertools.islice(non_ascii, NON_ASCII_BYTES_SHOWN, None), None)
    found = chardet.detect(
        sample,
        max_bytes=enough.start() if enough else max(1, len(sample)),
        include_encodings=CANDIDATES,
        no_match_encoding="utf-8",
        compat_names=False,
    )
    encoding = found["encoding"]
    if encoding is None and found["mime_type"] not in (None, "application/octet-stream"):
        return Content(None, found["mime_type"])
    # ASCII is opened as UTF-8, since what follows the sample may well be that. Control characters, as in
    # a coloured log, make chardet call it binary, or give it the name of any encoding that contains ASCII.
    if encoding not in (*UNICODE, *SEVEN_BIT) and sample.isascii():
        return Content("utf-8")
    return Content(encoding)


def describe_guess(path: object, encoding: str, text: str) -> str | None:
    """For a file that was read as anything but Unicode: a line of `text` by which to judge the guess.

    None also if `text` is all ASCII, since the guess then changes nothing.
    """
    if encoding in UNICODE:
        return None
    for number, line in enumerate(text.split("\n"), 1):
        if not line.isascii():
            first_odd = next(at for at, char in enumerate(line) if not char.isascii())
            excerpt = line[max(0, first_odd - 30) : first_odd + 50].strip()
            return f"{path} is read as {encoding}, not as UTF-8; line {number} then has {excerpt!r}."
    return None
