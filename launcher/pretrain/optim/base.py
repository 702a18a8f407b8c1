"""What the trainer, its checkpoints and its logs need of an optimizer."""

from typing import Protocol

from torch import Tensor, nn


class Optimizer(Protocol):
    parameters: dict[str, nn.Parameter]
    """All that it trains, by name."""

    def state_dict(self) -> dict[str, Tensor]:
        """The live tensors, for a checkpoint to save or fill. Its keys are stored, and read KIND.PARAMETER."""

    def set_steps_taken(self, steps: int) -> None: ...

    def zero_grad(self) -> None: ...

    def step(self, lr: float, grad_scale: Tensor, found_inf: Tensor) -> None:
        """Divides the gradients by `grad_scale` and applies them; or, if `found_inf`, changes nothing.

        Both are scalars on the device, so that the host need not wait for them. Every rank calls this. If it raises
        torch.OutOfMemoryError, it has changed nothing.
        """

    def applied_gradient(self, name: str) -> Tensor | None:
        """This rank's part of what the last step applied: unscaled, clipped, and in fp32."""
