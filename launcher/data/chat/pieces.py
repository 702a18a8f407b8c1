"""Encoding a conversation's text from end mark to end mark, so that what its examples share is encoded once."""

from collections.abc import Sequence

from launcher.data.chat.end_marks import EndMark
from launcher.data.tokenizers.base import Tokenizer


class PieceEncoder:
    """No token spans a mark. So a piece, with the marks at both its ends, has the ids that it has in the whole text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._known: dict[str, list[int]] = {}
        """The pieces of the last call alone, which bounds the memory. A conversation's examples come in order."""
        self._cuts_at: dict[str, bool] = {}

    def encode(self, texts: Sequence[tuple[str, EndMark]]) -> list[list[int]]:
        """The ids of each text, which is cut at the mark beside it."""
        cut = [self._pieces(text, mark) for text, mark in texts]
        wanted = dict.fromkeys(piece for pieces in cut for piece in pieces)
        new = [piece for piece in wanted if piece not in self._known]
        # One call, which a fast tokenizer shares among its threads.
        encoded = dict(zip(new, map(list, self.tokenizer.encode(new)), strict=True))
        self._known = {piece: self._known[piece] for piece in wanted if piece not in encoded} | encoded
        return [self._joined(pieces, *whole) for pieces, whole in zip(cut, texts, strict=True)]

    def _pieces(self, text: str, mark: EndMark) -> list[str]:
        if mark.text not in self._cuts_at:
            others = (other.text for id, other in self.tokenizer.marks.items() if id != mark.id)
            self._cuts_at[mark.text] = bool(mark.text) and not any(mark.text in other for other in others)
        if not self._cuts_at[mark.text] or mark.text not in text:
            return [text]
        first, *between, last = text.split(mark.text)
        return [first + mark.text, *(mark.text + part + mark.text for part in between), mark.text + last]

    def _joined(self, pieces: list[str], text: str, mark: EndMark) -> list[int]:
        ids = list(self._known[pieces[0]])
        for piece in pieces[1:]:
            following = self._known[piece]
            if not ids[-1:] == following[:1] == [mark.id]:  # The tokenizer does not take it for the mark there.
                return list(self.tokenizer.encode([text])[0])
            ids += following[1:]
        return ids
