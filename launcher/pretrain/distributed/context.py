"""This rank's place among the others, and the few collectives that the trainer issues itself."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from launcher.config.job import TrainJob
from launcher.config.parallel import ParallelDims
from launcher.console import say
from launcher.errors import LaunchError

T = TypeVar("T")
# Tokenising and saving take as long as they take. Telling slow from hung is the supervisor's job.
PATIENCE = timedelta(days=30)
COLLECTIVE_TIMEOUT = timedelta(hours=2)


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    tp_size: int = 1
    replicas: int = 1
    mesh: DeviceMesh | None = None
    control: Any = None
    """A gloo group for small objects and long waits."""

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def data_ranks(self) -> int:
        return self.size // self.tp_size

    @property
    def data_rank(self) -> int:
        return self.rank // self.tp_size

    @property
    def tp_rank(self) -> int:
        return self.rank % self.tp_size

    @property
    def shards(self) -> int:
        return self.data_ranks // self.replicas

    @property
    def dims(self) -> ParallelDims:
        return ParallelDims(self.replicas, self.shards, self.tp_size)

    def say(self, text: str) -> None:
        if self.is_main:
            say(text)

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def read(self, tensor: torch.Tensor) -> Any:
        """Where the host waits for the GPU. It is here so that a hang's stacks show who is merely waiting."""
        return tensor.tolist()

    def gather(self, value: T, group: Any = None) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group or self.control)
        return values

    def each(self, work: Callable[[], T], takes_part: bool = True, group: Any = None) -> list[T]:
        """The results of `work` on the ranks that take part. If one fails, all raise its error."""
        outcome: list[Any]
        try:
            outcome = [work()] if takes_part else []
        except LaunchError as error:
            outcome = [error]
        results = [result for one in self.gather(outcome, group) for result in one]
        for result in results:
            if isinstance(result, LaunchError):
                raise result
        return results

    def from_main(self, work: Callable[[], T], group: Any = None) -> T:
        return self.each(work, self.is_main, group)[0]

    def new_control_group(self) -> Any:
        return dist.new_group(backend="gloo", timeout=PATIENCE) if self.size > 1 else None


def choose_device() -> torch.device:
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


def join_world(job: TrainJob, device: torch.device) -> World:
    size, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
    shards = ParallelDims.of(job.parallel, size).dp_shard
    if not dist.is_initialized():
        # One rank needs no rendezvous, but still a group: FSDP also does mixed precision and offload.
        alone: dict[str, Any] = {"store": dist.HashStore(), "rank": 0, "world_size": 1} if size == 1 else {}
        if device.type == "cuda":
            dist.init_process_group("nccl", timeout=COLLECTIVE_TIMEOUT, **alone)
        else:
            dist.init_process_group("gloo", timeout=COLLECTIVE_TIMEOUT, **alone)
    # Tensor-parallel ranks are neighbours, so that they share a node's fast links.
    names = ("replicate", "shard", "tp")
    mesh = init_device_mesh(device.type, (job.parallel.replicas, shards, job.parallel.tp_size), mesh_dim_names=names)
    control = World(device, rank, size).new_control_group()
    return World(
        device,
        rank,
        size,
        int(os.environ.get("LOCAL_RANK", 0)),
        job.parallel.tp_size,
        job.parallel.replicas,
        mesh,
        control,
    )
