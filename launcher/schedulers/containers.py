"""The words of `container`, with what Pyxis and Apptainer need to see the job's folders and variables."""

import contextlib
import os
import re
from pathlib import Path

from launcher.config.dataset import training_sources
from launcher.data.sources.token_names import index_beside, megatron_tokens
from launcher.errors import InputError, LaunchError, shorten
from launcher.launch.plan import LaunchPlan
from launcher.launch.resolve import PATH_KEYS
from launcher.schedulers.variables import forwarded, with_trackers

APPTAINERS = ("apptainer", "singularity")


def with_job_inside(words: list[str], plan: LaunchPlan) -> list[str]:
    """Any other program's words stay as they are."""
    if any(word.startswith(("--container-image", "--container-name")) for word in words):
        return _for_pyxis(words, plan)
    program = next((at for at, word in enumerate(words) if Path(word).name in APPTAINERS), len(words))
    verb = next((at for at in range(program, len(words)) if words[at] in ("exec", "run")), None)
    if verb is None:
        return words
    return [*words[: verb + 1], f"--bind={','.join(_paths_to_mount(plan, words))}", *words[verb + 1 :]]


def _for_pyxis(words: list[str], plan: LaunchPlan) -> list[str]:
    """Of an option that is given twice it takes one, so the user's own are joined with ours."""
    mounts = [f"{path}:{path}" for path in _paths_to_mount(plan, words)]
    # The image's variables beat all others but these.
    set_up = re.findall(r"(\w+)=", " ".join(plan.scheduler.setup))
    variables = forwarded(with_trackers(plan.settings), [*os.environ, *set_up])
    ours = []
    for option, values in (("--container-mounts", mounts), ("--container-env", variables)):
        own, words = _take_option(option, words)
        if own or values:
            ours.append(f"{option}={','.join([*own, *values])}")
    return [*ours, *words]


def _take_option(option: str, words: list[str]) -> tuple[list[str], list[str]]:
    """Its values, and the other words."""
    values, others, rest = [], [], iter(words)
    for word in rest:
        if word == option:
            values.append(next(rest, ""))
        elif word.startswith(f"{option}="):
            values.append(word.partition("=")[2])
        else:
            others.append(word)
    return values, others


def _paths_to_mount(plan: LaunchPlan, words: list[str]) -> list[str]:
    """None within another, and none where the user mounts something."""
    inputs = [plan.settings.text(key) for key in (*PATH_KEYS, "model_config") if key != "entry"]
    inputs += [os.path.dirname(plan.settings.entry.script), os.environ.get("HF_HOME", "")]
    if plan.entry_point.is_bundled:
        with contextlib.suppress(LaunchError):  # The checks report it.
            for source in training_sources(plan.job.data)[0]:
                tokens = megatron_tokens(source.path) or source.path
                inputs += filter(None, [tokens, index_beside(tokens)])
    # A glob's files lie in the folder before its first wildcard.
    inputs = [re.sub(r"[^/]*[*?\[].*", "", name) for text in inputs for name in text.split(",")]
    needed = [os.getcwd(), plan.paths.work_dir, plan.job.paths.cache_dir, *filter(os.path.exists, inputs)]
    paths = {Path(spell(path)) for path in needed for spell in (os.path.abspath, os.path.realpath)} - {Path("/")}
    targets = {target for word in words for target in re.findall(r":(/[^:,]*)", word)}
    outermost = sorted(str(path) for path in paths if paths.isdisjoint(path.parents))
    for path in outermost:
        if re.search("[,:]", path):
            raise InputError(f"A container cannot mount {shorten(path)}.", "Use a path with no comma and no colon.")
    return [path for path in outermost if path not in targets]
