"""launches/: a copy of each launch's record, whose name ends in the checksum of both the copy and run.json."""

import json
import time
from pathlib import Path

from launcher import formats
from launcher.retry import retrying
from launcher.runs.paths import RunPaths
from launcher.shared_fs import list_fresh
from launcher.storage import JsonObject, digest, read_json, read_range

CHECKSUM_LENGTH = 16
LONGEST_RECORD_BYTES = 2**26


def copy_path(paths: RunPaths, content: JsonObject) -> Path:
    checksum = digest(json.loads(json.dumps(content)), CHECKSUM_LENGTH)  # Of what a reader will have.
    return paths.launches / f"{time.strftime('%Y%m%d-%H%M%S')}-{checksum}.json"


def list_copies(paths: RunPaths) -> list[Path]:
    try:
        names = retrying(lambda: list_fresh(paths.launches), f"list {paths.launches}")
    except OSError:
        return []
    return [paths.launches / name for name in sorted(names, reverse=True) if name.endswith(".json")]


def checksum_in_name(copy: Path) -> str | None:
    """None for a copy that version 0.1.0 wrote."""
    ending = copy.stem.rpartition("-")[2]
    return ending if len(ending) == CHECKSUM_LENGTH else None


def checksum_of(file: Path) -> str | None:
    """None if it is missing or garbled."""
    content = read_json(file, formats.RUN_RECORD)
    return None if content is None else digest(content, CHECKSUM_LENGTH)


def is_sound(copy: Path) -> bool:
    found = checksum_of(copy)
    return found is not None and checksum_in_name(copy) in (None, found)


def own_copy(paths: RunPaths) -> Path | None:
    """The sound copy of a damaged run.json, if it is certain which that is. The newest may be of a refused launch."""
    copies = list_copies(paths)
    remains = read_range(paths.record, 0, LONGEST_RECORD_BYTES)
    for copy in filter(is_sound, copies):
        content = read_json(copy, formats.RUN_RECORD) or {}
        if len(copies) == 1 or f'"time": {content.get("time")},'.encode() in remains:
            return copy
    return None


def how_to_restore(paths: RunPaths) -> str:
    copy = own_copy(paths)
    return f"Copy {copy} over it." if copy else f"Copy the file of its latest launch from {paths.launches} over it."
