"""This rank's place among the others, and the few collectives that the trainer issues itself.

The supervisor's diagnosis of a hang takes a rank whose stack ends in this file for one that only waits for another.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from launcher.config.parallel import ParallelDims
from launcher.config.training import ParallelSettings
from launcher.errors import LaunchError

T = TypeVar("T")
# Tokenising and saving take as long as they take. Telling slow from hung is the supervisor's job.
CONTROL_TIMEOUT = timedelta(days=30)
COLLECTIVE_TIMEOUT = timedelta(hours=2)


@dataclass(frozen=True)
class DistributedContext:
    """With only a device, it describes a lone process that has no process group."""

    device: torch.device
    dims: ParallelDims = ParallelDims()  # noqa: RUF009 (it is frozen)
    rank: int = 0
    local_rank: int = 0
    mesh: DeviceMesh | None = None
    control_group: ProcessGroup | None = None
    """A gloo group for small objects and long waits."""

    @property
    def world_size(self) -> int:
        return self.dims.world_size

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def dp_rank(self) -> int:
        return self.dims.dp_rank(self.rank)

    @property
    def tp_rank(self) -> int:
        return self.dims.tp_rank(self.rank)

    @property
    def tp_mesh(self) -> DeviceMesh:
        assert self.mesh
        return self.mesh["tp"]

    @property
    def tp_group(self) -> ProcessGroup:
        assert self.mesh
        return self.mesh.get_group("tp")

    @property
    def dp_mesh(self) -> DeviceMesh:
        """What FSDP spreads a model over. With a second dimension it replicates as well as shards."""
        assert self.mesh
        if self.dims.dp_replicate > 1:
            return self.mesh["dp_replicate", "dp_shard"]
        return self.mesh["dp_shard"]

    def adopt_thread(self) -> None:
        """A new thread calls this first. Otherwise its first use of CUDA would open a context on GPU 0."""
        if self.on_gpu:
            torch.cuda.set_device(self.device)

    def to_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, non_blocking=True)

    def counts_to_device(self, counts: list[int]) -> Tensor:
        """As float64, which holds them exactly. The host does not wait for the copy."""
        return self.to_device(torch.tensor(counts, dtype=torch.float64, pin_memory=self.on_gpu))

    def to_host(self, vector: Tensor) -> Callable[[], list[float]]:
        """Starts a copy, and returns what waits for it: for all that the GPU was given before, and no more."""
        copy = vector.to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream().record_event() if self.on_gpu else None

        def wait() -> list[float]:
            if copied:
                copied.synchronize()
            return copy.tolist()

        return wait

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sums `tensor` over all ranks, in place."""
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor

    def all_gather(self, value: T, group: ProcessGroup | None = None) -> list[T]:
        """Every rank's value, on every rank. It travels pickled, by default on the control group."""
        if self.world_size == 1:
            return [value]
        values: list[T | None] = [None] * self.world_size
        dist.all_gather_object(values, value, group or self.control_group)
        return cast(list[T], values)

    def barrier(self, group: ProcessGroup | None = None) -> None:
        if self.world_size > 1:
            dist.all_reduce(torch.zeros(1), group=group or self.control_group)

    def reduce_on_host(self, tensor: Tensor, operation: dist.ReduceOp.RedOpType) -> Tensor:
        """Combines a small tensor of the CPU's over all ranks, in place."""
        if self.world_size > 1:
            dist.all_reduce(tensor, operation, self.control_group)
        return tensor

    def run_on_all(self, work: Callable[[], T], group: ProcessGroup | None = None) -> list[T]:
        """Every rank's result of `work`, on every rank. If one raises a LaunchError, all do."""
        results = []
        for result in self.all_gather(_outcome_of(work), group):
            if isinstance(result, LaunchError):
                raise result
            results.append(result)
        return results

    def run_on_main(self, work: Callable[[], T], group: ProcessGroup | None = None) -> T:
        """Rank 0's result of `work`, or its LaunchError, on every rank."""
        outcome = [_outcome_of(work) if self.is_main else None]
        if self.world_size > 1:
            # A gather would pad every rank's part to the size of this one.
            dist.broadcast_object_list(outcome, 0, group or self.control_group)
            self.barrier(group)
        if isinstance(outcome[0], LaunchError):
            raise outcome[0]
        return cast(T, outcome[0])


def _outcome_of(work: Callable[[], T]) -> T | LaunchError:
    try:
        return work()
    except LaunchError as error:
        return error


def choose_device() -> torch.device:
    """This rank's device, as the launcher asked for it. A GPU is made the current one."""
    wanted = os.environ.get("FMLAUNCH_DEVICE", "auto")
    if wanted == "cpu" or (wanted == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise LaunchError(
            f"This machine has a GPU, but torch {torch.__version__} cannot use it.",
            "Install a CUDA build of torch that the driver supports (`fmlaunch doctor`), or pass --device cpu.",
        )
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
    return device


def init_distributed(parallel: ParallelSettings) -> DistributedContext:
    """Joins the ranks that torchrun's variables describe. Without those, this process is the only one."""
    device = choose_device()
    dims = ParallelDims.of(parallel, int(os.environ.get("WORLD_SIZE", 1)))
    if not dist.is_initialized():
        backend = "nccl" if device.type == "cuda" else "gloo"
        if dims.world_size == 1:
            # One rank needs no rendezvous, but still a group: FSDP also does mixed precision and offload.
            dist.init_process_group(backend, timeout=COLLECTIVE_TIMEOUT, store=dist.HashStore(), rank=0, world_size=1)
        else:
            dist.init_process_group(backend, timeout=COLLECTIVE_TIMEOUT)
    mesh = init_device_mesh(device.type, tuple(dims.mesh_shape.values()), mesh_dim_names=tuple(dims.mesh_shape))
    for group in mesh.get_all_groups():  # They would have torch's default, which for NCCL is 10 minutes.
        if dist.get_backend(group) in ("nccl", "gloo"):
            group.set_timeout(COLLECTIVE_TIMEOUT)
    return DistributedContext(
        device=device,
        dims=dims,
        rank=int(os.environ.get("RANK", 0)),
        local_rank=int(os.environ.get("LOCAL_RANK", 0)),
        mesh=mesh,
        control_group=new_control_group(dims),
    )


def new_control_group(dims: ParallelDims) -> ProcessGroup | None:
    """A gloo group of all ranks that never times out. Every rank has to call this. None for a lone rank."""
    if dims.world_size == 1:
        return None
    return cast(ProcessGroup, dist.new_group(backend="gloo", timeout=CONTROL_TIMEOUT))
