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
# After a byte beyond ASCII, digits and most signs may be the rest of its character.
NON_ASCII_WORD = re.compile(rb"(?<![A-Za-z])[A-Za-z]*[\x80-\xff][0-9@-~\x80-\xff]*")
# Binary formats, UTF-16, UTF-32 and ISO 2022 have these, and cannot be cut into words.
CONTROL_BYTE = re.compile(rb"[\0-\x08\x0e-\x19\x1b]")
# The same few bytes are often a word in GBK, and another word in one of these.
LIKE_GBK = ("cp949", "cp932", "euc_jis_2004", "big5hkscs")
FEWEST_BYTES_TO_TELL_FROM_GBK = 24


class Content(NamedTuple):
    encoding: str | None
    """Python's name for it. None if the file is not text."""
    media_type: str | None = None
    """Of a binary format that is known by its first bytes, such as application/zip."""
    may_be_gbk: bool = False
    """Whether it reads otherwise in GBK, and has too little text to tell which is meant."""


def detect_content(sample: bytes) -> Content:
    """What a file that starts with `sample` holds."""
    import chardet

    non_ascii = re.finditer(rb"[\x80-\xff]", sample)
    enough = next(itertools.islice(non_ascii, NON_ASCII_BYTES_SHOWN, None), None)
    end = enough.start() if enough else len(sample)
    shown = _telling_words(sample[:end])
    found = chardet.detect(
        shown + sample[end : end + 1],  # By the byte too many it knows that the last character may be cut.
        max_bytes=max(1, len(shown)),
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
    if encoding in LIKE_GBK and len(shown) < FEWEST_BYTES_TO_TELL_FROM_GBK:
        in_gbk = shown.decode("gb18030", "replace")
        return Content(encoding, may_be_gbk="\ufffd" not in in_gbk and in_gbk != shown.decode(encoding, "replace"))
    return Content(encoding)


def _telling_words(start: bytes) -> bytes:
    """Each word that is not all ASCII, once.

    Amid English, or if it is repeated, as a label is, chardet takes a Chinese word for Western letters.
    """
    if start.isascii() or start.startswith(b"%PDF-") or CONTROL_BYTE.search(start):
        return start
    # The last word may be cut inside a character, so it stays the last. One that is whole is seen to end.
    *words, last = NON_ASCII_WORD.findall(start)
    others = [word for word in dict.fromkeys(words) if word != last]
    return b" ".join([*others, last if start.endswith(last) and last not in words else last + b" "])


def describe_guess(path: object, encoding: str, text: str) -> str | None:
    """For a file that was read as anything but Unicode: a line of `text` by which to judge the guess.

    None also if `text` is all ASCII, since the guess then changes nothing.
    """
    if encoding in UNICODE or text.isascii():
        return None
    number, excerpt = first_non_ascii(text)
    return f"{path} is read as {encoding}, not as UTF-8; line {number} then has {excerpt!r}."


def first_non_ascii(text: str) -> tuple[int, str]:
    """The number of the first line that is not all ASCII, and the text around that place. There must be one."""
    number, line = next((number, line) for number, line in enumerate(text.split("\n"), 1) if not line.isascii())
    first_odd = next(at for at, char in enumerate(line) if not char.isascii())
    return number, line[max(0, first_odd - 30) : first_odd + 50].strip()
