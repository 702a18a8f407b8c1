"""A conversation as text, and which stretches of it are the assistant's."""

import bisect
import itertools
import os

from launcher.data.sources.examples import Message
from launcher.data.sources.records import BrokenRecord
from launcher.data.tokenizers.base import HuggingFaceTokenizer, Tokenizer
from launcher.errors import first_line

Segment = tuple[str | list[int], bool]
"""A stretch of a record, as text or as ids; and whether it bears loss."""

# For a tokenizer that has no chat template.
PLAIN_LABELS = {"system": "", "user": "Human: ", "tool": "Observation: "}
PLAIN_ANSWER_LABEL = "Assistant:"


def opening_segments(tokenizer: Tokenizer) -> list[Segment]:
    """What starts a record that no template lays out: BOS, if the tokenizer has one."""
    return [] if tokenizer.bos is None else [([tokenizer.bos], False)]


def chat_segments(messages: list[Message], tokenizer: Tokenizer) -> list[Segment] | BrokenRecord:
    """The conversation up to its last answer, of which it must have one. Only the answers bear loss."""
    while messages[-1]["role"] != "assistant":
        messages = messages[:-1]
    if not (isinstance(tokenizer, HuggingFaceTokenizer) and tokenizer.has_chat_template):
        return _plain_segments(messages, tokenizer)
    try:
        return _templated_segments(messages, tokenizer)
    except Exception as error:  # A template is a program, and may raise anything.
        return BrokenRecord(f"the chat template refuses it: {first_line(error)}")


def chat_prompt_ids(question: str, tokenizer: Tokenizer) -> list[int]:
    """The ids of a user's first turn, up to where the answer starts."""
    if isinstance(tokenizer, HuggingFaceTokenizer) and tokenizer.has_chat_template:
        turns = [Message(role="user", content=question)]
        return list(tokenizer.wrapped.apply_chat_template(turns, add_generation_prompt=True, return_dict=False))
    return tokenizer.encode_start(f"{PLAIN_LABELS['user']}{question}\n{PLAIN_ANSWER_LABEL}")


def _plain_segments(messages: list[Message], tokenizer: Tokenizer) -> list[Segment]:
    segments = opening_segments(tokenizer)
    prompt = ""
    for message in messages:
        if message["role"] == "assistant":
            segments += [(prompt + PLAIN_ANSWER_LABEL, False), (message["content"], True), ([tokenizer.eos], True)]
            prompt = "\n"
        else:
            prompt += f"{PLAIN_LABELS[message['role']]}{message['content']}\n"
    return segments


def _templated_segments(messages: list[Message], tokenizer: HuggingFaceTokenizer) -> list[Segment]:
    """The whole conversation is encoded at once, so its ids are those of `apply_chat_template`."""
    text = _render(messages, tokenizer)
    # Places in the text, between which prompts and answers alternate.
    cuts = [0]
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            cuts += _answer_span(messages[: index + 1], text, cuts[-1], tokenizer)
    cuts.append(len(text))

    content: str | list[int] = text
    if tokenizer.fast:
        encoded = tokenizer.fast.backend.encode(text, add_special_tokens=False)
        token_ends = [end for _, end in encoded.offsets]
        content = encoded.ids
        cuts = [0, *(bisect.bisect_right(token_ends, cut) for cut in cuts[1:])]
    return [(content[start:end], number % 2 == 1) for number, (start, end) in enumerate(itertools.pairwise(cuts))]


def _answer_span(turns: list[Message], text: str, earliest: int, tokenizer: HuggingFaceTokenizer) -> tuple[int, int]:
    """Where the last of `turns`, with its end-of-turn mark, stands in the `text` of the whole conversation."""
    *earlier, last = turns
    before = _render(earlier, tokenizer, add_generation_prompt=True) if earlier else ""
    through = _render(turns, tokenizer)
    start = max(earliest, len(os.path.commonprefix([text, before])))
    if earlier and text.startswith(before) and text.startswith(through):
        return start, len(through.rstrip())

    # The template rewrites earlier turns, as those do that drop old reasoning. So look for the answer itself.
    answer = last["content"].rpartition("</think>")[2].strip()
    start = text.index(answer, start)
    end = start + len(answer)
    end_of_turn = through[through.rindex(answer) + len(answer) :].rstrip()
    if text.startswith(end_of_turn, end):
        end += len(end_of_turn)
    return start, end


def _render(turns: list[Message], tokenizer: HuggingFaceTokenizer, add_generation_prompt: bool = False) -> str:
    text = tokenizer.wrapped.apply_chat_template(turns, tokenize=False, add_generation_prompt=add_generation_prompt)
    return str(text)
