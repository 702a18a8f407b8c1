"""How a template wants its messages, and what it has a place for. Both are learned by rendering small conversations.

A template leaves out whatever it does not know, without an error. So each text of a probe is a word that stands nowhere
else, and the template has a place for a thing if the probe's words are all in its output.
"""

import functools
import itertools
import json
import re
from dataclasses import dataclass, replace

from launcher.data.chat.template import ChatTemplate, TemplateRefusalError
from launcher.data.chat.thoughts import CLOSE, OPEN, Said
from launcher.data.sources.conversations import REASONING_KEYS, Conversation, Message, ToolCall
from launcher.storage import JsonObject
from launcher.strenum import StrEnum

PROBE_WORD = re.compile(r"zq\d+z")
QUESTION = Message("user", "zq0z")
ANSWER = Message("assistant", "zq1z")
THOUGHT = "zq10z"
# Mistral's templates take only ids of nine letters or digits.
CALLS = (ToolCall("zq2z", {"city": "zq3z"}, id="call00001"), ToolCall("zq4z", {"city": "zq5z"}, id="call00002"))
ONE_CALL = Message("assistant", tool_calls=CALLS[:1])
TWO_CALLS = Message("assistant", tool_calls=CALLS)
RESULT = Message("tool", "zq6z", extras={"tool_call_id": CALLS[0].id, "name": CALLS[0].name})
SYSTEM = Message("system", "zq7z")
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}, "required": []}


def _tool(name: str) -> JsonObject:
    return {"type": "function", "function": {"name": name, "description": "Looks it up.", "parameters": PARAMETERS}}


class Feature(StrEnum):
    """What a conversation may have besides questions and answers. The texts name it in messages."""

    SYSTEM = "a system message"
    LATER_SYSTEM = "a system message that is not the first message"
    TOOLS = "tools"
    DOCUMENTS = "documents"
    CALL = "tool_calls"
    SEVERAL_CALLS = "several tool_calls in one message"
    RESULT = "a tool's result"


PROBES = {
    Feature.SYSTEM: Conversation([SYSTEM, QUESTION]),
    Feature.LATER_SYSTEM: Conversation([QUESTION, Message("assistant", "Yes."), SYSTEM, Message("user", "Why?")]),
    Feature.TOOLS: Conversation([QUESTION], tools=[_tool("zq8z")]),
    Feature.DOCUMENTS: Conversation([QUESTION], arguments={"documents": [{"title": "A title", "text": "zq9z"}]}),
    Feature.CALL: Conversation([QUESTION, ONE_CALL]),
    Feature.SEVERAL_CALLS: Conversation([QUESTION, TWO_CALLS]),
    Feature.RESULT: Conversation([QUESTION, ONE_CALL, RESULT]),
}


@dataclass(frozen=True)
class Dialect:
    template: ChatTemplate
    has_tools: bool
    """Whether it is for conversations with tools. Its probes then have one too, which the template may insist on."""
    content_as_parts: bool = False
    """Templates of models that also see pictures take only a list of parts."""
    arguments_as_text: bool = False
    """A call's arguments as JSON text, for a template that writes them out as they come."""
    thought_as_field: bool = False
    """A thought in an answer's content goes into its own field, for a template that writes thoughts in its own way."""

    def spell(self, message: Message) -> JsonObject:
        """The message as the template takes it."""
        if self.thought_as_field and message.role == "assistant" and (said := Said.of(message)).inline:
            message = replace(message, content=said.text, reasoning=said.reasoning)
        role: str = message.role
        if role == "developer" and not self._knows_developer:
            role = "system"
        content = [{"type": "text", "text": message.content}] if self.content_as_parts else message.content
        spelled: JsonObject = {**message.extras, "role": role, "content": content}
        if message.reasoning:
            spelled.update(dict.fromkeys(REASONING_KEYS, message.reasoning))
        if message.tool_calls:
            spelled["tool_calls"] = [self._spell_call(call) for call in message.tool_calls]
        return spelled

    def render(self, conversation: Conversation) -> str:
        """As a prompt, unless it ends in an answer."""
        return self.template.render(
            [self.spell(message) for message in conversation.messages],
            prompt=conversation.messages[-1].role != "assistant",
            tools=conversation.tools or ([_tool("search")] if self.has_tools else None),
            arguments=conversation.arguments,
        )

    def reads(self, key: str) -> bool:
        """Whether the template looks a message's `key` up."""
        return bool(re.search(rf"""\.{key}\b|["']{key}["']""", self.template.source))

    def lacks(self, feature: Feature) -> bool:
        """False too if the probe is refused: the template is then left to refuse a real conversation in its words."""
        if feature not in self._lacking:
            self._lacking[feature] = self.shows(PROBES[feature]) is False
        return self._lacking[feature]

    def shows(self, probe: Conversation) -> bool | None:
        """Whether all of the probe's words come out. None if the template refuses it."""
        try:
            text = self.render(probe)
        except TemplateRefusalError:
            return None
        words = PROBE_WORD.findall(repr(probe))
        if probe.messages[-1].role == "tool":
            words = [probe.messages[-1].content]  # A template may leave out the call once it has its result.
        is_python = "{'city': 'zq" in text or "'text': 'zq" in text  # It printed an object that it took for text.
        return all(word in text for word in words) and not (is_python and not probe.arguments)

    @functools.cached_property
    def _lacking(self) -> dict[Feature, bool]:
        return {}

    @functools.cached_property
    def _knows_developer(self) -> bool:
        return bool(re.search(r"""["']developer["']""", self.template.source))

    def _spell_call(self, call: ToolCall) -> JsonObject:
        arguments: object = call.arguments
        if self.arguments_as_text:
            arguments = call.arguments_text or json.dumps(call.arguments, ensure_ascii=False, default=str)
        spelled = {"type": "function", "function": {"name": call.name, "arguments": arguments}}
        return {**spelled, "id": call.id} if call.id else spelled


def dialect_of(template: ChatTemplate, has_tools: bool) -> Dialect:
    """The first in which a plain exchange comes out, and a call too if it does in any."""
    dialects = [Dialect(template, has_tools, *choices) for choices in itertools.product((False, True), repeat=2)]
    understood = [dialect for dialect in dialects if dialect.shows(Conversation([QUESTION, ANSWER]))]
    calling = [dialect for dialect in understood if dialect.shows(PROBES[Feature.CALL])]
    dialect = (calling or understood or dialects)[0]
    return replace(dialect, thought_as_field=_wants_thought_as_field(dialect))


def _wants_thought_as_field(dialect: Dialect) -> bool:
    """Whether it has other marks for a thought, or would write an empty one before that in the content."""
    thinking: JsonObject = {"enable_thinking": True}
    answers = replace(ANSWER, content=OPEN + THOUGHT + CLOSE + ANSWER.content), replace(ANSWER, reasoning=THOUGHT)
    try:
        inline, as_field = (dialect.render(Conversation([QUESTION, answer], arguments=thinking)) for answer in answers)
    except TemplateRefusalError:
        return False
    return THOUGHT in as_field and inline.count(CLOSE) > as_field.count(CLOSE)


def features_of(conversation: Conversation) -> dict[Feature, int | None]:
    """Each with the number of the first message that has it, from 1."""
    features: dict[Feature, int | None] = {}
    if conversation.tools:
        features[Feature.TOOLS] = None
    if conversation.arguments.get("documents"):
        features[Feature.DOCUMENTS] = None
    for number, message in enumerate(conversation.messages, 1):
        if message.role in ("system", "developer") and message.content:
            features.setdefault(Feature.SYSTEM if number == 1 else Feature.LATER_SYSTEM, number)
        elif message.role == "tool":
            features.setdefault(Feature.RESULT, number)
        elif message.tool_calls:
            features.setdefault(Feature.CALL, number)
            if len(message.tool_calls) > 1:
                features.setdefault(Feature.SEVERAL_CALLS, number)
    return features
