"""From a record, in any of the usual shapes, to the text to learn."""

import functools
import json
from dataclasses import dataclass
from typing import Any

from launcher.config.dataset import DataSource
from launcher.data.sources.parts import Broken
from launcher.errors import shorten

# (prompt, answer), in order of preference.
PAIRS = [
    ("input", "output"),
    ("src_txt", "tgt_txt"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("", "text"),
]
ANSWERS = {answer for prompt, answer in PAIRS if prompt}
PROMPTS = {"input", "src_txt", "prompt", "question", "query", "context"}
ALPACA = {
    "prompt": "instruction",
    "query": "input",
    "response": "output",
    "system": "system",
    "history": "history",
}
ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"} | {
    role: role for role in ("system", "user", "assistant", "tool")
}
TAGS = {"user_tag": "user", "assistant_tag": "assistant", "function_tag": "assistant"} | {
    "observation_tag": "tool",
    "system_tag": "system",
}

Message = dict[str, str]


@dataclass(frozen=True, slots=True)
class Pair:
    prompt: str
    answer: str


@dataclass(frozen=True)
class Dropped:
    """A record that is sound, but holds nothing to learn."""

    reason: str


Example = Pair | list[Message]


class _Unusable(Exception):
    pass


def column_key(name: object) -> str:
    return str(name).strip().lower().replace(" ", "_").replace("-", "_")


def content_columns(source: DataSource) -> set[str]:
    named = [source.options.src_txt, source.options.tgt_txt, *source.layout.get("columns", {}).values()]
    usual = [*(name for pair in PAIRS for name in pair), "instruction", "messages", "conversations"]
    return {column_key(name) for name in (named if any(named) else usual) if name}


def to_example(record: Any, source: DataSource) -> Example | Broken | Dropped:
    if isinstance(record, str):
        record = {"text": record}
    if not isinstance(record, dict):
        return Broken(f"{shorten(record, 40)} is not an object")
    try:
        example = _Record(record).example(source)
    except _Unusable as problem:
        return Broken(str(problem))
    answers = (
        [example.answer] if isinstance(example, Pair) else [m["content"] for m in example if m["role"] == "assistant"]
    )
    return example if any(answers) else Dropped("no text to learn")


@functools.lru_cache(256)
def _spellings(names: tuple[str, ...]) -> dict[str, str]:
    return {column_key(name): name for name in names} | {name: name for name in names}


def _text(value: Any, column: str) -> str:
    if isinstance(value, str):
        if not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError:
                raise _Unusable(f"{column} is not valid text: a broken character, or another --data_encoding") from None
        return value
    if isinstance(value, list) and all(isinstance(part, dict) and "text" in part for part in value):
        return "".join(_text(part["text"], column) for part in value)
    if value is None or isinstance(value, int | float):
        return "" if value is None else json.dumps(value)
    raise _Unusable(f"{column} holds {shorten(value, 40)}, not text")


class _Record:
    def __init__(self, content: dict[str, Any]) -> None:
        self.content, self.names = content, _spellings(tuple(content))

    def example(self, source: DataSource) -> Example:
        if (
            source.options.src_txt
            and not source.options.tgt_txt
            and (answers := ANSWERS & self.names.keys() - {source.options.src_txt})
        ):
            return Pair(self.required(source.options.src_txt), self.text(min(answers)))
        if source.options.src_txt or source.options.tgt_txt:
            texts = [self.required(name) for name in (source.options.src_txt, source.options.tgt_txt) if name]
            return Pair(*texts) if len(texts) == 2 else Pair("", texts[0])
        if source.layout.get("formatting") == "sharegpt" or self.get("messages") or self.get("conversations"):
            return self.conversation(source.layout.get("columns", {}), source.layout.get("tags", {}))
        if source.layout or self.get("instruction") is not None:
            self.refuse_unused(set() if source.layout else {"context"}, "output")
            return self.alpaca(source.layout.get("columns") or ALPACA)
        present = [(prompt, answer) for prompt, answer in PAIRS if answer in self.names]
        if not present and self.content.keys() != {"input"}:
            raise self.lacks("text, output, messages or conversations")
        # A table of mixed records gives each of them every column.
        prompt, answer = next((pair for pair in present if self.get(pair[1]) not in (None, "")), PAIRS[0])
        if self.get(answer) and not (prompt and self.get(prompt)):
            self.refuse_unused(PROMPTS, answer)
        return Pair(self.text(prompt) if prompt else "", self.text(answer))

    def refuse_unused(self, likely_prompts: set[str], answer: str) -> None:
        """Training on answers without their questions would look fine, and be useless."""
        if unused := [name for name in sorted(likely_prompts & self.names.keys()) if self.get(name)]:
            raise _Unusable(f"{unused[0]} would be left out; pass --tgt_txt {answer}, with or without a --src_txt")

    def get(self, name: str) -> Any:
        return self.content.get(self.names.get(name) or self.names.get(column_key(name), ""))

    def text(self, name: str) -> str:
        return _text(self.get(name), name)

    def required(self, name: str) -> str:
        if name not in self.names and column_key(name) not in self.names:
            raise self.lacks(repr(name))
        return self.text(name)

    def lacks(self, wanted: str) -> _Unusable:
        columns = shorten(list(self.content), 300)
        return _Unusable(f"no column {wanted}; the columns are {columns}. Name yours with --src_txt and --tgt_txt")

    def items(self, name: str) -> list[Any]:
        value = self.get(name) or []
        try:
            value = json.loads(value) if isinstance(value, str) else value  # A CSV cell.
        except ValueError:
            value = None
        if not isinstance(value, list):
            raise _Unusable(f"{name} is not a list")
        return value

    def opening(self, system_column: str) -> list[Message]:
        system = self.text(system_column) if system_column else ""
        return [{"role": "system", "content": system}] if system else []

    def alpaca(self, columns: dict[str, str]) -> Example:
        asked = [self.required(columns.get("prompt") or "instruction"), self.text(columns.get("query") or "")]
        question = "\n".join(filter(None, asked))
        if not columns.get("response"):  # As a pretraining entry of dataset_info.json has it.
            return Pair("", question)
        history = self.items(columns.get("history") or "")
        if not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
            raise _Unusable("history is not a list of pairs")
        turns = [*(text for turn in history for text in turn), question, self.required(columns["response"])]
        return self.opening(columns.get("system") or "") + [
            {"role": "assistant" if at % 2 else "user", "content": _text(text, "history")}
            for at, text in enumerate(turns)
        ]

    def conversation(self, columns: dict[str, str], tags: dict[str, str]) -> Example:
        column = columns.get("messages") or ("messages" if self.get("messages") else "conversations")
        if column not in self.names:
            raise self.lacks(repr(column))
        roles = ROLES | {tags[tag]: role for tag, role in TAGS.items() if tag in tags}
        messages = []
        for item in self.items(column):
            if not isinstance(item, dict):
                raise _Unusable(f"{column} holds {shorten(item, 40)}, not a message")
            turn = _Record(item)
            role = str(turn.get(tags.get("role_tag", "role")) or turn.get("from"))
            if role not in roles and role.lower() not in roles:
                raise _Unusable(f"unknown role {shorten(role, 40)}; known: {', '.join(roles)}")
            if turn.get("tool_calls"):
                raise _Unusable("tool_calls are not supported; write the call as the message's content")
            content = turn.text(tags.get("content_tag", "content")) or turn.text("value")
            messages.append({"role": roles.get(role) or roles[role.lower()], "content": content})
        if not messages or messages[0]["role"] != "system":
            messages = self.opening(columns.get("system") or "system") + messages
        return messages
