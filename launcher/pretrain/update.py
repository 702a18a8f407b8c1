"""One update: forward and backward over its micro-batches, then the optimizer. And an evaluation."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch.distributed.fsdp import FSDPModule

from launcher import progress
from launcher.pretrain.distributed.parallelize import seed_generators
from launcher.pretrain.network import Inputs, Network
from launcher.pretrain.optim.adamw import Optimizer
from launcher.sizing.policy import defers_reduction


@dataclass(frozen=True)
class Result:
    """Over all ranks."""

    task_losses: list[float]
    task_targets: list[float]
    tokens: int = 0
    attended: int = 0
    grad_norm: float = 0.0
    stop: bool = False
    out_of_memory: bool = False

    @property
    def loss(self) -> float:
        return sum(self.task_losses) / max(1, sum(self.task_targets))

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.loss, 700))

    @property
    def applied(self) -> bool:
        return math.isfinite(self.grad_norm) and not self.out_of_memory

    def by_task(self, tasks: list[str]) -> dict[str, float]:
        figures = zip(tasks, self.task_losses, self.task_targets, strict=True)
        return {task: loss / targets for task, loss, targets in figures if targets}


@dataclass
class _Totals:
    """Sums that stay on the device until the update is over, and then cross ranks in one collective."""

    network: Network
    tasks: int
    by_task: torch.Tensor = field(init=False)
    tokens: int = 0
    attended: int = 0

    def __post_init__(self) -> None:
        self.by_task = torch.zeros(2, self.tasks, dtype=torch.float64, device=self.network.world.device)

    def add(self, inputs: Inputs, losses: torch.Tensor) -> None:
        tasks = self.network.own_share(self.network.to_device(inputs.tasks))
        belongs = tasks == torch.arange(self.tasks, device=tasks.device).unsqueeze(1)
        self.by_task += torch.stack([(belongs * losses.double()).sum(1), belongs.sum(1)])
        if self.network.world.tp_rank == 0:
            self.tokens, self.attended = self.tokens + inputs.tokens, self.attended + inputs.attended

    def reduce(self, squared_norm: torch.Tensor) -> torch.Tensor:
        counts = _on_device(self.network, [self.tokens, self.attended, progress.stop_requested()])
        return self.network.world.sum(torch.cat([self.by_task.flatten(), counts, squared_norm.reshape(1)]))

    def result(self, reduced: torch.Tensor, loss_scale: float = 1.0) -> Result:
        *by_task, tokens, attended, stop, squared_norm = self.network.world.read(reduced)
        norm = math.sqrt(squared_norm) / loss_scale
        return Result(by_task[: self.tasks], by_task[self.tasks :], int(tokens), int(attended), norm, stop > 0)


def _on_device(network: Network, numbers: list[int]) -> torch.Tensor:
    return network.to_device(torch.tensor(numbers, dtype=torch.float64, pin_memory=network.world.on_gpu))


def run_update(
    network: Network,
    optimizer: Optimizer,
    batches: list[Inputs],
    tasks: int,
    first_row: int,
    lr: float,
    loss_scale: float,
) -> Result:
    totals, result = _Totals(network, tasks), None
    try:
        result = totals.result(_update(network, optimizer, batches, totals, first_row, lr, loss_scale), loss_scale)
    except torch.OutOfMemoryError:
        # With other ranks, they are already waiting in a collective that this one will never reach.
        can_reset = not isinstance(network, FSDPModule) or hasattr(network, "reset_iter_state")
        if not (optimizer.job.parallel.ignore_cuda_oom and network.world.size == 1 and can_reset):
            raise
    if result is None:
        if isinstance(network, FSDPModule):
            network.reset_iter_state()
        result = Result([], [], stop=progress.stop_requested(), out_of_memory=True)
    return result


def _update(
    network: Network,
    optimizer: Optimizer,
    batches: list[Inputs],
    totals: _Totals,
    first_row: int,
    lr: float,
    loss_scale: float,
) -> torch.Tensor:
    world, job = network.world, optimizer.job
    optimizer.zero_grad()
    # The loss is the mean over all targets of the update. FSDP averages over ranks, which this undoes.
    targets = world.sum(_on_device(network, [sum(len(network.own_share(batch.targets)) for batch in batches)]))
    weight = (world.data_ranks * loss_scale / targets[0].clamp(min=1)).float()
    for number, batch in enumerate(batches):
        if len(batches) > 1 and isinstance(network, FSDPModule):
            _spare_reductions(network, optimizer, is_last=number == len(batches) - 1)
        # Dropout depends on the place in the data alone, so a resume needs no generator's state.
        seed_generators(world.device, job.seed, first_row, world.data_rank, number)
        loss, losses = network(batch)
        loss.backward(weight)
        totals.add(batch, losses)
        if number < len(batches) - 1:
            progress.report(phase=progress.current_phase())
    reduced = totals.reduce(optimizer.squared_norm())
    norm = reduced[-1].sqrt() / loss_scale
    excess = (
        ((norm + 1e-6) / job.optimizer.clip_grad).clamp(min=1) if job.optimizer.clip_grad else torch.ones_like(norm)
    )
    optimizer.step(lr, excess * loss_scale, skip=~norm.isfinite())
    return reduced


def _spare_reductions(network: Network, optimizer: Optimizer, is_last: bool) -> None:
    assert isinstance(network, FSDPModule)
    parameters = sum(parameter.numel() for parameter in optimizer.parameters.values())
    if defers_reduction(parameters, network.world.dims):
        network.set_requires_gradient_sync(is_last)
    elif network.world.replicas > 1:
        network.set_requires_all_reduce(is_last)


@torch.no_grad()
def evaluate(network: Network, batches: Iterable[Inputs], tasks: int) -> Result:
    totals = _Totals(network, tasks)
    network.eval()
    # Compiling a second graph would take longer than most evaluations.
    with torch.compiler.set_stance("force_eager"):
        for batch in batches:
            totals.add(batch, network(batch)[1])
            progress.report(phase=progress.EVALUATING)
    network.train()
    if isinstance(network, FSDPModule):
        network.reshard()
    return totals.result(totals.reduce(totals.by_task.new_zeros(())))
