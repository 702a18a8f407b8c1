"""A model with its loss: what a batch of rows goes through."""

import enum
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor, nn

from launcher.data.sampling.mixture import IGNORED, Batch
from launcher.data.sampling.shuffle import positions_within
from launcher.pretrain.distributed.context import World
from launcher.pretrain.metrics.stragglers import Stopwatch
from launcher.pretrain.model import attention
from launcher.pretrain.model.attention import Documents
from launcher.pretrain.model.build import Model
from launcher.pretrain.model.loss import Head

ROUND_TO = 32
"""Tokens. Fewer shapes mean fewer kernels to choose or build."""


class Isolation(enum.Enum):
    """How documents are kept from seeing each other."""

    OURS = "attention by document"
    POSITIONS = "the model's own masks, from positions that restart"
    UNPACKED = "one document a row"


@dataclass(frozen=True)
class Inputs:
    ids: Tensor
    positions: Tensor
    bounds: Tensor
    scored: Tensor
    """Which of the flattened positions have a target."""
    targets: Tensor
    tasks: Tensor
    tokens: int
    attended: int
    """The sum of the squares of the documents' lengths."""


class Network(nn.Module):
    def __init__(self, model: Model, world: World, max_length: int, flash: bool = True) -> None:
        super().__init__()
        self.model, self.world, self.max_length = model, world, max_length
        self.flash = flash and world.on_gpu and torch.cuda.get_device_capability() >= (8, 0)
        self.isolation = Isolation.UNPACKED
        self.head: Head | None = None
        """None: the model computes all of its logits itself."""
        self.fixed_rows: int | None = None
        """Every batch is padded to this many rows, so that compiled code sees one shape."""
        self.offloaded = False
        self.stopwatch = Stopwatch(world.device)
        # transformers' SDPA leaves out a soft cap on the attention scores.
        is_capped = getattr(model.config, "attn_logit_softcapping", None)
        self._own_attention = "eager" if is_capped else model.config._attn_implementation

    def isolate(self, isolation: Isolation) -> None:
        self.isolation = isolation
        self.model.config._attn_implementation = attention.NAME if isolation is Isolation.OURS else self._own_attention

    def prepare(self, batch: Batch) -> Inputs:
        """Host-side work, for the loader's threads. A rank with no rows still takes part, with one idle token."""
        tokens, row_lengths = len(batch.inputs), np.array(batch.row_lengths, np.int64)
        if self.isolation is Isolation.OURS:
            shape = (
                1,
                self.fixed_rows * self.max_length if self.fixed_rows else ROUND_TO * max(1, -(-tokens // ROUND_TO)),
            )
            places = np.arange(tokens)
        else:
            longest = self.max_length if self.fixed_rows else row_lengths.max(initial=1)
            shape = (self.fixed_rows or max(1, len(row_lengths)), longest)
            places = positions_within(row_lengths) + np.repeat(np.arange(len(row_lengths)) * longest, row_lengths)
        ids, positions = np.zeros((2, shape[0] * shape[1]), np.int64)
        ids[places], positions[places] = batch.inputs, batch.positions
        padding = [*range(tokens + self.max_length, len(ids), self.max_length), len(ids)] * (len(ids) > tokens)
        bounds = np.append(np.cumsum([0, *batch.document_lengths]), padding).astype(np.int32)
        scored = batch.targets != IGNORED
        tasks = np.repeat(np.array(batch.row_tasks, np.int64), row_lengths)
        arrays = [
            ids.reshape(shape),
            positions.reshape(shape),
            bounds,
            places[scored],
            batch.targets[scored],
            tasks[scored],
        ]
        return Inputs(*map(self._host_tensor, arrays), tokens, sum(n * n for n in batch.document_lengths))  # type: ignore[call-arg, arg-type]

    def own_share(self, per_target: Tensor) -> Tensor:
        """Tensor-parallel ranks see the same rows, and each scores every n-th target."""
        return per_target[self.world.tp_rank :: self.world.tp_size]

    def use_device(self) -> None:
        """For a new thread, whose pinned memory would otherwise open a context on GPU 0."""
        if self.world.on_gpu:
            torch.cuda.set_device(self.world.device)

    def to_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.world.device, non_blocking=True)

    def forward(self, inputs: Inputs, logits_only: bool = False) -> Any:
        """The sum of the losses, and each of this rank's targets' own."""
        arguments: dict[str, Any] = {"input_ids": self.to_device(inputs.ids), "use_cache": False}
        if self.isolation is not Isolation.UNPACKED:
            arguments["position_ids"] = self.to_device(inputs.positions)
        if self.isolation is Isolation.OURS:
            documents = Documents(inputs.bounds, self.to_device(inputs.bounds) if self.flash else None, self.max_length)
            for bounds in filter(
                lambda one: one is not None and self.fixed_rows, (documents.bounds, documents.flash_bounds)
            ):
                torch._dynamo.maybe_mark_dynamic(bounds, 0)
            arguments["documents"] = documents
        if logits_only:
            return self._both_logits(arguments)
        scored, targets = self.to_device(inputs.scored), self.to_device(inputs.targets)
        if self.head is None:
            logits = self.model(**arguments).logits.flatten(0, 1)[scored]
            losses = nn.functional.cross_entropy(logits.float(), targets, reduction="none")
            return losses.sum(), self.own_share(losses.detach())
        hidden = self.model.base_model(**arguments)[0].flatten(0, 1)
        weight = self.model.get_output_embeddings().weight
        if self.world.tp_size > 1 and self.world.mesh:
            group = self.world.mesh.get_group("tp")
            hidden, weight = (_SumGradient.apply(one, group) for one in (hidden, weight))  # type: ignore[no-untyped-call]
        if len(scored) < len(hidden) or self.world.tp_size > 1:
            hidden = hidden.index_select(0, self.own_share(scored))
        with self.stopwatch.timing(len(hidden)):
            return self.head.loss(hidden, weight, self.own_share(targets).contiguous())

    def _both_logits(self, arguments: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
        """The model's own logits, and those that the chunked loss would use."""
        outputs = []
        with self.model.base_model.register_forward_hook(lambda _module, _args, output: outputs.append(output[0])):
            own = self.model(**arguments).logits.float().flatten(0, 1)
        matrix = self.model.get_output_embeddings()
        usable = type(matrix) is nn.Linear and matrix.bias is None and len(outputs) == 1
        if not usable or (outputs[0].shape[-1], own.shape[-1]) != (matrix.in_features, matrix.out_features):
            return own, None
        return own, Head.of(self.model.config).logits(outputs[0], matrix.weight).flatten(0, 1)

    def _host_tensor(self, array: NDArray[Any]) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor.pin_memory() if self.world.on_gpu else tensor


class _SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        grad = grad.contiguous()
        dist.all_reduce(grad, group=ctx.group)
        return grad, None
