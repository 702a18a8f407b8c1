"""A checkpoint's config and tokenizer. A resume needs none of them, and a run's other checkpoints have the same."""

import contextlib
import zlib
from collections.abc import Mapping

from launcher.retry import StorageError
from launcher.runs.checkpoints import Checkpoint, step_folders
from launcher.runs.integrity import checksum_damage
from launcher.runs.paths import FINAL
from launcher.storage import read_range, replacing


def read_side_files(checkpoint: Checkpoint, made_again: Mapping[str, bytes] | None = None) -> dict[str, bytes | None]:
    """Each by its name, from wherever a copy has the right checksum. None if there is no such copy."""
    run_folder = checkpoint.path.parent
    folders = [checkpoint.path, *step_folders(run_folder), run_folder / FINAL]

    def copy_of(name: str, size: int, checksum: int) -> bytes | None:
        for folder in folders:
            content = read_range(folder / name, 0, size + 1)
            if (len(content), zlib.crc32(content)) == (size, checksum):
                return content
        made = (made_again or {}).get(name)
        return made if made is not None and (len(made), zlib.crc32(made)) == (size, checksum) else None

    return {name: copy_of(name, *expected) for name, expected in checkpoint.side_files.items()}


def restore_side_files(checkpoint: Checkpoint, made_again: Mapping[str, bytes] | None = None) -> bool:
    """Mends those that are damaged, as far as it can. Returns whether all are whole now."""
    with contextlib.suppress(OSError, StorageError):
        damaged = checksum_damage(checkpoint.path, checkpoint.side_files)
        copies = read_side_files(checkpoint, made_again) if damaged else {}
        for name in damaged:
            if (content := copies[name]) is not None:
                (checkpoint.path / name).parent.mkdir(exist_ok=True)
                with replacing(checkpoint.path / name) as file:
                    file.write(content)
        return None not in (copies[name] for name in damaged)
    return False
