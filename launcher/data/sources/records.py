"""What a reader yields, and the two ways in which a record can come to nothing."""

from dataclasses import dataclass
from typing import Any

from launcher.strenum import StrEnum

RawRecord = Any
"""A record as its file or a transform gives it: usually a dict, but it is yet to be checked."""
NumberedRecord = tuple[int, RawRecord]
"""A line number within its part of the file, and the record there or a `BrokenRecord`."""

MAX_RECORD_CHARS = 2**24
"""Five times War and Peace. Tokenising takes about a hundred times a record's size in memory."""


@dataclass(frozen=True)
class BrokenRecord:
    """A record that cannot be used. The user may allow some to be skipped."""

    reason: str


class DropReason(StrEnum):
    """Why a sound record is left out. The texts are stored in the shards' footers."""

    NOTHING_TO_LEARN = "no text to learn"
    NO_WEIGHT = "its weight is 0"
    BY_TRANSFORM = "skipped by the transform"
