"""Scoring a saved model on held-out data: its loss, and how near its answers come to the references."""

import torch

from launcher.config.job import TrainJob
from launcher.data.config import DataConfig
from launcher.pretrain.distributed.context import DistributedContext
from launcher.pretrain.distributed.parallel_model import ParallelModel, RootModule
from launcher.pretrain.evaluator import Evaluator
from launcher.pretrain.model.attention import set_attention
from launcher.pretrain.model.loss import LossKernels
from launcher.pretrain.model.probe import probe
from launcher.pretrain.model.traits import Isolation
from launcher.pretrain.objective import NextTokenObjective, build_collator
from launcher.pretrain.speed.kernels import sound_attention
from launcher.pretrain.tools.examples import Example, first_examples
from launcher.pretrain.tools.found_model import FoundModel
from launcher.pretrain.tools.generate import continue_prompts
from launcher.pretrain.tools.held_out import HeldOut
from launcher.pretrain.tools.saved_model import SavedModel, load_saved_model
from launcher.runs.tool_calls import EvalRequest, EvalResult
from launcher.sizing.policy import usual_loss_chunk

NO_TEXT_METRICS = "For ROUGE-L and BLEU, install the eval extra: pip install rouge-score sacrebleu"


def evaluate_run(found: FoundModel, job: TrainJob, request: EvalRequest) -> EvalResult:
    """Raises InputError if there is no held-out data."""
    positions = found.positions
    if positions and positions.is_table and job.batch.max_length > positions.count:
        raise positions.refusal(job.batch.max_length)
    saved = load_saved_model(found)
    result, held_out = score_loss(saved, held_out_of(found, job), job)
    return with_text_scores(result, saved, first_examples(held_out.rows, request.samples), request.max_new_tokens)


def held_out_of(run: FoundModel, job: TrainJob) -> HeldOut:
    manifest = run.checkpoint.manifest if run.checkpoint else None
    return HeldOut(DataConfig.of(job, run.spec.vocab_size, manifest, run.spec.is_encoder_decoder), run.tokenizer)


def score_loss(saved: SavedModel, held_out: HeldOut, job: TrainJob) -> tuple[EvalResult, HeldOut]:
    """The loss as training computes it; and the rows that it is of, which some models need unpacked."""
    context = DistributedContext(saved.model.device)
    model = ParallelModel(RootModule(saved.model), context)
    max_length = held_out.config.max_length
    traits = probe(model, max_length, in_fp32=saved.model.dtype == torch.float32)
    if traits.isolation is Isolation.UNPACKED:
        held_out = held_out.unpacked()

    attention = sound_attention(traits.attention_calls, job.parallel.flash, context)
    collator = build_collator(model, traits, attention, job.batch, job.data.packing)
    loss_kernels = LossKernels(usual_loss_chunk(saved.model.config.get_text_config().vocab_size, context.on_gpu))
    objective = NextTokenObjective(model, traits, collator, loss_kernels)
    totals = Evaluator(objective, held_out.rows, job.batch.batch_size, held_out.config.data).evaluate()
    set_attention(saved.model, traits.own_attention)  # Ours cannot use the cache of keys and values.
    saved.model.eval()
    result = EvalResult(
        step=saved.step,
        loss=totals.loss,
        perplexity=totals.perplexity,
        targets=totals.targets,
        tasks=totals.loss_by_task,
    )
    return result, held_out


def with_text_scores(
    result: EvalResult, saved: SavedModel, examples: list[Example], max_new_tokens: int | None
) -> EvalResult:
    if not examples:
        return result
    try:
        from launcher.pretrain.tools.text_metrics import bleu, rouge_l
    except ImportError:
        return result.model_copy(update={"note": NO_TEXT_METRICS})
    examples = sorted(examples, key=lambda example: len(example.prompt))
    max_new_tokens = max_new_tokens or 2 * max(len(example.answer) for example in examples)
    answers = continue_prompts(saved, [example.prompt for example in examples], max_new_tokens)
    references = [saved.text_of(example.answer) for example in examples]
    scores = {"samples": len(examples), "rouge_l": rouge_l(answers, references), "bleu": bleu(answers, references)}
    return result.model_copy(update=scores)
