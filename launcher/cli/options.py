"""The settings as command-line options, and the options that several commands share."""

import itertools
import json
from collections.abc import Callable
from typing import Any, TypeVar

import click
from click.shell_completion import CompletionItem

from launcher.api.records import work_folder
from launcher.config import locate
from launcher.config.fields import FieldSpec
from launcher.config.keys import canonical_key, likely_typo_of
from launcher.config.settings import SPECS
from launcher.config.values import as_text
from launcher.errors import InputError, closest
from launcher.runs.ids import list_runs
from launcher.storage import Record

CONFIG_FOLDERS = {"config": locate.TRAIN, "model_config": locate.MODEL, "dataset_config": locate.DATASET}
METAVARS: dict[type | None, str] = {bool: "[BOOL]", int: "N", float: "X"}
# A second of these would silently replace the first, where the user means both.
LIST_KEYS = ("data", "eval_data", "lora_layer", "lora_target")

Function = TypeVar("Function", bound=Callable[..., object])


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
        ctx.params["flags"] = {key: value for key, value in values.items() if isinstance(value, str) or value}
        ctx.params["extra_args"] = extra_args
        return rest

    def _check_flags(self, words: list[str]) -> None:
        """For the slips that click would let pass, or word badly."""
        for name in LIST_KEYS:
            if [_key_of(word) for word in words].count(name) > 1:
                raise InputError(f"--{name} is given twice.", f"For several, write --{name} A,B.")
        options = {
            canonical_key(name[2:]): param
            for param in self.params
            if isinstance(param, click.Option)
            for name in param.opts
        }
        awaiting_value = None
        for word in words:
            key = _key_of(word)
            if awaiting_value:
                if key in options and "=" not in word:
                    raise InputError(
                        f"{awaiting_value} needs a value, but {word} follows it.",
                        f"If that is the value, write {awaiting_value}={word}.",
                    )
                awaiting_value = None
            elif key is not None and key != "help":
                if key not in options:
                    raise _unknown_flag(word, key, options)
                is_switch = options[key].is_flag or (key in self.settings and SPECS[key].kind is bool)
                if not is_switch and "=" not in word:
                    awaiting_value = word

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        own_rows = [param.get_help_record(ctx) for param in self.own_params]
        sections = {f"Options of {self.name}": [row for row in own_rows if row]}
        for key in self.settings:
            sections.setdefault(SPECS[key].heading, []).append(_help_row(SPECS[key]))
        for title, rows in sections.items():
            with formatter.section(title):
                formatter.write_dl(rows, col_max=32)


def _key_of(word: str) -> str | None:
    """None for a word that is no long option."""
    return canonical_key(word[2:].partition("=")[0]) if word.startswith("--") else None


def _unknown_flag(word: str, key: str, options: dict[str, click.Option]) -> InputError:
    near = likely_typo_of(key, options) or closest(key, options)
    hint = f"Did you mean {options[near].opts[0]}?" if near else "Arguments for your own script go after `--`."
    return InputError(f"Unknown flag {word.partition('=')[0]}.", hint)


def _help_row(spec: FieldSpec) -> tuple[str, str]:
    text = spec.help
    if not spec.kind:
        text += f" One of: {', '.join(spec.words)}."
    if spec.default not in (None, "", ()):
        text += f" [{as_text(spec.default)}]"
    return f"--{spec.key} {METAVARS.get(spec.kind, 'TEXT')}", text


def _option(spec: FieldSpec) -> click.Option:
    """Its value stays text: flags and files are validated alike."""

    def complete(_ctx: click.Context, _param: click.Parameter, incomplete: str) -> list[CompletionItem]:
        words = locate.config_names(CONFIG_FOLDERS[spec.key]) if spec.key in CONFIG_FOLDERS else list(spec.words)
        if spec.kind is bool:
            words += ["True", "False"]
        matches = [CompletionItem(word) for word in words if word.startswith(incomplete)]
        if not matches and spec.kind is str:
            return [CompletionItem(incomplete, type="file")]
        return matches

    names = [f"--{name}" for name in (spec.key, spec.alias) if name]
    if spec.kind is bool:
        return click.Option(names, is_flag=False, flag_value="True", help=spec.help, shell_complete=complete)
    return click.Option(names, multiple=spec.is_list, help=spec.help, shell_complete=complete)


json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
work_dir_option = click.option("--work_dir", metavar="PATH", help="Where the runs are. [./data, or the site's default]")


def _complete_run(ctx: click.Context, _param: click.Parameter, incomplete: str) -> list[str]:
    names = ["last", *list_runs(work_folder(ctx.params.get("work_dir")))]
    return [name for name in names if name.startswith(incomplete)]


def run_argument() -> Callable[[Function], Function]:
    return click.argument("run_id", metavar="ID", shell_complete=_complete_run)


def runs_argument(required: bool = False) -> Callable[[Function], Function]:
    metavar = "ID..." if required else "[ID]..."
    return click.argument("run_ids", nargs=-1, metavar=metavar, required=required, shell_complete=_complete_run)


def json_text(content: object, indent: int | None = 2) -> str:
    """Records may stand anywhere in `content`."""
    return json.dumps(
        content, indent=indent, default=lambda one: one.to_json() if isinstance(one, Record) else str(one)
    )


def print_json(content: object) -> None:
    click.echo(json_text(content))
