"""Settling the `auto` settings for speed, once for a run and alike on all its ranks."""

import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from transformers import PreTrainedModel

from launcher.config.job import TrainJob
from launcher.config.lora import ChosenLayers
from launcher.config.parallel import BatchLayout
from launcher.config.training import MatmulLibrary, Precision
from launcher.data.sampling.mixture import Mixture
from launcher.hardware.host import usable_memory
from launcher.pretrain.distributed.context import DistributedContext
from launcher.pretrain.model import native
from launcher.pretrain.model.packing import packing_candidates
from launcher.pretrain.model.structure import blocks_of, count_parameters, has_experts
from launcher.pretrain.model.traits import Isolation
from launcher.pretrain.run_length import RunLength
from launcher.pretrain.speed.timing import machine_timing
from launcher.runs.manifest import Adapter, CheckpointManifest, TrainState
from launcher.runs.paths import SPEED
from launcher.runs.resume import Start
from launcher.runs.speed import SpeedChoices, SpeedRecord
from launcher.sizing.fit import leanest_workload
from launcher.sizing.memory import estimate_memory
from launcher.sizing.shape import Shape
from launcher.sizing.speed import HOST_MEMORY_SHARE, compiling_pays, leanest_choices, quickest_that_fit, why_not_compile
from launcher.sizing.workload import Workload
from launcher.storage import digest
from launcher.units import size

logger = logging.getLogger(__name__)

SAMPLED_ROWS = 64
MOST_NATIVE_THREADS = 8
"""A timing is of one thread, and says nothing of how our own product shares its work among many."""
INHERITED = "as when the run began"
NO_ESTIMATE = "this model's memory cannot be estimated"


@dataclass(frozen=True)
class SpeedChooser:
    job: TrainJob
    context: DistributedContext
    start: Start
    layout: BatchLayout
    precision: Precision
    offload: bool
    model: PreTrainedModel
    """It may still be on the meta device."""
    parameters: int
    """Of the model before it has adapters."""
    adapter: Adapter | None
    known_shape: Shape | None
    rows: Mixture

    def choose(self) -> SpeedChoices:
        """Every rank calls this. It says what it chose, and why."""
        memory_bytes = min(self.context.all_gather(self._own_memory()))
        choices, reasons = self.context.run_on_main(lambda: self._inherited(memory_bytes) or self._fresh(memory_bytes))
        for line in self._describe(choices, reasons):
            logger.info(line)
        return choices

    def keep(self, choices: SpeedChoices) -> None:
        """For the run's later attempts. Any rank may call this."""
        path = Path(self.job.paths.log_dir, SPEED)
        SpeedRecord(conditions=self._conditions, steps=self._steps, choices=choices).keep(path)

    def leanest(self, compile: bool) -> SpeedChoices:
        vocabulary = self.model.config.get_text_config().vocab_size
        return leanest_choices(self.job.parallel, len(blocks_of(self.model)), vocabulary, self.context.on_gpu, compile)

    def workload(self, shape: Shape, choices: SpeedChoices) -> Workload:
        layers = ChosenLayers(self.adapter.adapted, self.adapter.whole) if self.adapter else None
        context = self.context
        work = leanest_workload(shape, self.job, layers, context.dims, self.layout, self.precision, context.on_gpu)
        return replace(work, offload=self.offload, speed=choices)

    def fill(self) -> float:
        """The share of `max_length` that the first rows' tokens take."""
        sample = self.rows.first_rows(SAMPLED_ROWS)
        return len(sample.inputs) / max(1, len(sample.row_lengths) * self.job.batch.max_length)

    @property
    def _steps(self) -> int | None:
        return RunLength.of(
            self.job.batch, self.rows.length, self.layout.global_batch_size, TrainState()
        ).expected_steps

    @property
    def _conditions(self) -> str:
        """Not the processor: a run that moves to a node with another should round as much alike as it can."""
        device = torch.cuda.get_device_name() if self.context.on_gpu else "cpu"
        batch = self.layout.batch_size, self.layout.grad_accum, self.job.batch.max_length, self.job.data.packing
        model = self.model.config.model_type, self.parameters, self.precision, self.offload
        parallel = self.job.parallel
        given = parallel.recomputation, parallel.compile, parallel.loss_chunk, parallel.matmul_library, parallel.float8
        tuning = [one for one in (self.adapter, self.job.batch.max_target_length) if one]
        dims = self.context.dims
        splits = [(dims.cp, dims.ep)] if dims.cp * dims.ep > 1 else []  # Left out, as in the records that exist.
        return digest([device, dims.mesh_shape, batch, model, given, *tuning, *splits])

    def _own_memory(self) -> float:
        if self.context.on_gpu:
            return float(torch.cuda.get_device_properties(self.context.device).total_memory)
        return HOST_MEMORY_SHARE * usable_memory() / int(os.environ.get("LOCAL_WORLD_SIZE", 1))

    def _inherited(self, memory_bytes: float) -> tuple[SpeedChoices, dict[str, str]] | None:
        record = SpeedRecord.load(Path(self.job.paths.log_dir, SPEED))
        stored = self.start.stored
        if not record and stored and self.start.is_own:
            return self._as_saved(stored, memory_bytes)
        # A run that starts anew with another length is another run.
        if (
            not record
            or record.conditions != self._conditions
            or not (self.start.stored or record.steps == self._steps)
        ):
            return None
        choices, parallel = record.choices, self.job.parallel
        # What the user asked for wins, also over a record that holds what was left after a failed check.
        if parallel.compile != "auto":
            choices = choices.changed(compile=parallel.compile)
        if parallel.matmul_library != "auto":
            choices = choices.changed(matmul_library=parallel.matmul_library)
        return choices, dict.fromkeys(["use_checkpoint", "compile", "matmul_library", "loss_chunk"], INHERITED)

    def _as_saved(self, stored: CheckpointManifest, memory_bytes: float) -> tuple[SpeedChoices, dict[str, str]] | None:
        """Version 0.1.0 chose nothing, and its checkpoints have the settings that it ran with."""
        before, parallel = stored.settings, self.job.parallel
        if not isinstance(before["use_checkpoint"], bool) or not isinstance(before["compile"], bool):
            return None
        changes = {key: before[key] for key in ("use_checkpoint", "compile") if getattr(parallel, key) == "auto"}
        as_before = replace(self, job=replace(self.job, parallel=parallel.model_copy(update=changes)))
        choices, reasons = as_before._fresh(memory_bytes)
        return choices, reasons | dict.fromkeys(changes, INHERITED)

    def _fresh(self, memory_bytes: float) -> tuple[SpeedChoices, dict[str, str]]:
        reasons = {}
        shape = self._shape()
        compile, reasons["compile"] = self._compile(shape)
        library, reasons["matmul_library"] = self._library(compile)
        choices = self.leanest(compile).changed(matmul_library=library)
        if not shape:
            if self.job.parallel.recomputation == "selective":
                choices = choices.changed(recomputed_blocks=(choices.recomputed_blocks + 1) // 2)
            return choices, reasons | dict.fromkeys(["use_checkpoint", "loss_chunk"], NO_ESTIMATE)
        usual_chunk = choices.loss_chunk
        choices = quickest_that_fit(self.workload(shape, choices), memory_bytes)
        reasons["loss_chunk"] = "more would not fit" if choices.loss_chunk == usual_chunk else "more would gain little"
        needed = estimate_memory(self.workload(shape, choices)).total
        return choices, reasons | {"use_checkpoint": f"that takes about {size(needed)} of {size(memory_bytes)}"}

    def _shape(self) -> Shape | None:
        """For a model of another family that can use our attention, that of a Llama of the same sizes."""
        if self.model.config.is_encoder_decoder:
            return self.known_shape
        if Isolation.VARLEN not in packing_candidates(self.model, self.job.batch.max_length):
            return None
        blocks = blocks_of(self.model)
        if self.known_shape or not blocks:
            return self.known_shape
        vocabulary, width = self.model.get_input_embeddings().weight.shape
        block_parameters = sum(map(count_parameters, blocks.values())) // len(blocks)
        return Shape(
            vocabulary=vocabulary,
            width=width,
            ffn=max(width, (block_parameters // width - 4 * width) // 3),
            layers=len(blocks),
            heads=1,
            kv_heads=1,
            head_dim=width,
            tied=False,
            block_vectors=0,
            qk_norm=True,
        )

    def _compile(self, shape: Shape | None) -> tuple[bool, str]:
        parallel, max_length = self.job.parallel, self.job.batch.max_length
        if parallel.compile != "auto":
            return parallel.compile, ""
        if parallel.float8 and self.context.on_gpu:
            return True, "float8 is quick only when compiled"
        shape = None if has_experts(self.model.config) else shape
        obstacle = why_not_compile(parallel, shape, self.precision, self.context.on_gpu)
        if obstacle or not shape:
            return False, str(obstacle)
        flops_per_token = self.workload(shape, self.leanest(compile=False)).flops_per_token
        rank_tokens = self.layout.global_batch_size * max_length / self.context.world_size
        flops = self._steps * rank_tokens * flops_per_token if self._steps else None
        timing = machine_timing(self.context.device, self.job.paths.cache_dir)
        rate = timing.best_rate(self.context.device)
        # The first test spares a short run the reading of the rows.
        if not compiling_pays(flops, rate) or not compiling_pays(flops and flops * self.fill(), rate):
            return False, "the run is too short to repay it"
        return True, "the run is long enough to repay it"

    def _library(self, compile: bool) -> tuple[MatmulLibrary, str]:
        if self.job.parallel.matmul_library != "auto":
            return self.job.parallel.matmul_library, ""
        if not self._has_libraries:
            return "torch", ""
        # Building our own takes some seconds, which only a run that compiles has to spare.
        with_native = compile and torch.get_num_threads() <= MOST_NATIVE_THREADS and native.can_be_built()
        timing = machine_timing(self.context.device, self.job.paths.cache_dir, with_native)
        rates = timing.flops_per_s
        leads = [f"{name} {rate / rates['torch']:.2f}" for name, rate in rates.items() if name != "torch"]
        return (
            timing.quickest_library,
            f"speeds here, with torch's usual library as 1: {', '.join(leads) or 'no other'}",
        )

    @property
    def _has_libraries(self) -> bool:
        return not self.context.on_gpu and self.precision == "fp32"

    def _describe(self, choices: SpeedChoices, reasons: dict[str, str]) -> list[str]:
        parallel, lines = self.job.parallel, []
        if parallel.recomputation in ("auto", "selective"):
            count = describe_recomputation(choices, len(blocks_of(self.model)))
            lines.append(f"use_checkpoint {parallel.recomputation}: {count}; {reasons['use_checkpoint']}")
        if parallel.compile == "auto":
            lines.append(f"compile auto: {'on' if choices.compile else 'off'}; {reasons['compile']}")
        if parallel.matmul_library == "auto" and self._has_libraries:
            lines.append(f"matmul_library auto: {choices.matmul_library}; {reasons['matmul_library']}")
        if parallel.loss_chunk == "auto":
            lines.append(f"loss_chunk auto: {choices.loss_chunk:,} tokens; {reasons['loss_chunk']}")
        return lines


def describe_recomputation(choices: SpeedChoices, blocks: int) -> str:
    count = choices.recomputed_blocks
    return "none" if not count else "full" if count == blocks else f"selective, {count} of {blocks} blocks"
