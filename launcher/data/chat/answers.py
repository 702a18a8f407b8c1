"""One answer of a conversation: its prompt as inference renders it, and what the model should write after that.

The answer is what the template adds to the prompt when the conversation is rendered with that answer as its end. Where
a finished turn is written otherwise than a prompt, both are rendered again with a mark after the message before, and
compared from there. The answer's own text is never searched for to find it, only to check that nothing was left out.
"""

import itertools
import json
import re
from collections.abc import Collection, Hashable
from dataclasses import dataclass, replace

from launcher.data.chat.end_marks import EndMark
from launcher.data.chat.format import ChatFormat
from launcher.data.chat.template import OTHER_TEMPLATE
from launcher.data.chat.thoughts import CLOSE, OPEN, Said, closes_thought, opens_thought, thought_after, without_opening
from launcher.data.sources.columns import UnusableRecordError
from launcher.data.sources.conversations import REASONING_KEYS, Conversation, Message
from launcher.storage import JsonObject

# In ASCII and with no letters, so that no filter of a template changes them.
PLACE, REASONING, TEXT = "~^0^~", "~^1^~", "~^2^~"
# A tag, a word or a character. Texts are compared by these, since <think> and <tool_call> share no beginning.
ATOM = re.compile(r"<[^<>\s]*>|\[[^][\s]*\]|\w+|.", re.DOTALL)
ANSWERS_KEPT = 8
NO_ROOM_TO_THINK = (
    "it has reasoning, but the chat template's prompt leaves no room for any; turn thinking on in the record's "
    f'chat_template_kwargs (such as {{"enable_thinking": true}}), or {OTHER_TEMPLATE}'
)


@dataclass(frozen=True, slots=True)
class Answer:
    prompt: str
    text: str
    """Up to its end mark."""
    end: EndMark

    @property
    def whole(self) -> str:
        return self.prompt + self.text + self.end.text


class Chat:
    """A conversation under a template. An answer is named by its index among the messages."""

    def __init__(self, conversation: Conversation, format: ChatFormat) -> None:
        self.conversation = conversation
        self.format = format
        self.messages = conversation.messages
        self._spelled = [format.dialect.spell(message) for message in self.messages]
        self._answers: dict[int, Answer] = {}

    def prompt(self, index: int, marked: Collection[int] = ()) -> str:
        """With PLACE after the text of each message whose index is in `marked`."""
        spelled = self._spelled[:index]
        for number in marked:
            spelled[number] = self._with_place(self.messages[number])
        return self._render(spelled, prompt=True)

    def answer(self, index: int) -> Answer:
        """Raises UnusableRecordError if the template cannot write all of it after its prompt."""
        if index not in self._answers:
            if len(self._answers) == ANSWERS_KEPT:
                del self._answers[next(iter(self._answers))]
            try:
                self._answers[index] = self._answer(index)
            except UnusableRecordError as problem:
                raise type(problem)(f"message {index + 1}: {problem}") from None
        return self._answers[index]

    def _answer(self, index: int) -> Answer:
        message = self.messages[index]
        said = Said.of(message)
        prompt = self.prompt(index)
        finished = self._render(self._spelled[: index + 1], prompt=False)
        written = finished[len(prompt) :] if finished.startswith(prompt) else self._written_otherwise(index, said)
        text, end = self.format.end_marks.split(written)
        if CLOSE not in text and self._lost_its_thought(prompt, text, said):
            text = thought_after(prompt, said) + text.lstrip()
        if said.reasoning and closes_thought(prompt):
            raise UnusableRecordError(NO_ROOM_TO_THINK)
        if lost := left_out(message, text):
            way_out = "remove that"
            if lost == "reasoning" and message.reasoning and not any(map(self.format.dialect.reads, REASONING_KEYS)):
                way_out = f"put it before the content, between {OPEN} and {CLOSE}"
            elif lost != "reasoning" and CLOSE in said.text:
                way_out = f"remove the {CLOSE} in it"
            raise UnusableRecordError(f"the chat template leaves out its {lost}; {way_out}, or {OTHER_TEMPLATE}")
        return Answer(prompt, text, end)

    def _lost_its_thought(self, prompt: str, text: str, said: Said) -> bool:
        """DeepSeek's templates strip the thought from every finished answer, though the model writes one."""
        if opens_thought(prompt):
            return True  # Also an empty one has to be closed, or the text would be taken for reasoning.
        return bool(said.reasoning) and CLOSE in self.format.dialect.template.source and not holds(text, said.reasoning)

    def _written_otherwise(self, index: int, said: Said) -> str:
        """The answer and what follows it, where the finished conversation does not begin with the prompt."""
        prompt = self._tail(index, None)
        finished = self._tail(index, self.messages[index])
        if finished.startswith(prompt):  # They differ only further up.
            return finished[len(prompt) :]
        header = self._tail(index, Message("assistant", TEXT)).partition(TEXT)[0]
        written = finished[_common_length(header, finished) :]
        if said.reasoning and holds(written, said.reasoning):
            if opens_thought(prompt):
                return without_opening(written)
            common = _common_length(prompt, finished)
            if prompt[common:].strip():
                raise UnusableRecordError(NO_ROOM_TO_THINK)
            return finished[common:]
        if said.reasoning:
            return written
        # If reasoning would come straight after the prompt, that has opened a thought, in whatever words.
        thinking = self._tail(index, Message("assistant", TEXT, REASONING))
        if thinking.startswith(prompt + REASONING) and TEXT in thinking:
            return thinking[len(prompt + REASONING) : thinking.index(TEXT)] + written
        return without_opening(written) if opens_thought(prompt) else written

    def _tail(self, index: int, answer: Message | None) -> str:
        """What is rendered after the message before `index`: of the prompt, or of the conversation with `answer`."""
        spelled = self._spelled[:index]
        if spelled:
            before = self.messages[index - 1]
            spelled[-1] = self.format.dialect.spell(replace(before, content=before.content + PLACE))
        if answer:
            spelled.append(self.format.dialect.spell(answer))
        _, place, tail = self._render(spelled, prompt=answer is None).rpartition(PLACE)
        if index and not place:
            raise UnusableRecordError(f"the chat template leaves out the message before it; {OTHER_TEMPLATE}")
        return tail

    def _with_place(self, message: Message) -> JsonObject:
        """The mark stands before any white space at the end, which a template may trim."""
        text = message.content.rstrip()
        return self.format.dialect.spell(replace(message, content=text + PLACE + message.content[len(text) :]))

    def _render(self, spelled: list[JsonObject], prompt: bool) -> str:
        tools, arguments = self.conversation.tools, self.conversation.arguments
        return self.format.dialect.template.render(spelled, prompt=prompt, tools=tools, arguments=arguments)


def kind_of(chat: Chat, index: int) -> Hashable:
    """All by which templates are known to treat one earlier answer otherwise than another."""
    before, answer, after = chat.messages[index - 1 : index + 2]
    return (
        (before.role, before.content[len(before.content.rstrip()) :], bool(before.tool_calls)),
        (bool(answer.content), bool(answer.reasoning), CLOSE in answer.content, bool(answer.tool_calls)),
        (answer.content[:1].isspace(), answer.content[-1:].isspace()),
        after.role,
    )


def left_out(message: Message, text: str) -> str | None:
    """The name of a part of the answer that `text` lacks."""
    said = Said.of(message)
    if not holds(text, said.reasoning):
        return "reasoning"
    if not holds(text, said.text):
        return "content beside its tool_calls" if message.tool_calls else "content, or a part of it"
    if not all(call.name in text for call in message.tool_calls):
        return "tool_calls"
    return None


def holds(text: str, part: str) -> bool:
    """Templates may change white space, and some write a message as JSON."""
    return (
        part in text
        or "".join(part.split()) in "".join(text.split())
        or json.dumps(part, ensure_ascii=False)[1:-1] in text
    )


def _common_length(one: str, other: str) -> int:
    pairs = zip(ATOM.finditer(one), ATOM.finditer(other), strict=False)
    return sum(len(atom[0]) for atom, _ in itertools.takewhile(lambda pair: pair[0][0] == pair[1][0], pairs))
