"""What a step or an evaluation adds up over its micro-batches and over all ranks."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from launcher import progress
from launcher.data.cache.blocks import CacheError
from launcher.pretrain.distributed.context import DistributedContext
from launcher.pretrain.model.inputs import MicroBatch
from launcher.pretrain.model.routing import Balance

LARGEST_EXPONENT = 700
"""math.exp overflows a little above it."""


@dataclass(frozen=True)
class Totals:
    """Over all ranks, and the same on each."""

    tasks: list[str]
    task_losses: list[float]
    """The sum of each task's targets' losses."""
    task_targets: list[float]
    task_tokens: list[int]
    attention_pairs: int
    squared_grad_norm: float
    """Of the gradients as the backward passes left them: scaled, and not clipped."""
    stop_requested: bool
    """Whether any rank was asked to stop."""
    aux_loss: float | None = None
    """The routers', without its coefficient: the mean over all tokens."""
    expert_load: float | None = None
    """The tokens of the busiest expert of any layer, as a multiple of an even share."""

    @property
    def tokens(self) -> int:
        return sum(self.task_tokens)

    @property
    def targets(self) -> int:
        return int(sum(self.task_targets))

    @property
    def loss(self) -> float:
        """The mean over all targets."""
        return sum(self.task_losses) / max(1, self.targets)

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.loss, LARGEST_EXPONENT))

    @property
    def loss_by_task(self) -> dict[str, float]:
        """Without the tasks that had no target."""
        figures = zip(self.tasks, self.task_losses, self.task_targets, strict=True)
        return {task: loss / targets for task, loss, targets in figures if targets}


@dataclass(frozen=True)
class PendingTotals:
    """Totals that are still on the device, where the optimizer can use them without the host's waiting."""

    context: DistributedContext
    tasks: list[str]
    vector: Tensor
    """(3 * tasks + 4,), or 2 more for a mixture of experts; in the order in which `wait` takes it apart."""
    read_vector: Callable[[], list[float]]
    """It does not wait for the optimizer, so the host prepares the next step meanwhile."""
    own_error: CacheError | None

    @property
    def lacks_rows(self) -> Tensor:
        """Whether any rank could not read its rows."""
        return self.vector[-2] > 0

    @property
    def squared_grad_norm(self) -> Tensor:
        return self.vector[-1]

    def wait(self) -> Totals:
        """Raises CacheError on all ranks if any could not read its rows."""
        *sums, attention_pairs, stop_votes, errors, squared_grad_norm = self.read_vector()
        if errors:
            raise next(error for error in self.context.all_gather(self.own_error) if error)
        tasks = len(self.tasks)
        routers, task_tokens = sums[2 * tasks : -tasks], list(map(int, sums[-tasks:]))
        return Totals(
            tasks=self.tasks,
            task_losses=sums[:tasks],
            task_targets=sums[tasks : 2 * tasks],
            task_tokens=task_tokens,
            attention_pairs=int(attention_pairs),
            squared_grad_norm=squared_grad_norm,
            stop_requested=stop_votes > 0,
            aux_loss=routers[0] / max(1, sum(task_tokens)) if routers else None,
            expert_load=routers[1] if routers else None,
        )


class Accumulator:
    """This rank's sums. They stay on the device, and then cross the ranks in a single collective."""

    def __init__(self, context: DistributedContext, tasks: list[str]) -> None:
        self.context = context
        self.tasks = tasks
        self._by_task = torch.zeros(2, len(tasks), dtype=torch.float64, device=context.device)  # Losses; targets.
        self._tokens: Counter[int] = Counter()
        self._attention_pairs = 0
        self._error: CacheError | None = None
        self._balances: list[Balance] = []

    def add(self, batch: MicroBatch, losses: Tensor, balance: Balance | None = None) -> None:
        """`losses` are those of the batch's targets."""
        self._error = self._error or batch.error
        if balance:
            self._balances.append(Balance(balance.loss.detach(), balance.assignments))
        if self.context.tp_rank == 0:  # The others have the same losses.
            target_tasks = self.context.to_device(batch.target_tasks)  # (targets,)
            task_numbers = torch.arange(len(self.tasks), device=target_tasks.device)
            is_of_task = target_tasks == task_numbers.unsqueeze(1)  # (tasks, targets)
            self._by_task += torch.stack([(is_of_task * losses.double()).sum(1), is_of_task.sum(1)])
        if self.context.is_first_of_its_rows:
            self._tokens += batch.task_tokens
            self._attention_pairs += batch.attention_pairs

    def all_reduce(self, squared_grad_norm: Tensor | None = None) -> PendingTotals:
        """Every rank calls this. Its part of the gradient's norm, and its vote on stopping, travel along."""
        if squared_grad_norm is None:
            squared_grad_norm = self._by_task.new_zeros(())
        votes = [progress.stop_requested(), self._error is not None]
        tokens = [self._tokens[task] for task in range(len(self.tasks))]
        counts = self.context.counts_to_device([*tokens, self._attention_pairs, *votes])
        others = torch.cat([counts, squared_grad_norm.reshape(1)])
        if self._balances:
            vector = self._all_reduce_with_routers(others)
        else:
            vector = self.context.all_reduce(torch.cat([self._by_task.flatten(), others]))
        return PendingTotals(self.context, self.tasks, vector, self.context.to_host(vector), self._error)

    def _all_reduce_with_routers(self, others: Tensor) -> Tensor:
        """Every expert's count crosses the ranks, but only the busiest's goes to the host."""
        loss, assignments = (
            torch.stack(parts).double().sum(0) / self.context.dims.tp for parts in zip(*self._balances, strict=True)
        )
        parts = [self._by_task.flatten(), loss.reshape(1), assignments.flatten(), others]
        by_task, loss, counts, others = self.context.all_reduce(torch.cat(parts)).split(list(map(len, parts)))
        busiest = counts.max() / counts.mean().clamp(min=torch.finfo(counts.dtype).tiny)
        return torch.cat([by_task, loss, busiest.reshape(1), others])
