"""The quick checks before a launch. What is certain is a problem; what is an estimate is a warning."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from launcher.config.dataset import DataSource, named_sources, training_sources
from launcher.config.locate import is_hub_name
from launcher.config.model import check_same_shape, load_model_spec
from launcher.config.parallel import ParallelDims, check_tensor_parallel
from launcher.data.sources.files import check_source
from launcher.data.tokenizers.locate import choose_tokenizer
from launcher.errors import FailureKind, InputError, LaunchError
from launcher.hardware.gpu_specs import GpuSpec
from launcher.hardware.host import usable_memory
from launcher.launch.plan import CERTAIN, LaunchPlan
from launcher.launch.topology import Findings
from launcher.sizing.fit import fits, suggestions, workload_of
from launcher.sizing.forecast import checkpoint_bytes, run_disk_bytes
from launcher.sizing.memory import Workload, estimate_memory
from launcher.sizing.policy import STATE_BYTES
from launcher.units import GIB, size

ELSEWHERE = "To train on a cluster use --scheduler; to see the command use --dry-run."
MISSING_SOURCES_SHOWN = 3


def check_plan(plan: LaunchPlan) -> LaunchPlan:
    """The plan, with what the checks found added to its warnings and problems."""
    found = Findings(list(plan.warnings), [*plan.settings.refusals, *plan.problems])
    # A pod has files of its own, which this machine cannot see.
    if not (plan.is_remote and plan.settings.launch.scheduler == "kubernetes"):
        _check_folder(plan, found)
        if plan.settings.bundled:
            _check_training(plan, found)
    _check_gpus_are_free(plan, found)
    return replace(plan, warnings=found.warnings, problems=found.problems)


@contextlib.contextmanager
def _noting(found: Findings, kind: FailureKind | None = None) -> Iterator[None]:
    try:
        yield
    except LaunchError as problem:
        problem.kind = kind or problem.kind
        found.problems.append(problem)


def _existing_folder(path: Path) -> Path:
    return next(folder for folder in [path.absolute(), *path.absolute().parents] if os.path.lexists(folder))


def _check_folder(plan: LaunchPlan, found: Findings) -> None:
    for folder in dict.fromkeys(
        map(_existing_folder, (plan.paths.logs, plan.paths.checkpoints, plan.paths.tensorboard))
    ):
        if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
            found.problems.append(
                InputError(f"{folder} is not a folder that you can write to.", "Choose another --work_dir.")
            )


def _check_training(plan: LaunchPlan, found: Findings) -> None:
    job, model = plan.job, None
    if os.path.exists(job.model.config_path) or is_hub_name(job.model.config_path):
        with _noting(found, CERTAIN):
            model = load_model_spec(job.model.config_path)
            found.warnings += model.warnings
    with _noting(found):
        choose_tokenizer(job.model.tokenizer_path, model.vocab_size if model else None)
    _check_data(plan, found)
    if not model or job.data.only_run_dataloader:
        return
    with _noting(found, CERTAIN):
        check_tensor_parallel(model.text_config, job.parallel.tp_size)
    if plan.start and plan.start.checkpoint and job.model.strict_state_dict:
        with _noting(found):
            check_same_shape(plan.start.checkpoint.manifest.model, model.config, plan.start.checkpoint.path)
    memories = [gpu.memory_gib for gpu in plan.gpus[: plan.n_gpus] if gpu.memory_gib]
    card = GpuSpec(plan.gpus[0].name or "GPU", min(memories)) if memories else None
    if plan.batch and (
        setup := workload_of(
            model,
            job.parallel,
            ParallelDims.of(job.parallel, plan.nnodes * plan.n_gpus),
            plan.batch,
            job.batch.max_length,
            card,
        )
    ):
        _check_disk(plan, setup, found)
        if not plan.is_remote:
            _check_memory(plan, setup, card, found)


def _check_data(plan: LaunchPlan, found: Findings) -> None:
    job = plan.job
    sources: list[DataSource] = []
    with _noting(found, CERTAIN):
        if job.data.data or os.path.isfile(job.data.dataset_config):
            sources, warnings = training_sources(job.data)
            found.warnings += warnings
        sources += named_sources(job.evaluation.eval_data, "eval_data", job.data)[0] if job.evaluation.eval_data else []
    missing = Findings()
    for source in sources:
        with _noting(missing):
            check_source(source)
    found.problems += missing.problems[:MISSING_SOURCES_SHOWN]
    if (more := len(missing.problems) - MISSING_SOURCES_SHOWN) > 0:
        found.problems.append(InputError(f"{more} more sources have such problems.", f"See {job.data.dataset_config}."))


def _check_disk(plan: LaunchPlan, setup: Workload, found: Findings) -> None:
    job, folder = plan.job, _existing_folder(plan.paths.checkpoints)
    if not job.checkpoint.save or not folder.is_dir():
        return
    done = plan.start.checkpoint.step if plan.start and plan.start.checkpoint and plan.start.keeps_step else 0
    one, whole = (
        checkpoint_bytes(setup),
        run_disk_bytes(setup, job.checkpoint, None if job.batch.epochs else max(1, job.batch.train_iters - done)),
    )
    free = shutil.disk_usage(folder).free
    if free < one:
        message = f"A checkpoint takes {size(one)}, but {folder} has {size(free)} free."
        found.problems.append(LaunchError(message, "Free some space, or choose another --work_dir."))
    elif whole and free < whole:
        found.warnings.append(
            f"The checkpoints will take {size(whole)}, but {size(free)} are free; set --save_total_limit."
        )


def _check_memory(plan: LaunchPlan, setup: Workload, card: GpuSpec | None, found: Findings) -> None:
    state, memory = STATE_BYTES * setup.own_parameters, usable_memory()
    on_cpu = plan.settings.launch.device == "cpu"
    if (on_cpu or setup.offload) and state * plan.n_gpus > memory:
        where = "this machine has no GPU in use, and" if on_cpu else "offload keeps them in the host, which has"
        message = f"Weights and optimizer take {size(state * plan.n_gpus)} a node; {where} {size(memory)} of memory."
        found.problems.append(LaunchError(message, ELSEWHERE if on_cpu else "Use more nodes."))
    elif on_cpu and estimate_memory(setup).tensors * plan.n_gpus > memory:
        found.warnings.append(
            f"It may need {size(estimate_memory(setup).tensors * plan.n_gpus)} of the {size(memory)} of memory."
        )
    elif card and not fits(setup, card):
        ways = suggestions(setup, card, plan.nnodes, limit=1)
        hint = f"This would fit: {ways[0].flags}" if ways else "Use more GPUs, or a smaller max_length."
        if not setup.offload and state > card.memory_gib * GIB:
            message = f"Weights and optimizer alone take {size(state)} of each GPU's {card.memory_gib:.1f} GiB."
            found.problems.append(LaunchError(message, hint))
        else:
            found.warnings.append(
                f"It may not fit: about {size(estimate_memory(setup).total)} of {card.memory_gib:.1f} GiB. {hint}"
            )


def _check_gpus_are_free(plan: LaunchPlan, found: Findings) -> None:
    for gpu in plan.gpus[: plan.n_gpus]:
        if gpu.memory_gib and gpu.free_gib is not None and (gpu.pids or gpu.free_gib < 0.9 * gpu.memory_gib):
            owners = f" (processes {', '.join(map(str, gpu.pids))})" if gpu.pids else ""
            message = f"GPU {gpu.index} is in use{owners}: {gpu.free_gib:.1f} of {gpu.memory_gib:.1f} GiB are free."
            hint = "Wait for it, or choose others with CUDA_VISIBLE_DEVICES."
            if gpu.free_gib < 1:
                found.problems.append(LaunchError(message, hint))
            else:
                found.warnings.append(f"{message} {hint}")
