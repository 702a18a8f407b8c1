"""BOS and EOS around a record's text: each once, whether the tokenizer gives it or the text holds it already."""

import functools
from dataclasses import dataclass

from launcher.data.tokenizers.base import Tokenizer
from launcher.data.tokenizers.encode import Document, Segment


@dataclass(frozen=True)
class Frame:
    opening: list[int]
    eos: list[int]
    opening_text: str
    eos_text: str
    """These two are empty where a text cannot spell the token: for FM9G's tokenizers, <s> is three characters."""

    def around(self, stretches: list[tuple[str, bool]]) -> Document:
        """No stretch may be empty. EOS bears loss if the last one does."""
        segments: list[Segment] = [*stretches]
        opening = self.opening
        first, first_bears_loss = stretches[0]
        if self.opens(first):
            while first.startswith(2 * self.opening_text):
                first = first.removeprefix(self.opening_text)
            segments[0] = first, first_bears_loss
            opening = []
        last, last_bears_loss = (first, first_bears_loss) if len(stretches) == 1 else stretches[-1]
        if self.ends(last):
            while self.ends(last):
                last = last.rstrip().removesuffix(self.eos_text)
            segments[-1] = last, last_bears_loss
        return [(opening, False), *segments, (self.eos, last_bears_loss)]

    def opens(self, text: str) -> bool:
        return bool(self.opening_text) and text.startswith(self.opening_text)

    def ends(self, text: str) -> bool:
        return bool(self.eos_text) and text.rstrip().endswith(self.eos_text)

    def start(self, text: str) -> Document:
        """A prompt, as `around` begins a record with it."""
        return [([] if self.opens(text) else self.opening, False), (text, False)]


@functools.lru_cache(4)
def frame_of(tokenizer: Tokenizer) -> Frame:
    eos = [tokenizer.eos]
    return Frame(tokenizer.opening, eos, _spelling(tokenizer.opening, tokenizer), _spelling(eos, tokenizer))


def _spelling(ids: list[int], tokenizer: Tokenizer) -> str:
    text = tokenizer.decode(ids)
    return text if list(tokenizer.encode([text])[0]) == ids else ""
