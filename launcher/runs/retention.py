"""Which checkpoints `save_total_limit` lets go."""

import contextlib
import shutil
from collections.abc import Sequence
from pathlib import Path

from launcher.retry import StorageError
from launcher.runs.checkpoints import Checkpoint, list_checkpoints, unfinished_folder


def expendable(checkpoints: Sequence[Checkpoint], keep: int) -> list[Checkpoint]:
    """Of whole checkpoints, the latest first. Other lineages than the latest's are the user's to remove.

    One that is not known to be sound takes the place of none that is. The last from before a spike always stays.
    """
    latest = checkpoints[0]
    pinned = {spike.kept for spike in latest.manifest.state.spikes}
    own = [checkpoint for checkpoint in checkpoints if checkpoint.lineage == latest.lineage]
    sound = [checkpoint for checkpoint in own if checkpoint.manifest.sound]
    kept = {checkpoint.path for checkpoint in (*own[:keep], *sound[:keep])}
    return [checkpoint for checkpoint in own if checkpoint.path not in kept and checkpoint.step not in pinned]


def prune(newest: Path, keep: int) -> None:
    """`newest` has just been written and verified. What cannot be removed now is removed after the next save."""
    with contextlib.suppress(OSError, StorageError):
        whole = [one for one in list_checkpoints(newest.parent) if not (one.damage() or one.noted_damage())]
        if not whole or whole[0].path != newest:
            return
        for checkpoint in expendable(whole, keep):
            shutil.rmtree(checkpoint.path.rename(unfinished_folder(checkpoint.path)), ignore_errors=True)
