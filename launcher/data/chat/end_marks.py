"""The token with which a template ends an answer, and at which the trained model has to stop."""

from dataclasses import dataclass, replace

from launcher.data.chat.dialect import ANSWER, ONE_CALL, PROBE_WORD, QUESTION, THOUGHT, TWO_CALLS, Dialect
from launcher.data.chat.template import TemplateRefusalError
from launcher.data.sources.conversations import Conversation, Message
from launcher.data.tokenizers.base import Tokenizer


@dataclass(frozen=True, slots=True)
class EndMark:
    id: int
    text: str
    """Empty for an EOS that the template does not write. No later prompt has it, so it ends its example."""
    trailer: str = ""
    """What the template writes after it at a conversation's end, white space aside."""


@dataclass(frozen=True)
class EndMarks:
    written: list[EndMark]
    eos: int

    def split(self, finished: str) -> tuple[str, EndMark]:
        """A finished answer up to its end mark, and that mark."""
        text = finished.rstrip()
        for mark in self.written:
            if text.endswith(mark.text + mark.trailer):
                return text.removesuffix(mark.text + mark.trailer), mark
        return text, EndMark(self.eos, "")

    def remove_from(self, content: str) -> str:
        """An answer that was saved with its end mark would otherwise get a second."""
        for mark in self.written:
            if content.rstrip().endswith(mark.text):
                return self.remove_from(content.rstrip().removesuffix(mark.text))
        return content


def find_end_marks(dialect: Dialect, tokenizer: Tokenizer) -> EndMarks:
    """Those of a text and of tool calls, which may differ; and EOS. `tokenizer` is in its exported form."""
    # Each is what stands before the question, between it and the answer, within the answer, and after it.
    text, calls, thought = (
        PROBE_WORD.split(rendered)
        for rendered in (
            _rendered(dialect, ANSWER),
            _rendered(dialect, TWO_CALLS) or _rendered(dialect, ONE_CALL),
            _rendered(dialect, replace(ANSWER, reasoning=THOUGHT)),
        )
    )
    closers = {tokenizer.eos, *_marks_in("".join(text[1:2]), tokenizer)[:1]}
    # A token that also closes a thought, or the first of two calls, would stop the model there.
    within = set(_marks_in("".join(calls[2:-1] + thought[2:-1]), tokenizer))
    marks = [_end_mark(parts[-1], closers, within, tokenizer) for parts in (text, calls) if len(parts) > 2]
    marks.append(EndMark(tokenizer.eos, tokenizer.special_tokens["eos_token"]))
    return EndMarks([mark for mark in marks if mark and _stands_alone(mark, tokenizer)], tokenizer.eos)


def _end_mark(closing: str, closers: set[int], within: set[int], tokenizer: Tokenizer) -> EndMark | None:
    """The first token of `closing` that is one of `closers`, or else the last special one; but none `within`."""
    ids = [id for id in _marks_in(closing, tokenizer) if id not in within and tokenizer.marks[id].text in closing]
    special = [id for id in ids if tokenizer.marks[id].is_special]
    chosen = next((id for id in ids if id in closers), special[-1] if special else None)
    if chosen is None:
        return None
    spelled = tokenizer.marks[chosen].text
    return EndMark(chosen, spelled, trailer=closing.partition(spelled)[2].rstrip())


def _rendered(dialect: Dialect, answer: Message) -> str:
    try:
        return dialect.render(Conversation([QUESTION, answer]))
    except TemplateRefusalError:
        return ""


def _marks_in(text: str, tokenizer: Tokenizer) -> list[int]:
    return [int(id) for id in tokenizer.encode([text])[0] if id in tokenizer.marks]


def _stands_alone(mark: EndMark, tokenizer: Tokenizer) -> bool:
    """Whether it is one token even between letters. Some tokenizers know a mark only after a space."""
    ending, opening = tokenizer.encode([f"a{mark.text}", f"{mark.text}a"])
    return list(ending[-1:]) == list(opening[:1]) == [mark.id]
