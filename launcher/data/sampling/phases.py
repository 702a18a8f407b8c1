"""Laying out a mixture's phases: those that a run has been through, a change at a resume, and a schedule's.

Each phase begins with every source where the one before left it, so no row comes twice or is left out.
"""

import math
from dataclasses import dataclass

from launcher.data.sampling.mixture import SourceStream, phase_of
from launcher.data.sampling.timeline import Timeline
from launcher.runs.manifest import MixturePhase


@dataclass(frozen=True)
class Position:
    """Where a launch begins."""

    step: int
    row: int
    rows_per_step: int


def lay_out(streams: list[SourceStream], earlier: list[MixturePhase], at: Position) -> list[MixturePhase]:
    """The `earlier` phases up to `at`, and from there what `streams` ask for.

    A schedule's steps become rows here, once. So after a rollback the same rows follow, whatever their steps are then.
    """
    sources = [stream.rows for stream in streams]
    phases = [widened(phase, len(streams)) for phase in earlier if phase.first_row <= at.row]
    if not phases:
        phases = [phase_of(streams, at.step)]
    else:
        taken = Timeline(phases[-1], sources).counts(at.row)
        new = phase_of(streams, at.step, at.row, taken)
        # With more epochs alone, the run goes on as one that had them from the start, if that had come the same way.
        unbroken = phases[-1].model_copy(update={"limits": new.limits})
        if have_same_shares(unbroken, new) and Timeline(unbroken, sources).counts(at.row) == taken:
            phases[-1] = unbroken
        else:
            _append(phases, new)

    for step in sorted({step for stream in streams for step, _ in stream.later_weights if step > at.step}):
        before = Timeline(phases[-1], sources)
        row = at.row + (step - at.step) * at.rows_per_step
        if before.end is not None:  # If its sources are used up early, the next phase's take over.
            row = max(at.row, min(row, before.end))
        reached = at.step + math.ceil((row - at.row) / at.rows_per_step)
        _append(phases, phase_of(streams, step, row, before.counts(row)).model_copy(update={"step": reached}))
    return phases


def have_same_shares(one: MixturePhase, other: MixturePhase) -> bool:
    return all(map(math.isclose, one.shares, other.shares))


def widened(phase: MixturePhase, sources: int) -> MixturePhase:
    """With places for the sources that were added after it."""
    zeros = [0] * (sources - len(phase.weights))
    return phase.model_copy(update={key: getattr(phase, key) + zeros for key in ("weights", "limits", "taken")})


def _append(phases: list[MixturePhase], new: MixturePhase) -> None:
    if phases[-1].first_row == new.first_row:
        phases.pop()
    phases.append(new)
