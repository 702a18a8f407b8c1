"""A run's curves in TensorBoard. The tags that the old trainer has are spelled as there."""

from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import SummaryWriter

from launcher.runs.metrics import EvalMetrics, StepMetrics

FLUSH_SECONDS = 10


class TensorBoardWriter:
    def __init__(self, folder: str, first_step: int) -> None:
        # purge_step hides what an earlier attempt wrote beyond its last checkpoint.
        self._writer = SummaryWriter(folder, purge_step=first_step + 1, flush_secs=FLUSH_SECONDS)

    def write_step(self, line: StepMetrics, loss_by_task: dict[str, float]) -> None:
        scalars = {
            "Loss/train": line.loss,
            "Optimizer/lr": line.lr,
            "Optimizer/grad_norm": line.grad_norm,
            "Optimizer/scale": line.loss_scale,
            "Speed/tokens_per_s": line.tokens_per_s,
            "Speed/mfu": line.mfu,
            "Memory/gib": line.memory_gib,
            **{f"Loss/train/{task}": loss for task, loss in loss_by_task.items()},
        }
        self._write(line.step, scalars)

    def write_evaluation(self, line: EvalMetrics, loss_by_task: dict[str, float]) -> None:
        scalars = {
            "Loss/eval": line.eval_loss,
            "Perplexity/eval": line.eval_perplexity,
            **{f"Loss/eval/{task}": loss for task, loss in loss_by_task.items()},
        }
        self._write(line.step, scalars)

    def close(self) -> None:
        self._writer.close()

    def _write(self, step: int, scalars: dict[str, float]) -> None:
        # One event for all of them: add_scalar would cost a small model a tenth of its step.
        summary = Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()])
        if self._writer.file_writer:
            self._writer.file_writer.add_summary(summary, step)
