"""The files that a job is started from, beside the frozen job itself: its script, and the copies of its configs."""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path

from launcher.errors import FailureKind, LaunchError
from launcher.retry import retrying
from launcher.runs.paths import RunPaths
from launcher.storage import digest, read_range, write_text

NAME_DIGEST_LENGTH = 12
NAME_OF_JOB = re.compile(r"[0-9a-f]{12}\.json")
NAME_OF_CONFIG = re.compile(r"\w+_config-[0-9a-f]{12}\.json")
LONGEST_FILE_BYTES = 2**26


def write_if_different(path: Path, text: str) -> None:
    """Raises StorageError if it cannot be read or written."""
    content = text.encode("utf-8", "surrogateescape")
    if read_range(path, 0, len(content) + 1) != content:
        retrying(lambda: path.parent.mkdir(parents=True, exist_ok=True), f"create {path.parent}")
        retrying(lambda: write_text(path, text), f"write {path}")


def read_whole(path: Path) -> bytes:
    return read_range(path, 0, LONGEST_FILE_BYTES)


def config_name(key: str, content: object) -> str:
    """It ends in the checksum of the content."""
    return f"{key}-{digest(content, NAME_DIGEST_LENGTH)}.json"


def is_sound_config(path: Path) -> bool:
    return _fits_name(path, read_whole(path))


def _fits_name(path: Path, text: bytes) -> bool:
    try:
        return path.name == config_name(path.stem.rpartition("-")[0], json.loads(text.decode()))
    except (ValueError, RecursionError):
        return False


def read_frozen_configs(paths: RunPaths, files: Iterable[str]) -> dict[Path, str]:
    """The text of those of a launch's config files that are a job's copies. Raises LaunchError if one is damaged."""
    copies = [path for path in map(Path, files) if os.path.abspath(path.parent) == os.path.abspath(paths.jobs)]
    texts = {path: read_whole(path) for path in copies if NAME_OF_CONFIG.fullmatch(path.name)}
    for path, text in texts.items():
        if not _fits_name(path, text):
            raise LaunchError(f"{path} fails its checksum.", "`fmlaunch resume` writes it again.", FailureKind.DAMAGE)
    return {path: text.decode() for path, text in texts.items()}


def store_script(paths: RunPaths, script: str) -> None:
    """The checksum is a file of its own, which bash can compare, and which can be removed to run an edited script."""
    write_if_different(paths.job_script, script)
    write_if_different(paths.job_script_checksum, _checksum(script.encode("utf-8", "surrogateescape")))


def is_sound_script(paths: RunPaths) -> bool:
    return read_whole(paths.job_script_checksum) == _checksum(read_whole(paths.job_script)).encode()


def _checksum(content: bytes) -> str:
    """As sha256sum prints it for its standard input."""
    return f"{hashlib.sha256(content).hexdigest()}  -\n"
