"""Putting a run's choices for speed into effect, and giving some of them up when memory runs out."""

import functools
import logging
from dataclasses import dataclass, replace

from launcher.errors import FailureKind, LaunchError
from launcher.pretrain.distributed.parallel_model import ParallelModel
from launcher.pretrain.model import native
from launcher.pretrain.model.attention import set_attention
from launcher.pretrain.model.blocks import apply_activation_checkpointing
from launcher.pretrain.model.inputs import Collator
from launcher.pretrain.model.loss import LossKernels
from launcher.pretrain.model.matmul import apply_library
from launcher.pretrain.model.structure import DTYPES, blocks_of, has_experts
from launcher.pretrain.model.traits import Isolation, ModelTraits
from launcher.pretrain.objective import NextTokenObjective, build_collator
from launcher.pretrain.speed import kernels
from launcher.pretrain.speed.choosing import SpeedChooser, describe_recomputation
from launcher.pretrain.speed.compiling import compile_if_sound, has_dropout
from launcher.pretrain.speed.twins import TOLERANCES
from launcher.runs.speed import SpeedChoices
from launcher.sizing.compatibility import no_float8_layers
from launcher.sizing.speed import leaner_choices

logger = logging.getLogger(__name__)

LEAST_FILL = 0.85
"""Code for one shape needs every row padded to `max_length`. With emptier rows, code for any length is quicker."""
COARSE_TOLERANCE = 0.25
"""For a block in which rounding can move a number to another float8, or a token to another expert."""


@dataclass
class SpeedControl:
    chooser: SpeedChooser
    choices: SpeedChoices
    """Those that are in effect."""
    chosen: SpeedChoices
    """From before the checks. Later attempts inherit these, since their node may pass what failed here."""
    leanest: SpeedChoices
    objective: NextTokenObjective
    compiles_optimizer: bool

    def leaner(self, may_restart: bool) -> SpeedChoices | None:
        """What to try after a step ran out of memory, if `auto` has anything left to give up."""
        leaner = leaner_choices(self.choices, self.leanest)
        return leaner if leaner and (may_restart or not self._takes_restart(leaner)) else None

    def fall_back(self, leaner: SpeedChoices) -> None:
        """Raises a LaunchError that asks for a restart, where it takes one."""
        model = self.objective.model
        self.chooser.keep(leaner.changed(compile=self.chosen.compile, matmul_library=self.chosen.matmul_library))
        blocks = list(blocks_of(model.hf_model).values())
        change = f"use_checkpoint {describe_recomputation(leaner, len(blocks))}, and loss_chunk {leaner.loss_chunk:,}"
        if leaner.keeps_weights != self.choices.keeps_weights:
            change = "only one block's weights at a time in the compute precision"
        if self._takes_restart(leaner):
            message = "The GPU ran out of memory with the settings that `auto` chose."
            raise LaunchError(message, f"The next attempt has {change}.", FailureKind.GPU_MEMORY, retryable=True)
        logger.warning(f"the GPU ran out of memory; the step goes again with {change}.")
        for block in blocks[self.choices.recomputed_blocks : leaner.recomputed_blocks]:
            apply_activation_checkpointing(block)
        self.objective.loss_kernels = replace(self.objective.loss_kernels, chunk_tokens=leaner.loss_chunk)
        self.choices = leaner

    def _takes_restart(self, leaner: SpeedChoices) -> bool:
        return leaner.keeps_weights != self.choices.keeps_weights or not self.objective.model.can_abandon_step


def apply_choices(
    chooser: SpeedChooser, chosen: SpeedChoices, model: ParallelModel, traits: ModelTraits
) -> SpeedControl:
    """Every rank calls this, once the model has its weights. A fast path that fails its check is left out."""
    job, context, dtype = chooser.job, model.context, DTYPES[chooser.precision]
    blocks = list(blocks_of(model.hf_model).values())
    attention = kernels.sound_attention(traits.attention_calls, job.parallel.flash, context)
    collator = build_collator(model, traits, attention, job.batch, job.data.packing)
    set_attention(model.hf_model, traits.attention)

    choices = chosen
    if choices.matmul_library != "torch" and not kernels.library_is_sound(choices.matmul_library, context):
        choices = choices.changed(matmul_library="torch")
    if job.parallel.float8:
        _apply_float8(model, chooser)
    if choices.matmul_library != "torch" and context.dims.tp == 1:
        for block in blocks:
            apply_library(choices.matmul_library, block)

    suits_native = (
        not context.on_gpu and chooser.precision == "fp32" and all(context.all_gather(native.suits_processor()))
    )
    if choices.compile:
        for_compiled = _compile_blocks(chooser, model, traits, collator, suits_native)
        choices, collator = choices.changed(compile=bool(for_compiled)), for_compiled or collator
    for block in blocks[: choices.recomputed_blocks]:
        apply_activation_checkpointing(block)

    loss_kernels = LossKernels(
        choices.loss_chunk,
        library=choices.matmul_library,
        compiled=choices.compile and context.on_gpu,
        native=choices.compile and suits_native,
        staggers_logits=not context.on_gpu and chooser.precision == "fp32" and choices.matmul_library == "torch",
        pads_vocabulary=context.on_gpu,
        sums_in_product=context.on_gpu and chooser.precision != "fp32",
    )
    if traits.lm_head:
        vocabulary = model.hf_model.get_output_embeddings().out_features
        loss_kernels = kernels.sound_loss(loss_kernels, traits.lm_head, vocabulary, dtype, context)
    compiles_optimizer = bool(
        choices.compile and model.working_copies and kernels.one_pass_is_sound(job.optimizer, dtype, context)
    )
    context.run_on_main(lambda: chooser.keep(chosen))
    objective = NextTokenObjective(model, traits, collator, loss_kernels)
    return SpeedControl(chooser, choices, chosen, chooser.leanest(choices.compile), objective, compiles_optimizer)


def _compile_blocks(
    chooser: SpeedChooser, model: ParallelModel, traits: ModelTraits, collator: Collator, suits_native: bool
) -> Collator | None:
    """Returns the collator that suits the compiled blocks, or None if they stay plain."""
    parallel, context, rows = chooser.job.parallel, model.context, chooser.layout.batch_size
    if parallel.compile == "auto" and traits.isolation is not Isolation.VARLEN:
        logger.info("compile auto: off after all, since this model cannot use our attention")
        return None
    # Padding would shift the random numbers that dropout draws.
    may_pad = context.run_on_main(chooser.fill) >= LEAST_FILL and not has_dropout(model, collator)
    must_pad = context.dims.tp > 1  # torch's compiler fails on split layers of any length.
    if parallel.compile == "auto" and must_pad and not may_pad:
        logger.info("compile auto: off after all; with tp_size it pads, which suits neither short rows nor dropout")
        return None
    if may_pad or must_pad:
        collator = replace(collator, fixed_rows=rows)
    if suits_native:
        attention = kernels.with_native_attention(collator.kernels, traits.attention_calls, context)
        collator = replace(collator, kernels=attention)
    is_coarse = parallel.float8 or has_experts(model.hf_model.config)
    tolerance = COARSE_TOLERANCE if is_coarse else TOLERANCES[DTYPES[chooser.precision]]
    batch = collator.collate(chooser.rows.first_rows(rows))
    return collator if compile_if_sound(model, collator, batch, tolerance) else None


def _apply_float8(model: ParallelModel, chooser: SpeedChooser) -> None:
    from launcher.pretrain.model.float8 import apply_float8  # torchao is an extra.

    convert = functools.partial(apply_float8, device=model.context.device)
    if not kernels.float8_is_sound(convert, DTYPES[chooser.precision], model.context):
        return
    layers = sum(map(convert, blocks_of(model.hf_model).values()))
    if not layers:
        raise no_float8_layers()
    logger.info(f"float8: {layers} linear layers" + ("" if model.context.on_gpu else ", emulated, and so slower"))
