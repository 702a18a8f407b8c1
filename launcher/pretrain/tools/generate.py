"""Sampling text from a saved model."""

import itertools
import os
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.generation import BaseStreamer

from launcher.config.model import ModelSpec
from launcher.config.positions import positions_of
from launcher.data.chat.encode import encode_question
from launcher.data.chat.format import chat_format
from launcher.data.documents import encode_prompt
from launcher.data.pairs import encode_sources
from launcher.data.sources.columns import UnusableRecordError
from launcher.data.sources.conversations import Message
from launcher.data.tokenizers.base import Tokenizer
from launcher.errors import InputError, shorten
from launcher.pretrain.tools.saved_model import SavedModel
from launcher.runs.tool_calls import GenerateRequest, GenerateResult

BATCH_SIZE = 16
UNFINISHED_CHARACTER = "\ufffd"


def generate_text(saved: SavedModel, request: GenerateRequest) -> GenerateResult:
    torch.manual_seed(request.seed)
    if saved.is_encoder_decoder:
        _check_is_text(request.prompt)
        (prompt,) = encode_sources([request.prompt], saved.tokenizer)
    else:
        prompt = prompt_ids(request.prompt, saved.tokenizer, history=[] if request.chat else None)
    if request.chat and request.source:  # A run's checkpoints name those that it has learned.
        saved = saved.also_ending_at(template_end_ids(saved.tokenizer))
    answer = new_tokens(saved, [prompt], request.max_new_tokens, request.temperature, request.top_p)[0]
    return GenerateResult(
        step=saved.step,
        prompt=request.prompt,
        text=answer_text(saved, prompt, answer),
        continues_prompt=not (request.chat or saved.is_encoder_decoder),
    )


def prompt_ids(text: str, tokenizer: Tokenizer, history: Sequence[Message] | None) -> list[int]:
    """As in training. With a `history`, even an empty one, `text` is a user's turn."""
    for part in (text, *(message.content for message in history or ())):
        _check_is_text(part)
    if history is None:
        return encode_prompt(text, tokenizer)
    try:
        return encode_question(text, tokenizer, history) or [tokenizer.eos]
    except UnusableRecordError as refusal:
        reason = str(refusal).rpartition("; ")[0] or str(refusal)  # Its way out is one for training.
        raise InputError(f"This conversation cannot be put: {reason}.", "Change it as the template asks.") from None


def _check_is_text(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{shorten(text)} is not valid text.", "Write it in UTF-8.") from None


def template_end_ids(tokenizer: Tokenizer) -> list[int]:
    """Many a published config leaves out the token with which the model's own template ends an answer."""
    return [mark.id for mark in chat_format(tokenizer, has_tools=False).end_marks.written]


def continue_prompts(saved: SavedModel, prompts: list[list[int]], max_new_tokens: int) -> list[str]:
    """The likeliest text after each prompt. Prompts in the order of their lengths need the least padding."""
    texts = []
    # A prompt that leaves little room must not cut short the answers to others.
    for limit, group in itertools.groupby(prompts, lambda prompt: _room(saved.model, len(prompt), max_new_tokens)):
        while batch := list(itertools.islice(group, BATCH_SIZE)):
            answers = new_tokens(saved, batch, limit)
            texts += [answer_text(saved, prompt, answer) for prompt, answer in zip(batch, answers, strict=True)]
    return texts


@torch.no_grad()
def new_tokens(
    saved: SavedModel,
    prompts: list[list[int]],
    max_new_tokens: int,
    temperature: float = 0.0,
    top_p: float = 1.0,
    streamer: BaseStreamer | None = None,
) -> list[list[int]]:
    """What follows each prompt, end token and padding included. A temperature of 0 always takes the likeliest token."""
    model = saved.model
    width = max(map(len, prompts))
    input_ids = torch.full((len(prompts), width), saved.tokenizer.eos)
    attention_mask = torch.zeros_like(input_ids)
    for row, prompt in enumerate(prompts):
        # Padded on the left, the new tokens of all rows begin in one column. But an encoder counts from the first.
        place = slice(len(prompt)) if saved.is_encoder_decoder else slice(width - len(prompt), width)
        input_ids[row, place] = torch.tensor(prompt)
        attention_mask[row, place] = 1
    if (highest := int(input_ids.max())) >= model.config.get_text_config().vocab_size:
        problem = f"The prompt has the token {saved.tokenizer.decode([highest])!r}, which the model's embedding lacks."
        raise InputError(problem, "Take it out of the prompt or the chat template.")

    options: dict[str, object] = {"temperature": temperature, "top_p": top_p, "top_k": 0} if temperature else {}
    if streamer:
        options |= {"streamer": streamer, "num_beams": 1}  # A search of beams knows no token before its end.
    output_ids = model.generate(  # (prompts, the prompt or the decoder's start token + new tokens)
        input_ids.to(model.device),
        attention_mask=attention_mask.to(model.device),
        max_new_tokens=_room(model, width, max_new_tokens),
        eos_token_id=saved.end_ids,
        pad_token_id=saved.end_ids[0],
        do_sample=temperature > 0,
        num_return_sequences=1,
        return_dict_in_generate=False,
        **options,
    )
    answers: list[list[int]] = output_ids[:, 1 if saved.is_encoder_decoder else width :].tolist()
    return answers


def answer_text(saved: SavedModel, prompt: list[int], new_ids: list[int]) -> str:
    """Up to an end token. Decoded with the prompt, since a tokenizer may drop the space at the start of a text."""
    answer = list(itertools.takewhile(lambda token: token not in saved.end_ids, new_ids))
    if saved.is_encoder_decoder:
        return saved.text_of(answer)
    prompt_text = saved.tokenizer.decode(prompt)
    whole_text = saved.tokenizer.decode(prompt + answer)
    return whole_text[len(prompt_text) :] if whole_text.startswith(prompt_text) else saved.tokenizer.decode(answer)


class TextStream(BaseStreamer):  # type: ignore[misc]
    """Passes on the answer to one prompt as it grows, in whole characters."""

    def __init__(self, saved: SavedModel, prompt: list[int], write: Callable[[str], None]) -> None:
        self._saved = saved
        self._prompt = prompt
        self._write = write
        self._ids: list[int] = []
        """transformers puts the prompt's first."""
        self._written = ""

    def put(self, value: Tensor) -> None:
        self._ids += value.flatten().tolist()
        text = self._text()
        if text.startswith(self._written) and not text.endswith(UNFINISHED_CHARACTER):
            self._pass_on(text)

    def end(self) -> None:
        self._pass_on(self._text())

    def _text(self) -> str:
        return answer_text(self._saved, self._prompt, self._ids[len(self._prompt) :]).lstrip()

    def _pass_on(self, text: str) -> None:
        if rest := text[len(os.path.commonprefix([text, self._written])) :]:
            self._write(rest)
        self._written = text


def _room(model: PreTrainedModel, prompt_length: int, max_new_tokens: int) -> int:
    """Learned positions end. Raises InputError if they do so within the prompt."""
    if getattr(model.config, "rope_parameters", None):
        return max_new_tokens
    count: int = getattr(model.config, "max_position_embeddings", prompt_length + max_new_tokens)
    if prompt_length > count:
        positions = positions_of(ModelSpec("", model.config.to_dict()))
        if positions and positions.is_table:
            raise InputError(f"The prompt has {prompt_length} tokens, but the model {count} positions.", "Shorten it.")
    return max(1, min(max_new_tokens, count - (1 if model.config.is_encoder_decoder else prompt_length)))
