"""Using a saved model: sampling from it, and scoring it on held-out data."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from launcher.config.job import TrainJob
from launcher.data.prepare import DataConfig, prepare_data
from launcher.data.sampling.mixture import Mixture
from launcher.data.tokenizers.base import Tokenizer, load_tokenizer
from launcher.data.tokenizers.encode import NO_LOSS, encode_prompt
from launcher.data.tokenizers.locate import choose_tokenizer
from launcher.errors import InputError
from launcher.pretrain.checkpoint.export import export_checkpoint
from launcher.pretrain.dataloader import evaluation_batches
from launcher.pretrain.distributed.context import World, choose_device
from launcher.pretrain.model.build import Model
from launcher.pretrain.model.probe import probe
from launcher.pretrain.network import Isolation, Network
from launcher.pretrain.update import evaluate
from launcher.runs.checkpoints import Checkpoint, unfinished_folder
from launcher.storage import Json

GENERATION_BATCH = 16


def load_saved(checkpoint: Checkpoint, job: TrainJob) -> tuple[Model, Tokenizer]:
    device, trusted = choose_device(), job.model.trust_remote_code
    with tempfile.TemporaryDirectory(prefix=unfinished_folder(Path("export")).name) as scratch:
        folder = Path(scratch, "model")
        export_checkpoint(checkpoint, folder, "hf", None if device.type == "cuda" else "fp32")
        model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=trusted).to(device)
    try:
        name = choose_tokenizer(job.model.tokenizer_path, model.config.vocab_size, job.paths.vocab)
    except InputError:
        name = str(checkpoint.path)  # The original has moved; the checkpoint has a copy.
    return model, load_tokenizer(name, trusted)


@torch.no_grad()
def continuations(
    model: Model,
    tokenizer: Tokenizer,
    prompts: list[list[int]],
    limit: int,
    temperature: float,
    top_p: float = 1.0,
) -> list[str]:
    width = max(map(len, prompts))
    ids = torch.tensor([[tokenizer.eos] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=model.device)
    ends = sorted({tokenizer.eos, *np.ravel(model.generation_config.eos_token_id or tokenizer.eos).tolist()})
    sampling = (
        {"do_sample": True, "temperature": temperature, "top_p": top_p, "top_k": 0}
        if temperature
        else {"do_sample": False}
    )
    if not getattr(model.config, "rope_parameters", None):  # Learned positions end.
        limit = max(1, min(limit, getattr(model.config, "max_position_embeddings", width + limit) - width))
    rows = model.generate(
        ids, attention_mask=mask, max_new_tokens=limit, eos_token_id=ends, pad_token_id=ends[0], **sampling
    )
    texts = []
    for prompt, new in zip(prompts, rows[:, width:].tolist(), strict=True):
        new = new[: next((at for at, id in enumerate(new) if id in ends), len(new))]
        # With the prompt, since a tokenizer may drop the space at the start of what it decodes.
        before, whole = tokenizer.decode(prompt), tokenizer.decode(prompt + new)
        texts.append(whole[len(before) :] if whole.startswith(before) else tokenizer.decode(new))
    return texts


def generate(checkpoint: Checkpoint, job: TrainJob, request: Json) -> Json:
    model, tokenizer = load_saved(checkpoint, job)
    torch.manual_seed(request["seed"])
    prompt = encode_prompt(request["prompt"], tokenizer, request["chat"])
    text = continuations(
        model, tokenizer, [prompt], request["max_new_tokens"], request["temperature"], request["top_p"]
    )[0]
    return {"step": checkpoint.step, "prompt": request["prompt"], "text": text}


def score(checkpoint: Checkpoint, job: TrainJob, request: Json) -> Json:
    model, tokenizer = load_saved(checkpoint, job)
    config = DataConfig.of(job)
    network = Network(model, World(model.device), job.batch.max_length, flash=job.parallel.flash != "none")
    probe(network, full_precision=model.dtype == torch.float32)
    if network.isolation is Isolation.UNPACKED:
        config = config.unpacked()
    held_out = prepare_data(config, tokenizer).evaluation
    if not held_out:
        raise InputError("The run has no evaluation data.", "Name some with --eval_data.")
    result = evaluate(network, evaluation_batches(network, held_out, job, job.batch.batch_size), len(held_out.tasks))
    scores: Json = {"step": checkpoint.step, "loss": result.loss, "perplexity": result.perplexity}
    scores |= {"targets": int(sum(result.task_targets)), "tasks": result.by_task(held_out.tasks)}
    pairs = sorted(
        (pair for _, pair in zip(range(request["samples"]), _pairs(held_out), strict=False)),
        key=lambda p: len(p[0]),
    )
    if not pairs:
        return scores
    network.isolate(Isolation.UNPACKED)
    return scores | _overlap_scores(model.eval(), tokenizer, pairs, request["max_new_tokens"])


def _pairs(mixture: Mixture) -> Iterator[tuple[list[int], list[int]]]:
    """The prompt and first answer of each example that has a prompt, from the first thousand rows."""
    for row in range(min(mixture.length or 0, 1000)):
        for tokens in mixture.documents(row):
            flagged = [*(tokens >= NO_LOSS).tolist(), True]
            start = flagged.index(False, 1)
            if start > 1:
                yield (
                    (tokens[:start] & ~NO_LOSS).tolist(),
                    tokens[start : flagged.index(True, start)].tolist(),
                )


def _overlap_scores(
    model: Model, tokenizer: Tokenizer, pairs: list[tuple[list[int], list[int]]], limit: int | None
) -> Json:
    try:
        from launcher.pretrain.tools.text_metrics import rouge_and_bleu
    except ImportError:
        return {"note": "For ROUGE-L and BLEU, install the eval extra: pip install rouge-score sacrebleu"}
    answers = []
    for start in range(0, len(pairs), GENERATION_BATCH):
        prompts = [prompt for prompt, _ in pairs[start : start + GENERATION_BATCH]]
        answers += continuations(model, tokenizer, prompts, limit or 2 * max(len(answer) for _, answer in pairs), 0)
    ends = {tokenizer.eos, *np.ravel(model.generation_config.eos_token_id or []).tolist()}
    references = [tokenizer.decode([id for id in answer if id not in ends]) for _, answer in pairs]
    return {"samples": len(pairs), **rouge_and_bleu(answers, references)}
