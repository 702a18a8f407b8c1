"""Makes Python read the user's modules, and the script itself, from a snapshot.

The supervisor puts this folder on PYTHONPATH, so this runs first in every rank and in every Python that a rank starts.
Only the source is replaced. `__file__`, `sys.path` and the working directory stay the live ones, and so a path that
starts at any of them reaches the live files. The ranks may have another Python, so this needs only its library.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import io
import json
import linecache
import os
import pkgutil
import re
import sys
import threading
import time
import traceback
import zipfile
from collections.abc import Iterator
from importlib import machinery
from types import CodeType, TracebackType
from typing import Any

MANIFEST_VARIABLE = "FMLAUNCH_SNAPSHOT"
SCRATCH_VARIABLE = "FMLAUNCH_CONTROL_DIR"
EXIT_UNREADABLE = 74
LOADERS = [
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
    (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
]

real_folder = functools.lru_cache(maxsize=None)(os.path.realpath)


@functools.lru_cache(maxsize=None)  # noqa: UP033
def warn(text: str) -> None:
    if os.environ.get("LOCAL_RANK", "0") == "0":
        print(f"warning: {text}", file=sys.stderr)


class Snapshot:
    def __init__(self, manifest_path: str) -> None:
        with open(manifest_path, "rb") as file:
            manifest = json.load(file)
        self.files = {path: index for index, path in enumerate(manifest["files"])}
        self.folders = set(manifest["folders"])
        self.left_live = set(manifest["left_live"])
        self._archive_path = os.path.splitext(manifest_path)[0] + ".zip"
        self._began = time.time()
        self._scratch = os.environ.get(SCRATCH_VARIABLE)
        self._forget_archive()
        os.register_at_fork(after_in_child=self._forget_archive)  # The two would share one place in the file.

    def _forget_archive(self) -> None:
        self._archive: zipfile.ZipFile | None = None
        self._lock = threading.Lock()

    def key(self, path: str) -> str:
        """How the manifest would spell it."""
        folder, name = os.path.split(path if os.path.isabs(path) else os.path.join(os.getcwd(), path))
        return os.path.join(real_folder(folder), name)

    def has(self, path: str) -> bool:
        return self.key(path) in self.files

    def read(self, path: str) -> bytes:
        if self._scratch and os.path.exists(self._mark_of(path)):
            warn(f"{path} was written by the job itself, and is run live.")
            with open(path, "rb") as file:
                return file.read()
        with contextlib.suppress(OSError):
            if os.stat(path).st_mtime > self._began:
                warn(f"{path} has just changed, but the snapshot's is run. If the job makes it, have git ignore it.")
        with self._lock:
            self._archive = self._archive or zipfile.ZipFile(self._archive_path)
            return self._archive.read(self._archive.infolist()[self.files[self.key(path)]])

    def note_writes(self, event: str, arguments: tuple[Any, ...]) -> None:
        """An audit hook. What this attempt writes on this node is its output, and no edit of the checkout."""
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            target = arguments[0]
        elif event == "os.rename":
            target = arguments[1]
        else:
            return
        path = "" if isinstance(target, int) else os.fsdecode(target)
        if self._scratch and path.endswith(".py") and self.has(path):
            with contextlib.suppress(OSError):
                os.mkdir(self._mark_of(path))

    def _mark_of(self, path: str) -> str:
        return f"{self._scratch}/written-{self.files[self.key(path)]}"

    def compile(self, path: str, source: bytes) -> CodeType:
        code = compile(source, path, "exec", dont_inherit=True)
        # For tracebacks, and for Triton and TorchScript, which compile what `inspect` finds. With no time, it stays.
        lines = [f"{line}\n" for line in re.sub(r"\n\Z", "", importlib.util.decode_source(source)).split("\n")]
        linecache.cache[path] = (len(source), None, lines, path)
        return code


class FolderFinder(machinery.FileFinder):
    """Finds what a folder held at the launch, even if that has since been renamed or deleted."""

    def find_spec(self, fullname: str, target: Any = None) -> machinery.ModuleSpec | None:
        stem = os.path.join(self.path, fullname.rpartition(".")[2])
        live = super().find_spec(fullname, target)
        if live and isinstance(live.loader, machinery.ExtensionFileLoader):
            return live
        for path in (os.path.join(stem, "__init__.py"), f"{stem}.py"):
            if snapshot.has(path):
                return importlib.util.spec_from_file_location(fullname, path)
        if live and live.origin and live.origin.endswith(".py"):
            if os.path.join(real_folder(self.path), os.path.relpath(live.origin, self.path)) in snapshot.left_live:
                return live
            LateFinder.specs.setdefault(fullname, live)
            live = None
        if not live and real_folder(stem) in snapshot.folders:
            live = machinery.ModuleSpec(fullname, None, is_package=True)  # A part of a namespace package.
            live.submodule_search_locations = [stem]
        return live

    def modules(self, prefix: str = "") -> Iterator[tuple[str, bool]]:
        """For `pkgutil.iter_modules`, with which programs find their plug-ins."""
        start = real_folder(self.path) + "/"
        found = dict.fromkeys(self._live_extensions(), False)
        for path in (*snapshot.files, *snapshot.left_live):
            name, slash, rest = path[len(start) :].partition("/") if path.startswith(start) else ("", "", "")
            if rest == "__init__.py" or (name.endswith(".py") and not slash and name != "__init__.py"):
                found[name if slash else name[: -len(".py")]] = bool(slash)
        return ((prefix + name, found[name]) for name in sorted(found))

    def _live_extensions(self) -> list[str]:
        names = os.listdir(self.path) if os.path.isdir(self.path) else []
        suffixes = tuple(machinery.EXTENSION_SUFFIXES)
        return [name.partition(".")[0] for name in names if name.endswith(suffixes)]


class LateFinder:
    """Asked last, for a module that was added after the launch. So that hides no other, but a job may write its own."""

    specs: dict[str, machinery.ModuleSpec] = {}  # noqa: RUF012

    @classmethod
    def find_spec(cls, fullname: str, path: Any = None, target: Any = None) -> machinery.ModuleSpec | None:
        spec = cls.specs.pop(fullname, None)
        if spec:
            warn(f"{spec.origin} is newer than the run's snapshot, and is run live.")
        return spec


class ScriptImporter:
    """Python offers a script's path to the path hooks, in case it is an archive with a `__main__`. We say it is."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.real_path = path if snapshot.has(path) else os.path.realpath(path)

    def find_spec(self, fullname: str, target: Any = None) -> machinery.ModuleSpec | None:
        return machinery.ModuleSpec(fullname, self, origin=self.path) if fullname == "__main__" else None  # type: ignore[arg-type]

    def get_code(self, fullname: str) -> CodeType:
        return compile("__loader__.run(globals())", __file__, "exec")

    def run(self, scope: dict[str, Any]) -> None:
        """With all that a script has when Python runs it directly."""
        if scope["__name__"] == "__main__" and sys.path[0] == self.path:
            sys.path[0] = os.path.dirname(os.path.realpath(self.path))
        loader = machinery.SourceFileLoader("__main__", self.path)
        scope.update(__spec__=None, __package__=None, __cached__=None, __loader__=loader)
        exec(snapshot.compile(self.path, snapshot.read(self.real_path)), scope)


def path_hook(path: str) -> Any:
    if real_folder(os.path.abspath(path)) in snapshot.folders:
        return FolderFinder(path, *LOADERS)
    if snapshot.has(path) or os.path.realpath(path) in snapshot.files:
        return ScriptImporter(path)
    raise ImportError(path)


def read_source_from_snapshot() -> None:
    """In the loader itself, since editable installs and `spec_from_file_location` pass the path hooks by."""
    loader: Any = machinery.SourceFileLoader
    live_data, live_code, live_open = loader.get_data, loader.get_code, io.open_code

    def get_data(self: Any, path: str) -> Any:
        return snapshot.read(path) if snapshot.has(os.fsdecode(path)) else live_data(self, path)

    def get_code(self: Any, fullname: str) -> Any:
        path = os.fsdecode(self.get_filename(fullname))
        if not snapshot.has(path):
            return live_code(self, fullname)
        source = snapshot.read(path)  # What is in __pycache__ is of the live file.
        code = snapshot.compile(path, source)
        # A subclass, such as a type checker's, may rewrite the source.
        return code if type(self) is loader else self.source_to_code(source, path)

    def open_code(path: str) -> Any:  # With this, cProfile and pdb read a script.
        return io.BytesIO(snapshot.read(path)) if snapshot.has(path) else live_open(path)

    loader.get_data, loader.get_code, io.open_code = get_data, get_code, open_code


def print_exception(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    """Python's own would show the live files' lines, and the frames in which we start the script."""
    while trace and trace.tb_frame.f_code.co_filename in (__file__, "<frozen runpy>"):
        trace = trace.tb_next
    traceback.print_exception(kind, error, trace)


def run_hidden_sitecustomize() -> None:
    """That of the environment, if it has one."""
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    if machinery.PathFinder.find_spec(__name__):
        del sys.modules[__name__]
        __import__(__name__)


if os.environ.get(MANIFEST_VARIABLE):
    try:
        snapshot = Snapshot(os.environ[MANIFEST_VARIABLE])
    except (OSError, ValueError, KeyError) as error:
        # Python would print an exception from here, and then run the live code.
        print(f"The run's snapshot cannot be read: {error}", file=sys.stderr, flush=True)
        os._exit(EXIT_UNREADABLE)
    read_source_from_snapshot()
    sys.addaudithook(snapshot.note_writes)
    sys.path_hooks.insert(0, path_hook)
    sys.path_importer_cache.clear()
    sys.meta_path.append(LateFinder)
    pkgutil.iter_importer_modules.register(FolderFinder, FolderFinder.modules)  # type: ignore[attr-defined]
    sys.excepthook = print_exception
run_hidden_sitecustomize()
