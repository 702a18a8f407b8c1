"""What rank 0 writes as it trains: metrics.jsonl, TensorBoard events, and lines or a bar on the console."""

import logging
import time
from pathlib import Path
from typing import Any

import psutil
import torch
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import SummaryWriter

from launcher.console import ROUTINE, ProgressBar, say
from launcher.hardware.gpu_specs import recognise_gpu
from launcher.pretrain.distributed.context import World
from launcher.pretrain.model.build import Model
from launcher.pretrain.model.onednn import suits_onednn, times_transposed
from launcher.pretrain.update import Result
from launcher.runs.paths import METRICS, TRAINER_EVENTS
from launcher.sizing.shape import training_flops
from launcher.storage import Json, append_line
from launcher.units import GIB, duration

logger = logging.getLogger(__name__)


class Journal:
    def __init__(self, world: World, model: Model, log_dir: Path, tensorboard: str | None, first_step: int) -> None:
        self.world, self.log_dir = world, log_dir
        self.bar, self.board = ProgressBar(), None
        if not world.is_main:
            return
        log_dir.mkdir(parents=True, exist_ok=True)
        # purge_step hides what an earlier attempt wrote beyond its last checkpoint.
        self.board = SummaryWriter(tensorboard, purge_step=first_step + 1, flush_secs=10) if tensorboard else None
        config, embedding = model.config, model.get_input_embeddings().weight.numel()
        tied = getattr(config, "tie_word_embeddings", False)
        self._matrices = sum(p.numel() for p in model.parameters() if p.ndim > 1) - (0 if tied else embedding)
        heads = getattr(config, "num_attention_heads", 0)
        width = heads and heads * (getattr(config, "head_dim", None) or config.hidden_size // heads)
        self._attention_width = width * getattr(config, "num_hidden_layers", 0)
        self._peak_flops = world.size * peak_flops(world.device)
        self._process = psutil.Process()

    def event(self, name: str, **details: Any) -> None:
        if self.world.is_main:
            append_line(self.log_dir / TRAINER_EVENTS, {"event": name, "time": time.time(), **details})

    def update(self, line: Json, result: Result, tasks: list[str], total: int | None, aloud: bool) -> None:
        """`line` is the update's line of metrics.jsonl."""
        if not self.world.is_main:
            return
        step, speed = line["step"], line["tokens_per_s"]
        flops = training_flops(self._matrices, self._attention_width, result.attended / max(1, result.tokens))
        memory = torch.cuda.max_memory_allocated() if self.world.on_gpu else self._process.memory_info().rss
        line = line | {"mfu": speed * flops / self._peak_flops, "memory_gib": memory / GIB}
        append_line(self.log_dir / METRICS, line)
        tags = {"Loss/train": "loss", "Optimizer/lr": "lr", "Optimizer/grad_norm": "grad_norm"} | {
            "Optimizer/scale": "loss_scale",
            "Speed/tokens_per_s": "tokens_per_s",
            "Speed/mfu": "mfu",
            "Memory/gib": "memory_gib",
        }
        by_task = {f"Loss/train/{task}": loss for task, loss in result.by_task(tasks).items()}
        self._scalars(step, {tag: line[key] for tag, key in tags.items()} | by_task)
        summary = f"step {step}{f'/{total}' * bool(total)}  loss {line['loss']:.4f}  {speed:,.0f} tokens/s"
        self.bar.show("training", step, total, summary)
        if aloud and not self.bar.drawn:
            left = f"  {duration(max(0, total - step) * line['seconds'])} left" if total else ""
            logger.log(
                ROUTINE,
                f"{summary}  lr {line['lr']:.2e}  grad_norm {line['grad_norm']:.3f}  mfu {line['mfu']:.0%}{left}",
            )

    def evaluation(self, step: int, result: Result, tasks: list[str], seconds: float) -> None:
        if not self.world.is_main:
            return
        line = {
            "step": step,
            "eval_loss": result.loss,
            "eval_perplexity": result.perplexity,
            "time": time.time(),
        }
        append_line(self.log_dir / METRICS, line)
        by_task = {f"Loss/eval/{task}": loss for task, loss in result.by_task(tasks).items()}
        self._scalars(step, {"Loss/eval": result.loss, "Perplexity/eval": result.perplexity} | by_task)
        self.event("evaluated", step=step, seconds=seconds)
        say(f"Evaluation at step {step}: loss {result.loss:.4f}, perplexity {result.perplexity:,.2f}")

    def close(self) -> None:
        self.bar.close()
        if self.board:
            self.board.close()

    def _scalars(self, step: int, values: dict[str, float]) -> None:
        if self.board and self.board.file_writer:
            # One event for all of them: add_scalar would cost a small model a tenth of its step.
            summary = Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()])
            self.board.file_writer.add_summary(summary, step)


def peak_flops(device: torch.device) -> float:
    """The maker's figure for a GPU that is known; otherwise the best of a few matrix products."""
    on_gpu = device.type == "cuda"
    card = recognise_gpu(torch.cuda.get_device_name(device)) if on_gpu else None
    if card and card.tflops:
        return card.tflops * 1e12
    size = 4096 if on_gpu else 512
    matrix = torch.ones(size, size, device=device, dtype=torch.float16 if on_gpu else torch.float32)
    product = times_transposed if suits_onednn(matrix) else torch.nn.functional.linear
    times = []
    for _ in range(4):
        began = time.perf_counter()
        product(matrix, matrix)[0, 0].item()
        times.append(time.perf_counter() - began)
    return 2 * size**3 / min(times)
