"""Which encoding a text file was saved in."""

UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
# Given all of its hundred encodings to choose from, chardet misreads short files.
CANDIDATES = (*UNICODE, "ascii", "cp1252", "gb18030", "cp949", "cp932", "euc_jp", "big5")


def detect_encoding(sample: bytes) -> str | None:
    """Python's name for the encoding of a file that starts with `sample`. None if it is not text."""
    import chardet

    found = chardet.detect(
        sample,
        max_bytes=max(1, len(sample)),
        include_encodings=CANDIDATES,
        no_match_encoding="utf-8",
        compat_names=False,
    )
    # What follows the sample may well not be ASCII.
    return "utf-8" if found["encoding"] == "ascii" else found["encoding"]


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
