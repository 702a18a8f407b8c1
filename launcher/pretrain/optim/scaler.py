"""Dynamic loss scaling, which keeps fp16's small gradients from rounding to zero."""

from dataclasses import dataclass

from launcher.config.training import Precision
from launcher.runs.manifest import TrainState

# As torch.amp.GradScaler has them.
INITIAL_SCALE = 2.0**16
GROWTH_INTERVAL = 2000


def initial_loss_scale(precision: Precision) -> float:
    return INITIAL_SCALE if precision == "fp16" else 1.0


@dataclass(frozen=True)
class LossScaler:
    """It keeps its scale in the TrainState, which checkpoints save. In any precision but fp16 the scale stays 1."""

    state: TrainState
    precision: Precision

    @property
    def scale(self) -> float:
        return self.state.loss_scale

    def back_off(self) -> bool:
        """After the gradients overflowed: halves the scale. Returns False if it can go no lower."""
        if self.state.loss_scale <= 1:
            return False
        self.state.loss_scale /= 2
        self.state.updates_at_scale = 0
        return True

    def count_good_step(self) -> None:
        if self.precision != "fp16":
            return
        self.state.updates_at_scale += 1
        if self.state.updates_at_scale == GROWTH_INTERVAL:
            self.state.loss_scale *= 2
            self.state.updates_at_scale = 0
