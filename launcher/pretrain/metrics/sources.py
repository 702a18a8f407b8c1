"""What each source has given so far, for `status` and `report`."""

import itertools
from dataclasses import dataclass

from launcher.data.sampling.mixture import Mixture
from launcher.runs.manifest import TrainState
from launcher.runs.sources import MixtureChange, SourcesReport, SourceUse


@dataclass(frozen=True)
class SourceCounter:
    mixture: Mixture
    state: TrainState
    """The trainer's own, which goes on changing."""

    def report(self) -> SourcesReport:
        mixture, state = self.mixture, self.state
        last_row = state.rows if mixture.length is None else min(state.rows, mixture.length - 1)
        tokens = itertools.chain(state.source_tokens, itertools.repeat(0))
        figures = zip(mixture.streams, tokens, mixture.counts(state.rows), mixture.shares_at(last_row), strict=False)
        begun = dict(state.phases_begun)
        return SourcesReport(
            step=state.step,
            sources=[
                SourceUse(name=stream.rows.name, tokens=count, epochs=rows / stream.rows.rows, share=share)
                for stream, count, rows, share in figures
            ],
            mixtures=[
                MixtureChange(
                    step=begun.get(phase.first_row, phase.step),
                    shares=dict(zip(mixture.tasks, phase.shares, strict=True)),
                )
                for phase in mixture.phases
            ],
        )
