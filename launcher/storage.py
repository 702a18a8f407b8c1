"""Small versioned files that are whole or absent, also on NFS and Lustre; and the base of what they hold."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from typing_extensions import Self

from launcher.formats import Format

JsonObject = dict[str, Any]
"""JSON that has no type of ours: another program's, or a file's before it is validated."""


class Record(BaseModel):
    """Data that is stored or printed as JSON. Its field names are the keys, and so are released."""

    model_config = ConfigDict(frozen=True, defer_build=True, protected_namespaces=())

    def to_json(self) -> JsonObject:
        return self.model_dump()


class RecordFile(Record):
    """A record that is a JSON file of its own."""

    FORMAT: ClassVar[Format]

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """None if the file is missing or damaged."""
        content = read_json(path, cls.FORMAT)
        if content is None:
            return None
        try:
            return cls.model_validate(content)
        except ValidationError:
            return None

    def write(self, path: Path, durable: bool = True) -> None:
        write_json(path, self.to_json(), self.FORMAT, durable)


class RecordLine(Record):
    """A record that is a line of a JSON Lines file."""

    FORMAT: ClassVar[Format]

    def append_to(self, path: Path) -> None:
        append_line(path, self.to_json(), self.FORMAT)


Line = TypeVar("Line", bound=RecordLine)


def validate_line(kind: type[Line], content: JsonObject) -> Line | None:
    """None for a damaged line, which must not hide the others of its file."""
    try:
        return kind.model_validate(content)
    except ValidationError:
        return None


def temporary_beside(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")


@contextlib.contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[IO[bytes]]:
    """Write beside `path`, and take its name only once everything is written. `durable` survives a power cut."""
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


def write_json(path: Path, content: Mapping[str, object], format: Format, durable: bool = True) -> None:
    write_text(path, json.dumps({"format": format.version, **content}, indent=1) + "\n", durable)


def read_json(path: Path, format: Format) -> JsonObject | None:
    """What `write_json` wrote, or None if the file is missing or damaged."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    if not isinstance(content, dict):
        return None
    format.check(content.pop("format", 1), path)
    return content


def append_line(path: Path, content: Mapping[str, object], format: Format) -> None:
    # Each line has its own version, since a resumed run appends to an older release's file. None means 1.
    if format.version > 1:
        content = {"format": format.version, **content}
    line = json.dumps(content).encode() + b"\n"
    with path.open("a+b") as file:
        # A writer that was killed may have left half a line; it must not swallow this one.
        if file.tell() > 0 and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
            line = b"\n" + line
        file.write(line)


def read_lines(path: Path, format: Format, last_bytes: int | None = None) -> Iterator[JsonObject]:
    """The whole lines of a JSON Lines file, or of its end."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), path.open("rb") as file:
        if last_bytes:
            file.seek(max(0, os.fstat(file.fileno()).st_size - last_bytes))
        for line in file:
            try:
                content = json.loads(line)
            except ValueError:
                continue
            if isinstance(content, dict):
                format.check(content.pop("format", 1), path)
                yield content


def digest(content: object, length: int = 24) -> str:
    """A name for JSON-like content that is the same on every machine."""
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()[:length]
