"""The answers of a long conversation that no row reaches, found without rendering or encoding each of them.

A prompt that begins with more tokens than a row holds leaves no room for its answer. Later prompts are not always
longer, since a template may drop thoughts or old turns. So the prompts that count are those that begin with the very
same text: that is seen for the two ends of a run of answers, and for one answer of each kind between them.
"""

import bisect
from collections.abc import Callable
from dataclasses import dataclass

from launcher.data.chat.answers import Chat, kind_of
from launcher.data.chat.examples import ChatExample
from launcher.data.sources.columns import UnusableRecordError
from launcher.data.sources.conversations import Conversation, Message

# With no more answers than this, all of them cost a bounded multiple of reading the conversation. It is then prepared
# whole, and its tokens serve every max_length.
FEW_ANSWERS = 16
# What follows a text may merge with its last tokens. WordPiece, which goes furthest, merges up to 100.
SPARE_TOKENS = 128
SAMPLE_CHARS = 1024
NEAR_ENOUGH = 1.03
# For a guess at what a template writes around a message.
FRAME_CHARS = 64


@dataclass(frozen=True, slots=True)
class Gap:
    """A run of answers that are left out."""

    answers: list[int]
    head: str
    """How their prompts begin."""
    text: str
    """The conversation as it stands at the end of the last."""
    tokens: int
    """An estimate for `text`, from the characters that a token has in `head`."""

    def continues(self, example: ChatExample) -> bool:
        """Whether the example would have gone on to the end of these answers."""
        is_open = bool(example.answers[-1].end.text)
        return is_open and example.text.startswith(self.head) and self.text.startswith(example.text)


def is_long(conversation: Conversation) -> bool:
    """Whether its examples may depend on the length of a row."""
    return sum(message.is_trained for message in conversation.messages) > FEW_ANSWERS


def find_gaps(chat: Chat, answers: list[int], reach: int) -> list[Gap]:
    """The runs among `answers` whose prompts have more than `reach` tokens. It may miss some, which costs only time."""
    gaps: list[Gap] = []
    done = 0
    try:
        if _is_split_like_text(chat, answers[0]):
            return []
        while done < len(answers) and (full := _first_full(chat, answers[done:], reach + SPARE_TOKENS)):
            place, head, tokens = full
            first = done + place
            done = first + 1 + _count_beginning_with(chat, answers[first + 1 :], head)
            follows_gap = bool(gaps) and gaps[-1].answers[-1] == answers[first - 1]
            # The example that crosses the row's end keeps an answer beyond it, and so is as much too long as ever.
            stays = first == 0 or (not follows_gap and _joins(chat, answers[first - 1], answers[first]))
            run = answers[first + 1 if stays else first : done]
            if run and _each_kind_begins_with(chat, run[:-1], head):
                text = chat.answer(run[-1]).whole
                gaps.append(Gap(run, head, text, tokens * len(text) // len(head)))
    except UnusableRecordError:  # Laying it out in order names the first message that is at fault.
        return []
    return gaps


def _is_split_like_text(chat: Chat, first: int) -> bool:
    """A record whose targets start at its second token is split over rows rather than cut, so all of it is trained."""
    prompt = chat.prompt(first)
    return len(prompt) < SAMPLE_CHARS and _tokens_in(chat, prompt) <= 1


def _joins(chat: Chat, before: int, index: int) -> bool:
    return chat.prompt(index).startswith(chat.answer(before).whole)


def _first_full(chat: Chat, answers: list[int], wanted: int) -> tuple[int, str, int] | None:
    """An early place among `answers` whose prompt has `wanted` tokens; its beginning that has them, and their count."""
    prompt = chat.prompt(answers[0])
    most_chars = len(prompt) + sum(map(_chars_of, chat.messages[answers[0] :]))
    if most_chars < wanted:  # Few tokens are shorter than a character.
        return None
    place, chars = 0, min(wanted, SAMPLE_CHARS)
    while chars < most_chars:
        if len(prompt) < chars:
            place += 1 + _count_shorter(chat, answers[place + 1 :], chars)
            if place == len(answers):
                return None
            prompt = chat.prompt(answers[place])
        tokens = _tokens_in(chat, prompt[:chars])
        if tokens >= wanted:
            return _nearer(chat, answers[: place + 1], prompt[:chars], tokens, wanted)
        chars = int(1.1 * chars * wanted / max(tokens, 1))  # A little more, so that this is seldom done a third time.
    return None


def _nearer(chat: Chat, answers: list[int], head: str, tokens: int, wanted: int) -> tuple[int, str, int]:
    """The last of `answers` begins with `head`. Each before it is made whole, so a head that is too long is costly."""
    chars = int(NEAR_ENOUGH * len(head) * wanted / tokens)
    if chars < len(head) and (place := _count_shorter(chat, answers, chars)) < len(answers) - 1:
        shorter = chat.prompt(answers[place])[:chars]
        if (its_tokens := _tokens_in(chat, shorter)) >= wanted:
            return place, shorter, its_tokens
    return len(answers) - 1, head, tokens


def _count_shorter(chat: Chat, answers: list[int], chars: int) -> int:
    return _count_leading(answers, lambda index: len(chat.prompt(index)) < chars)


def _count_beginning_with(chat: Chat, answers: list[int], head: str) -> int:
    def begins_so(index: int) -> bool:
        return chat.prompt(index).startswith(head)

    if not (answers and begins_so(answers[0])):
        return 0
    return len(answers) if begins_so(answers[-1]) else _count_leading(answers, begins_so)


def _each_kind_begins_with(chat: Chat, answers: list[int], head: str) -> bool:
    """This also raises for a kind of answer that the template cannot write, as it would if the answer were trained."""
    first_of_kind = {(kind_of(chat, index), *chat.messages[index - 1].extras): index for index in reversed(answers)}
    return all(chat.answer(index).prompt.startswith(head) for index in sorted(first_of_kind.values()))


def _count_leading(answers: list[int], holds: Callable[[int], bool]) -> int:
    """It doubles before it halves, so that its cost follows the count rather than the conversation's length."""
    low, high = 0, 0
    while high < len(answers) and holds(answers[high]):
        low, high = high + 1, 2 * high + 1
    return bisect.bisect_left(answers, True, low, min(high, len(answers)), key=lambda index: not holds(index))


def _tokens_in(chat: Chat, text: str) -> int:
    return len(chat.format.tokenizer.encode([text])[0])


def _chars_of(message: Message) -> int:
    calls = sum(len(call.name) + len(str(call.arguments)) + FRAME_CHARS for call in message.tool_calls)
    return len(message.content) + len(message.reasoning) + calls + FRAME_CHARS
