"""A mixture of experts' routers, and the auxiliary loss that keeps the experts' loads even."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedConfig

from launcher.config.splitting import EXPERT_COUNT_KEYS

# Each as transformers' configs name it.
TOP_K_KEYS = ("num_experts_per_tok", "num_experts_per_token", "moe_k", "moe_top_k", "moe_topk", "top_k_experts")
COEFFICIENT_KEYS = ("router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight")


@dataclass(frozen=True)
class Routing:
    experts: int
    top_k: int
    """How many of them each token is sent to."""
    coefficient: float
    """Of the auxiliary loss."""

    @classmethod
    def of(cls, config: PreTrainedConfig) -> "Routing | None":
        """None for a dense model, and for one whose layers differ in these."""
        experts, top_k = _stated(config, EXPERT_COUNT_KEYS), _stated(config, TOP_K_KEYS)
        if not (isinstance(experts, int) and isinstance(top_k, int) and experts > 1 and top_k):
            return None
        return cls(experts, top_k, aux_loss_coefficient(config))


def aux_loss_coefficient(config: PreTrainedConfig) -> float:
    """0 for a dense model, whose config may have one all the same."""
    coefficient = _stated(config, COEFFICIENT_KEYS)
    return float(coefficient) if isinstance(coefficient, int | float) and _stated(config, EXPERT_COUNT_KEYS) else 0.0


def _stated(config: PreTrainedConfig, keys: tuple[str, ...]) -> object:
    """The value of the first of `keys` that is set."""
    text = config.get_text_config()
    values = vars(text) | vars(getattr(text, "ffn_config", text))  # DBRX has them there.
    if values.get("is_moe") is False:  # A dense Doge still names its experts.
        return None
    return next(filter(None, map(values.get, keys)), None)


class Balance(NamedTuple):
    loss: Tensor
    """The sum over rows of each row's auxiliary loss times its tokens, without the coefficient."""
    assignments: Tensor
    """(layers, experts): how many tokens each expert got."""


def are_router_logits(recorded: Sequence[Tensor] | None, positions: int, routing: Routing) -> bool:
    """Some routers have given their probabilities under that name, and others give no score for each expert."""
    if not recorded or any(
        layer is None or layer.shape[-1] != routing.experts or layer.numel() != positions * routing.experts
        for layer in recorded
    ):
        return False
    scores = torch.stack([layer.float().reshape(positions, -1) for layer in recorded])
    return not bool((scores >= 0).all() and ((scores.sum(-1) - 1).abs() < 0.02).all())


def balance_of(
    router_logits: Sequence[Tensor], row_bounds: Tensor, routing: Routing, cp_group: dist.ProcessGroup | None = None
) -> Balance:
    """The Switch Transformer's loss, for each row and layer alone, and then the mean of the layers.

    `router_logits` are (positions, experts) for each layer, and `row_bounds` (rows, 2): where each row's real tokens
    start and stop. The loss is not linear in the tokens, so over a micro-batch it would depend on how a step is split.
    It is `top_k` where the loads are even, as in transformers, for which the models' coefficients are meant.

    With a `cp_group`, the rows may reach beyond this rank's positions, and its result is a part of the group's sum.
    """
    starts, stops = row_bounds.unsqueeze(2).unbind(1)  # Each (rows, 1).
    positions = torch.arange(router_logits[0].numel() // routing.experts, device=row_bounds.device)
    is_of_row = ((starts <= positions) & (positions < stops)).float()  # (rows, positions)
    layer_counts, layer_probabilities = [], []  # Each (rows, experts).
    for layer in router_logits:
        logits = layer.float().reshape(-1, routing.experts)
        is_chosen = torch.zeros_like(logits).scatter_(1, logits.detach().topk(routing.top_k).indices, 1.0)
        layer_counts.append(is_of_row @ is_chosen)
        layer_probabilities.append(is_of_row @ logits.softmax(1) / (stops - starts).clamp(min=1))
    counts = torch.stack(layer_counts)  # (layers, rows, experts)
    own_assignments = counts.sum(1)
    if cp_group:
        dist.all_reduce(counts, group=cp_group)
    losses = routing.experts * (counts * torch.stack(layer_probabilities)).sum((1, 2))
    return Balance(losses.mean(), own_assignments)
