"""From a record, in any of the usual shapes, to the text to learn.

To add a shape: write a function that returns its example, or None for a record of another shape, and list it in
`SHAPES`. If a CSV file may have it, add its columns to `USUAL_COLUMNS`. Two more names for a prompt and its answer
need only a row in `PAIRS`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from launcher.config.dataset import DataSource
from launcher.data.sources.columns import Columns, UnusableRecordError, as_flag, as_text, column_key
from launcher.data.sources.conversations import REASONING_KEYS, Conversation, Message, conversation_of, read_messages
from launcher.data.sources.marked import Stretches, TokenIds, has_marks, read_segments, read_token_ids
from launcher.data.sources.records import BrokenRecord, DropReason, RawRecord
from launcher.data.sources.unlearnable import refuse_media, refuse_media_in, refuse_preferences
from launcher.errors import shorten


@dataclass(frozen=True, slots=True)
class PromptAndAnswer:
    """Plain text is an answer with an empty prompt."""

    prompt: str
    answer: str


Example = PromptAndAnswer | Conversation | Stretches | TokenIds

# The columns of a prompt and its answer, in order of preference.
PAIRS = [
    ("input", "output"),
    ("src_txt", "tgt_txt"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("", "text"),
    ("question", "answer"),
    ("question", "response"),
    ("query", "response"),
]
# With src_txt alone, the first of these by the alphabet is its answer.
ANSWER_COLUMNS = {"output", "tgt_txt", "completion", "response"}
LIKELY_PROMPT_COLUMNS = {"input", "src_txt", "prompt", "question", "query", "context"}
# Only a conversation has a place for these.
CHAT_COLUMNS = {"system", "system_prompt", "history", "tools", "functions", "available_tools"}
REASONING_COLUMNS = {*REASONING_KEYS, "cot", "complex_cot", "chain_of_thought", "rationale", "thought"}
CONVERSATION_COLUMNS = ("messages", "conversations")
WEIGHT_COLUMNS = ("weight", "loss_weight", "sample_weight")
USUAL_COLUMNS = [*(name for pair in PAIRS for name in pair), "instruction", *CONVERSATION_COLUMNS, "input_ids"]
# By the keys of `columns` in a dataset_info.json.
ALPACA_COLUMNS = {"prompt": "instruction", "query": "input", "response": "output", "history": "history"}


def to_example(record: RawRecord, source: DataSource) -> Example | BrokenRecord | DropReason:
    """The record as the first of `SHAPES` that fits it."""
    if isinstance(record, str):
        record = {"text": record}
    if not isinstance(record, dict):
        return BrokenRecord(f"{shorten(record, 40)} is not an object")
    try:
        example = _example_of(Columns(record), source)
    except UnusableRecordError as problem:
        return BrokenRecord(str(problem))
    return example if isinstance(example, DropReason) or _has_answer(example) else DropReason.NOTHING_TO_LEARN


def content_columns(source: DataSource) -> set[str]:
    """The keys of the columns that may hold the source's text, by which a CSV file's header is found."""
    named = [source.options.src_txt, source.options.tgt_txt, *source.layout.get("columns", {}).values()]
    return {column_key(name) for name in (named if any(named) else USUAL_COLUMNS) if name}


def _example_of(record: Columns, source: DataSource) -> Example | DropReason:
    # Whoever names the columns has said what to learn, so the others are not asked.
    if source.options.src_txt or source.options.tgt_txt:
        return _named_columns(record, source)
    if len(record.content) > 1:
        refuse_preferences(record)
    example = next(filter(None, (shape(record, source) for shape in SHAPES)), None)
    if example is None:
        raise record.lacks("text, output, messages or conversations")
    if isinstance(example, PromptAndAnswer) and not example.prompt:
        if len(record.content) > 1:
            refuse_media_in(example.answer, record)
        return example
    refuse_media(record)
    return example if _has_weight(record) else DropReason.NO_WEIGHT


def _has_weight(record: Columns) -> bool:
    for column in filter(record.is_filled, WEIGHT_COLUMNS):
        weight = as_flag(record.get(column))
        if weight is None:
            raise UnusableRecordError(
                f"{column} is {shorten(record.get(column), 40)}, but a record's weight can only be 0 or 1; "
                "if it is no weight for training, name the columns to learn with --src_txt and --tgt_txt"
            )
        if not weight:
            return False
    return True


def _named_columns(record: Columns, source: DataSource) -> Example:
    """The columns that src_txt and tgt_txt name."""
    prompt, answer = source.options.src_txt, source.options.tgt_txt
    if not answer:
        usual_answers = (ANSWER_COLUMNS & record.names.keys()) - {prompt}
        prompt, answer = (prompt, min(usual_answers)) if usual_answers else ("", prompt)
    for name in filter(None, (prompt, answer)):
        record.require(name)
    example = _pair(record, prompt, answer)
    if isinstance(example, PromptAndAnswer):
        refuse_media_in(example.prompt + example.answer, record)
    else:
        refuse_media(record)
    return example


def _pair(record: Columns, prompt: str, answer: str) -> PromptAndAnswer | Conversation:
    """Either column may hold messages in place of text, as in TRL's records. Those of the prompt are context."""
    if not (record.holds_messages(answer) or record.holds_messages(prompt)):
        return PromptAndAnswer(record.text(prompt), record.text(answer))
    if record.holds_messages(answer):
        answers = read_messages(record, answer, {})
    else:
        answers = [Message("assistant", record.text(answer))]
    if record.holds_messages(prompt):
        context = read_messages(record, prompt, {})
    else:
        context = [Message("user", record.text(prompt))] if record.is_filled(prompt) else []
    # Some datasets repeat the prompt at the start of the answer's column.
    spoken = [message for message in answers if message.role not in ("system", "developer")]
    if context and context in (answers[: len(context)], spoken[: len(context)]):
        context = answers[: answers.index(context[0]) + len(context)]
        answers = answers[len(context) :]
    if context and answers and context[-1].role == answers[0].role == "assistant":
        raise UnusableRecordError(
            f"{prompt} ends in the start of an answer, which {answer} continues; make them one message in {answer}"
        )
    return conversation_of(record, [replace(message, is_context=True) for message in context] + answers, {})


def _token_ids_with_marks(record: Columns, source: DataSource) -> Example | None:
    """Before the shapes of text, since a text that was kept beside the ids does not say what bears loss."""
    return read_token_ids(record) if record.is_filled("input_ids") and has_marks(record) else None


def _conversation(record: Columns, source: DataSource) -> Example | None:
    """OpenAI's `messages`, or ShareGPT's `conversations`."""
    columns = source.layout.get("columns", {})
    filled = next(filter(record.is_filled, CONVERSATION_COLUMNS), None)
    if not (filled or source.layout.get("formatting") == "sharegpt"):
        return None
    column = columns.get("messages") or filled or "conversations"
    record.require(column)
    messages = read_messages(record, column, source.layout.get("tags", {}))
    if not any(message.reasoning or "</think>" in message.content for message in messages):
        _refuse_unused(record, REASONING_COLUMNS, column)
    if messages and messages[-1].role != "assistant":
        for name in filter(record.is_filled, sorted({*ANSWER_COLUMNS, "answer"})):
            raise UnusableRecordError(
                f"{name} would be left out; if it is the answer to {column}, pass --src_txt {column} --tgt_txt {name}"
            )
    return conversation_of(record, messages, columns)


def _alpaca(record: Columns, source: DataSource) -> Example | None:
    """`instruction`, `input` and `output`, perhaps with `system` and `history`; or a dataset_info.json's columns."""
    columns = source.layout.get("columns") or ALPACA_COLUMNS
    if not source.layout:
        if record.get("instruction") is None:
            return None
        if record.get("output") is None and record.is_filled("response"):
            columns = columns | {"response": "response"}
        _refuse_unused(record, {"context", *REASONING_COLUMNS}, columns["response"])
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
    messages = []
    for asked, answered in turns:
        messages += [Message("user", as_text(asked, "history")), Message("assistant", as_text(answered, "history"))]
    return conversation_of(record, messages, columns)


def _usual_pair(record: Columns, source: DataSource) -> Example | None:
    """One of `PAIRS`."""
    present = [(prompt, answer) for prompt, answer in PAIRS if answer in record.names]
    # FM9G's records may lack their `output`; such a one is empty rather than broken.
    if not present and record.content.keys() != {"input"}:
        return None
    # A table of mixed records gives each of them every column, so what is filled in decides.
    filled = [(prompt, answer) for prompt, answer in present if record.is_filled(answer)]
    if not filled:
        return None if record.is_filled("segments") or record.is_filled("input_ids") else PromptAndAnswer("", "")
    prompt, answer = filled[0]
    if answer == "response":
        prompt = next(filter(record.is_filled, (one for one, other in filled if other == answer)), prompt)
    if len(record.content) == 1:
        return _pair(record, prompt, answer)

    example = _pair(record, prompt, answer)
    if not record.is_filled(prompt):
        _refuse_unused(record, LIKELY_PROMPT_COLUMNS, answer)
    elif prompt in ("question", "query"):
        _refuse_unused(record, (LIKELY_PROMPT_COLUMNS | {"choices", "options", "passage"}) - {prompt}, answer)
    elif prompt == "prompt" and record.get("input") != record.get(prompt):
        _refuse_unused(record, {"input"}, answer)
    if prompt:
        has_no_place = CHAT_COLUMNS if isinstance(example, PromptAndAnswer) else set()
        _refuse_unused(record, {*has_no_place, *REASONING_COLUMNS}, answer)
    return example


def _segments(record: Columns, source: DataSource) -> Example | None:
    return read_segments(record) if record.is_filled("segments") else None


def _token_ids(record: Columns, source: DataSource) -> Example | None:
    return read_token_ids(record) if record.is_filled("input_ids") else None


# Tried in this order.
SHAPES: list[Callable[[Columns, DataSource], Example | None]] = [
    _token_ids_with_marks,
    _conversation,
    _alpaca,
    _usual_pair,
    _segments,
    _token_ids,
]


def _has_answer(example: Example) -> bool:
    if isinstance(example, PromptAndAnswer):
        return bool(example.answer)
    if isinstance(example, Conversation):
        return any(message.is_trained for message in example.messages)
    if isinstance(example, Stretches):
        return any(text and bears_loss for text, bears_loss in example.stretches)
    return any(example.bears_loss)


def _refuse_unused(record: Columns, columns: set[str], answer: str) -> None:
    """Training on answers without their questions or their reasoning would look fine, and be useless."""
    for name in filter(record.is_filled, sorted(columns & record.names.keys())):
        raise UnusableRecordError(
            f"{name} would be left out; write the record as `messages`, "
            f"or accept that with --tgt_txt {answer}, with or without a --src_txt"
        )
