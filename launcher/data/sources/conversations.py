"""The messages of a conversation, as OpenAI, TRL, LLaMA-Factory and axolotl write them, read into one form."""

import itertools
import json
from dataclasses import dataclass, field, replace
from typing import Literal

from launcher.data.sources.columns import Columns, UnusableRecordError, as_flag, as_text, from_json, without_nulls
from launcher.data.sources.unlearnable import refuse_media
from launcher.errors import shorten
from launcher.storage import JsonObject

Role = Literal["system", "developer", "user", "assistant", "tool"]


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: JsonObject
    id: str = ""
    arguments_text: str = ""
    """The JSON as the record had it, if it had the arguments as text."""


@dataclass(frozen=True, slots=True)
class Message:
    role: Role
    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    is_context: bool = False
    """For an answer that is read, but not learned."""
    extras: JsonObject = field(default_factory=dict)
    """Keys that only a template may know, such as `name` and `tool_call_id`."""

    @property
    def is_trained(self) -> bool:
        says_something = bool(self.content or self.reasoning or self.tool_calls or self.extras.get("function_calls"))
        return self.role == "assistant" and says_something and not self.is_context


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: list[Message]
    tools: list[JsonObject] | None = None
    arguments: JsonObject = field(default_factory=dict)
    """For the template, such as `enable_thinking`."""


ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "tool_call": "assistant",
    "tool": "tool",
    "observation": "tool",
    "function": "tool",
    "function_response": "tool",
    "tool_response": "tool",
    "ipython": "tool",
    "environment": "tool",
}
# By the keys of `tags` in a dataset_info.json.
ROLE_TAGS: dict[str, Role] = {
    "user_tag": "user",
    "assistant_tag": "assistant",
    "function_tag": "assistant",
    "observation_tag": "tool",
    "system_tag": "system",
}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# Each says whether a message bears loss: OpenAI's, ms-swift's, LLaMA-Factory's and axolotl's.
WEIGHT_KEYS: tuple[str, ...] = ("weight", "loss", "loss_scale", "loss_weight", "loss_mask", "step_loss_mask")
WEIGHT_KEYS += ("train", "training", "trainable")
# torchtune's, which says the opposite.
MASKED_KEY = "masked"
# Some templates read these. Under any other, what they hold would be lost.
TEMPLATE_KEYS = ("functions", "function_calls", "tools", "tool_plan", "tool_responses", "reasoning_details", "thought")
# axolotl's, which put loss on stretches within a message.
PARTIAL_WEIGHT_KEYS = ("train_detail", "training_detail")
PLAIN_KEYS = {"role", "content", "from", "value"}
KNOWN_KEYS = {
    *PLAIN_KEYS,
    *REASONING_KEYS,
    *WEIGHT_KEYS,
    *PARTIAL_WEIGHT_KEYS,
    MASKED_KEY,
    "tool_calls",
    "function_call",
}
# These are fmlaunch's to give.
RESERVED_ARGUMENTS = {"messages", "conversations", "tools", "chat_template", "add_generation_prompt"}
RESERVED_ARGUMENTS |= {"continue_final_message", "return_assistant_tokens_mask"}


def read_messages(record: Columns, column: str, tags: dict[str, str]) -> list[Message]:
    """`tags` are those of a dataset_info.json."""
    roles = ROLES | {tags[tag]: role for tag, role in ROLE_TAGS.items() if tag in tags}
    calling = {"function_call", "tool_call", tags.get("function_tag")}
    messages: list[Message] = []
    for number, item in enumerate(record.items(column), 1):
        content = from_json(item)
        if not isinstance(content, dict):
            raise UnusableRecordError(f"{column} holds {shorten(item, 40)}, not a message")
        turn = Columns(content)
        speaker = str(turn.get(tags.get("role_tag", "role")) or turn.get("from"))
        role = roles.get(speaker) or roles.get(speaker.lower())
        if role is None:
            raise UnusableRecordError(f"unknown role {shorten(speaker, 40)}; known: {', '.join(roles)}")
        try:
            message = _message(turn, role, tags)
        except UnusableRecordError as problem:
            raise UnusableRecordError(f"message {number}: {problem}") from None
        if speaker in calling:
            _append_calls(messages, message)
        else:
            messages.append(message)
    return messages


def conversation_of(record: Columns, messages: list[Message], columns: dict[str, str]) -> Conversation:
    """`messages`, with what the record's other columns add. `columns` are those of a dataset_info.json."""
    messages = _with_system_text(record, messages, columns.get("system") or "system")
    tools = _tools(record, columns.get("tools") or "tools")
    if tools:
        messages = [_without_foreign_nulls(message, tools) if message.tool_calls else message for message in messages]
    return Conversation(messages, tools, _template_arguments(record))


def _with_system_text(record: Columns, messages: list[Message], column: str) -> list[Message]:
    """Of two that differ, other trainers take one or the other, so the record does not say which is meant."""
    source = f"the {messages[0].role} message" if messages else ""
    for name in (column, "system_prompt"):
        text = record.text(name)
        if not text:
            continue
        opening = list(itertools.takewhile(lambda message: message.role in ("system", "developer"), messages))
        said = {message.content.strip() for message in opening} - {""}
        if not said:
            first = replace(opening[0], content=text) if opening else Message("system", text)
            messages, source = [first, *messages[bool(opening) :]], name
        elif text.strip() and text.strip() not in said:
            raise UnusableRecordError(
                f"{name} differs from {source}, and would be left out; remove one of them, or join their texts in one"
            )
    return messages


def _message(turn: Columns, role: Role, tags: dict[str, str]) -> Message:
    content_key = tags.get("content_tag", "content")
    said = turn.get(content_key)
    if said in (None, ""):
        said = turn.get("value")
    if isinstance(said, str) and turn.content.keys() <= PLAIN_KEYS:
        return Message(role, as_text(said, content_key))

    refuse_media(turn)
    content, reasoning = _text_and_reasoning(said, role)
    reasoning = reasoning or next(filter(None, map(turn.text, REASONING_KEYS)), "")
    listed = turn.items("tool_calls") or ([turn.get("function_call")] if turn.is_filled("function_call") else [])
    if role != "assistant" and (reasoning or listed):
        raise UnusableRecordError(f"only an assistant's message can have {'tool_calls' if listed else 'reasoning'}")
    if role == "assistant":
        content = content or turn.text("refusal")  # OpenAI's key for an answer that declines.
    own_keys = KNOWN_KEYS | {content_key, tags.get("role_tag")}
    return Message(
        role,
        content,
        reasoning,
        tool_calls=tuple(map(_tool_call, listed)),
        is_context=_is_marked_as_context(turn, role),
        extras={key: value for key, value in turn.content.items() if key not in own_keys and value is not None},
    )


def _text_and_reasoning(said: object, role: Role) -> tuple[str, str]:
    """Of a message's content, which may be a list of parts."""
    is_parts = isinstance(said, list) and all(isinstance(part, str) or _is_part(part) for part in said)
    if role == "tool" and isinstance(said, dict | list) and not (is_parts and said and _is_part(next(iter(said)))):
        return json.dumps(said, ensure_ascii=False, default=str), ""
    if not isinstance(said, list) or not is_parts:
        return as_text(said, "content"), ""
    text = reasoning = ""
    for part in said:
        fields = Columns(part if isinstance(part, dict) else {"text": part})
        kind = fields.get("type") or "text"
        if any(as_flag(fields.get(key)) is False for key in WEIGHT_KEYS):
            raise UnusableRecordError("a part of its content has a weight; only whole messages can be left out")
        if kind in ("text", "input_text", "output_text"):
            text += fields.text("text") or fields.text("value")
        elif kind in ("thinking", "reasoning"):
            reasoning += fields.text(str(kind)) or fields.text("text") or fields.text("value")
        else:
            raise UnusableRecordError(f"its content has a part of the type {shorten(kind, 40)}; only text is trained")
    return text, reasoning


def _is_part(value: object) -> bool:
    return isinstance(value, dict) and ("type" in value or "text" in value)


def _is_marked_as_context(turn: Columns, role: Role) -> bool:
    for key in PARTIAL_WEIGHT_KEYS:
        if turn.is_filled(key):
            raise UnusableRecordError(f"{key} marks a part of a message; only whole messages can be left out")
    if role == "assistant" and turn.is_filled("mask"):
        raise UnusableRecordError("mask may mean loss or no loss; write weight, with 0 for an answer without loss")
    is_context = False
    for key in filter(turn.is_filled, (*WEIGHT_KEYS, MASKED_KEY)):
        flag = as_flag(turn.get(key))
        if flag is None:
            raise UnusableRecordError(f"{key} is {shorten(turn.get(key), 40)}; it can be 0 or 1")
        bears_loss = flag != (key == MASKED_KEY)
        if bears_loss and role != "assistant":
            raise UnusableRecordError(f"{key} asks for loss on the {role}'s message; remove it, or pass --stage pt")
        is_context |= not bears_loss
    return is_context and role == "assistant"


def _tool_call(listed: object) -> ToolCall:
    """OpenAI's `{"function": {"name": ..., "arguments": ...}}`, or its inner object alone."""
    call = from_json(listed)
    function = call.get("function") or call if isinstance(call, dict) else None
    if not (isinstance(call, dict) and isinstance(function, dict) and function.get("name")):
        raise UnusableRecordError(f"the tool call {shorten(listed, 60)} names no function")
    given = function.get("arguments", function.get("parameters"))
    arguments = {} if given in (None, "") else from_json(given)
    if not isinstance(arguments, dict):
        raise UnusableRecordError(f"a tool call's arguments are {shorten(given, 60)}, not a JSON object")
    return ToolCall(
        name=as_text(function["name"], "a tool call's name"),
        arguments=arguments,
        id=as_text(call.get("id"), "a tool call's id"),
        arguments_text=given if isinstance(given, str) else "",
    )


def _append_calls(messages: list[Message], message: Message) -> None:
    """ShareGPT gives calls a turn of their own, as JSON after any thought. Text that is no such JSON stays text."""
    thought, closing, rest = message.content.rpartition("</think>")
    listed = from_json(rest.strip().removeprefix("<tool_call>").removesuffix("</tool_call>"))
    calls = listed if isinstance(listed, list) else [listed]
    if not (calls and all(isinstance(call, dict) and (call.get("name") or call.get("function")) for call in calls)):
        messages.append(message)
        return
    message = replace(message, content=thought + closing, tool_calls=tuple(map(_tool_call, calls)))
    before = messages[-1] if messages else None
    says_only_calls = not (message.content or message.reasoning)
    if before and before.role == "assistant" and says_only_calls and before.is_context == message.is_context:
        messages[-1] = replace(before, tool_calls=before.tool_calls + message.tool_calls)
    else:
        messages.append(message)


def _tools(record: Columns, column: str) -> list[JsonObject] | None:
    column = next(filter(record.is_filled, (column, "functions", "available_tools")), column)
    tools = []
    for listed in record.items(column):
        tool = from_json(listed)
        if not isinstance(tool, dict):
            raise UnusableRecordError(f"{column} holds {shorten(listed, 40)}, not a tool's JSON schema")
        # Templates take OpenAI's form. ShareGPT and the older `functions` list only what is inside it.
        tool = without_nulls(tool, kept=("default", "const"))
        is_bare = "function" not in tool and "name" in tool
        tools.append({"type": "function", "function": tool} if is_bare else tool)
    return tools or None


def _without_foreign_nulls(message: Message, tools: list[JsonObject]) -> Message:
    """Data that has been through a table gives each call the arguments of all others, as nulls."""
    calls = []
    for call in message.tool_calls:
        declared = _parameters_of(call.name, tools)
        if declared is not None and not call.arguments_text:
            own = {key: value for key, value in call.arguments.items() if value is not None or key in declared}
            call = replace(call, arguments=own)
        calls.append(call)
    return replace(message, tool_calls=tuple(calls))


def _parameters_of(name: str, tools: list[JsonObject]) -> JsonObject | None:
    for tool in tools:
        match tool:
            case {"function": {"name": known, "parameters": {"properties": dict(properties)}}} if known == name:
                return properties
    return None


def _template_arguments(record: Columns) -> JsonObject:
    given = from_json(record.get("chat_template_kwargs")) if record.is_filled("chat_template_kwargs") else {}
    if not isinstance(given, dict):
        raise UnusableRecordError("chat_template_kwargs is not a JSON object")
    arguments = {key: value for key, value in given.items() if value is not None}
    for key in sorted(RESERVED_ARGUMENTS & arguments.keys()):
        raise UnusableRecordError(f"chat_template_kwargs cannot set {key}")
    documents = record.get("documents")
    if documents and isinstance(documents, list) and all(isinstance(document, dict) for document in documents):
        arguments.setdefault("documents", documents)
    return arguments
