"""Job scripts from templates. Users' text enters them only through the filters here."""

import json
import os
import re
import shlex
from pathlib import Path
from typing import Any

import jinja2

from launcher.config.locate import BUNDLED
from launcher.errors import InputError, first_line, shorten
from launcher.launch.command import own_program, quote, shell_line
from launcher.launch.job import Job
from launcher.launch.plan import LaunchPlan
from launcher.runs.ids import slug
from launcher.storage import Json
from launcher.units import parse_mebibytes, parse_time_limit

# No scheduler reads any of these as a quote, a comment or the end of a value.
DIRECTIVE_VALUE = r"[A-Za-z0-9_\[(][A-Za-z0-9_.,:@/+=&|*?!\[\]()-]*"


def shell(value: Any) -> str:
    if isinstance(value, jinja2.Undefined):
        return str(value)  # Raises, naming the variable.
    return shell_line(value) if isinstance(value, list | tuple) else quote(value)


def directive(value: object) -> str:
    if not re.fullmatch(DIRECTIVE_VALUE, str(value)):
        raise InputError(
            f"{shorten(value)} cannot stand in a scheduler's directive.",
            "Leave out spaces, quotes, $, # and %.",
        )
    return str(value)


def one_line(value: str) -> str:
    if not value.isprintable() or not value.startswith("-"):
        raise InputError(
            f"directives cannot be {shorten(value)}.",
            "Each is one line that starts with -, such as --exclusive.",
        )
    return value


def yaml(value: object) -> str:
    """JSON is YAML, but for surrogate pairs."""
    text = json.dumps(value, ensure_ascii=False)
    if re.search("[\ud800-\udfff]", text):
        raise InputError(f"{shorten(value)} is not UTF-8, so a manifest cannot hold it.", "Rename it.")
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in text)


def clock(seconds: int) -> str:
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"


def split_words(text: str, key: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise InputError(f"{key} cannot be {shorten(text)}: {error}.", "Quote it as you would for a shell.") from None


def template_variables(plan: LaunchPlan, job: Job) -> Json:
    launch, paths = plan.settings.launch, job.paths
    seconds = parse_time_limit(launch.time) if launch.time else None
    # A container has its own fmlaunch.
    own = ["fmlaunch"] if launch.container or launch.scheduler == "kubernetes" else own_program("fmlaunch", "launcher")
    return {
        "run_id": plan.run_id,
        "job_name": "fm-" + slug(plan.run_id),
        "settings": {key: entry.value for key, entry in plan.settings.report().items()},
        "nnodes": plan.nnodes,
        "gpus": 0 if launch.device == "cpu" else plan.n_gpus,
        "seconds": seconds,
        "grace_seconds": max(1, min(launch.stop_grace, seconds // 4)) if seconds else launch.stop_grace,
        "mebibytes": parse_mebibytes(launch.mem) if launch.mem else None,
        "requeue": plan.settings.bundled or launch.max_restarts > 0,
        "directory": job.directory,
        "log_dir": paths.logs,
        "job_log": paths.job_log,
        "control_dir": paths.control,
        "job_file": job.file,
        "job_json": job.text,
        "fmlaunch": [*split_words(launch.container, "container"), *own],
    }


def render(name: str, variables: Json, override: str = "") -> str:
    """`name` is looked for in ./templates, then among the bundled ones, which are also `bundled/NAME`."""
    bundled = jinja2.FileSystemLoader(BUNDLED / "templates")
    loaders = [jinja2.PrefixLoader({"bundled": bundled}), jinja2.FileSystemLoader("templates"), bundled]
    if override := os.path.expanduser(override):
        name = override
        if os.path.isfile(override):
            loaders.insert(
                0,
                jinja2.FunctionLoader(lambda wanted: Path(override).read_text() if wanted == override else None),
            )
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        # The usual {# would be bash's ${#array[@]}.
        comment_start_string="{##",
        comment_end_string="##}",
    )
    environment.filters.update(shell=shell, directive=directive, one_line=one_line, yaml=yaml, clock=clock)
    try:
        return environment.get_template(name).render(variables)
    except jinja2.TemplateNotFound as error:
        raise InputError(f"There is no template {error.name}.", "Name a file, or one in ./templates.") from None
    except jinja2.TemplateSyntaxError as error:
        raise InputError(f"{error.filename or name}:{error.lineno}: {error.message}", "Mend the template.") from None
    except RecursionError:
        raise InputError(f"The template {name} extends itself.", f'Write {{% extends "bundled/{name}" %}}.') from None
    except (jinja2.TemplateError, UnicodeError, TypeError) as error:
        raise InputError(
            f"The template {name}: {first_line(error)}.", f"Its variables: {', '.join(variables)}."
        ) from None
