"""The loss on held-out data."""

from dataclasses import dataclass

import torch

from launcher import progress
from launcher.config.parallel import BatchLayout
from launcher.config.training import DataSettings
from launcher.data.sampling.mixture import Mixture
from launcher.pretrain.dataloader import DataLoader
from launcher.pretrain.metrics.totals import Accumulator, Totals
from launcher.pretrain.objective import NextTokenObjective


@dataclass(frozen=True)
class Evaluator:
    objective: NextTokenObjective
    held_out: Mixture
    batch_size: int
    data_settings: DataSettings

    @torch.no_grad()
    def evaluate(self) -> Totals:
        """One pass over the data. Every rank calls this, and takes its share of the rows."""
        model = self.objective.model
        layout = BatchLayout(dp=model.context.dims.dp, batch_size=self.batch_size, grad_accum=1)
        loader = DataLoader(self.held_out, self.objective.collator, layout, self.data_settings)
        accumulator = Accumulator(model.context, self.held_out.tasks)
        model.root.eval()
        # Compiling a second graph would take longer than most evaluations.
        with torch.compiler.set_stance("force_eager"):
            for (batch,) in loader.steps():
                _, losses = self.objective(batch)
                accumulator.add(batch, losses)
                progress.report(phase=progress.EVALUATING)
        model.root.train()
        model.reshard()
        return accumulator.all_reduce().wait()
