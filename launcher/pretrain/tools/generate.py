"""Sampling text from a saved model."""

import itertools

import torch

from launcher.data.documents import encode_prompt
from launcher.data.tokenizers.base import Tokenizer
from launcher.pretrain.tools.saved_model import SavedModel
from launcher.runs.tool_calls import GenerateRequest, GenerateResult


def generate_text(saved: SavedModel, request: GenerateRequest) -> GenerateResult:
    torch.manual_seed(request.seed)
    prompt = encode_prompt(request.prompt, saved.tokenizer, request.chat)
    (text,) = continue_prompts(saved, [prompt], request.max_new_tokens, request.temperature, request.top_p)
    return GenerateResult(step=saved.step, prompt=request.prompt, text=text)


@torch.no_grad()
def continue_prompts(
    saved: SavedModel, prompts: list[list[int]], max_new_tokens: int, temperature: float = 0.0, top_p: float = 1.0
) -> list[str]:
    """What follows each prompt, up to an end token. A temperature of 0 always takes the likeliest token."""
    model = saved.model
    end_ids = saved.end_ids
    # Padded on the left, so that the new tokens of all rows begin in one column.
    width = max(map(len, prompts))
    input_ids = torch.full((len(prompts), width), saved.tokenizer.eos)
    attention_mask = torch.zeros_like(input_ids)
    for row, prompt in enumerate(prompts):
        input_ids[row, -len(prompt) :] = torch.tensor(prompt)
        attention_mask[row, -len(prompt) :] = 1

    if not getattr(model.config, "rope_parameters", None):  # Learned positions end.
        positions = getattr(model.config, "max_position_embeddings", width + max_new_tokens)
        max_new_tokens = max(1, min(max_new_tokens, positions - width))
    sampling = {"temperature": temperature, "top_p": top_p, "top_k": 0} if temperature else {}
    output_ids = model.generate(  # (prompts, width + new tokens)
        input_ids.to(model.device),
        attention_mask=attention_mask.to(model.device),
        max_new_tokens=max_new_tokens,
        eos_token_id=end_ids,
        pad_token_id=end_ids[0],
        do_sample=temperature > 0,
        **sampling,
    )
    texts = []
    for prompt, new_ids in zip(prompts, output_ids[:, width:].tolist(), strict=True):
        answer = list(itertools.takewhile(lambda token: token not in end_ids, new_ids))
        texts.append(_decode_after(prompt, answer, saved.tokenizer))
    return texts


def _decode_after(prompt: list[int], answer: list[int], tokenizer: Tokenizer) -> str:
    """With the prompt, since a tokenizer may drop the space at the start of what it decodes."""
    prompt_text = tokenizer.decode(prompt)
    whole_text = tokenizer.decode(prompt + answer)
    return whole_text[len(prompt_text) :] if whole_text.startswith(prompt_text) else tokenizer.decode(answer)
