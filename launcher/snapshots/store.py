"""The work folder's snapshots. Each is named by its content, so launches of the same code share one."""

import hashlib
import os
import zipfile
from pathlib import Path

from launcher import formats
from launcher.retry import retrying
from launcher.runs.record import Code
from launcher.shared_fs import open_fresh
from launcher.snapshots.sources import Sources, TooLarge, git
from launcher.storage import RecordFile, digest, replacing

MOST_BYTES = 100 * 10**6
MOST_DIFF_BYTES = 10 * 10**6


class Manifest(RecordFile):
    """DIGEST.json. The ranks read it too, in `hook/sitecustomize.py`."""

    FORMAT = formats.SNAPSHOT

    files: dict[str, str]
    """The SHA-256 of each, by path, in the order of the archive's members."""
    folders: list[str]
    """Those in which a module that is in neither list was added later."""
    left_live: list[str]
    """The modules in those folders that are no source, since git ignores them."""

    @property
    def digest(self) -> str:
        return digest(self.to_json())


def manifest_path(store: Path, code_digest: str) -> Path:
    return store / f"{code_digest}.json"


def store_code(sources: Sources, store: Path, freezes: bool) -> Code:
    """Unless it `freezes`, only what identifies the code is kept. Raises TooLarge."""
    contents = _read(sources)
    folders = _folders_of(contents, sources.roots)
    manifest = Manifest(
        files={path: hashlib.sha256(content).hexdigest() for path, content in contents.items()},
        folders=sorted(folders),
        left_live=sorted(path for folder in folders for path in _modules_in(folder) if path not in contents),
    )
    name = manifest.digest
    retrying(lambda: store.mkdir(parents=True, exist_ok=True), f"create {store}")
    if Manifest.read(manifest_path(store, name)) != manifest:
        manifest.write(manifest_path(store, name))
    # One that is whole is left alone: over NFS, replacing it would break the jobs that have it open.
    if freezes and not is_whole(store, name):
        retrying(lambda: _write_archive(store / f"{name}.zip", contents), f"write in {store}")
    if not sources.repositories:
        return Code(digest=name)
    top = sources.repositories[0]
    commit = git(top, "rev-parse", "--verify", "HEAD").decode().strip()
    return Code(digest=name, commit=commit or None, diff=_store_diff(top, store))


def is_whole(store: Path, code_digest: str) -> bool:
    """Raises StorageError if that cannot be told."""
    manifest = Manifest.read(manifest_path(store, code_digest))
    if not manifest or manifest.digest != code_digest:
        return False

    def hashes() -> list[str]:
        with open_fresh(store / f"{code_digest}.zip") as file, zipfile.ZipFile(file) as archive:
            return [hashlib.sha256(archive.read(member)).hexdigest() for member in archive.infolist()]

    try:
        return retrying(hashes, f"read in {store}") == list(manifest.files.values())
    except (OSError, zipfile.BadZipFile, ValueError, EOFError, RuntimeError):
        return False


def _read(sources: Sources) -> dict[str, bytes]:
    contents, total = {}, 0
    for path in sorted(sources.files):
        # git also lists what has been deleted; and what cannot be read cannot be imported.
        if not (os.path.isfile(path) and os.access(path, os.R_OK)):
            continue
        total += os.path.getsize(path)
        if total > MOST_BYTES:
            raise TooLarge(f"the Python files of {', '.join(sources.roots)} take over {MOST_BYTES // 10**6} MB")
        contents[path] = retrying(Path(path).read_bytes, f"read {path}")
    return contents


def _folders_of(files: dict[str, bytes], roots: list[str]) -> set[str]:
    """With those between them and their root."""
    folders, prefixes = set(roots), tuple(f"{root}/" for root in roots)
    for path in files:
        while (path := os.path.dirname(path)) not in folders and path.startswith(prefixes):
            folders.add(path)
    return folders


def _modules_in(folder: str) -> list[str]:
    try:
        entries = list(os.scandir(folder))
    except OSError:
        return []
    packages = (f"{entry.path}/__init__.py" for entry in entries if entry.is_dir())
    return [*(entry.path for entry in entries if entry.name.endswith(".py")), *filter(os.path.isfile, packages)]


def _write_archive(path: Path, contents: dict[str, bytes]) -> None:
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, content in contents.items():
            member = zipfile.ZipInfo(os.fsencode(name).decode(errors="backslashreplace").lstrip("/"))
            member.external_attr = 0o644 << 16
            archive.writestr(member, content)


def _store_diff(top: str, store: Path) -> str | None:
    diff = git(top, "diff", "--no-ext-diff", "--no-textconv", "--no-color", "--submodule=diff", "HEAD", "--")
    if not diff:
        return None
    if len(diff) > MOST_DIFF_BYTES:
        diff = diff[:MOST_DIFF_BYTES] + b"\n[cut]\n"
    path = store / f"{hashlib.sha256(diff).hexdigest()[:24]}.diff"

    def write() -> None:
        with replacing(path, durable=False) as file:
            file.write(diff)

    retrying(write, f"write {path}")
    return path.name
