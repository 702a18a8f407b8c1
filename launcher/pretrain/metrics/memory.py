"""How much memory the run takes, beside what `fmlaunch plan` estimates."""

import psutil
import torch

from launcher.pretrain.distributed.context import DistributedContext
from launcher.runs.metrics import MemoryPeak
from launcher.sizing.memory import estimate_memory
from launcher.sizing.workload import Workload


class MemoryMonitor:
    def __init__(self, context: DistributedContext, workload: Workload | None) -> None:
        """`workload` is None for a model whose memory cannot be estimated."""
        self.context = context
        self.workload = workload
        self._process = psutil.Process()

    def used_bytes(self) -> int:
        """This rank's: the peak of its tensors on a GPU, or else its resident memory."""
        if self.context.on_gpu:
            return torch.cuda.max_memory_allocated()
        return self._process.memory_info().rss

    def gpu_peak(self) -> MemoryPeak:
        """Every rank calls this."""
        return MemoryPeak(
            peak=max(self.context.all_gather(torch.cuda.max_memory_allocated())),
            reserved=torch.cuda.max_memory_reserved(),
            estimate=estimate_memory(self.workload).tensors if self.workload else None,
        )
