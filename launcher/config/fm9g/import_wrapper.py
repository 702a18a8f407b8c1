"""Reading a team's edited copy of the old wrapper, as text. It is never run."""

import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path

from launcher.config.fields import SettingValue
from launcher.config.reader import read_text
from launcher.config.settings import SPECS
from launcher.config.values import parse_value
from launcher.errors import InputError

ASSIGNMENT = re.compile(
    r"""(?P<indent>\s*)(?:export\s+)?(?:args\[["']?(?P<key>[\w-]+)["']?\]|(?P<variable>[A-Z][A-Z0-9_]*))=(?P<text>.*)"""
)
# The wrapper's variables, and our settings for them.
VARIABLES = {
    "GPUS_PER_NODE": "n_gpus",
    "NNODES": "nnodes",
    "MASTER_ENDPOINT": "master_addr",
    "MASTER_ADDR": "master_addr",
    "MASTER_PORT": "master_port",
    "RANK": "node_rank",
    "NODE_RANK": "node_rank",
}
# Where the stock wrapper differs from our defaults.
STOCK_VALUES: dict[str, SettingValue] = {
    "model_unique": "8b_0702",
    "n_gpus": 8,
    "nnodes": 1,
    "master_addr": "g3006",
    "master_port": 12345,
    "node_rank": 0,
}
# These make no default for a site.
OF_ONE_RUN = {
    "model_unique": "a run's name",
    "node_rank": "a node's rank",
    "pretrained_model": "a checkpoint",
    "resume": "a checkpoint",
    "resume_ckpt": "a checkpoint",
}
# The wrapper took only the exact text True for these; its 0 and 1 settings are numbers.
TEXT_SWITCHES = ("local", "save", "load_grad", "async_save")


@dataclass
class ImportedWrapper:
    taken: dict[str, SettingValue] = field(default_factory=dict)
    """The team's edits, as settings."""
    left: list[str] = field(default_factory=list)
    """Each line that could not be taken, and why."""


@dataclass(frozen=True)
class _Assignment:
    where: str
    text: str
    is_indented: bool


def import_wrapper(path: Path) -> ImportedWrapper:
    """The settings in which the wrapper at `path` differs from the stock one."""
    text, warnings = read_text(path)
    imported = ImportedWrapper(left=warnings)
    assignments: dict[str, _Assignment] = {}
    for number, line in enumerate(text.splitlines(), 1):
        match = ASSIGNMENT.fullmatch(line)
        key = match and (match["key"] or VARIABLES.get(match["variable"]))
        if match and key:
            # As in bash, the last one holds.
            assignments[key] = _Assignment(f"{path}:{number}", match["text"], bool(match["indent"]))
        elif re.match(r"\s*(export|source|module|conda)\s", line):
            imported.left.append(f"{path}:{number}: `{line.strip().partition('=')[0]}` may belong in `setup`")
    if not assignments:
        raise InputError(f'{path} has no line like args["lr"]="1e-5".', "Name your copy of pretrain_dragonfly.sh.")
    for key, assignment in assignments.items():
        _take_if_edited(imported, key, assignment)
    return imported


def _take_if_edited(imported: ImportedWrapper, key: str, assignment: _Assignment) -> None:
    try:
        value = _literal_value(key, assignment)
    except InputError as problem:
        imported.left.append(problem.message)
        return
    if value == STOCK_VALUES.get(key, SPECS[key].default) or (key in OF_ONE_RUN and not value):
        return
    if key in OF_ONE_RUN:
        imported.left.append(f"{assignment.where}: {key} {value} is {OF_ONE_RUN[key]}")
    elif assignment.is_indented:
        imported.left.append(f"{assignment.where}: {key} {value} is set only under a condition")
    else:
        imported.taken[key] = value


def _literal_value(key: str, assignment: _Assignment) -> SettingValue:
    if key not in SPECS:
        raise InputError(f"{assignment.where}: {key} is no setting")
    # A # starts a comment only at the start of a word.
    match = re.match(r"""(?:"[^"]*"|'[^']*'|[^\s;"'])*""", assignment.text)
    word = match[0] if match else ""
    expandable = re.sub(r"'[^']*'", "", word)
    has_open_quote = assignment.text[len(word) :].startswith(("'", '"'))
    if re.search(r"[$`(]", expandable) or has_open_quote:
        raise InputError(f"{assignment.where}: {key} is computed by the shell")
    raw = "".join(shlex.split(word))
    if key in TEXT_SWITCHES:
        return raw == "True"
    return parse_value(SPECS[key], raw, assignment.where)
