"""The step, the position in the data and the other counters with which a launch begins."""

import dataclasses
from pathlib import Path

from launcher.config.training import CheckpointSettings, Precision, ScheduleSettings
from launcher.errors import InputError
from launcher.pretrain.model.fm9g import fm9g_checkpoint_step
from launcher.pretrain.optim.scaler import initial_loss_scale
from launcher.runs.manifest import TrainState
from launcher.runs.resume import Start


def initial_state(
    start: Start,
    *,
    checkpoint: CheckpointSettings,
    schedule: ScheduleSettings,
    data_fingerprint: str,
    precision: Precision,
) -> TrainState:
    """Raises InputError if the position in the data is to be kept, but the data has changed."""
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
    data_changed = stored.data != data_fingerprint
    if start.keeps_data and data_changed and not checkpoint.restart_data:
        raise InputError(
            f"The data has changed since step {state.step} was saved: its records, weights, seed or max_length.",
            "Restore it; or pass --restart_data True to go on from the new data's first row.",
        )
    if data_changed or not start.keeps_data:
        state.rows = 0
    return state
