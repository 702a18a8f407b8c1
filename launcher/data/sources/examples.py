"""From a record, in any of the usual shapes, to the text to learn.

To add a shape: write a function that returns its example, or None for a record of another shape, and list it in
`SHAPES`. If a CSV file may have it, add its columns to `USUAL_COLUMNS`. Two more names for a prompt and its answer
need only a row in `PAIRS`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypedDict

from launcher.config.dataset import DataSource
from launcher.data.sources.columns import Columns, UnusableRecordError, as_text, column_key
from launcher.data.sources.records import BrokenRecord, DropReason, RawRecord
from launcher.errors import shorten

Role = Literal["system", "user", "assistant", "tool"]


class Message(TypedDict):
    """A turn of a conversation, as a chat template takes it."""

    role: Role
    content: str


@dataclass(frozen=True, slots=True)
class PromptAndAnswer:
    """Plain text is an answer with an empty prompt."""

    prompt: str
    answer: str


Example = PromptAndAnswer | list[Message]

# The columns of a prompt and its answer, in order of preference.
PAIRS = [
    ("input", "output"),
    ("src_txt", "tgt_txt"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("", "text"),
]
ANSWER_COLUMNS = {answer for prompt, answer in PAIRS if prompt}
LIKELY_PROMPT_COLUMNS = {"input", "src_txt", "prompt", "question", "query", "context"}
USUAL_COLUMNS = [*(name for pair in PAIRS for name in pair), "instruction", "messages", "conversations"]
# By the keys of `columns` in a dataset_info.json.
ALPACA_COLUMNS = {
    "prompt": "instruction",
    "query": "input",
    "response": "output",
    "system": "system",
    "history": "history",
}
ROLES: dict[str, Role] = {
    "human": "user",
    "gpt": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "system": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
}
# By the keys of `tags` in a dataset_info.json.
ROLE_TAGS: dict[str, Role] = {
    "user_tag": "user",
    "assistant_tag": "assistant",
    "function_tag": "assistant",
    "observation_tag": "tool",
    "system_tag": "system",
}


def to_example(record: RawRecord, source: DataSource) -> Example | BrokenRecord | DropReason:
    """The record as the first of `SHAPES` that fits it."""
    if isinstance(record, str):
        record = {"text": record}
    if not isinstance(record, dict):
        return BrokenRecord(f"{shorten(record, 40)} is not an object")
    columns = Columns(record)
    try:
        for shape in SHAPES:
            example = shape(columns, source)
            if example is not None:
                return example if _has_answer(example) else DropReason.NOTHING_TO_LEARN
        raise columns.lacks("text, output, messages or conversations")
    except UnusableRecordError as problem:
        return BrokenRecord(str(problem))


def content_columns(source: DataSource) -> set[str]:
    """The keys of the columns that may hold the source's text, by which a CSV file's header is found."""
    named = [source.options.src_txt, source.options.tgt_txt, *source.layout.get("columns", {}).values()]
    return {column_key(name) for name in (named if any(named) else USUAL_COLUMNS) if name}


def _named_columns(record: Columns, source: DataSource) -> Example | None:
    """The columns that src_txt and tgt_txt name."""
    prompt, answer = source.options.src_txt, source.options.tgt_txt
    if prompt and answer:
        return PromptAndAnswer(record.required_text(prompt), record.required_text(answer))
    if answer:
        return PromptAndAnswer("", record.required_text(answer))
    if not prompt:
        return None
    usual_answers = (ANSWER_COLUMNS & record.names.keys()) - {prompt}
    if usual_answers:
        return PromptAndAnswer(record.required_text(prompt), record.text(min(usual_answers)))
    return PromptAndAnswer("", record.required_text(prompt))


def _conversation(record: Columns, source: DataSource) -> Example | None:
    """OpenAI's `messages`, or ShareGPT's `conversations`."""
    if not (source.layout.get("formatting") == "sharegpt" or record.get("messages") or record.get("conversations")):
        return None
    columns = source.layout.get("columns", {})
    tags = source.layout.get("tags", {})
    column = columns.get("messages") or ("messages" if record.get("messages") else "conversations")
    if column not in record.names:
        raise record.lacks(repr(column))
    roles = ROLES | {tags[tag]: role for tag, role in ROLE_TAGS.items() if tag in tags}
    messages = []
    for item in record.items(column):
        if not isinstance(item, dict):
            raise UnusableRecordError(f"{column} holds {shorten(item, 40)}, not a message")
        messages.append(_message(Columns(item), roles, tags))
    if messages and messages[0]["role"] == "system":
        return messages
    return _system_message(record, columns.get("system") or "system") + messages


def _alpaca(record: Columns, source: DataSource) -> Example | None:
    """`instruction`, `input` and `output`, perhaps with `system` and `history`; or a dataset_info.json's columns."""
    if not source.layout:
        if record.get("instruction") is None:
            return None
        _refuse_unused(record, {"context"}, answer="output")
    columns = source.layout.get("columns") or ALPACA_COLUMNS
    instruction = record.required_text(columns.get("prompt") or "instruction")
    query = record.text(columns.get("query") or "")
    question = "\n".join(text for text in (instruction, query) if text)
    if not columns.get("response"):  # As a pretraining entry of dataset_info.json has it.
        return PromptAndAnswer("", question)
    turns = []
    for turn in record.items(columns.get("history") or ""):
        if not isinstance(turn, list) or len(turn) != 2:
            raise UnusableRecordError("history is not a list of pairs")
        turns.append(turn)
    turns.append([question, record.required_text(columns["response"])])
    messages = _system_message(record, columns.get("system") or "")
    for asked, answered in turns:
        messages.append({"role": "user", "content": as_text(asked, "history")})
        messages.append({"role": "assistant", "content": as_text(answered, "history")})
    return messages


def _usual_pair(record: Columns, source: DataSource) -> Example | None:
    """One of `PAIRS`."""
    present = [(prompt, answer) for prompt, answer in PAIRS if answer in record.names]
    # FM9G's records may lack their `output`; such a one is empty rather than broken.
    if not present and record.content.keys() != {"input"}:
        return None
    # A table of mixed records gives each of them every column, so the answer that is filled in decides.
    filled = [(prompt, answer) for prompt, answer in present if record.get(answer) not in (None, "")]
    prompt, answer = filled[0] if filled else PAIRS[0]
    has_prompt = prompt and record.get(prompt)
    if record.get(answer) and not has_prompt:
        _refuse_unused(record, LIKELY_PROMPT_COLUMNS, answer)
    return PromptAndAnswer(record.text(prompt) if prompt else "", record.text(answer))


# Tried in this order.
SHAPES: list[Callable[[Columns, DataSource], Example | None]] = [
    _named_columns,
    _conversation,
    _alpaca,
    _usual_pair,
]


def _has_answer(example: Example) -> bool:
    if isinstance(example, PromptAndAnswer):
        return bool(example.answer)
    return any(message["content"] for message in example if message["role"] == "assistant")


def _refuse_unused(record: Columns, likely_prompts: set[str], answer: str) -> None:
    """Training on answers without their questions would look fine, and be useless."""
    for name in sorted(likely_prompts & record.names.keys()):
        if record.get(name):
            raise UnusableRecordError(f"{name} would be left out; pass --tgt_txt {answer}, with or without a --src_txt")


def _system_message(record: Columns, column: str) -> list[Message]:
    text = record.text(column) if column else ""
    return [{"role": "system", "content": text}] if text else []


def _message(turn: Columns, roles: dict[str, Role], tags: dict[str, str]) -> Message:
    speaker = str(turn.get(tags.get("role_tag", "role")) or turn.get("from"))
    role = roles.get(speaker) or roles.get(speaker.lower())
    if role is None:
        raise UnusableRecordError(f"unknown role {shorten(speaker, 40)}; known: {', '.join(roles)}")
    if turn.get("tool_calls"):
        raise UnusableRecordError("tool_calls are not supported; write the call as the message's content")
    return {"role": role, "content": turn.text(tags.get("content_tag", "content")) or turn.text("value")}
