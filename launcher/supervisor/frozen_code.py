"""The node's side of a snapshot: checking it, giving it to the ranks, and noting what each attempt runs."""

import contextlib
import logging
import os
from dataclasses import replace
from pathlib import Path

from launcher import snapshots
from launcher.errors import FailureKind, LaunchError
from launcher.launch.plan import LaunchPlan
from launcher.runs.events import Software
from launcher.snapshots.changes import PackageList, package_list_path
from launcher.snapshots.environment import package_versions, site_folders
from launcher.snapshots.sources import TooLarge, find_sources
from launcher.snapshots.store import is_whole, manifest_path, store_code
from launcher.storage import digest

logger = logging.getLogger(__name__)

HOOK_FOLDER = Path(snapshots.__file__).with_name("hook")
MANIFEST_VARIABLE = "FMLAUNCH_SNAPSHOT"


def with_checked_snapshot(plan: LaunchPlan) -> LaunchPlan:
    """Raises LaunchError if it is damaged, or gone."""
    store = plan.paths.snapshots
    if not plan.code or is_whole(store, plan.code.digest):
        return plan
    manifest = manifest_path(store, plan.code.digest)
    if not plan.capabilities.shares_files and not manifest.exists():
        logger.warning(f"This node does not have the submitter's {store}, so it runs its own copy of the code, live.")
        return replace(plan, code=None)
    message = f"the run's snapshot, {manifest.with_suffix('.zip')}, is damaged or gone."
    raise LaunchError(message, "`fmlaunch resume` takes a new one, of the code as it is now.", FailureKind.DAMAGE)


def snapshot_variables(plan: LaunchPlan) -> dict[str, str]:
    if not plan.code:
        return {MANIFEST_VARIABLE: ""}  # The launch may have been made by a script that has one.
    return {
        MANIFEST_VARIABLE: str(manifest_path(plan.paths.absolute().snapshots, plan.code.digest)),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(HOOK_FOLDER), os.environ.get("PYTHONPATH")])),
    }


def note_software(plan: LaunchPlan) -> Software:
    """What cannot be noted is left out: it must not keep an attempt from starting."""
    code = plan.code
    if not code and not plan.entry_point.is_bundled:
        with contextlib.suppress(TooLarge, OSError, LaunchError):
            code = store_code(find_sources(plan), plan.paths.snapshots, freezes=False)
    packages = PackageList(versions=package_versions(site_folders(plan.entry_point)))
    name = digest(packages.versions, 12)
    packages.post(package_list_path(plan.paths, name))
    return Software(name, code.digest, code.commit, code.diff) if code else Software(name)
