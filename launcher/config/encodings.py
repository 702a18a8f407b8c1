"""Which encoding a text file was saved in."""

import codecs
import re

MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]


def detect_encoding(sample: bytes) -> str | None:
    """The encoding of a file that starts with `sample`, or None if naming one would be a guess."""
    for mark, encoding in MARKS:
        if sample.startswith(mark):
            return encoding
    if wide := _wide_encoding(sample[:4096]):
        return wide
    text = _decode(sample, "utf-8")
    broken = text.count("\ufffd") - sample.count("\ufffd".encode())
    # Other encodings seldom form valid UTF-8 by chance, so a few broken bytes are damage to a UTF-8 file.
    if not broken or len(text) - len(text.encode("ascii", "ignore")) - broken >= 2 * broken:
        return "utf-8"
    runs = re.findall(rb"[\x80-\xff]+", sample)
    # Western accents stand alone between ASCII letters; Chinese characters are pairs of high bytes.
    if sum(map(len, runs)) < 1.7 * len(runs):
        return None if "\ufffd" in _decode(sample, "cp1252") else "cp1252"
    chinese = _decode(sample, "gb18030")
    uncommon = chinese.encode("gb2312", "replace").count(b"?") - chinese.count("?")
    return "gb18030" if "\ufffd" not in chinese and uncommon <= sum(map(len, runs)) // 40 else None


def _wide_encoding(sample: bytes) -> str | None:
    """UTF-16 and UTF-32 without a mark show as NULs in fixed places."""
    zeros = [sample[start::4].count(0) / max(1, len(sample[start::4])) for start in range(4)]
    if min(zeros[2:]) > 0.9 and zeros[0] < 0.2:
        return "utf-32-le"
    if min(zeros[:2]) > 0.9 and zeros[3] < 0.2:
        return "utf-32-be"
    even, odd = zeros[0] + zeros[2], zeros[1] + zeros[3]
    if max(even, odd) > 0.2 and min(even, odd) < max(even, odd) / 4:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _decode(sample: bytes, encoding: str) -> str:
    # Incremental, because the sample may end inside a character.
    return codecs.getincrementaldecoder(encoding)("replace").decode(sample)
