"""What training minimises: the cross-entropy of each next token."""

from torch import Tensor, nn

from launcher.config.training import BatchSettings
from launcher.pretrain.distributed.parallel_model import ParallelModel
from launcher.pretrain.distributed.tensor_parallel import all_reduce_grad, tp_share
from launcher.pretrain.metrics.stragglers import Stopwatch
from launcher.pretrain.model.attention import AttentionKernels, set_attention
from launcher.pretrain.model.encoder_decoder import pair_hidden, pair_logits
from launcher.pretrain.model.head import with_head_weight
from launcher.pretrain.model.inputs import Collator, MicroBatch
from launcher.pretrain.model.loss import LMHead, LossKernels, chunked_cross_entropy
from launcher.pretrain.model.pairs import PairBatch, PairCollator
from launcher.pretrain.model.traits import Isolation, ModelTraits


def build_collator(
    model: ParallelModel, traits: ModelTraits, attention: AttentionKernels, batch: BatchSettings, packing: bool
) -> Collator:
    if not model.hf_model.config.is_encoder_decoder:
        return Collator(model.context, traits.isolation, batch.max_length, attention)
    isolation = traits.isolation if packing else Isolation.UNPACKED
    return PairCollator(
        model.context, isolation, batch.max_length, model=model.hf_model, target_length=batch.target_length
    )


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
        """Times the loss: the one part of a step that waits for no other rank."""
        set_attention(model.hf_model, traits.attention)

    def __call__(self, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        """The scalar to differentiate, a sum over targets; and the loss of each target in this rank's `tp_share`."""
        head = self.traits.lm_head
        if head:
            return self.model.run(lambda: self._chunked_loss(batch, head))
        return self.model.run(lambda: self._loss_of_own_logits(batch))

    def _chunked_loss(self, batch: MicroBatch, head: LMHead) -> tuple[Tensor, Tensor]:
        context = self.context
        hf_model = self.model.hf_model
        target_indices = context.to_device(batch.target_indices)  # (targets,)
        targets = context.to_device(batch.targets)  # (targets,)
        hidden = self._hidden(batch)
        if context.dims.tp > 1:
            # Each rank scores a share of the targets, and so finds only a share of this gradient, and of the head's.
            hidden = all_reduce_grad(hidden, context.tp_group)
        if context.dims.tp > 1 or len(target_indices) < len(hidden):
            hidden = hidden.index_select(0, tp_share(target_indices, context))  # (own targets, width)
        own_targets = tp_share(targets, context).contiguous()

        def loss(hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
            if context.dims.tp > 1:
                weight = all_reduce_grad(weight, context.tp_group)  # (vocab, width)
            with self.stopwatch.timing(tokens=len(hidden)):
                return chunked_cross_entropy(hidden, weight, own_targets, head, self.loss_kernels)

        return with_head_weight(hf_model.get_output_embeddings(), hidden, loss)

    def _loss_of_own_logits(self, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        """Every tensor-parallel rank differentiates the loss of all targets, so no gradient needs summing."""
        target_indices = self.context.to_device(batch.target_indices)  # (targets,)
        targets = self.context.to_device(batch.targets)  # (targets,)
        logits = self._logits(batch)[target_indices]  # (targets, vocab)
        losses = nn.functional.cross_entropy(logits.float(), targets, reduction="none")  # (targets,)
        return losses.sum(), tp_share(losses.detach(), self.context)

    def _hidden(self, batch: MicroBatch) -> Tensor:
        """(positions, width): what the head gets."""
        hf_model = self.model.hf_model
        if isinstance(batch, PairBatch):
            return pair_hidden(hf_model, batch, self.collator.isolation, self.context)
        hidden: Tensor = hf_model.base_model(**self.collator.model_kwargs(batch))[0]
        return hidden.flatten(0, 1)

    def _logits(self, batch: MicroBatch) -> Tensor:
        """(positions, vocab)."""
        hf_model = self.model.hf_model
        if isinstance(batch, PairBatch):
            return pair_logits(hf_model, batch, self.collator.isolation, self.context)
        logits: Tensor = hf_model(**self.collator.model_kwargs(batch)).logits
        return logits.flatten(0, 1)
