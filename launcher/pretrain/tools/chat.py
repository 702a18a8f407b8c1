"""A conversation with a model: turns from stdin, and answers on stdout as they are generated."""

import contextlib
import importlib
import io
import json
import logging
import os
import sys
from collections.abc import Iterator
from typing import TextIO

import torch

from launcher.console import printable
from launcher.data.chat.answers import Chat
from launcher.data.chat.dialect import ANSWER, QUESTION, Feature
from launcher.data.chat.format import chat_format
from launcher.data.sources.columns import UnusableRecordError
from launcher.data.sources.conversations import Conversation, Message
from launcher.data.tokenizers.base import Tokenizer
from launcher.errors import InputError
from launcher.pretrain.tools.found_model import FoundModel, find_model
from launcher.pretrain.tools.generate import TextStream, answer_text, new_tokens, prompt_ids, template_end_ids
from launcher.pretrain.tools.saved_model import load_saved_model
from launcher.runs.tool_calls import ChatRequest, ChatResult

logger = logging.getLogger(__name__)

CLEAR, EXIT = "/clear", "/exit"
PROMPT = "> "
ANSWER_SHARE = 0.25
"""Of the model's positions: the most that the history gives up to make room for an answer."""


def chat(request: ChatRequest, out: TextIO) -> None:
    """At a terminal, a turn that fails or is interrupted is forgotten. From a pipe, it ends the chat."""
    dialogue = _Dialogue(find_model(request), request, out)
    is_typed = sys.stdin.isatty()
    if is_typed:
        logger.info(f"{CLEAR} forgets the history, Ctrl-C stops an answer, and Ctrl-D ends the chat.")
    for line in _typed_lines(out) if is_typed else _piped_lines():
        if line.strip() == EXIT:
            return
        try:
            if line.strip() == CLEAR:
                dialogue.turns.clear()
                logger.info("The history is cleared.")
            elif line.strip():
                dialogue.answer(line)
        except BrokenPipeError:  # Its reader has had enough. Python would flush once more at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), out.fileno())
            return
        except KeyboardInterrupt:
            if not is_typed:
                raise
            logger.info("\nStopped. That turn is not in the history.")
        except InputError as error:
            if not is_typed:
                raise
            logger.error(str(error))


class _Dialogue:
    def __init__(self, found: FoundModel, request: ChatRequest, out: TextIO) -> None:
        self.request = request
        self.out = out
        self.system = [] if request.system is None else [Message("system", request.system)]
        self.turns: list[Message] = []
        """Questions and answers, in turn."""
        self.positions = found.positions.count if found.positions else sys.maxsize
        found.check_it_can_chat()
        if self.system:
            _check_system(found, self.system)
        self.saved = load_saved_model(found).also_ending_at(template_end_ids(found.tokenizer))
        torch.manual_seed(request.seed)

    def answer(self, question: str) -> None:
        request, saved = self.request, self.saved
        kept, prompt = self._fitting_history(question)
        limit = min(request.max_new_tokens, self.positions - len(prompt))
        stream = TextStream(saved, prompt, (lambda _: None) if request.as_json else self._write)
        (new_ids,) = new_tokens(saved, [prompt], limit, request.temperature, request.top_p, stream)
        content = _content_of(answer_text(saved, prompt, new_ids), saved.tokenizer)
        result = ChatResult(text=content, finished=new_ids[-1] in saved.end_ids)
        self._write(json.dumps(result.to_json()) + "\n" if request.as_json else "\n")
        self.turns = [*kept, Message("user", question), Message("assistant", content)]
        if not result.finished and limit < request.max_new_tokens:
            logger.warning(f"the answer is cut off where the model's {self.positions} positions end.")
        elif not result.finished:
            logger.warning(f"the answer is cut off at --max_new_tokens {limit}.")

    def _fitting_history(self, question: str) -> tuple[list[Message], list[int]]:
        """The latest turns that leave room for an answer, and the prompt with them."""
        room = min(self.request.max_new_tokens, int(ANSWER_SHARE * self.positions))
        for first in range(0, len(self.turns) + 1, 2):
            prompt = prompt_ids(question, self.saved.tokenizer, self.system + self.turns[first:])
            if len(prompt) + room <= self.positions:
                break
        if len(prompt) >= self.positions:
            problem = (
                f"That turn takes {len(prompt)} tokens with no history, but the model has {self.positions} positions."
            )
            raise InputError(problem, "Shorten it, or --system." if self.system else "Shorten it.")
        if first:
            logger.warning(
                f"the history has outgrown the model's {self.positions} positions, "
                f"so its first {first} of {len(self.turns)} messages are forgotten."
            )
        return self.turns[first:], prompt

    def _write(self, text: str) -> None:
        self.out.write(printable(text).encode(self.out.encoding, "backslashreplace").decode(self.out.encoding))
        self.out.flush()


def _check_system(found: FoundModel, system: list[Message]) -> None:
    """A template leaves out what it has no place for, without an error."""
    if chat_format(found.tokenizer, has_tools=False).dialect.lacks(Feature.SYSTEM):
        hint = "Leave out --system, and put its text in your first turn."
        raise InputError(f"The chat template of {found.name} has no place for a system message.", hint)
    prompt_ids(QUESTION.content, found.tokenizer, system)


def _content_of(written: str, tokenizer: Tokenizer) -> str:
    """Without what the template puts around an answer, such as a space, which the next prompt would have twice."""
    try:
        probe = Chat(Conversation([QUESTION, ANSWER]), chat_format(tokenizer, has_tools=False)).answer(1)
    except UnusableRecordError:
        return written
    before, _, after = probe.text.partition(ANSWER.content)
    return written.removeprefix(before).removesuffix(after)


def _piped_lines() -> Iterator[str]:
    _keep_undecodable_bytes()
    for line in sys.stdin:
        yield line.rstrip("\r\n")


def _typed_lines(out: TextIO) -> Iterator[str]:
    _keep_undecodable_bytes()
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # `input` then edits lines, and takes longer ones than a terminal does.
    while True:
        try:
            with contextlib.redirect_stdout(out if out.isatty() else sys.stderr):
                line = input(PROMPT)
        except (EOFError, KeyboardInterrupt) as end:
            logger.info("")  # So that the shell's prompt has a line of its own.
            if isinstance(end, EOFError):
                return
            raise
        yield line


def _keep_undecodable_bytes() -> None:
    """So that the turn that has them is the one refused."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")
