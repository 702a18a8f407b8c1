"""Job scripts from templates. Users' text enters them only through the filters here."""

import json
import os
import re
import shlex
from pathlib import Path

import jinja2

from launcher.config.locate import BUNDLED
from launcher.config.settings import SPECS
from launcher.errors import InputError, first_line, shorten
from launcher.launch.command import own_program, quote, shell_line
from launcher.launch.frozen_job import FrozenJob
from launcher.launch.plan import LaunchPlan
from launcher.runs.ids import slug
from launcher.schedulers.containers import with_job_inside
from launcher.units import parse_mebibytes

Variables = dict[str, object]
NODE_TEMPLATE = "node.sh.j2"
"""What each node runs, under the schedulers whose own launcher passes on no environment."""
# No scheduler reads any of these as a quote, a comment or the end of a value.
DIRECTIVE_VALUE = r"[A-Za-z0-9_\[(][A-Za-z0-9_.,:@/+=&|*?!\[\]()-]*"


def shell(value: object) -> str:
    """A word, or a list of words, quoted for bash."""
    if isinstance(value, jinja2.Undefined):
        return str(value)  # Raises, naming the variable.
    return shell_line(value) if isinstance(value, list | tuple) else quote(value)


def directive(value: object, also: str = "") -> str:
    """A directive's value. Schedulers have no common quoting, so what would need any is refused.

    `also` has the further characters that the template's own quotes make safe.
    """
    if not re.fullmatch(DIRECTIVE_VALUE, str(value).translate(dict.fromkeys(map(ord, also)))):
        raise InputError(
            f"{shorten(value)} cannot stand in a scheduler's directive.",
            "Leave out spaces, quotes, $, # and %.",
        )
    return str(value)


def one_line(value: str) -> str:
    """A whole directive of the user's own."""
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


def template_variables(plan: LaunchPlan) -> Variables:
    """What every template gets. Sites' templates use these names, so none may go or change its meaning."""
    request, job = plan.scheduler, FrozenJob.of(plan)
    paths = job.paths
    has_own_fmlaunch = request.container or not plan.capabilities.shares_files
    fmlaunch = ["fmlaunch"] if has_own_fmlaunch else own_program("fmlaunch", "launcher")
    return {
        "run_id": plan.run_id,
        "job_name": "fm-" + slug(plan.run_id),
        "settings": {key: plan.settings[key].value for key in SPECS},
        "nnodes": plan.topology.nnodes,
        "gpus": 0 if plan.topology.devices.kind == "cpu" else plan.topology.nproc_per_node,
        "seconds": plan.time_limit_s,
        "grace_seconds": plan.grace_s,
        "mebibytes": parse_mebibytes(request.mem) if request.mem else None,
        "requeue": plan.entry_point.is_bundled or plan.recovery.max_restarts > 0,
        "attached": not plan.capabilities.starts_nodes,  # The script is run here, and not submitted.
        "directory": job.directory,
        "log_dir": paths.logs,
        "job_log": paths.job_log,
        "control_dir": paths.control,
        "job_file": job.file,
        "job_json": job.text,
        "fmlaunch": [*with_job_inside(split_words(request.container, "container"), plan), *fmlaunch],
        "held": plan.predecessor is not None,
        "successors_dir": paths.successors,
        "release": [],
    }


def render(name: str, variables: Variables, override: str = "") -> str:
    """`name` is looked for in ./templates, then among the bundled ones, which are also `bundled/NAME`.

    `override` is the setting `template`: a file, or another such name.
    """
    bundled = jinja2.FileSystemLoader(BUNDLED / "templates")
    loaders = [jinja2.PrefixLoader({"bundled": bundled}), jinja2.FileSystemLoader("templates"), bundled]
    if override:
        name = os.path.expanduser(override)
        if os.path.isfile(name):
            loaders.insert(0, jinja2.FunctionLoader(lambda wanted: Path(name).read_text() if wanted == name else None))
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
