"""Warnings for settings that the user chose, but that cannot act or hardly mean what was meant."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

from launcher.config.fields import specs_of
from launcher.config.fm9g.arguments import CARRIED_KEYS
from launcher.config.job import TrainJob
from launcher.config.launching import Device, SchedulerSettings
from launcher.config.settings import JOB_SPECS, Layer, Settings
from launcher.config.training import CheckpointSettings
from launcher.launch.capabilities import Capabilities
from launcher.runs.resume import Start

SCHEDULER_KEYS = specs_of(SchedulerSettings).keys() - {"scheduler"}
# The schedules that read each of these.
SCHEDULES_OF = {
    "drop_iters": ("warmupstabledrop", "warmupstableexp"),
    "resume_no_optimze": ("warmupstabledrop", "warmupstableexp"),
    "drop_begin": ("warmupstableexp",),
    "drop_rate": ("warmupstableexp",),
}
MOST_GPUS_PER_NODE = 16


def idle_settings(
    settings: Settings, job: TrainJob, capabilities: Capabilities, device: Device, environ: Mapping[str, str]
) -> Iterator[str]:
    """A warning for each reason why chosen settings have no effect on this launch."""
    if environ.get("OPTS"):
        yield "$OPTS is not read; put arguments for the entry point after `--`."
    by_reason = defaultdict(list)
    for key in settings.given:
        reason = None
        if key in SCHEDULER_KEYS:
            reason = _why_idle_in_scheduler(key, settings, capabilities)
        elif key == "snapshot" and settings.bundled and settings.layer(key) > Layer.SITE:
            reason = "there is no entry or module"
        elif key in JOB_SPECS and settings.bundled:
            reason = JOB_SPECS[key].inert or _why_idle_in_trainer(key, job, device)
        elif key == "resume":
            if settings.text(key) not in ("auto", ""):
                yield (
                    f"resume reaches {settings.entry.target} only as FMLAUNCH_RESUME. It has no effect unless the "
                    "script reads that, or calls launcher.callback.supervise."
                )
        elif key in JOB_SPECS:
            reason = _why_idle_in_other_script(key, settings)
        if reason:
            by_reason[reason].append(key)
    for reason, keys in by_reason.items():
        yield f"{', '.join(keys)} {'has' if len(keys) == 1 else 'have'} no effect: {reason}."


def likely_slips(settings: Settings) -> Iterator[str]:
    saving = CheckpointSettings.from_values({key: settings[key].value for key in ("save_iters", "keep_every")})
    if saving.keep_every and saving.keep_every % saving.save_iters and settings.bundled:
        kept = math.lcm(saving.keep_every, saving.save_iters)
        yield f"keep_every is no multiple of save_iters {saving.save_iters}, so it keeps one every {kept} steps."
    machines, time = settings.machines, settings.scheduler.time
    if (machines.n_gpus or 0) > MOST_GPUS_PER_NODE and machines.device != "cpu":
        yield f"{settings.describe('n_gpus')} counts the GPUs of one node; for several nodes set --nnodes."
    if re.fullmatch(r"\d+:\d+", time):
        yield f"{settings.describe('time')} means minutes and seconds; for hours write {time}:00."


def run_length_slips(job: TrainJob, start: Start | None) -> list[str]:
    """For the bundled entry point. With `epochs` only the data tells how long the run is."""
    ends_at_train_iters = job.batch.stop_when_end and not (job.batch.epochs or job.data.only_run_dataloader)
    is_new = not (start and start.is_own)
    return job.schedule.warmup_warnings(job.batch.train_iters) if ends_at_train_iters and is_new else []


def _why_idle_in_scheduler(key: str, settings: Settings, capabilities: Capabilities) -> str | None:
    # A site's defaults name its partition for good, also for a quick local run.
    if key in capabilities.settings or settings.layer(key) <= Layer.SITE:
        return None
    return f"the scheduler is {settings.scheduler.name}"


def _why_idle_in_other_script(key: str, settings: Settings) -> str | None:
    if not settings.entry.pass_settings:
        return "pass_settings is off"
    if JOB_SPECS[key].role == "trainer" and key not in CARRIED_KEYS:
        return f"{settings.entry.target} gets only the wrapper's arguments; pass others after `--`"
    return JOB_SPECS[key].inert if key == "local" else None


def _why_idle_in_trainer(key: str, job: TrainJob, device: Device) -> str | None:
    schedule, checkpoint = job.schedule.lr_scheduler, job.checkpoint
    if key in SCHEDULES_OF and schedule not in SCHEDULES_OF[key]:
        return f"lr_scheduler is {schedule}"
    if key == "lr_floor" and schedule == "constant":
        return f"lr_scheduler is {schedule}"
    if key in ("only_load_model", "load_grad", "load_dataloader_ckpt") and not checkpoint.resume_ckpt:
        return "there is no resume_ckpt"
    if key in ("load_grad", "load_dataloader_ckpt") and checkpoint.only_load_model:
        return "only_load_model is on"
    if key in ("save_iters", "save_total_limit", "keep_best", "keep_every", "async_save") and not checkpoint.save:
        return "save is off"
    if key == "keep_every" and not checkpoint.save_total_limit:
        return "without save_total_limit every checkpoint is kept"
    if key in ("lora_alpha", "lora_dropout", "lora_layer") and not job.lora.lora_r:
        return "lora_r is not set, so all weights are trained"
    if key == "stop_when_end" and job.batch.epochs:
        return "the run ends with its epochs"
    if key == "eval_share" and job.evaluation.eval_data:
        return "eval_data is given"
    if device == "cpu" and key == "offload" and job.parallel.offload is True:
        return "the device is the CPU"
    if device == "cpu" and key == "flash" and job.parallel.flash != "none":
        return "the device is the CPU"
    return None
