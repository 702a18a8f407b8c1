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
from launcher.retry import retrying
from launcher.shared_fs import open_fresh

JsonObject = dict[str, Any]
"""JSON that has no type of ours: another program's, or a file's before it is validated."""
LONGEST_LINE_BYTES = 2**20
LINES_READ_BYTES = 2**22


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
        """None if the file is missing or damaged. Raises StorageError if it cannot be read."""
        return cls._validated(read_json(path, cls.FORMAT))

    @classmethod
    def peek(cls, path: Path) -> Self | None:
        """For a file that is polled, where the next look takes the place of a retry: None also if it cannot be read."""
        try:
            return cls._validated(parse_json(_read_bytes(path), cls.FORMAT, path))
        except OSError:
            return None

    @classmethod
    def _validated(cls, content: JsonObject | None) -> Self | None:
        if content is None:
            return None
        try:
            return cls.model_validate(content)
        except ValidationError:
            return None

    def write(self, path: Path, durable: bool = True) -> None:
        """Raises StorageError if it cannot be written."""
        retrying(lambda: write_json(path, self.to_json(), self.FORMAT, durable), f"write {path}")

    def post(self, path: Path) -> bool:
        """For a file that is written again and again: one try. Returns whether it worked."""
        try:
            write_json(path, self.to_json(), self.FORMAT, durable=False)
        except OSError:
            return False
        return True


class RecordLine(Record):
    """A record that is a line of a JSON Lines file."""

    FORMAT: ClassVar[Format]

    def to_line(self) -> bytes:
        # Each line has its own version, since a resumed run appends to an older release's file. None means 1.
        version = {"format": self.FORMAT.version} if self.FORMAT.version > 1 else {}
        return json.dumps(version | self.to_json()).encode() + b"\n"

    def append_to(self, path: Path) -> None:
        """Raises StorageError if it cannot be written."""
        retrying(lambda: append_line(path, self.to_line()), f"write {path}")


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
    except BaseException:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise


def write_text(path: Path, text: str, durable: bool = True) -> None:
    with replacing(path, durable) as file:
        file.write(text.encode("utf-8", "surrogateescape"))


def write_json(path: Path, content: Mapping[str, object], format: Format, durable: bool = True) -> None:
    write_text(path, json.dumps(versioned(content, format), indent=1) + "\n", durable)


def versioned(content: Mapping[str, object], format: Format) -> JsonObject:
    """With its format's version, and a checksum if the format has one."""
    stored = {"format": format.version, **content}
    if format.checksum_since:
        stored["checksum"] = digest(json.loads(json.dumps(stored)))  # Of what a reader will have.
    return stored


def read_json(path: Path, format: Format) -> JsonObject | None:
    """What `write_json` wrote, or None if the file is missing or damaged. Raises StorageError if it cannot be read."""
    try:
        return parse_json(retrying(lambda: _read_bytes(path), f"read {path}"), format, path)
    except OSError:
        return None


def parse_json(text: bytes, format: Format, file: object) -> JsonObject | None:
    """The inverse of `versioned`. None if it is damaged."""
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if not isinstance(content, dict):
        return None
    if _has_damaged_version(content, format):
        return None
    format.check(content.get("format", 1), file)  # First, since a later version may have another kind of checksum.
    checksum = content.pop("checksum", None) if format.checksum_since else None
    if checksum is not None and checksum != digest(content):
        return None
    version = content.pop("format", 1)
    lacks_checksum = checksum is None and format.checksum_since and version >= format.checksum_since
    return None if lacks_checksum and not format.may_lack_checksum else content


def _has_damaged_version(content: JsonObject, format: Format) -> bool:
    """Rather than a later one: it is no number, or the checksum fits a version that we know."""
    version = content.get("format", 1)
    if not isinstance(version, int):
        return True
    if version <= format.version or not format.checksum_since:
        return False
    others = {key: value for key, value in content.items() if key != "checksum"}
    known = range(format.checksum_since, format.version + 1)
    return any(digest(others | {"format": one}) == content.get("checksum") for one in known)


def _read_bytes(path: Path) -> bytes:
    with open_fresh(path) as file:
        return file.read()


def append_line(path: Path, line: bytes) -> None:
    with path.open("a+b") as file:
        file.write(line if ends_in_newline(file.fileno()) else b"\n" + line)


def ends_in_newline(descriptor: int) -> bool:
    """Or is empty. A writer that was killed may have left half a line, which must not swallow the next."""
    size = os.fstat(descriptor).st_size
    return not size or os.pread(descriptor, 1, size - 1) == b"\n"


def read_range(path: Path, offset: int, size: int) -> bytes:
    """A negative offset counts from the end. Empty if the file is missing; raises StorageError if it is unreadable."""

    def read() -> bytes:
        with open_fresh(path) as file:
            file.seek(offset if offset >= 0 else max(0, os.fstat(file.fileno()).st_size + offset))
            return file.read(size)

    try:
        return retrying(read, f"read {path}")
    except OSError:
        return b""


def read_lines(path: Path, format: Format, last_bytes: int | None = None) -> Iterator[JsonObject]:
    """The whole lines of a JSON Lines file, or of its end."""
    if last_bytes:
        yield from parse_lines(read_range(path, -last_bytes, last_bytes), format, path)
        return
    for _, block in read_blocks(path):
        yield from parse_lines(block, format, path)


def read_blocks(path: Path, offset: int = 0) -> Iterator[tuple[int, bytes]]:
    """A file from `offset` on, cut at the ends of lines; each block with its offset. The last may end in mid-line."""
    unfinished = b""
    while True:
        block = read_range(path, offset, LINES_READ_BYTES)
        start, offset = offset - len(unfinished), offset + len(block)
        if len(block) < LINES_READ_BYTES:
            yield start, unfinished + block
            return
        whole, end, unfinished = (unfinished + block).rpartition(b"\n")
        unfinished = unfinished[-LONGEST_LINE_BYTES:]
        yield start, whole + end


def parse_lines(text: bytes, format: Format, file: object) -> Iterator[JsonObject]:
    """Those that are whole."""
    for line in text.split(b"\n"):
        content = parse_json(line, format, file) if line else None
        if content is not None:
            yield content


def digest(content: object, length: int = 24) -> str:
    """A name for JSON-like content that is the same on every machine."""
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()[:length]
