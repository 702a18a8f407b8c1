"""`enum.StrEnum`, which Python 3.10 lacks."""

from enum import Enum


class StrEnum(str, Enum):
    """A member equals its text, and prints and is stored as that."""

    def __str__(self) -> str:
        return str(self.value)
