"""What training minimises: the cross-entropy of each next token, and a mixture of experts' auxiliary loss."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.utils import ModelOutput

from launcher.config.training import BatchSettings
from launcher.pretrain.distributed.parallel_model import ParallelModel
from launcher.pretrain.distributed.shards import local_shard
from launcher.pretrain.distributed.vocabulary_parallel import vocabulary_share
from launcher.pretrain.metrics.stragglers import Stopwatch
from launcher.pretrain.model.attention import AttentionKernels, set_attention
from launcher.pretrain.model.encoder_decoder import pair_hidden, pair_logits
from launcher.pretrain.model.head import with_head_weight
from launcher.pretrain.model.inputs import Collator, MicroBatch
from launcher.pretrain.model.loss import LMHead, LossKernels, chunked_cross_entropy
from launcher.pretrain.model.pairs import PairBatch, PairCollator
from launcher.pretrain.model.routing import Balance, balance_of
from launcher.pretrain.model.traits import Isolation, ModelTraits


def build_collator(
    model: ParallelModel, traits: ModelTraits, attention: AttentionKernels, batch: BatchSettings, packing: bool
) -> Collator:
    if not model.hf_model.config.is_encoder_decoder:
        return Collator(
            model.context, traits.isolation, batch.max_length, attention, splits_rows=model.context.dims.cp > 1
        )
    isolation = traits.isolation if packing else Isolation.UNPACKED
    return PairCollator(
        model.context, isolation, batch.max_length, model=model.hf_model, target_length=batch.target_length
    )


class Losses(NamedTuple):
    """Of one micro-batch."""

    total: Tensor
    """The scalar to differentiate: a sum over targets."""
    by_target: Tensor
    """(targets,)"""
    balance: Balance | None
    """Of a mixture of experts, in training."""


class NextTokenObjective:
    def __init__(
        self, model: ParallelModel, traits: ModelTraits, collator: Collator, loss_kernels: LossKernels
    ) -> None:
        """Switches the model to the attention that `traits` name."""
        self.model = model
        self.context = model.context
        self.traits = traits
        self.collator = collator
        self.loss_kernels = loss_kernels
        self.stopwatch = Stopwatch(self.context)
        """Times the head's product: the one part of a step that waits for no other rank."""
        set_attention(model.hf_model, traits.attention)

    def __call__(self, batch: MicroBatch) -> Losses:
        head = self.traits.lm_head
        if head:
            return self.model.run(lambda: self._chunked_loss(batch, head))
        return self.model.run(lambda: self._loss_of_own_logits(batch))

    def backward(self, losses: Losses, per_target: Tensor, per_token: Tensor) -> None:
        """With the weights that make means of the two sums: the cross-entropy's, and the auxiliary loss's."""
        routing = self.traits.routing
        if losses.balance and routing and losses.balance.loss.requires_grad:
            torch.autograd.backward([losses.total, losses.balance.loss], [per_target, routing.coefficient * per_token])
        else:
            losses.total.backward(per_target)

    def _chunked_loss(self, batch: MicroBatch, head: LMHead) -> Losses:
        context = self.context
        hf_model = self.model.hf_model
        target_indices = context.to_device(batch.target_indices)  # (targets,)
        targets = context.to_device(batch.targets)  # (targets,)
        hidden, balance = self._hidden(batch)
        if len(target_indices) < len(hidden):
            hidden = hidden.index_select(0, target_indices)  # (targets, width)

        def loss(hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
            share = vocabulary_share(weight) if isinstance(weight, DTensor) else None
            return chunked_cross_entropy(
                hidden, local_shard(weight), targets, head, self.loss_kernels, share, self.stopwatch.timing
            )

        return Losses(*with_head_weight(hf_model.get_output_embeddings(), hidden, loss), balance)

    def _loss_of_own_logits(self, batch: MicroBatch) -> Losses:
        target_indices = self.context.to_device(batch.target_indices)  # (targets,)
        targets = self.context.to_device(batch.targets)  # (targets,)
        logits, balance = self._logits(batch)
        logits = logits[target_indices]  # (targets, vocab)
        losses = nn.functional.cross_entropy(logits.float(), targets, reduction="none")  # (targets,)
        return Losses(losses.sum(), losses.detach(), balance)

    def _hidden(self, batch: MicroBatch) -> tuple[Tensor, Balance | None]:
        """(positions, width): what the head gets."""
        hf_model = self.model.hf_model
        if isinstance(batch, PairBatch):
            return pair_hidden(hf_model, batch, self.collator.isolation, self.context), None
        output, balance = self._forward(hf_model.base_model, batch)
        return output[0].flatten(0, 1), balance

    def _logits(self, batch: MicroBatch) -> tuple[Tensor, Balance | None]:
        """(positions, vocab)."""
        hf_model = self.model.hf_model
        if isinstance(batch, PairBatch):
            return pair_logits(hf_model, batch, self.collator.isolation, self.context), None
        output, balance = self._forward(hf_model, batch)
        return output.logits.flatten(0, 1), balance

    def _forward(self, module: nn.Module, batch: MicroBatch) -> tuple[ModelOutput, Balance | None]:
        kwargs, routing = self.collator.model_kwargs(batch), self.traits.routing
        if not (routing and torch.is_grad_enabled()):
            return module(**kwargs), None
        output = module(**kwargs, output_router_logits=True)
        assert batch.row_bounds is not None
        with torch.set_grad_enabled(bool(routing.coefficient)):
            row_bounds = self.context.to_device(batch.row_bounds)
            return output, balance_of(output.router_logits, row_bounds, routing, self.context.cp_group)
