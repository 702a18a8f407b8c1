"""Which files are the user's code."""

import contextlib
import itertools
import os
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass, field

from launcher.config.locate import PACKAGE
from launcher.launch.plan import LaunchPlan
from launcher.snapshots.environment import SITE_FOLDER_NAMES, editable_folders, site_folders

MOST_NAMES = 100_000
NAMES_OF_A_PACKAGE = 1000
GIT_TIMEOUT_S = 30
SKIPPED_FOLDERS = {*SITE_FOLDER_NAMES, "__pycache__", "node_modules"}
ENVIRONMENT_MARKS = {"pyvenv.cfg", "conda-meta"}
OF_THE_WORK_FOLDER = ("checkpoints", "tensorboard", "cache", "sweeps", "snapshots")
SUBMODULE_MODE, LINK_MODE = "160000", "120000"


class TooLarge(Exception):
    """Its text says in what way."""


@dataclass
class Sources:
    """All paths are absolute, and have no link in their folder."""

    excluded: tuple[str, ...]
    """Prefixes."""
    files: set[str] = field(default_factory=set)
    roots: list[str] = field(default_factory=list)
    repositories: list[str] = field(default_factory=list)
    names_seen: int = 0

    def add(self, folder: str, only_in_git: bool = False) -> None:
        """The repository that `folder` is in; or, outside git, what is below it."""
        folder = os.path.realpath(folder)
        if not os.path.isdir(folder) or not SKIPPED_FOLDERS.isdisjoint(folder.split("/")):
            return
        top = git(folder, "rev-parse", "--show-toplevel")
        if top:
            self._add_repository(os.fsdecode(top).removesuffix("\n"))
        is_ignored = bool(top and git(folder, "check-ignore", "."))
        if is_ignored or not (top or only_in_git):
            self._add_tree(folder)

    def _add_repository(self, top: str) -> None:
        if top in self.repositories:
            return
        self.repositories.append(top)
        self.roots.append(top)
        for entry in _listed(top, "--stage"):
            details, _, name = entry.partition("\t")
            path = os.path.join(top, name)
            self._take(path)
            if details.startswith(SUBMODULE_MODE) and os.path.exists(f"{path}/.git"):
                self._add_repository(path)
            elif details.startswith(LINK_MODE):
                self._follow_link(path)
        for name in _listed(top, "--others", "--exclude-standard"):
            path = os.path.join(top, name)
            self._take(path)
            if name.endswith("/"):  # A clone within this one.
                self._add_repository(path.rstrip("/"))
            elif "." not in os.path.basename(name):
                self._follow_link(path)

    def _add_tree(self, root: str) -> None:
        if root in self.roots:
            return
        self.roots.append(root)
        for folder, children, names in os.walk(root):
            self.names_seen += len(children) + len(names)
            if self.names_seen > MOST_NAMES:
                raise TooLarge(f"{root} holds over {MOST_NAMES:,} files")
            if f"{folder}/".startswith(self.excluded) or (folder != root and ENVIRONMENT_MARKS & {*children, *names}):
                children.clear()
                continue
            children[:] = [name for name in children if name not in SKIPPED_FOLDERS and not name.startswith(".")]
            for name in names:
                self._take(os.path.join(folder, name))
            for name in children:
                self._follow_link(os.path.join(folder, name))

    def _follow_link(self, path: str) -> None:
        """Only to a folder of modules: any other may lead to a file system full of data."""
        if not (os.path.islink(path) and os.path.isdir(path)):
            return
        with contextlib.suppress(OSError), os.scandir(path) as entries:
            if any(entry.name.endswith(".py") for entry in itertools.islice(entries, NAMES_OF_A_PACKAGE)):
                self._add_tree(os.path.realpath(path))

    def _take(self, path: str) -> None:
        if path.endswith(".py") and not path.startswith(self.excluded) and SKIPPED_FOLDERS.isdisjoint(path.split("/")):
            self.files.add(path)


def find_sources(plan: LaunchPlan) -> Sources:
    """Raises TooLarge. The first repository is that of the entry point, if it has one."""
    work_dir, entry = os.path.realpath(plan.paths.work_dir), plan.entry_point
    # fmlaunch's own modules must stay those of the supervisor.
    excluded = [*(f"{work_dir}/{name}" for name in OF_THE_WORK_FOLDER), plan.job.paths.cache_dir, str(PACKAGE)]
    sources = Sources(tuple(f"{os.path.realpath(folder)}/" for folder in excluded))
    if entry.is_module:
        sources.add(os.curdir)
    else:
        script = os.path.realpath(entry.script)
        sources.add(os.path.dirname(script))
        sources.add(os.curdir, only_in_git=True)
        if not script.endswith((".pyc", ".pyz", ".zip")):
            sources.files.add(script)
    on_path = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    for folder in (*on_path, *editable_folders(site_folders(entry))):
        if os.path.realpath(folder) != str(PACKAGE.parent):
            sources.add(folder)
    return sources


def git(folder: str, *args: str) -> bytes:
    """Its output. Empty if it fails, as outside a repository."""
    try:
        command = ["git", "--no-optional-locks", "-C", folder, *args]
        done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=GIT_TIMEOUT_S)
    except OSError:
        return b""
    except subprocess.TimeoutExpired:
        raise TooLarge(f"git took over {GIT_TIMEOUT_S} s in {folder}") from None
    return b"" if done.returncode else done.stdout


def _listed(top: str, *options: str) -> Iterable[str]:
    return filter(None, os.fsdecode(git(top, "ls-files", "-z", *options)).split("\0"))
