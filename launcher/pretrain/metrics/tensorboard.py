"""A run's curves in TensorBoard. The tags that the old trainer has are spelled as there."""

from launcher.runs.event_file import EventFile
from launcher.runs.metrics import EvalMetrics, StepMetrics


class TensorBoardWriter(EventFile):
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
        if line.aux_loss is not None and line.expert_load is not None:
            scalars |= {"Experts/aux_loss": line.aux_loss, "Experts/load": line.expert_load}
        self.write(line.step, scalars)

    def write_evaluation(self, line: EvalMetrics, loss_by_task: dict[str, float]) -> None:
        scalars = {
            "Loss/eval": line.eval_loss,
            "Perplexity/eval": line.eval_perplexity,
            **{f"Loss/eval/{task}": loss for task, loss in loss_by_task.items()},
        }
        self.write(line.step, scalars)
