"""Scoring a saved model on held-out data: its loss, and how near its answers come to the references."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from launcher.data.config import DataConfig
from launcher.data.prepare import prepare_data
from launcher.data.sampling.mixture import Mixture
from launcher.data.tokenizers.encode import NO_LOSS
from launcher.errors import InputError
from launcher.pretrain.distributed.context import DistributedContext
from launcher.pretrain.distributed.parallel_model import ParallelModel, RootModule
from launcher.pretrain.evaluator import Evaluator
from launcher.pretrain.model.attention import set_attention
from launcher.pretrain.model.inputs import Collator
from launcher.pretrain.model.loss import LossKernels
from launcher.pretrain.model.probe import probe
from launcher.pretrain.model.traits import Isolation
from launcher.pretrain.objective import NextTokenObjective
from launcher.pretrain.speed.kernels import sound_attention
from launcher.pretrain.tools.generate import continue_prompts
from launcher.pretrain.tools.saved_model import SavedModel
from launcher.runs.tool_calls import EvalRequest, EvalResult
from launcher.sizing.policy import usual_loss_chunk

GENERATION_BATCH_SIZE = 16
ROWS_SEARCHED_FOR_PROMPTS = 1000
NO_TEXT_METRICS = "For ROUGE-L and BLEU, install the eval extra: pip install rouge-score sacrebleu"


@dataclass(frozen=True)
class _Example:
    prompt: list[int]
    answer: list[int]


def evaluate_saved_model(
    saved: SavedModel, request: EvalRequest, data_config: DataConfig, *, batch_size: int, flash_setting: str
) -> EvalResult:
    """The loss is computed as in training. Raises InputError if there is no held-out data."""
    context = DistributedContext(saved.model.device)
    model = ParallelModel(RootModule(saved.model), context)
    traits = probe(model, data_config.max_length, in_fp32=saved.model.dtype == torch.float32)
    if traits.isolation is Isolation.UNPACKED:
        data_config = data_config.unpacked()
    held_out = prepare_data(data_config, saved.tokenizer).evaluation
    if not held_out:
        raise InputError("The run has no evaluation data.", "Name some with --eval_data.")

    attention = sound_attention(traits.attention_calls, flash_setting, context)
    collator = Collator(context, traits.isolation, data_config.max_length, attention)
    loss_kernels = LossKernels(usual_loss_chunk(saved.model.config.get_text_config().vocab_size, context.on_gpu))
    totals = Evaluator(
        NextTokenObjective(model, traits, collator, loss_kernels), held_out, batch_size, data_config.data
    ).evaluate()
    result = EvalResult(
        step=saved.step,
        loss=totals.loss,
        perplexity=totals.perplexity,
        targets=totals.targets,
        tasks=totals.loss_by_task,
    )
    examples = list(itertools.islice(_examples_with_prompts(held_out), request.samples))
    if not examples:
        return result

    try:
        from launcher.pretrain.tools.text_metrics import bleu, rouge_l
    except ImportError:
        return result.model_copy(update={"note": NO_TEXT_METRICS})
    set_attention(saved.model, traits.own_attention)  # Ours cannot use the cache of keys and values.
    saved.model.eval()
    answers, references = _answers_and_references(saved, examples, request.max_new_tokens)
    scores = {"samples": len(examples), "rouge_l": rouge_l(answers, references), "bleu": bleu(answers, references)}
    return result.model_copy(update=scores)


def _examples_with_prompts(mixture: Mixture) -> Iterator[_Example]:
    """The prompt is what a document has before its first target. Of a chat, only the first answer is taken."""
    for row in range(min(mixture.length or 0, ROWS_SEARCHED_FOR_PROMPTS)):
        for tokens in mixture.documents(row):
            is_target = [*(tokens < NO_LOSS).tolist(), False]  # The extra one ends an answer that ends the document.
            answer_start = is_target.index(True, 1)
            answer_end = is_target.index(False, answer_start)
            if answer_start > 1:
                yield _Example((tokens[:answer_start] & ~NO_LOSS).tolist(), tokens[answer_start:answer_end].tolist())


def _answers_and_references(
    saved: SavedModel, examples: list[_Example], max_new_tokens: int | None
) -> tuple[list[str], list[str]]:
    examples = sorted(examples, key=lambda example: len(example.prompt))  # So that batches need little padding.
    max_new_tokens = max_new_tokens or 2 * max(len(example.answer) for example in examples)
    answers = []
    for start in range(0, len(examples), GENERATION_BATCH_SIZE):
        prompts = [example.prompt for example in examples[start : start + GENERATION_BATCH_SIZE]]
        answers += continue_prompts(saved, prompts, max_new_tokens)
    end_ids = saved.end_ids
    references = [
        saved.tokenizer.decode([token for token in example.answer if token not in end_ids]) for example in examples
    ]
    return answers, references
