"""Reading a team's edited copy of the old wrapper, as text. It is never run."""

import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path

from launcher.config.loose_json import read_text
from launcher.config.settings import SPECS
from launcher.config.values import parse_value
from launcher.errors import InputError
from launcher.storage import Json

ASSIGNMENT = re.compile(r"""(\s*)(?:export\s+)?(?:args\[["']?([\w-]+)["']?\]|([A-Z][A-Z0-9_]*))=(.*)""")
# The wrapper's variable, its setting, and its value in the stock wrapper.
TOPOLOGY = {
    "GPUS_PER_NODE": ("n_gpus", 8),
    "NNODES": ("nnodes", 1),
    "MASTER_ENDPOINT": ("master_addr", "g3006"),
    "MASTER_ADDR": ("master_addr", "g3006"),
    "MASTER_PORT": ("master_port", 12345),
    "RANK": ("node_rank", 0),
    "NODE_RANK": ("node_rank", 0),
}
STOCK = {key: spec.default for key, spec in SPECS.items()} | dict(TOPOLOGY.values()) | {"model_unique": "8b_0702"}
OF_ONE_RUN = {"model_unique": "a run's name", "resume_ckpt": "a checkpoint", "node_rank": "a node's rank"} | {
    "pretrained_model": "a checkpoint",
    "resume": "a checkpoint",
}


@dataclass
class Imported:
    taken: Json = field(default_factory=dict)
    left: list[str] = field(default_factory=list)


def read_wrapper(path: Path) -> Imported:
    result, assignments = Imported(), {}
    for number, line in enumerate(read_text(path).splitlines(), 1):
        match = ASSIGNMENT.fullmatch(line)
        key = match and (match[2] or TOPOLOGY.get(match[3], [None])[0])
        if match and key:
            assignments[key] = (f"{path}:{number}", match[4], bool(match[1]))  # As in bash, the last one holds.
        elif re.match(r"\s*(export|source|module|conda)\s", line):
            result.left.append(f"{path}:{number}: `{line.strip().partition('=')[0]}` may belong in `setup`")
    if not assignments:
        raise InputError(f'{path} has no line like args["lr"]="1e-5".', "Name your copy of pretrain_dragonfly.sh.")
    for key, (where, text, indented) in assignments.items():
        try:
            value = _literal(key, text, where)
        except InputError as problem:
            result.left.append(problem.message)
            continue
        if value != STOCK[key] and (value or key not in OF_ONE_RUN):
            reason = OF_ONE_RUN.get(key) or ("set only under a condition" if indented else None)
            if reason:
                result.left.append(f"{where}: {key} {value} is {reason}")
            else:
                result.taken[key] = value
    return result


def _literal(key: str, text: str, where: str) -> object:
    if key not in SPECS:
        raise InputError(f"{where}: {key} is no setting")
    # A # starts a comment only at the start of a word.
    word = re.match(r"""(?:"[^"]*"|'[^']*'|[^\s;"'])*""", text)
    unquoted = re.sub(r"'[^']*'", "", word[0] if word else "")
    if not word or re.search(r"[$`(]", unquoted) or text[word.end() :].startswith(("'", '"')):
        raise InputError(f"{where}: {key} is computed by the shell")
    raw = "".join(shlex.split(word[0]))
    # The wrapper took only the exact text True for a switch; its 0 and 1 settings are numbers.
    if SPECS[key].kind is bool and key in ("local", "save", "load_grad", "async_save"):
        return raw == "True"
    return parse_value(SPECS[key], raw, where)
