"""The step, the position in the data and the other counters with which a launch begins."""

import dataclasses
from pathlib import Path

from launcher.config.training import Precision, ScheduleSettings
from launcher.pretrain.model.fm9g import fm9g_checkpoint_step
from launcher.pretrain.optim.scaler import initial_loss_scale
from launcher.runs.manifest import TrainState
from launcher.runs.resume import Start


def initial_state(
    start: Start, schedule: ScheduleSettings, precision: Precision, rows_per_step: int, *, keeps_position: bool
) -> TrainState:
    """Unless it `keeps_position`, the data begins at its first row."""
    stored = start.stored
    if not stored:
        step = fm9g_checkpoint_step(Path(start.weights)) if start.keeps_step else 0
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
    if not keeps_position or stored.global_batch_size != rows_per_step:
        state.recent = ()  # Those steps' rows can no longer be found.
    if not (keeps_position and start.is_own):
        state.spikes = tuple(spike for spike in state.spikes if start.is_own and spike.ended is not None)
        state.rollbacks = 0
    return state
