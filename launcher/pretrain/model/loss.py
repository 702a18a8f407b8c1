"""Cross-entropy through the output head, a chunk of tokens at a time, so that all logits never exist at once.

Each chunk's gradients are made in the forward pass, while its logits are at hand; nothing is computed twice.
"""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from transformers import PreTrainedConfig

from launcher.config.training import MatmulLibrary
from launcher.pretrain.distributed.collectives import all_rows, with_summed_grad
from launcher.pretrain.model import matmul
from launcher.pretrain.model.native import softmax_in_place

ChunkKernel = Callable[[Tensor, Tensor, float | None, int], tuple[Tensor, Tensor]]
"""From logits (tokens, columns), targets (tokens,), a soft cap and the vocabulary's size, to the losses (tokens,) and
the logits' gradient. The columns past the vocabulary are padding."""
Timing = Callable[[int], contextlib.AbstractContextManager[object]]
"""Times the work on so many tokens."""
ALIGNED_VOCABULARY = 64
"""A GPU's quickest products need sizes that are multiples of this."""
CACHE_LINE = 16
"""Numbers in fp32."""


@dataclass(frozen=True)
class LossKernels:
    """How the loss is computed. With only `chunk_tokens`, it is by torch's ordinary operators."""

    chunk_tokens: int
    library: MatmulLibrary = "torch"
    compiled: bool = False
    native: bool = False
    """Our own softmax, for fp32 on a CPU."""
    staggers_logits: bool = False
    """Each token's logits take an odd number of cache lines. At a vocabulary such as 49,152 they would all fall in the
    same sets of a CPU's cache, which slows the products by up to a fifth. It is for torch's usual library."""
    pads_vocabulary: bool = False
    sums_in_product: bool = False
    """A product of 16-bit matrices adds to the fp32 gradient itself. Only CUDA has such a kernel."""


@dataclass(frozen=True)
class VocabularyShare:
    """The ranks of `group` each have the head's rows for a run of the tokens. This one's begins at `first`."""

    first: int
    group: ProcessGroup


@dataclass(frozen=True)
class LMHead:
    """What a model does to the product of its last hidden state and its output matrix."""

    scale: float = 1.0
    softcap: float | None = None

    @classmethod
    def of(cls, config: PreTrainedConfig) -> "LMHead":
        """A guess from the names that Cohere, Granite and Gemma use. The probe checks it."""
        multiplier = getattr(config, "logit_scale", None) or 1.0
        divisor = getattr(config, "logits_scaling", None) or 1.0
        return cls(scale=multiplier / divisor, softcap=getattr(config, "final_logit_softcapping", None))

    def logits(self, hidden: Tensor, weight: Tensor) -> Tensor:
        """(..., width) and (vocab, width) give (..., vocab), in fp32."""
        return self.finished(hidden.to(weight.dtype) @ weight.T)

    def finished(self, product: Tensor) -> Tensor:
        logits = product.float() * self.scale
        if self.softcap:
            logits = torch.tanh(logits / self.softcap) * self.softcap
        return logits


def chunked_cross_entropy(
    hidden: Tensor,  # (tokens, width)
    weight: Tensor,  # (vocab, width)
    targets: Tensor,  # (tokens,)
    head: LMHead,
    kernels: LossKernels,
    share: VocabularyShare | None = None,
    timing: Timing = contextlib.nullcontext,
) -> tuple[Tensor, Tensor]:
    """The sum of the losses, which can be differentiated once; and each token's own, (tokens,), which cannot.

    With a `share`, `weight` has only its rows, and every rank of its group gets the same losses.
    """
    hidden = hidden.to(weight.dtype)  # Mamba keeps it in fp32 up to the head.
    if head.scale != 1:
        hidden = hidden * head.scale
    needs_grad = torch.is_grad_enabled()
    kernel: ChunkKernel
    if share:
        hidden = with_summed_grad(hidden, share.group)
        kernel = functools.partial(_shared_losses_and_grads, share)
    elif kernels.compiled and needs_grad:  # Compiling a second kernel would take longer than most evaluations.
        kernel = _compiled_losses_and_grads
    else:
        kernel = functools.partial(losses_and_grads, is_native=kernels.native)
    arguments = hidden, weight, targets, head.softcap, kernel, kernels, timing if needs_grad else contextlib.nullcontext
    total, losses = _ChunkedCrossEntropy.apply(*arguments, needs_grad)  # type: ignore[no-untyped-call]
    return total, losses


def losses_and_grads(
    logits: Tensor, targets: Tensor, softcap: float | None, vocabulary: int, is_native: bool = False
) -> tuple[Tensor, Tensor]:
    """A ChunkKernel that spares memory: in fp32 the gradient overwrites `logits`."""
    dtype = logits.dtype
    targets = targets.unsqueeze(1)  # (tokens, 1)
    tanh = None
    if softcap:
        tanh = torch.tanh(logits.float() / softcap)
        logits = tanh * softcap
    logits[:, vocabulary:] = -torch.inf
    target_logits = logits.gather(1, targets).float()  # (tokens, 1), as are `best` and its loss.
    if is_native:
        probs, (best, loss_of_best) = logits, softmax_in_place(logits)
    else:
        best = logits.amax(1, keepdim=True).float()
        if logits.dtype == torch.float32:
            probs = torch.softmax(logits, 1, out=logits)  # (tokens, vocab)
        else:
            probs = torch.softmax(logits, 1, dtype=torch.float32)
        loss_of_best = -probs.amax(1, keepdim=True).log()
    # By way of the likeliest token, since the target's own probability may round to zero.
    losses = best - target_logits + loss_of_best  # (tokens, 1)
    # The gradient is each probability, less 1 at the target.
    grad_logits = probs.scatter_(1, targets, torch.expm1(-losses))
    if tanh is not None:
        grad_logits *= 1 - tanh**2
    return losses.squeeze(1), grad_logits.to(dtype)


def _shared_losses_and_grads(
    share: VocabularyShare, logits: Tensor, targets: Tensor, softcap: float | None, vocabulary: int
) -> tuple[Tensor, Tensor]:
    """A ChunkKernel for a share of the columns. Only two numbers for each token cross the ranks."""
    dtype, logits = logits.dtype, logits.float()
    tanh = None
    if softcap:
        tanh = torch.tanh(logits / softcap)
        logits = tanh * softcap
    logits[:, vocabulary:] = -torch.inf
    columns = targets.unsqueeze(1) - share.first  # (tokens, 1), as are the figures below.
    is_own = (columns >= 0) & (columns < vocabulary)
    columns = columns * is_own
    target_logits = torch.where(is_own, logits.gather(1, columns), 0)
    best = logits.amax(1, keepdim=True)
    probs = logits.sub_(best).exp_()  # (tokens, columns), but for a factor.
    own = torch.stack([best + probs.sum(1, keepdim=True).log(), target_logits])
    log_sums, target_logits = all_rows(own.unsqueeze(0), share.group).unbind(1)  # Each (ranks, tokens, 1).
    log_total = log_sums.logsumexp(0)
    grad_logits = probs.mul_((best - log_total).exp()).scatter_add_(1, columns, -is_own.float())
    if tanh is not None:
        grad_logits *= 1 - tanh**2
    return (log_total - target_logits.sum(0)).squeeze(1), grad_logits.to(dtype)


def fusable_losses_and_grads(
    logits: Tensor, targets: Tensor, softcap: float | None, vocabulary: int
) -> tuple[Tensor, Tensor]:
    """A ChunkKernel with no in-place steps, which the compiler turns into one GPU kernel."""
    targets = targets.unsqueeze(1)  # (tokens, 1)
    capped = logits.float()
    tanh = None
    if softcap:
        tanh = torch.tanh(capped / softcap)
        capped = tanh * softcap
    columns = torch.arange(logits.shape[1], device=logits.device)
    if vocabulary < logits.shape[1]:
        capped = capped.masked_fill(columns >= vocabulary, -torch.inf)
    log_probs = torch.log_softmax(capped, 1)  # (tokens, columns)
    grad_logits = log_probs.exp() - (columns == targets).float()
    if tanh is not None:
        grad_logits = grad_logits * (1 - tanh**2)
    return -log_probs.gather(1, targets).squeeze(1), grad_logits.to(logits.dtype)


@functools.cache
def _compiled_kernel() -> ChunkKernel:
    return torch.compile(fusable_losses_and_grads, dynamic=False)


def _compiled_losses_and_grads(
    logits: Tensor, targets: Tensor, softcap: float | None, vocabulary: int
) -> tuple[Tensor, Tensor]:
    # The last chunk has another length in every step.
    torch._dynamo.maybe_mark_dynamic(logits, 0)
    torch._dynamo.maybe_mark_dynamic(targets, 0)
    return _compiled_kernel()(logits, targets, softcap, vocabulary)


def _staggered_logits(hidden: Tensor, weight: Tensor) -> Tensor:
    """(tokens, width) and (vocab, width) give (tokens, columns), whose padding is not yet written."""
    vocabulary = len(weight)
    logits = hidden.new_empty(len(hidden), vocabulary + (CACHE_LINE - vocabulary) % (2 * CACHE_LINE))
    torch.mm(hidden, weight.T, out=logits[:, :vocabulary])
    return logits


def _add_weight_grad(total: Tensor | None, grad_logits: Tensor, hidden: Tensor, kernels: LossKernels) -> Tensor:
    """(tokens, columns) and (tokens, width) add to `total`, (columns, width) in fp32. The first chunk makes it."""
    if kernels.sums_in_product and total is None:
        product = torch.mm(grad_logits.T, hidden, out_dtype=torch.float32)
    elif kernels.sums_in_product and total is not None:
        return torch.addmm(total, grad_logits.T, hidden, out_dtype=torch.float32, out=total)
    elif total is not None and hidden.dtype == torch.float32:
        return matmul.add_weight_grad(kernels.library, total, grad_logits, hidden)
    else:
        product = matmul.weight_grad(kernels.library, grad_logits, hidden)
    return product.float() if total is None else total.add_(product)


class _ChunkedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        softcap: float | None,
        kernel: ChunkKernel,
        kernels: LossKernels,
        timing: Timing,
        needs_grad: bool,
    ) -> tuple[Tensor, Tensor]:
        vocabulary = len(weight)
        is_head_trained = ctx.needs_input_grad[1]
        if kernels.pads_vocabulary and vocabulary % ALIGNED_VOCABULARY:
            padding = weight.new_zeros(-vocabulary % ALIGNED_VOCABULARY, weight.shape[1])
            weight = torch.cat([weight, padding])  # (columns, width)
        linear = functools.partial(matmul.linear, kernels.library)
        make_logits = _staggered_logits if kernels.staggers_logits else linear
        losses = hidden.new_empty(len(hidden), dtype=torch.float32)  # (tokens,)
        grad_hidden = torch.empty_like(hidden)  # (tokens, width)
        grad_weight = None

        for start in range(0, len(hidden), kernels.chunk_tokens):
            chunk = slice(start, start + kernels.chunk_tokens)
            with timing(len(targets[chunk])):
                logits = make_logits(hidden[chunk], weight)  # (chunk, columns)
            losses[chunk], grad_logits = kernel(logits, targets[chunk], softcap, vocabulary)
            del logits  # These two are the largest tensors of a step, so each goes as soon as it can.
            grad_logits = grad_logits[:, : len(weight)]
            if needs_grad:
                grad_hidden[chunk] = linear(grad_logits, weight.T)
            if needs_grad and is_head_trained:
                grad_weight = _add_weight_grad(grad_weight, grad_logits, hidden[chunk], kernels)
            del grad_logits
        if needs_grad:
            if grad_weight is None and is_head_trained:  # This rank has no target.
                grad_weight = torch.zeros_like(weight)
            ctx.grads = grad_hidden, None if grad_weight is None else grad_weight[:vocabulary]
        ctx.mark_non_differentiable(losses)
        return losses.sum(), losses

    @staticmethod
    def backward(ctx: Any, grad_total: Tensor, _grad_losses: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_weight = ctx.grads
        ctx.grads = None  # With no other owner, autograd takes them over without a copy.
        if grad_weight is None:
            return grad_hidden.mul_(grad_total), *[None] * 7
        # One pass scales it, casts it and lays it out as the weight is.
        is_as_weight = grad_weight.dtype == grad_hidden.dtype and grad_weight.is_contiguous()
        scaled = grad_weight if is_as_weight else grad_hidden.new_empty(grad_weight.shape)
        torch.mul(grad_weight, grad_total, out=scaled)
        return grad_hidden.mul_(grad_total), scaled, *[None] * 6
