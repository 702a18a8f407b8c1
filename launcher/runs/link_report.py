"""What the ranks of `fmlaunch doctor`'s test job find out about their nodes and links."""

from launcher import formats
from launcher.storage import Record, RecordFile

LINK_REPORT_NAME = "doctor.json"


class RankReport(Record):
    rank: int
    host: str
    torch: str
    """Its version."""
    device: str
    on_gpu: bool
    shared_memory: int
    """The size of /dev/shm, in bytes."""
    open_files: int
    """A limit, as `locked_memory` is; -1 for none."""
    locked_memory: int
    infiniband: bool
    sees_run: bool
    rate: float | None
    """The bus bandwidth of an all-reduce over all ranks, in bytes per second. None if the sum was wrong."""
    neighbours: list[float | None]
    """The same with the node before and the node after its own. Empty for fewer than three nodes."""


class LinkReport(RecordFile):
    FORMAT = formats.LINK_TEST

    ranks: list[RankReport]
