"""Cross-entropy through the output head, a chunk of tokens at a time, so that all logits never exist at once.

Each chunk's gradients are made in the forward pass, while its logits are at hand; nothing is computed twice.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from launcher.pretrain.model.onednn import suits_onednn, times_transposed, weight_gradient
from launcher.sizing.policy import loss_chunk_tokens


@dataclass(frozen=True)
class Head:
    """What a model does to the product of its last hidden state and its output matrix."""

    scale: float = 1.0
    softcap: float | None = None
    compiled: bool = False

    @classmethod
    def of(cls, config: Any) -> "Head":
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return cls(scale, getattr(config, "final_logit_softcapping", None))

    def logits(self, hidden: Tensor, weight: Tensor) -> Tensor:
        logits = (hidden @ weight.T).float() * self.scale
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits

    def loss(self, hidden: Tensor, weight: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The sum, which can be differentiated, and each token's own."""
        hidden = hidden if self.scale == 1 else hidden * self.scale
        return _ChunkedLoss.apply(hidden, weight, targets, self, torch.is_grad_enabled())  # type: ignore[no-any-return, no-untyped-call]


def _losses_and_slopes(logits: Tensor, targets: Tensor, softcap: float | None) -> tuple[Tensor, Tensor]:
    """Each token's loss, and its derivative by the logits. In fp32 the second takes the logits' memory."""
    dtype, squashed, targets = logits.dtype, None, targets.unsqueeze(1)
    if softcap:
        squashed = torch.tanh(logits.float() / softcap)
        logits = squashed * softcap
    below_best = logits.amax(1, keepdim=True).float() - logits.gather(1, targets).float()
    if logits.dtype == torch.float32:
        odds = torch.softmax(logits, 1, out=logits)
    else:
        odds = torch.softmax(logits, 1, dtype=torch.float32)
    # By way of the likeliest token, since the target's own probability may round to zero.
    losses = below_best - odds.amax(1, keepdim=True).log()
    slopes = odds.scatter_(1, targets, torch.expm1(-losses))
    if squashed is not None:
        slopes *= 1 - squashed**2
    return losses.squeeze(1), slopes.to(dtype)


def _fusable(logits: Tensor, targets: Tensor, softcap: float | None) -> tuple[Tensor, Tensor]:
    """The same with no in-place steps, which the compiler turns into one kernel."""
    squashed = torch.tanh(logits.float() / (softcap or 1.0))
    log_odds = torch.log_softmax(squashed * softcap if softcap else logits.float(), 1)
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets.unsqueeze(1)
    slopes = (log_odds.exp() - is_target.float()) * (1 - squashed**2 if softcap else 1)
    return -log_odds.gather(1, targets.unsqueeze(1)).squeeze(1), slopes.to(logits.dtype)


@functools.cache
def _fused() -> Any:
    return torch.compile(_fusable, dynamic=False)


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, head: Head, training: bool
    ) -> tuple[Tensor, Tensor]:
        chunk = loss_chunk_tokens(len(weight), hidden.is_cuda)
        by_onednn = suits_onednn(weight)
        product = times_transposed if by_onednn else torch.nn.functional.linear
        losses = hidden.new_empty(len(hidden), dtype=torch.float32)
        if training:
            ctx.dtype = weight.dtype
            # Laid out as the products that are added to it.
            like_weight = weight.new_empty(weight.T.shape).T if by_onednn else weight
            for_hidden, for_weight = torch.empty_like(hidden), torch.zeros_like(like_weight, dtype=torch.float32)
            ctx.gradients = for_hidden, for_weight
        for start in range(0, len(hidden), chunk):
            rows = slice(start, start + chunk)
            logits, kernel = product(hidden[rows], weight), _losses_and_slopes
            own_targets = targets[rows]
            if head.compiled and training:
                kernel = _fused()
                for tensor in (logits, own_targets):
                    torch._dynamo.maybe_mark_dynamic(tensor, 0)
            losses[rows], slopes = kernel(logits, own_targets, head.softcap)
            del logits
            if training:
                for_hidden[rows] = product(slopes, weight.T)
                if by_onednn:
                    for_weight += weight_gradient(slopes, hidden[rows])
                elif slopes.dtype == torch.float32:
                    for_weight.addmm_(slopes.T, hidden[rows])
                else:
                    for_weight += slopes.T @ hidden[rows]
            del slopes
        ctx.mark_non_differentiable(losses)
        return losses.sum(), losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        (for_hidden, for_weight), ctx.gradients = ctx.gradients, None
        return for_hidden.mul_(grad), for_weight.mul_(grad).to(ctx.dtype).contiguous(), None, None, None
