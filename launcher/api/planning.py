"""Looking at a launch without starting it: its checked plan, and a forecast of what it will need."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

from launcher.config.layers import Flags, resolve
from launcher.config.locate import MODEL, is_hub_name, missing_config
from launcher.config.model import ModelSpec, load_model_spec
from launcher.config.parallel import ParallelDims, batch_layout
from launcher.config.settings import Settings
from launcher.config.splitting import counts_to_divide
from launcher.errors import InputError, LaunchError, raise_all
from launcher.hardware.gpu_specs import GpuSpec, named_gpu, recognise_gpu
from launcher.hardware.gpus import Gpu
from launcher.launch.checks import check_plan
from launcher.launch.findings import Findings
from launcher.launch.plan import LaunchPlan, awaits_model, make_plan
from launcher.launch.warnings import likely_slips
from launcher.runs.record import Code, DryRun
from launcher.schedulers.base import Scheduler
from launcher.schedulers.registry import scheduler_named
from launcher.sizing.compatibility import (
    check_can_split,
    check_float8_layers,
    check_kind_of_model,
    check_speed_settings,
)
from launcher.sizing.encoder_decoder import BART_FAMILIES, T5_FAMILIES
from launcher.sizing.fit import workload_of
from launcher.sizing.forecast import Assumptions, Forecast, forecast
from launcher.sizing.shape import FAMILIES

logger = logging.getLogger(__name__)


class UnknownShape(LaunchError):
    """There can be no forecast for this model."""


def scheduler_of(plan: LaunchPlan) -> Scheduler:
    return scheduler_named(plan.scheduler.name)


def unchecked_plan(
    requested: Settings, frozen_configs: Mapping[str, str] | None = None, code: Code | None = None
) -> LaunchPlan:
    capabilities = scheduler_named(requested.scheduler.name).capabilities
    return make_plan(requested, capabilities, os.environ, frozen_configs=frozen_configs, code=code)


def plan_launch(requested: Settings) -> LaunchPlan:
    """The plan, with all that the checks find among its warnings and problems."""
    plan = check_plan(unchecked_plan(requested))
    findings = Findings()
    findings.warn(*scheduler_of(plan).warnings(plan.scheduler))
    return _with_checks_put_off(plan.with_findings(findings))


def _with_checks_put_off(plan: LaunchPlan) -> LaunchPlan:
    """The predecessor may be using the GPUs, and may yet write the files that are missing."""
    if not plan.predecessor:
        return plan
    is_blind = awaits_model(plan.requested)
    later = [problem for problem in plan.problems if is_blind or not problem.certain]
    findings = Findings()
    # With no model, all that could be said would be about the default one.
    texts = [f"{plan.settings.describe('pretrained_model')} does not exist yet."] if is_blind else []
    for text in texts or [problem.error.message for problem in later]:
        findings.warn(f"{text} It is checked again once {plan.predecessor.run_id} has finished.")
    problems = tuple(problem for problem in plan.problems if problem not in later)
    warnings = tuple(warning for warning in plan.warnings if not warning.about_this_node)
    return replace(plan, problems=problems, warnings=warnings, is_unchecked=bool(texts or later)).with_findings(
        findings
    )


def dry_run_report(plan: LaunchPlan) -> DryRun:
    """Raises only the problems that the launch would have on any machine."""
    raise_all([problem.error for problem in plan.problems if problem.certain])
    return plan.report(scheduler_of(plan).script(plan))


def plan_for_advice(requested: Settings) -> LaunchPlan:
    """The bundled entry point's plan for these settings, for commands that only look at a launch."""
    requested = requested.without("after")
    if not requested.bundled:
        requested = replace(requested.without("entry", "module", "pass_settings"), extra_args=())
    if scheduler_named(requested.scheduler.name).capabilities.queues and not requested.machines.n_gpus:
        requested = requested.without("scheduler")  # A queue would insist on a number; this machine has one.
    return unchecked_plan(requested)


def model_of(plan: LaunchPlan) -> ModelSpec:
    path = plan.job.model.config_path
    if not os.path.exists(path) and not is_hub_name(path):
        raise missing_config(MODEL, plan.settings.text("model_config") or plan.settings.names.config)
    return load_model_spec(path)


def forecast_job(flags: Flags, extra_args: Sequence[str], gpu_name: str | None, assumed: Assumptions) -> Forecast:
    """With no `gpu_name`, for this machine's GPUs."""
    requested = resolve(flags, extra_args)
    plan = plan_for_advice(requested)
    gpu = named_gpu(gpu_name) if gpu_name else _detected_gpu(plan.topology.devices.gpus)
    job, model = plan.job, model_of(plan)
    check_can_split(job, model, plan.topology.world_size)
    dims = ParallelDims.of(
        job.parallel, plan.topology.world_size, counts_to_divide(model.text_config, job.parallel.tp_size)
    )
    check_kind_of_model(job, model.config, model.is_encoder_decoder, dims.world_size)
    work = workload_of(model, job, dims, batch_layout(job.batch, dims), gpu)
    for text in (*requested.warnings, *likely_slips(requested), *model.warnings):
        logger.warning(text)
    if not model.config:
        raise UnknownShape(f"Cannot judge {model.name}: its config is not here.", "Pass --model_config FILE.")
    check_float8_layers(job.parallel, model.config)
    if not work:
        hint = f"Known: FM9G configs, {', '.join([*FAMILIES, *T5_FAMILIES, *BART_FAMILIES])}"
        hint += "; but not with code of their own, or with experts in only some layers."
        raise UnknownShape(f"Cannot judge this {model.config['model_type']} model.", hint)
    check_speed_settings(job.parallel, work.precision, on_gpu=True, capability=gpu.capability)
    return forecast(work, job.batch, job.checkpoint, gpu, plan.topology.nnodes, assumed)


def _detected_gpu(gpus: tuple[Gpu, ...]) -> GpuSpec:
    memories = [gpu.memory_gib for gpu in gpus if gpu.memory_gib]
    if not memories:
        raise InputError("This machine shows no GPU to plan for.", "Name one: --gpu H100, or a size such as --gpu 48.")
    name = gpus[0].name or "GPU"
    is_mig_device = gpus[0].alias is not None  # It has only a part of the GPU's speed.
    known = None if is_mig_device else recognise_gpu(name)
    return GpuSpec(name, min(memories), known.tflops if known else None)
