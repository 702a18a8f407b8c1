"""NCCL's flight recorder: each rank keeps its last collectives in memory, and dumps them when asked or timed out."""

import contextlib
import os
import shutil
import time
from pathlib import Path

from launcher.launch.plan import LaunchPlan

COLLECTIVES_KEPT = 2000
# torch looks at its pipe every second or two, from a thread that a hang does not block.
DUMP_WAIT_S = 10
DUMP_PREFIX = "rank_"
PIPE_PREFIX = "dump-"


class FlightRecorder:
    """Ranks dump to the node's scratch folder. The run's folder gets the dumps of the latest attempt that had any."""

    def __init__(self, plan: LaunchPlan, scratch: Path) -> None:
        self._plan = plan
        self._scratch = scratch

    @property
    def variables(self) -> dict[str, str]:
        """Those that the user has not set, under either of torch's names for them."""
        if self._plan.topology.devices.kind == "cpu":
            return {}
        wanted = {
            ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"): str(COLLECTIVES_KEPT),
            ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE"): str(self._scratch / DUMP_PREFIX),
            ("TORCH_NCCL_DEBUG_INFO_PIPE_FILE",): str(self._scratch / PIPE_PREFIX),
            ("TORCH_NCCL_DUMP_ON_TIMEOUT",): "1",
        }
        return {name: value for names, value in wanted.items() if not os.environ.keys() & names for name in names}

    def dump(self) -> None:
        """Asks every rank that has a process group, and waits until the dumps have stopped growing."""
        asked = 0
        for pipe in self._scratch.glob(f"{PIPE_PREFIX}*.pipe"):
            with contextlib.suppress(OSError), open(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK), "wb") as file:
                file.write(b"1")
                asked += 1
        deadline, sizes = time.monotonic() + DUMP_WAIT_S, [0]
        while asked and time.monotonic() < deadline:
            time.sleep(0.3)
            earlier, sizes = sizes, [path.stat().st_size for path in self._dumps()]
            if len(sizes) >= asked and all(sizes) and sizes == earlier:
                return

    def keep(self) -> str:
        """Copies the dumps, and returns their folder. Empty if there are none."""
        dumps, topology, folder = self._dumps(), self._plan.topology, self._plan.paths.flight_records
        if not dumps:
            return ""
        try:
            folder.mkdir(exist_ok=True)
            for local_rank in range(topology.nproc_per_node):  # A rank that was frozen must not show an older one.
                (folder / f"{DUMP_PREFIX}{topology.global_rank(local_rank)}").unlink(missing_ok=True)
            for path in dumps:
                shutil.copyfile(path, folder / path.name)
        except OSError:
            return ""
        return str(folder)

    def _dumps(self) -> list[Path]:
        return sorted(self._scratch.glob(f"{DUMP_PREFIX}*"))
