"""The quick checks before a launch. What is sure to fail is a problem; what is an estimate is a warning."""

import logging
import os
import shutil
import socket
from dataclasses import replace
from pathlib import Path

from launcher.config.dataset import DataSource, named_sources, training_sources
from launcher.config.job import TrainJob
from launcher.config.locate import is_hub_name
from launcher.config.lora import choose_layers
from launcher.config.model import ModelSpec, load_model_spec
from launcher.config.model_folder import check_has_peft
from launcher.config.parallel import ParallelDims
from launcher.config.positions import positions_of
from launcher.data.sources.files import check_source
from launcher.data.tokenizers.locate import choose_tokenizer
from launcher.data.tokenizers.templates import read_templates
from launcher.errors import InputError, LaunchError, raise_all
from launcher.hardware.gpu_specs import GpuSpec
from launcher.hardware.host import usable_memory
from launcher.hardware.network import port_is_free
from launcher.launch.findings import Findings
from launcher.launch.plan import LaunchPlan
from launcher.launch.pretrained import check_weights, other_config_warnings
from launcher.launch.topology import Topology
from launcher.launch.trackers import check_trackers
from launcher.runs.paths import RunPaths
from launcher.runs.resume import check_base_is_there, check_same_optimizer, check_same_rows
from launcher.sizing.compatibility import (
    check_can_split,
    check_float8_is_installed,
    check_float8_layers,
    check_kind_of_model,
    check_speed_settings,
)
from launcher.sizing.fit import fits, known_shape, workload_of
from launcher.sizing.forecast import checkpoint_bytes, run_disk_bytes
from launcher.sizing.memory import estimate_memory
from launcher.sizing.policy import resolve_precision
from launcher.sizing.same_shape import check_same_shape
from launcher.sizing.suggestions import suggestions
from launcher.sizing.workload import Workload
from launcher.units import size

logger = logging.getLogger(__name__)

MISSING_SOURCES_SHOWN = 3
# With less of its memory free, a GPU counts as in use; with less than the second, as full.
FREE_GPU_SHARE = 0.9
LEAST_FREE_GIB = 1


def check_plan(plan: LaunchPlan) -> LaunchPlan:
    """The plan, with what the checks found added to its warnings and problems."""
    findings = Findings()
    if plan.capabilities.shares_files or not plan.topology.is_remote:
        _check_folders(plan.paths, findings)
        if plan.entry_point.is_bundled:
            _check_training(plan, findings)
    _check_gpus_are_free(plan.topology, findings)
    check_trackers(plan.settings, plan.topology.nodes.allocation is not None, findings)
    return plan.with_findings(findings)


def enforce_checks(plan: LaunchPlan) -> None:
    """Raises all of a checked plan's problems at once, but for those that the user chose to skip."""
    raise_all([problem.error for problem in plan.blocking_problems])
    for problem in plan.problems:
        logger.warning(f"launching in spite of this: {problem.error.message}")
    if not plan.topology.is_remote:
        check_port(plan.topology)


def host_memory_needed(plan: LaunchPlan) -> float:
    """The bytes of tensors that each node surely keeps in its own memory. 0 where that is not known."""
    job, topology = plan.job, plan.topology
    try:
        model = load_model_spec(job.model.config_path)
    except LaunchError:
        return 0
    if not plan.batch:
        return 0
    dims = ParallelDims.of(job.parallel, topology.world_size)
    try:
        work = workload_of(model, job, dims, plan.batch, None)
    except LaunchError:
        return 0
    if not work:
        return 0
    on_cpu = topology.devices.kind == "cpu"
    work = replace(work, offload=job.parallel.offload is True, on_gpu=not on_cpu)
    per_rank = work.own_state_bytes if on_cpu else work.host_bytes(job.checkpoint.async_save)
    return per_rank * topology.nproc_per_node


def check_port(topology: Topology) -> None:
    """Only a port that the user named. Any other is replaced if it turns out to be taken."""
    port = topology.rendezvous.port
    if topology.node_rank == 0 and topology.rendezvous.port_is_given and not port_is_free(port):
        raise InputError(f"master_port {port} is in use on {socket.gethostname()}; choose another, or leave it out.")


def _nearest_existing(path: Path) -> Path:
    return next(folder for folder in [path.absolute(), *path.absolute().parents] if os.path.lexists(folder))


def _check_folders(paths: RunPaths, findings: Findings) -> None:
    for folder in dict.fromkeys(map(_nearest_existing, (paths.logs, paths.checkpoints, paths.tensorboard))):
        if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
            findings.block(InputError(f"{folder} is not a folder that you can write to.", "Choose another --work_dir."))


def _check_training(plan: LaunchPlan, findings: Findings) -> None:
    job, model = plan.job, None
    weights = plan.start.weights if plan.start and not job.data.only_run_dataloader else ""
    try:
        check_weights(weights, plan.requested)
        check_base_is_there(plan.start)
    except InputError as error:
        # The model config may then be the default one, and all that could be said of it would mislead.
        findings.block(error)
        _check_data(job, findings)
        return
    # A config that is missing is a problem of the plan already.
    if os.path.exists(job.model.config_path) or is_hub_name(job.model.config_path):
        with findings.collecting(certain=True):
            model = load_model_spec(job.model.config_path)
            findings.warn(*model.warnings)
    with findings.collecting():
        choose_tokenizer(job.model.tokenizer_path, model.vocab_size if model else None)
    if job.model.chat_template and not is_hub_name(job.model.chat_template):
        with findings.collecting():
            read_templates(job.model.chat_template)
    _check_data(job, findings)
    if job.checkpoint.on_divergence == "rollback" and not job.checkpoint.save:
        hint = "Leave save on, or pass --on_divergence stop."
        findings.block(InputError("on_divergence rollback needs checkpoints, but save is off.", hint), certain=True)
    if plan.start:
        with findings.collecting():
            check_same_rows(job, plan.start)
        with findings.collecting():
            check_same_optimizer(plan.start, job)
    if model and not job.data.only_run_dataloader:
        findings.warn(*other_config_warnings(weights, model))
        _check_positions(model, job.batch.max_length, findings)
        _check_model(plan, model, findings)


def _check_data(job: TrainJob, findings: Findings) -> None:
    sources: list[DataSource] = []
    with findings.collecting(certain=True):
        if job.data.data or os.path.isfile(job.data.dataset_config):
            sources, warnings = training_sources(job.data)
            findings.warn(*warnings)
        if job.evaluation.eval_data:
            held_out, warnings = named_sources(job.evaluation.eval_data, "eval_data", job.data)
            sources += held_out
            findings.warn(*warnings)
    missing = Findings()
    for source in sources:
        with missing.collecting():
            check_source(source)
    findings.problems += missing.problems[:MISSING_SOURCES_SHOWN]
    more = len(missing.problems) - MISSING_SOURCES_SHOWN
    if more > 0:
        findings.block(InputError(f"{more} more sources have such problems.", f"See {job.data.dataset_config}."))


def _check_positions(model: ModelSpec, max_length: int, findings: Findings) -> None:
    positions = positions_of(model)
    if not positions or max_length <= positions.count:
        return
    if positions.is_table:
        findings.block(positions.refusal(max_length), certain=True)
    else:
        findings.warn(positions.warning(max_length))


def _check_model(plan: LaunchPlan, model: ModelSpec, findings: Findings) -> None:
    job, topology = plan.job, plan.topology
    with findings.collecting(certain=True):
        check_can_split(job, model, topology.world_size)
    on_gpu = topology.devices.kind != "cpu"
    capabilities = [gpu.capability for gpu in topology.used_gpus if gpu.capability]
    with findings.collecting():
        precision = resolve_precision(job.parallel, model, on_gpu)
        if topology.devices.kind != "auto" or job.parallel.matmul_library in ("auto", "torch"):
            check_speed_settings(job.parallel, precision, on_gpu, min(capabilities, default=None))
        check_float8_is_installed(job.parallel)
    with findings.collecting(certain=True):
        check_float8_layers(job.parallel, model.config)
    checkpoint = plan.start.checkpoint if plan.start else None
    if checkpoint and job.model.strict_state_dict:
        with findings.collecting():
            check_same_shape(checkpoint.manifest.model, model.config, checkpoint.path)
    with findings.collecting(certain=True):
        check_kind_of_model(job, model.config, model.is_encoder_decoder, topology.world_size)
    if job.lora.lora_r and not _check_lora(plan, model, findings):
        return
    if not plan.batch:
        return
    memories = [gpu.memory_gib for gpu in topology.used_gpus if gpu.memory_gib]
    gpu = GpuSpec(topology.used_gpus[0].name or "GPU", min(memories)) if memories else None
    dims = ParallelDims.of(job.parallel, topology.world_size)
    work = workload_of(model, job, dims, plan.batch, gpu)
    if not work:
        return
    _check_disk(plan, work, findings)
    if not topology.is_remote:
        _check_memory(topology, work, gpu, findings)


def _check_lora(plan: LaunchPlan, model: ModelSpec, findings: Findings) -> bool:
    """Returns False if it names a layer that the model lacks. For other families, a launch's preview looks."""
    with findings.collecting():
        check_has_peft("LoRA")
    if plan.start and not (plan.start.weights or plan.start.checkpoint):
        findings.warn("LoRA freezes the model, and this one has new weights. Name a base with --pretrained_model.")
    shape = known_shape(model, plan.job.batch)
    try:
        if shape:
            choose_layers(plan.job.lora.lora_layer, shape.model_layers)
    except InputError as error:
        findings.block(error, certain=True)
        return False
    return True


def _check_disk(plan: LaunchPlan, work: Workload, findings: Findings) -> None:
    job, folder = plan.job, _nearest_existing(plan.paths.checkpoints)
    if not job.checkpoint.save or not folder.is_dir():
        return
    done = plan.start.stored.step if plan.start and plan.start.stored else 0
    steps_left = None if job.batch.epochs else max(1, job.batch.train_iters - done)
    one, whole = checkpoint_bytes(work), run_disk_bytes(work, job.checkpoint, steps_left)
    free = shutil.disk_usage(folder).free
    if free < one:
        message = f"A checkpoint takes {size(one)}, but {folder} has {size(free)} free."
        findings.block(LaunchError(message, "Free some space, or choose another --work_dir."))
    elif whole and free < whole:
        findings.warn(f"The checkpoints will take {size(whole)}, but {size(free)} are free; set --save_total_limit.")


def _check_memory(topology: Topology, work: Workload, gpu: GpuSpec | None, findings: Findings) -> None:
    state, host_memory = work.own_state_bytes, usable_memory()
    node_state = state * topology.nproc_per_node
    on_cpu = topology.devices.kind == "cpu"
    if (on_cpu or work.offload) and node_state > host_memory:
        if on_cpu:
            where = "this machine has no GPU in use, and"
            hint = "To train on a cluster use --scheduler; to see the command use --dry-run."
        else:
            where = "offload keeps them in the host, which has"
            hint = "Use more nodes."
        message = f"Weights and optimizer take {size(node_state)} per node; {where} {size(host_memory)} of memory."
        findings.block(LaunchError(message, hint))
    elif on_cpu:
        needed = estimate_memory(work).tensors * topology.nproc_per_node
        if needed > host_memory:
            findings.warn(f"It may need {size(needed)} of the {size(host_memory)} of memory.", about_this_node=True)
    elif gpu and not fits(work, gpu):
        ways = suggestions(work, gpu, topology.nnodes, limit=1)
        hint = f"This would fit: {ways[0].flags}" if ways else "Use more GPUs, or a smaller max_length."
        if not work.offload and state > gpu.memory_bytes:
            message = f"Weights and optimizer alone take {size(state)} of each GPU's {gpu.memory_gib:.1f} GiB."
            findings.block(LaunchError(message, hint))
        else:
            message = f"It may not fit: about {size(estimate_memory(work).total)} of {gpu.memory_gib:.1f} GiB."
            findings.warn(f"{message} {hint}", about_this_node=True)


def _check_gpus_are_free(topology: Topology, findings: Findings) -> None:
    for gpu in topology.used_gpus:
        if not gpu.memory_gib or gpu.free_gib is None:
            continue
        if not gpu.pids and gpu.free_gib >= FREE_GPU_SHARE * gpu.memory_gib:
            continue
        owners = f" (processes {', '.join(map(str, gpu.pids))})" if gpu.pids else ""
        message = f"GPU {gpu.index} is in use{owners}: {gpu.free_gib:.1f} of {gpu.memory_gib:.1f} GiB are free."
        hint = "Wait for it, or choose others with CUDA_VISIBLE_DEVICES."
        if gpu.free_gib < LEAST_FREE_GIB:
            findings.block(LaunchError(message, hint))
        else:
            findings.warn(f"{message} {hint}", about_this_node=True)
