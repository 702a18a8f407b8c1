"""The step, the position in the data and the other counters with which a launch begins."""

import dataclasses
from pathlib import Path

from launcher.config.training import Precision, ScheduleSettings
from launcher.data.run_data import RunData
from launcher.data.sampling.mixture import Mixture
from launcher.pretrain.model.fm9g import fm9g_checkpoint_step
from launcher.pretrain.optim.scaler import initial_loss_scale
from launcher.runs.manifest import TrainState
from launcher.runs.resume import Start


def initial_step(start: Start) -> int:
    if start.stored:
        return start.stored.step
    return fm9g_checkpoint_step(Path(start.weights)) if start.keeps_step else 0


def initial_state(
    start: Start, schedule: ScheduleSettings, precision: Precision, rows_per_step: int, data: RunData
) -> TrainState:
    stored, keeps_position = start.stored, data.keeps_position
    if not stored:
        step = initial_step(start)
        return TrainState(step=step, schedule_start=step, loss_scale=initial_loss_scale(precision))

    state = dataclasses.replace(stored.state)
    # A restart in the middle of the second warm-up goes on with it. Anything else begins it anew.
    if not start.is_own or stored.settings["resume_no_optimze"] != schedule.resume_no_optimze:
        state.schedule_start = state.step
    if not start.keeps_optimizer:
        state.adam_step = 0
    if stored.precision != precision:
        state.loss_scale = initial_loss_scale(precision)
    if not keeps_position:
        state.rows = 0
        state.passed_over = ()
        state.source_tokens = ()
        state.phases_begun = ()
    elif not state.source_tokens:
        state.source_tokens = _estimated_tokens(data.train, state.rows)
    if not keeps_position or stored.global_batch_size != rows_per_step:
        state.recent = ()  # Those steps' rows can no longer be found.
    if not (keeps_position and start.is_own):
        state.spikes = tuple(spike for spike in state.spikes if start.is_own and spike.ended is not None)
        state.rollbacks = 0
    return state


def _estimated_tokens(mixture: Mixture, rows: int) -> tuple[int, ...]:
    """For a checkpoint from before version 3, which did not count them by source."""
    counts = zip(mixture.counts(rows), mixture.streams, strict=True)
    return tuple(count * stream.rows.tokens // stream.rows.rows for count, stream in counts)
