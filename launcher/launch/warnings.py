"""Warnings for settings that the user chose, but that cannot act or hardly mean what was meant."""

import re
from collections.abc import Iterator, Mapping

from launcher.config.settings import SPECS, TRAIN_SPECS, Layer, Settings

BATCH = ("slurm", "pbs", "lsf", "sge")
SCHEDULERS_OF = {
    **dict.fromkeys(["hosts", "ssh_config", "forward_env"], ("ssh",)),
    **dict.fromkeys(["qos", "gpu_type", "constraint", "nodelist", "exclude"], ("slurm",)),
    **dict.fromkeys(["account", "dependency", "directives"], BATCH),
    **dict.fromkeys(["partition", "time", "cpus_per_task", "mem"], (*BATCH, "kubernetes")),
    **dict.fromkeys(["setup", "template"], (*BATCH, "kubernetes", "ssh")),
    **dict.fromkeys(["image", "volume"], ("kubernetes",)),
    "container": (*BATCH, "ssh"),
    "parallel_env": ("sge",),
}
# What the launcher itself uses, whichever script it starts.
ALWAYS_USED = ("config", "model_unique", "exp_group")
REACH_OTHER_ENTRY = ("model_config", "weight_decay", "offload")
MOST_GPUS_A_NODE = 16


def idle_settings(settings: Settings, environ: Mapping[str, str]) -> Iterator[str]:
    if environ.get("OPTS"):
        yield "$OPTS is not read; put arguments for the entry point after `--`."
    by_reason: dict[str, list[str]] = {}
    for key in settings.given:
        if settings.chosen(key) and (reason := _why_idle(settings, key)):
            by_reason.setdefault(reason, []).append(key)
    for reason, keys in by_reason.items():
        yield f"{', '.join(keys)} {'has' if len(keys) == 1 else 'have'} no effect: {reason}."


def likely_slips(settings: Settings) -> Iterator[str]:
    launch = settings.launch
    if (launch.n_gpus or 0) > MOST_GPUS_A_NODE and launch.device != "cpu":
        yield f"{settings.describe('n_gpus')} counts the GPUs of one node; for several nodes set --nnodes."
    if re.fullmatch(r"\d+:\d+", launch.time):
        yield f"{settings.describe('time')} means minutes and seconds; for hours write {launch.time}:00."


def _why_idle(settings: Settings, key: str) -> str | None:
    spec, launch = SPECS[key], settings.launch
    if key in SCHEDULERS_OF:
        # A site's defaults name its partition for good, also for a quick local run.
        idle = launch.scheduler not in SCHEDULERS_OF[key] and settings[key].layer > Layer.SITE
        return f"the scheduler is {launch.scheduler}" if idle else None
    if key in ALWAYS_USED or key not in TRAIN_SPECS:
        return None
    if settings.bundled:
        return spec.inert or _why_idle_in_trainer(settings, key)
    if not launch.pass_settings:
        return "pass_settings is off"
    if spec.role == "trainer" and key not in REACH_OTHER_ENTRY:
        return f"{launch.entry} gets only the wrapper's arguments; pass others after `--`"
    return spec.inert if key == "local" else None


def _why_idle_in_trainer(settings: Settings, key: str) -> str | None:
    train = settings.train
    schedules = {
        "drop_iters": ("warmupstabledrop", "warmupstableexp"),
        "resume_no_optimze": ("warmupstabledrop", "warmupstableexp"),
        "drop_begin": ("warmupstableexp",),
        "drop_rate": ("warmupstableexp",),
    }
    unused_floor = key == "lr_floor" and train.lr_scheduler == "constant"
    if unused_floor or (key in schedules and train.lr_scheduler not in schedules[key]):
        return f"lr_scheduler is {train.lr_scheduler}"
    if key in ("only_load_model", "load_grad", "load_dataloader_ckpt") and not train.resume_ckpt:
        return "there is no resume_ckpt"
    if key in ("load_grad", "load_dataloader_ckpt") and train.only_load_model:
        return "only_load_model is on"
    if key in ("save_iters", "save_total_limit", "async_save") and not train.save:
        return "save is off"
    if key == "stop_when_end" and train.epochs:
        return "the run ends with its epochs"
    if key == "eval_share" and train.eval_data:
        return "eval_data is given"
    on_cpu = {"offload": train.offload is True, "flash": train.flash != "none"}
    return "the device is the CPU" if settings.launch.device == "cpu" and on_cpu.get(key) else None
