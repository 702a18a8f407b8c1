"""A run's output, as it grows."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from launcher.launch.topology import ranks_of_node
from launcher.runs.paths import RunPaths
from launcher.runs.record import read_record


def node_logs(paths: RunPaths, node_rank: int) -> list[Path]:
    """Those of the node's torchrun, its script and its ranks."""
    per_node = read_record(paths).settings["n_gpus"].value
    ranks = ranks_of_node(node_rank, per_node if isinstance(per_node, int) else 1)
    script_log = [paths.node_script_log(node_rank)] if node_rank else []
    return [paths.node_log(node_rank), *script_log, *map(paths.rank_log, ranks)]


def main_log(paths: RunPaths) -> Path:
    """Rank 0's; or the job's, if that ended before any rank began."""
    never_started = not paths.rank_log(0).exists() and paths.job_log.exists()
    return paths.job_log if never_started else paths.rank_log(0)


class LogTail:
    def __init__(self) -> None:
        self._offsets: dict[Path, int] = {}

    def skip_to_end(self, path: Path) -> None:
        self._offsets[path] = path.stat().st_size if path.exists() else 0

    def new_lines(self, files: list[Path]) -> Iterator[str]:
        """What has been added since the last call. Of several files, each line is labelled."""
        for path in files:
            label = f"[{path.stem}] " if len(files) > 1 else ""
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                file.seek(self._offsets.get(path, 0))
                for line in file:
                    yield label + line.decode(errors="replace")
                self._offsets[path] = file.tell()
