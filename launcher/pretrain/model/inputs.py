"""From rows of tokens to the tensors that a model takes."""

import math
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from launcher.data.cache.blocks import CacheError
from launcher.data.sampling.mixture import IGNORED, Batch
from launcher.data.sampling.shuffle import positions_within
from launcher.pretrain.distributed.context import DistributedContext
from launcher.pretrain.model.attention import AttentionKernels, Documents
from launcher.pretrain.model.traits import Isolation

PAD_TO_MULTIPLE_OF = 32
"""Tokens. Fewer shapes mean fewer kernels to choose or build."""
FIRST_ORDINARY_ID = 3
"""Lower ids are often special, such as padding."""


@dataclass(frozen=True)
class MicroBatch:
    """What one rank puts through the model at once. It is on the host, and pinned if a GPU is to read it.

    Under context parallelism it has a run of the positions, and their targets. The rest is said of the whole rows.
    """

    input_ids: Tensor
    """(rows, length), padded. Under Isolation.VARLEN all rows are laid end to end as one."""
    position_ids: Tensor
    """(rows, length). They restart with each document."""
    cu_seqlens: Tensor
    """(documents + 1,): the documents' bounds under Isolation.VARLEN, where padding counts as further documents."""
    target_indices: Tensor
    """(targets,): which of the flattened positions have a target."""
    targets: Tensor
    """(targets,): the token that follows each of those."""
    target_tasks: Tensor
    """(targets,): the number of the task that each comes from."""
    task_tokens: Counter[int]
    """By the number of the task, without padding."""
    attention_pairs: int
    """The sum of the squares of the documents' lengths."""
    row_bounds: Tensor | None = None
    """(rows, 2): where each row's real tokens start and stop among the flattened positions."""
    error: CacheError | None = None
    """Why it is only padding, where it should have had rows."""

    @property
    def tokens(self) -> int:
        return self.task_tokens.total()


@dataclass(frozen=True)
class Collator:
    context: DistributedContext
    isolation: Isolation
    max_length: int
    kernels: AttentionKernels = AttentionKernels()  # noqa: RUF009 (it is frozen)
    fixed_rows: int | None = None
    """Pads every batch to this many full rows, so that compiled code sees one shape."""
    splits_rows: bool = False
    """Whether each context-parallel rank takes only its own run of the positions. That needs Isolation.VARLEN."""

    def collate(self, batch: Batch) -> MicroBatch:
        """Host-side work, for the loader's threads. A rank with no rows still takes part, on padding alone."""
        tokens = len(batch.inputs)
        row_lengths = np.array(batch.row_lengths, np.int64)
        rows, length = self._padded_shape(batch)
        # Where each real token goes among the flattened positions.
        if self.isolation is Isolation.VARLEN:
            row_starts = np.cumsum(row_lengths) - row_lengths
        else:
            row_starts = np.arange(len(row_lengths)) * length
        indices = np.repeat(row_starts, row_lengths) + positions_within(row_lengths)

        # A padding token's embedding is all zeros, and where a model divides by its length, every gradient turns NaN.
        input_ids = np.full(rows * length, batch.inputs[0] if tokens else FIRST_ORDINARY_ID, np.int64)
        input_ids[indices] = batch.inputs
        position_ids = np.zeros(rows * length, np.int64)
        position_ids[indices] = batch.positions
        # The targets are those of the whole rows, so none is lost at a cut.
        own = self._own_positions(rows * length)
        has_target = (batch.targets != IGNORED) & (own.start <= indices) & (indices < own.stop)
        token_tasks = np.repeat(np.array(batch.row_tasks, np.int64), row_lengths)
        return MicroBatch(
            input_ids=self._host_tensor(input_ids[own].reshape(rows, -1)),
            position_ids=self._host_tensor(position_ids[own].reshape(rows, -1)),
            cu_seqlens=self._host_tensor(self._cu_seqlens(batch.document_lengths, rows * length)),
            target_indices=self._host_tensor(indices[has_target] - own.start),
            targets=self._host_tensor(batch.targets[has_target]),
            target_tasks=self._host_tensor(token_tasks[has_target]),
            task_tokens=batch.tokens_by_task(),
            attention_pairs=sum(size * size for size in batch.document_lengths),
            row_bounds=self._host_tensor(np.stack([row_starts, row_starts + row_lengths], 1) - own.start),
        )

    def model_kwargs(self, batch: MicroBatch) -> dict[str, Tensor | Documents | bool]:
        """The arguments of the model's forward pass, on the device."""
        to_device = self.context.to_device
        kwargs: dict[str, Tensor | Documents | bool] = {"input_ids": to_device(batch.input_ids), "use_cache": False}
        if self.isolation is not Isolation.UNPACKED:
            kwargs["position_ids"] = to_device(batch.position_ids)
        if self.isolation is Isolation.VARLEN:
            kwargs["documents"] = self._documents(batch)
        return kwargs

    @property
    def _parts(self) -> int:
        return self.context.dims.cp if self.splits_rows else 1

    def _own_positions(self, positions: int) -> slice:
        size = positions // self._parts
        start = size * (self.context.cp_rank if self.splits_rows else 0)
        return slice(start, start + size)

    def _padded_shape(self, batch: Batch) -> tuple[int, int]:
        if self.isolation is Isolation.VARLEN:
            tokens = self.fixed_rows * self.max_length if self.fixed_rows else max(1, len(batch.inputs))
            unit = self._parts if self.fixed_rows else math.lcm(self._parts, PAD_TO_MULTIPLE_OF)
            return 1, unit * math.ceil(tokens / unit)
        if self.fixed_rows:
            return self.fixed_rows, self.max_length
        return max(1, len(batch.row_lengths)), max([1, *batch.row_lengths])

    def _cu_seqlens(self, document_lengths: list[int], positions: int) -> NDArray[np.int32]:
        # Attention is promised that no document is longer than max_length, so the padding is cut up too.
        padding = positions - sum(document_lengths)
        padding_lengths = [min(self.max_length, padding - start) for start in range(0, padding, self.max_length)]
        return np.cumsum([0, *document_lengths, *padding_lengths]).astype(np.int32)

    def _documents(self, batch: MicroBatch) -> Documents:
        on_device = self.context.to_device(batch.cu_seqlens) if self.context.on_gpu else batch.cu_seqlens.clone()
        if self.fixed_rows:
            # The number of documents is all that varies, and must not cause another compilation.
            torch._dynamo.maybe_mark_dynamic(batch.cu_seqlens, 0)
            torch._dynamo.maybe_mark_dynamic(on_device, 0)
        has_full_rows = (len(batch.cu_seqlens) - 1) * self.max_length == batch.input_ids.numel() * self._parts
        kernels = self.kernels if has_full_rows else replace(self.kernels, full_rows=False)
        return Documents(
            batch.cu_seqlens, on_device, self.max_length, kernels, self.context.cp_group if self.splits_rows else None
        )

    def _host_tensor(self, array: NDArray[np.integer]) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor.pin_memory() if self.context.on_gpu else tensor
