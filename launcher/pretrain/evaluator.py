"""The loss on held-out data."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from launcher import progress
from launcher.config.parallel import BatchLayout
from launcher.config.training import DataSettings
from launcher.data.sampling.mixture import Mixture
from launcher.pretrain.dataloader import DataLoader
from launcher.pretrain.metrics.totals import Accumulator, Totals
from launcher.pretrain.model.inputs import MicroBatch
from launcher.pretrain.objective import NextTokenObjective
from launcher.runs.manifest import TrainState
from launcher.storage import digest


@dataclass(frozen=True)
class Evaluator:
    objective: NextTokenObjective
    held_out: Mixture
    batch_size: int
    data_settings: DataSettings

    @property
    def fingerprint(self) -> str:
        """Of the rows."""
        return digest(sorted([one.rows.summary.hash, one.rows.rows, one.row_limit] for one in self.held_out.streams))

    def evaluate(self) -> Totals:
        """One pass over the data. Every rank calls this, and takes its share of the rows."""
        layout = BatchLayout(dp=self.objective.context.dims.dp, batch_size=self.batch_size, grad_accum=1)
        loader = DataLoader(self.held_out, self.objective.collator, layout, self.data_settings)
        batches = (batch for (batch,) in loader.steps(TrainState()))
        return totals_without_gradient(self.objective, batches, self.held_out.tasks)


@torch.no_grad()
def totals_without_gradient(objective: NextTokenObjective, batches: Iterable[MicroBatch], tasks: list[str]) -> Totals:
    """Every rank calls this, with as many batches."""
    model = objective.model
    accumulator = Accumulator(model.context, tasks)
    model.root.eval()
    # Compiling a second graph would take longer than most evaluations.
    with torch.compiler.set_stance("force_eager"):
        for batch in batches:
            accumulator.add(batch, objective(batch).by_target)
            progress.report(phase=progress.current_phase())
    model.root.train()
    model.reshard()
    return accumulator.all_reduce().wait()
