"""Cross-entropy through the output head, a chunk of tokens at a time, so that all logits never exist at once.

Each chunk's gradients are made in the forward pass, while its logits are at hand; nothing is computed twice.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from launcher.pretrain.model.onednn import onednn_linear, onednn_weight_grad, suits_onednn
from launcher.sizing.policy import loss_chunk_tokens

ChunkKernel = Callable[[Tensor, Tensor, float | None], tuple[Tensor, Tensor]]
"""From logits (tokens, vocab), targets (tokens,) and a soft cap, to the losses (tokens,) and the logits' gradient."""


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
        logits = (hidden.to(weight.dtype) @ weight.T).float() * self.scale
        if self.softcap:
            logits = torch.tanh(logits / self.softcap) * self.softcap
        return logits


def chunked_cross_entropy(
    hidden: Tensor,  # (tokens, width)
    weight: Tensor,  # (vocab, width)
    targets: Tensor,  # (tokens,)
    head: LMHead,
    compiled: bool = False,
) -> tuple[Tensor, Tensor]:
    """The sum of the losses, which can be differentiated once; and each token's own, (tokens,), which cannot."""
    hidden = hidden.to(weight.dtype)  # Mamba keeps it in fp32 up to the head.
    if head.scale != 1:
        hidden = hidden * head.scale
    needs_grad = torch.is_grad_enabled()
    # Compiling a second kernel would take longer than most evaluations.
    kernel = _compiled_losses_and_grads if compiled and needs_grad else losses_and_grads
    total, losses = _ChunkedCrossEntropy.apply(hidden, weight, targets, head.softcap, kernel, needs_grad)  # type: ignore[no-untyped-call]
    return total, losses


def losses_and_grads(logits: Tensor, targets: Tensor, softcap: float | None) -> tuple[Tensor, Tensor]:
    """A ChunkKernel that spares memory: in fp32 the gradient overwrites `logits`."""
    dtype = logits.dtype
    targets = targets.unsqueeze(1)  # (tokens, 1)
    tanh = None
    if softcap:
        tanh = torch.tanh(logits.float() / softcap)
        logits = tanh * softcap
    below_best = logits.amax(1, keepdim=True).float() - logits.gather(1, targets).float()  # (tokens, 1)
    if logits.dtype == torch.float32:
        probs = torch.softmax(logits, 1, out=logits)  # (tokens, vocab)
    else:
        probs = torch.softmax(logits, 1, dtype=torch.float32)
    # By way of the likeliest token, since the target's own probability may round to zero.
    losses = below_best - probs.amax(1, keepdim=True).log()  # (tokens, 1)
    # The gradient is each probability, less 1 at the target.
    grad_logits = probs.scatter_(1, targets, torch.expm1(-losses))
    if tanh is not None:
        grad_logits *= 1 - tanh**2
    return losses.squeeze(1), grad_logits.to(dtype)


def fusable_losses_and_grads(logits: Tensor, targets: Tensor, softcap: float | None) -> tuple[Tensor, Tensor]:
    """A ChunkKernel with no in-place steps, which the compiler turns into one GPU kernel."""
    targets = targets.unsqueeze(1)  # (tokens, 1)
    capped = logits.float()
    tanh = None
    if softcap:
        tanh = torch.tanh(capped / softcap)
        capped = tanh * softcap
    log_probs = torch.log_softmax(capped, 1)  # (tokens, vocab)
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets  # (tokens, vocab)
    grad_logits = log_probs.exp() - is_target.float()
    if tanh is not None:
        grad_logits = grad_logits * (1 - tanh**2)
    return -log_probs.gather(1, targets).squeeze(1), grad_logits.to(logits.dtype)


@functools.cache
def _compiled_kernel() -> ChunkKernel:
    return torch.compile(fusable_losses_and_grads, dynamic=False)


def _compiled_losses_and_grads(logits: Tensor, targets: Tensor, softcap: float | None) -> tuple[Tensor, Tensor]:
    # The last chunk has another length in every step.
    torch._dynamo.maybe_mark_dynamic(logits, 0)
    torch._dynamo.maybe_mark_dynamic(targets, 0)
    return _compiled_kernel()(logits, targets, softcap)


class _ChunkedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        softcap: float | None,
        kernel: ChunkKernel,
        needs_grad: bool,
    ) -> tuple[Tensor, Tensor]:
        chunk_tokens = loss_chunk_tokens(len(weight), hidden.is_cuda)
        uses_onednn = suits_onednn(weight)
        linear = onednn_linear if uses_onednn else torch.nn.functional.linear
        losses = hidden.new_empty(len(hidden), dtype=torch.float32)  # (tokens,)
        if needs_grad:
            grad_hidden = torch.empty_like(hidden)  # (tokens, width)
            # (vocab, width), in fp32, and laid out in memory as the products that are added to it.
            layout = weight.new_empty(weight.T.shape).T if uses_onednn else weight
            grad_weight = torch.zeros_like(layout, dtype=torch.float32)
            ctx.grads = grad_hidden, grad_weight
            ctx.weight_dtype = weight.dtype

        for start in range(0, len(hidden), chunk_tokens):
            chunk = slice(start, start + chunk_tokens)
            logits = linear(hidden[chunk], weight)  # (chunk, vocab)
            losses[chunk], grad_logits = kernel(logits, targets[chunk], softcap)
            del logits  # These two are the largest tensors of a step, so each goes as soon as it can.
            if needs_grad:
                grad_hidden[chunk] = linear(grad_logits, weight.T)
                if uses_onednn:
                    grad_weight += onednn_weight_grad(grad_logits, hidden[chunk])
                elif grad_logits.dtype == torch.float32:
                    grad_weight.addmm_(grad_logits.T, hidden[chunk])
                else:
                    grad_weight += grad_logits.T @ hidden[chunk]
            del grad_logits
        ctx.mark_non_differentiable(losses)
        return losses.sum(), losses

    @staticmethod
    def backward(ctx: Any, grad_total: Tensor, _grad_losses: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_weight = ctx.grads
        ctx.grads = None  # With no other owner, autograd takes them over without a copy.
        grad_hidden = grad_hidden.mul_(grad_total)
        grad_weight = grad_weight.mul_(grad_total).to(ctx.weight_dtype).contiguous()
        return grad_hidden, grad_weight, None, None, None, None
