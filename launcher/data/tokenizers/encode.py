"""Examples to tokens. The top bit of a token marks it as one that is read but not predicted."""

import bisect
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from launcher.data.sources.examples import Example, Message, Pair
from launcher.data.sources.parts import Broken
from launcher.data.tokenizers.base import HuggingFaceTokenizer, Tokenizer
from launcher.errors import first_line

NO_LOSS = np.uint32(2**31)
Tokens = NDArray[np.uint32]
Segment = tuple[Any, bool]
"""Text, or ids; and whether they bear loss."""
PLAIN_LABELS = {"system": "", "user": "Human: ", "tool": "Observation: "}


def to_segments(example: Example, tokenizer: Tokenizer) -> list[Segment] | Broken:
    opening: list[Segment] = [] if tokenizer.bos is None else [([tokenizer.bos], False)]
    if isinstance(example, Pair):
        prompt = [(example.prompt, False)] if example.prompt else []
        return [*opening, *prompt, (example.answer, True), ([tokenizer.eos], True)]
    while example[-1]["role"] != "assistant":
        example = example[:-1]
    if not (isinstance(tokenizer, HuggingFaceTokenizer) and tokenizer.has_chat_template):
        return opening + _plain_chat(example, tokenizer.eos)
    try:
        return _templated_chat(example, tokenizer)
    except Exception as error:  # A template is a program, and may raise anything.
        return Broken(f"the chat template refuses it: {first_line(error)}")


def _plain_chat(messages: list[Message], eos: int) -> list[Segment]:
    segments: list[Segment] = []
    pending = ""
    for message in messages:
        if message["role"] == "assistant":
            segments += [(pending + "Assistant:", False), (message["content"], True), ([eos], True)]
            pending = "\n"
        else:
            pending += f"{PLAIN_LABELS[message['role']]}{message['content']}\n"
    return segments


def _templated_chat(messages: list[Message], tokenizer: HuggingFaceTokenizer) -> list[Segment]:
    """The whole conversation is encoded at once, so its ids are those of `apply_chat_template`."""

    def render(turns: list[Message], ask: bool = False) -> str:
        return str(tokenizer.wrapped.apply_chat_template(turns, tokenize=False, add_generation_prompt=ask))

    text, cuts = render(messages), [0]
    for at, message in enumerate(messages):
        if message["role"] == "assistant":
            before, through = render(messages[:at], ask=True) if at else "", render(messages[: at + 1])
            start = max(cuts[-1], len(os.path.commonprefix([text, before])))
            if at and text.startswith(before) and text.startswith(through):
                end = len(through.rstrip())
            else:
                # Templates that rewrite earlier turns: find the answer, and take the end-of-turn mark with it.
                answer = message["content"].rpartition("</think>")[2].strip()
                start = text.index(answer, start)
                closing = through[through.rindex(answer) + len(answer) :].rstrip()
                end = start + len(answer) + len(closing) * text.startswith(closing, start + len(answer))
            cuts += [start, end]
    cuts.append(len(text))
    if not tokenizer.fast:
        return [(text[cuts[n] : cuts[n + 1]], bool(n % 2)) for n in range(len(cuts) - 1)]
    encoded = tokenizer.fast.backend.encode(text, add_special_tokens=False)
    ids, ends = encoded.ids, [end for _, end in encoded.offsets]
    bounds = [0, *(bisect.bisect_right(ends, cut) for cut in cuts[1:])]
    return [(ids[bounds[n] : bounds[n + 1]], bool(n % 2)) for n in range(len(bounds) - 1)]


def encode_records(
    records: Sequence[list[Segment]], tokenizer: Tokenizer, loss_on_all: bool = False
) -> tuple[Tokens, NDArray[np.int64]]:
    """The tokens of all records, end to end, and each record's length."""
    segments = [segment for record in records for segment in record]
    encoded = iter(tokenizer.encode([content for content, _ in segments if isinstance(content, str)]))
    ids = [next(encoded) if isinstance(content, str) else content for content, _ in segments]
    sizes = np.fromiter(map(len, ids), np.int64, len(ids))
    tokens = np.concatenate(ids, dtype=np.uint32, casting="unsafe")
    if not loss_on_all:
        tokens |= np.repeat(np.array([0 if loss else NO_LOSS for _, loss in segments], np.uint32), sizes)
    lengths = np.add.reduceat(sizes, np.cumsum([0, *map(len, records)])[:-1])
    # Nothing predicts a record's first token. Marking them all alike keeps equal records equal.
    tokens[(np.cumsum(lengths) - lengths)[lengths > 0]] |= NO_LOSS
    return tokens, lengths


def encode_prompt(prompt: str, tokenizer: Tokenizer, chat: bool = False) -> list[int]:
    """The ids that training would put before the answer to `prompt`."""
    if chat and isinstance(tokenizer, HuggingFaceTokenizer) and tokenizer.has_chat_template:
        turn = [{"role": "user", "content": prompt}]
        return list(tokenizer.wrapped.apply_chat_template(turn, add_generation_prompt=True, return_dict=False))
    text = f"{PLAIN_LABELS['user']}{prompt}\nAssistant:" if chat else prompt
    opening = [] if tokenizer.bos is None else [tokenizer.bos]
    return [*opening, *map(int, tokenizer.encode([text])[0])] or [tokenizer.eos]
