"""The settings as command-line options, and the options that several commands share."""

import itertools
import json
import os
from collections.abc import Callable
from typing import Any

import click
from click.shell_completion import CompletionItem

from launcher.config import locate
from launcher.config.fields import FieldSpec
from launcher.config.keys import canonical_key, likely_typo_of
from launcher.config.layers import site_settings
from launcher.config.settings import SPECS
from launcher.config.values import as_text
from launcher.errors import InputError, closest
from launcher.runs.ids import find_run, list_runs
from launcher.runs.paths import RunPaths
from launcher.storage import Record

CONFIG_FOLDERS = {"config": locate.TRAIN, "model_config": locate.MODEL, "dataset_config": locate.DATASET}
METAVARS = {bool: "[BOOL]", int: "N", float: "X", str: "TEXT", tuple: "TEXT"}
Flags = dict[str, Any]


class Command(click.Command):
    """Takes hyphens, underscores and either case in its options."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.context_settings["token_normalize_func"] = canonical_key


class SettingsCommand(Command):
    """Takes every setting. Its function gets those given as `flags`, and what follows `--` as `extra_args`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.own_params = list(self.params)
        taken = {param.name for param in self.params}
        self.settings = {key: _option(spec) for key, spec in SPECS.items() if key not in taken}
        self.params += self.settings.values()

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        own = list(itertools.takewhile(lambda word: word != "--", args))
        extra_args = args[len(own) + 1 :]
        if not ctx.resilient_parsing:
            self._check_flags(own)
        rest = super().parse_args(ctx, own)
        values = {key: ctx.params.pop(key, None) for key in self.settings}
        ctx.params.update(
            flags={key: value for key, value in values.items() if isinstance(value, str) or value},
            extra_args=extra_args,
        )
        return rest

    def _check_flags(self, words: list[str]) -> None:
        options = {
            canonical_key(name[2:]): param
            for param in self.params
            if isinstance(param, click.Option)
            for name in param.opts
        }
        for name in ("data", "eval_data"):
            if sum(canonical_key(word.partition("=")[0]) == f"__{name}" for word in words) > 1:
                raise InputError(f"--{name} is given twice.", f"For several sources, write --{name} A,B.")
        awaits_value = ""
        for word in words:
            key = canonical_key(word[2:].partition("=")[0]) if word.startswith("--") else None
            if awaits_value and key in options and "=" not in word:
                raise InputError(
                    f"{awaits_value} needs a value, but {word} follows it.",
                    f"If that is the value, write {awaits_value}={word}.",
                )
            if awaits_value or key in (None, "help"):
                awaits_value = ""
            elif key not in options:
                near = likely_typo_of(str(key), options) or closest(str(key), options)
                hint = (
                    f"Did you mean {options[near].opts[0]}?" if near else "Arguments for your own script go after `--`."
                )
                raise InputError(f"Unknown flag {word.partition('=')[0]}.", hint)
            elif (
                "=" not in word and not options[key].is_flag and not (key in self.settings and SPECS[key].kind is bool)
            ):
                awaits_value = word

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups = {
            f"Options of {self.name}": [record for param in self.own_params if (record := param.get_help_record(ctx))]
        }
        for key in self.settings:
            spec = SPECS[key]
            default = f" [{as_text(spec.default)}]" if spec.default not in (None, "", ()) else ""
            words = f" One of: {', '.join(spec.words)}." if not spec.kind else ""
            groups.setdefault(spec.heading, []).append(
                (f"--{key} {METAVARS.get(spec.kind or str)}", spec.help + words + default)
            )
        for title, rows in groups.items():
            with formatter.section(title):
                formatter.write_dl(rows, col_max=32)


def _option(spec: FieldSpec) -> click.Option:
    def complete(_ctx: click.Context, _param: click.Parameter, incomplete: str) -> list[CompletionItem]:
        words = locate.config_names(CONFIG_FOLDERS[spec.key]) if spec.key in CONFIG_FOLDERS else list(spec.words)
        words += ["True", "False"] * (spec.kind is bool)
        matches = [CompletionItem(word) for word in words if word.startswith(incomplete)]
        return matches or [CompletionItem(incomplete, type="file")] * (spec.kind is str)

    # Values stay text here: one parser reads them from flags and files alike.
    switch: dict[str, Any] = {"is_flag": False, "flag_value": "True"} if spec.kind is bool else {}
    return click.Option([f"--{spec.key}"], multiple=spec.is_list, help=spec.help, shell_complete=complete, **switch)


json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
work_dir_option = click.option("--work_dir", metavar="PATH", help="Where the runs are. [./data, or the site's default]")


def run_argument(required: bool = True) -> Callable[[Any], Any]:
    def complete(ctx: click.Context, _param: click.Parameter, incomplete: str) -> list[str]:
        return [
            run for run in ["last", *list_runs(work_folder(ctx.params.get("work_dir")))] if run.startswith(incomplete)
        ]

    return click.argument("run_id", metavar="ID" if required else "[ID]", required=required, shell_complete=complete)


def work_folder(work_dir: str | None) -> str:
    return os.path.expanduser(work_dir or site_settings().launch.work_dir)


def named_run(work_dir: str | None, run_id: str) -> RunPaths:
    return find_run(work_folder(work_dir), run_id)


def print_json(content: object) -> None:
    click.echo(
        json.dumps(content, indent=2, default=lambda one: one.to_json() if isinstance(one, Record) else str(one))
    )
