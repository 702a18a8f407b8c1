"""This rank's place among the others, and the few collectives that the trainer issues itself.

The supervisor's diagnosis of a hang takes a rank whose stack ends in this file for one that only waits for another.
"""

import functools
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
U = TypeVar("U")
# Tokenising and saving take as long as they take. Telling slow from hung is the supervisor's job.
CONTROL_TIMEOUT = timedelta(days=30)
COLLECTIVE_TIMEOUT = timedelta(hours=2)
MOST_RANKS_CONNECTED_AT_ONCE = 64
"""gloo connects every pair of a group as it starts, which fails now and then among hundreds of ranks."""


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
    cp_group: ProcessGroup | None = None
    """The ranks that split this one's rows with it, if any do."""
    expert_mesh: DeviceMesh | None = None
    """Under expert parallelism."""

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
    def cp_rank(self) -> int:
        return self.dims.cp_rank(self.rank)

    @property
    def is_first_of_its_rows(self) -> bool:
        """Of the ranks that see the same rows, one counts them."""
        return self.rank % self.dims.ranks_per_row == 0

    @property
    def tp_rank(self) -> int:
        return self.dims.tp_rank(self.rank)

    @functools.cached_property
    def tp_mesh(self) -> DeviceMesh:
        """Always the same object, or the compiler would take each block for another."""
        assert self.mesh
        return self.mesh["tp"]

    @property
    def tp_group(self) -> ProcessGroup:
        assert self.mesh
        return self.mesh.get_group("tp")

    def fsdp_mesh(self, of_experts: bool = False) -> DeviceMesh:
        """What FSDP spreads a module over. With a second dimension it replicates as well as shards."""
        mesh = self.expert_mesh if of_experts else self.mesh
        assert mesh
        return mesh["dp_replicate", "dp_shard"] if self.dims.dp_replicate > 1 else mesh["dp_shard"]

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

    def gather(self, value: T, group: ProcessGroup | None = None) -> list[T]:
        """Every rank's value, on rank 0. The others get an empty list."""
        if self.world_size == 1:
            return [value]
        values: list[T | None] = [None] * self.world_size if self.is_main else []
        dist.gather_object(value, values or None, 0, group or self.control_group)
        return cast(list[T], values)

    def barrier(self, group: ProcessGroup | None = None) -> None:
        if self.world_size > 1:
            dist.all_reduce(torch.zeros(1), group=group or self.control_group)

    def reduce_on_host(self, tensor: Tensor, operation: dist.ReduceOp.RedOpType) -> Tensor:
        """Combines a small tensor of the CPU's over all ranks, in place."""
        if self.world_size > 1:
            dist.all_reduce(tensor, operation, self.control_group)
        return tensor

    def run_on_all(
        self, work: Callable[[], T], combine: Callable[[list[T]], U], group: ProcessGroup | None = None
    ) -> U:
        """What rank 0 makes of every rank's result of `work`, on every rank. If one raises a LaunchError, all do."""
        outcomes = self.gather(_outcome_of(work), group)

        def combined() -> U:
            for outcome in outcomes:
                if isinstance(outcome, LaunchError):
                    raise outcome
            return combine(cast(list[T], outcomes))

        return self.run_on_main(combined, group)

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
    if dims.world_size > MOST_RANKS_CONNECTED_AT_ONCE:
        os.environ.setdefault("TORCH_GLOO_LAZY_INIT", "1")
    if device.type == "cpu":
        # Nothing reads gloo's flight recorder. Its small entries land between the gathered weights of the blocks, whose
        # memory then cannot be used again: a rank would come to hold several times the whole model.
        os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "0")
    if not dist.is_initialized():
        backend = "nccl" if device.type == "cuda" else "gloo"
        if dims.world_size == 1:
            # One rank needs no rendezvous, but still a group: FSDP also does mixed precision and offload.
            dist.init_process_group(backend, timeout=COLLECTIVE_TIMEOUT, store=dist.HashStore(), rank=0, world_size=1)
        else:
            dist.init_process_group(backend, timeout=COLLECTIVE_TIMEOUT)
    mesh = _new_mesh(device, dims.mesh_shape)
    return DistributedContext(
        device=device,
        dims=dims,
        rank=int(os.environ.get("RANK", 0)),
        local_rank=int(os.environ.get("LOCAL_RANK", 0)),
        mesh=mesh,
        control_group=new_control_group(dims),
        cp_group=_new_cp_group(device, dims) if dims.cp > 1 else None,
        expert_mesh=_new_mesh(device, dims.expert_mesh_shape) if dims.ep > 1 else None,
    )


def _new_mesh(device: torch.device, shape: dict[str, int]) -> DeviceMesh:
    mesh = init_device_mesh(device.type, tuple(shape.values()), mesh_dim_names=tuple(shape))
    for group in mesh.get_all_groups():
        _prepare(group, device)
    return mesh


def _new_cp_group(device: torch.device, dims: ParallelDims) -> ProcessGroup:
    span = dims.ranks_per_row
    firsts = [first + tp_rank for first in range(0, dims.world_size, span) for tp_rank in range(dims.tp)]
    own, _ = dist.new_subgroups_by_enumeration([list(range(first, first + span, dims.tp)) for first in firsts])
    _prepare(own, device)
    return cast(ProcessGroup, own)


def _prepare(group: ProcessGroup, device: torch.device) -> None:
    backend = dist.get_backend(group)
    if backend in ("nccl", "gloo"):
        group.set_timeout(COLLECTIVE_TIMEOUT)  # It would have torch's default, which for NCCL is 10 minutes.
    if backend == "nccl" and group.size() > 1:
        # NCCL takes its buffers at a group's first use, which would be when memory is fullest.
        dist.all_reduce(torch.zeros(1, device=device), group=group)


def new_control_group(dims: ParallelDims) -> ProcessGroup | None:
    """A gloo group of all ranks that never times out. Every rank has to call this. None for a lone rank."""
    if dims.world_size == 1:
        return None
    return cast(ProcessGroup, dist.new_group(backend="gloo", timeout=CONTROL_TIMEOUT))
