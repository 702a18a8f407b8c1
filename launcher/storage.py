"""Small versioned files that are whole or absent, also on NFS and Lustre."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from launcher.errors import InputError

Json = dict[str, Any]
FORMAT = 1


def temporary_beside(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")


@contextlib.contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[IO[bytes]]:
    """Write beside `path`, and take its name only once everything is written."""
    temporary = temporary_beside(path)
    try:
        with temporary.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str, durable: bool = True) -> None:
    with replacing(path, durable) as file:
        file.write(text.encode("utf-8", "surrogateescape"))


def write_json(path: Path, content: Json, durable: bool = True) -> None:
    write_text(path, json.dumps({"format": FORMAT, **content}, indent=1) + "\n", durable)


def read_json(path: Path) -> Json | None:
    """What `write_json` wrote, or None if the file is missing or damaged."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return without_format(content, str(path)) if isinstance(content, dict) else None


def without_format(content: Json, name: str) -> Json:
    version = content.pop("format", FORMAT)
    if not isinstance(version, int) or version > FORMAT:
        raise InputError(f"{name} has format {version}; this fmlaunch reads {FORMAT}.", "Upgrade fmlaunch.")
    return content


def append_line(path: Path, content: Json) -> None:
    with path.open("a+b") as file:
        # A writer that was killed may have left half a line; it must not swallow this one.
        torn = file.tell() > 0 and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"
        file.write(b"\n" * torn + json.dumps(content).encode() + b"\n")


def read_lines(path: Path, last_bytes: int | None = None) -> Iterator[Json]:
    """The whole lines of a JSON Lines file, or of its end."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        if last_bytes:
            file.seek(max(0, os.fstat(file.fileno()).st_size - last_bytes))
        for line in file:
            with contextlib.suppress(ValueError):
                if isinstance(content := json.loads(line), dict):
                    yield content


def digest(content: object, length: int = 24) -> str:
    """A name for JSON-like content that is the same on every machine."""
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()[:length]
