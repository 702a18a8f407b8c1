"""The bundled entry point's arguments: rendered from a TrainJob by the launcher, and parsed by each worker."""

import dataclasses
import logging
from collections.abc import Sequence

import click

from launcher.config.fields import SettingValue
from launcher.config.fm9g.arguments import CARRIED_KEYS, wrapper_args
from launcher.config.job import JobPaths, TrainJob
from launcher.config.keys import canonical_key
from launcher.config.settings import JOB_SPECS, TRAIN_SPECS
from launcher.config.values import as_text, parse_value
from launcher.errors import InputError, closest, shorten

logger = logging.getLogger(__name__)

# The wrapper gives these with no value.
SWITCHES = ("offload", "load_grad", "async_save")
PATH_NAMES = [field.name for field in dataclasses.fields(JobPaths)]
# The wrapper's names for two settings.
ALIASES = {"dataset_config": "--dataset", "resume_ckpt": "--load"}


def render_trainer_args(job: TrainJob) -> list[str]:
    """The wrapper's arguments, then each setting of our own that is not at its default."""
    args = wrapper_args(job, bundled=True)
    for key, value in job.to_values().items():
        spec = JOB_SPECS[key]
        if spec.role == "trainer" and key not in CARRIED_KEYS and value != spec.default:
            args += [spec.flag, as_text(value)]
    return [*args, "--cache_dir", job.paths.cache_dir]


def parse_trainer_args(args: Sequence[str]) -> TrainJob:
    """The job that `args` describe. As in the old trainer, nothing is offloaded or saved unless they say so."""
    return with_arguments(TrainJob.from_values({"offload": False, "save": False}), args)


def with_arguments(job: TrainJob, args: Sequence[str]) -> TrainJob:
    """`job`, with what `args` say on top."""
    if not args:
        return job
    texts = _parse(args)
    paths = {name: text for name, text in texts.items() if name in PATH_NAMES}
    values: dict[str, SettingValue] = {"save": True} if "save" in paths else {}
    for key, text in texts.items():
        if key in JOB_SPECS and key not in paths:
            values[key] = parse_value(JOB_SPECS[key], text, "entry point's arguments")
        elif key in TRAIN_SPECS and key not in paths:
            logger.warning(f"--{key} has no effect among the entry point's arguments; it is fmlaunch's own.")
    return TrainJob.from_values(job.to_values() | values, dataclasses.replace(job.paths, **paths))


def _parse(args: Sequence[str]) -> dict[str, str]:
    """The text of each argument that is given, by key. Of two, the later holds."""
    options: list[click.Parameter] = []
    for key in dict.fromkeys([*TRAIN_SPECS, *PATH_NAMES, "save_name"]):
        names = [key, f"--{key}", ALIASES[key]] if key in ALIASES else [f"--{key}"]
        if key in SWITCHES:
            options.append(click.Option(names, is_flag=False, flag_value="True"))
        else:
            options.append(click.Option(names))
    command = click.Command("entry point", params=options, add_help_option=False)
    try:
        context = command.make_context(None, list(args), token_normalize_func=canonical_key, allow_extra_args=True)
    except click.NoSuchOption as error:
        raise _unknown_argument(error.option_name) from None
    except click.BadOptionUsage as error:
        raise InputError(f"{error.option_name} needs a value.", f"Write {error.option_name} VALUE.") from None
    if context.args:
        raise _unknown_argument(context.args[0])
    return {key: text for key, text in context.params.items() if text is not None}


def _unknown_argument(word: str) -> InputError:
    near = closest(canonical_key(word.removeprefix("--")), TRAIN_SPECS)
    return InputError(
        f"The bundled entry point has no argument {shorten(word)}.",
        f"Did you mean --{near}?" if near else "To run another script, name it with --entry.",
    )
