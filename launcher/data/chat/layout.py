"""A conversation's answers, gathered into as few examples as leave each its own context.

An answer joins the example before it if its prompt begins with that example's text. That takes two renderings of the
conversation so far, so a long conversation is not done answer by answer: see `_leap`.
"""

import collections
import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

from launcher.data.chat.answers import PLACE, Answer, Chat, kind_of, left_out
from launcher.data.chat.dialect import features_of
from launcher.data.chat.end_marks import EndMark
from launcher.data.chat.examples import ChatExample, HeldExamples, Span
from launcher.data.chat.format import ChatFormat
from launcher.data.chat.reach import Gap, find_gaps, is_long
from launcher.data.chat.template import OTHER_TEMPLATE, TemplateRefusalError
from launcher.data.sources.columns import UnusableRecordError
from launcher.data.sources.conversations import TEMPLATE_KEYS, Conversation, Message

# With fewer answers ahead, a leap saves no rendering.
LEAP_FROM = 3
CHARS_HELD = 2**22


@dataclass(frozen=True)
class Layout:
    examples: Iterator[ChatExample]
    gaps: list[Gap]
    """The answers that are in none of them."""


def lay_out(
    conversation: Conversation, format: ChatFormat, last_only: bool = False, reach: int | None = None
) -> Layout:
    """Raises UnusableRecordError at once, so that no conversation is trained in part.

    `last_only` is for loss on every token: the last answer's example holds the whole conversation. With `reach`, a long
    conversation loses answers that have more tokens than that before them.

    Under a template that rewrites earlier turns, the examples together grow with the square of the conversation. Each
    is therefore held as what it changes in the one before. Only if even that is too much are they made twice: once to
    check them, and once as they are asked for.
    """
    chat = Chat(_checked(conversation, format), format)
    if last_only:
        answer = chat.answer(len(chat.messages) - 1)
        return Layout(iter([ChatExample(answer.whole, [_span_of(answer)])]), gaps=[])
    answers = [index for index, message in enumerate(chat.messages) if message.is_trained]
    if len(answers) > 1 and answers[0] == 0 and not _can_open(chat):
        del answers[0]
    gaps = find_gaps(chat, answers, reach) if reach and is_long(conversation) else []
    out_of_reach = {index for gap in gaps for index in gap.answers}
    examples = _checked_examples(chat, [index for index in answers if index not in out_of_reach])
    if gaps:
        examples = (replace(one, is_abridged=any(gap.continues(one) for gap in gaps)) for one in examples)
    return Layout(examples, gaps)


def _checked_examples(chat: Chat, answers: list[int]) -> Iterator[ChatExample]:
    examples = _examples(chat, answers)
    held = HeldExamples()
    for example in examples:
        if held.chars > CHARS_HELD:
            collections.deque(examples, maxlen=0)
            return itertools.chain(held, itertools.islice(_examples(chat, answers), len(held), None))
        held.append(example)
    return iter(held)


def _checked(conversation: Conversation, format: ChatFormat) -> Conversation:
    """Up to its last answer that is trained, and with no end marks in its answers' own texts."""
    messages = list(conversation.messages)
    for index, message in enumerate(messages):
        if message.role == "assistant" and (bare := format.end_marks.remove_from(message.content)) != message.content:
            messages[index] = replace(message, content=bare)
    while messages and not messages[-1].is_trained:
        messages.pop()
    if not messages:
        raise UnusableRecordError("its answers hold nothing but their end marks")
    conversation = replace(conversation, messages=messages)

    for place, message in enumerate(messages, 1):
        if problem := _what_would_go_wrong(message, format):
            raise UnusableRecordError(f"message {place}: {problem}")
    for feature, number in features_of(conversation).items():
        if format.dialect.lacks(feature):
            where = f"message {number}: " if number else ""
            raise UnusableRecordError(
                f"{where}the chat template has no place for {feature}; remove that, or {OTHER_TEMPLATE}"
            )
    if format.tokenizer.sanitizes_chats:
        said = repr(conversation)
        for mark in format.tokenizer.marks.values():
            if mark.is_special and mark.text in said:
                raise UnusableRecordError(f"it holds {mark.text}, which sanitize_control_tokens would spell out")
    return conversation


def _what_would_go_wrong(message: Message, format: ChatFormat) -> str | None:
    for key in TEMPLATE_KEYS if message.extras else ():
        if message.extras.get(key) and not format.dialect.reads(key):
            usual = "write tools, tool_calls or reasoning_content"
            return f"the chat template does not read {key}; {usual}, or {OTHER_TEMPLATE}"
    for mark in format.end_marks.written if message.is_trained else ():
        if mark.text in message.content or mark.text in message.reasoning:
            return f"the answer holds {mark.text}, at which the model would stop; remove that"
    return None


def _examples(chat: Chat, answers: list[int]) -> Iterator[ChatExample]:
    ahead = collections.deque(answers)
    text = ""
    spans: list[Span] = []
    while ahead:
        index = ahead.popleft()
        answer = chat.answer(index)
        if spans and not (spans[-1].end.text and answer.prompt.startswith(text)):
            yield ChatExample(text, spans)
            spans = []
        text = answer.whole
        spans.append(_span_of(answer))
        if len(spans) > 1 and len(ahead) >= LEAP_FROM and answer.end.text:
            further, passed = _leap(chat, [index, *ahead], text)
            for span in passed:
                ahead.popleft()
                spans.append(span)
            if passed:
                text = further[: passed[-1].stop + len(passed[-1].end.text)]
    yield ChatExample(text, spans)


def _can_open(chat: Chat) -> bool:
    """Most templates have no prompt for a greeting that nothing comes before. It is then only context."""
    try:
        chat.answer(0)
    except TemplateRefusalError:
        return False
    return True


def _span_of(answer: Answer) -> Span:
    return Span(len(answer.prompt), len(answer.prompt) + len(answer.text), answer.end)


def _leap(chat: Chat, indices: list[int], text: str) -> tuple[str, list[Span]]:
    """A far answer's prompt, and where the answers after the first of `indices` stand in it, as far as that is sure.

    `text` ends with the first of them. The prompt is rendered again with a mark after each message that precedes an
    answer. Only the first answer of each kind is rendered by itself, which shows whether the template leaves that kind
    as it was, what stands between the mark and the answer, and how it ends.
    """
    far, prompt = _far_prompt(chat, indices, text)
    if not far:
        return text, []
    passed = indices[:far]
    stretches = chat.prompt(indices[far], marked=[index - 1 for index in passed]).split(PLACE)
    if len(stretches) != len(passed) + 1:
        return text, []

    spans = []
    place = 0
    kinds: dict[Hashable, tuple[str, EndMark]] = {}
    for index, stretch in zip(passed, stretches, strict=False):
        if not prompt.startswith(stretch, place):  # A mark has changed what the template does.
            break
        place += len(stretch)
        kind = kind_of(chat, index)
        if kind not in kinds:
            answer = chat.answer(index)
            ends_once = answer.end.text and answer.end.text not in answer.text
            if not (ends_once and prompt.startswith(answer.whole) and place <= len(answer.prompt)):
                break
            kinds[kind] = answer.prompt[place:], answer.end
        lead, end = kinds[kind]
        span = Span(place + len(lead), prompt.find(end.text, place + len(lead)), end)
        message = chat.messages[index]
        is_whole = span.stop >= 0 and not left_out(message, prompt[span.start : span.stop])
        if not (prompt.startswith(lead, place) and is_whole) or end.text in repr(message):
            break
        spans.append(span)
    return prompt, spans[1:]


def _far_prompt(chat: Chat, indices: list[int], text: str) -> tuple[int, str]:
    """The last place among `indices` whose prompt begins with `text`, and that prompt; or 0 if none is worth a leap.

    If the very last will not do, the search doubles from the nearest before it halves, so that its cost follows the
    length of the example rather than that of the conversation.
    """
    found = 0, ""
    reached, too_far = 1, len(indices)
    far = too_far - 1
    while far > reached:
        if (prompt := chat.prompt(indices[far])).startswith(text):
            reached, found = far, (far, prompt)
        else:
            too_far = far
        far = min(2 * reached, (reached + too_far) // 2)
    return found
