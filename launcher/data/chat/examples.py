"""The examples that a conversation becomes, as text, and how many of them are held in little memory."""

from collections.abc import Iterator
from dataclasses import dataclass

from launcher.data.chat.end_marks import EndMark


@dataclass(frozen=True, slots=True)
class Span:
    """Where an answer stands in its example's text. Its end mark follows at `stop`."""

    start: int
    stop: int
    end: EndMark


@dataclass(frozen=True, slots=True)
class ChatExample:
    text: str
    answers: list[Span]
    is_abridged: bool = False
    """Whether it would go on with answers that no row reaches."""


class HeldExamples:
    """Keeps of each text only what follows the beginning that it shares with the one before."""

    def __init__(self) -> None:
        self.chars = 0
        self._changes: list[tuple[int, str, list[Span]]] = []
        self._last = ""

    def append(self, example: ChatExample) -> None:
        shared = _shared_length(self._last, example.text)
        self._changes.append((shared, example.text[shared:], example.answers))
        self.chars += len(example.text) - shared
        self._last = example.text

    def __len__(self) -> int:
        return len(self._changes)

    def __iter__(self) -> Iterator[ChatExample]:
        text = ""
        for shared, rest, answers in self._changes:
            text = text[:shared] + rest
            yield ChatExample(text, answers)


def _shared_length(one: str, other: str) -> int:
    """By halving, since a loop over the characters would cost more than rendering them."""
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        if other.startswith(one[low:middle], low):
            low = middle
        else:
            high = middle - 1
    return low
