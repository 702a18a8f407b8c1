"""How a model can be trained, as the probe found it."""

import enum
from dataclasses import dataclass

from launcher.pretrain.model.attention import VARLEN_ATTENTION, AttentionCall
from launcher.pretrain.model.loss import LMHead
from launcher.pretrain.model.routing import Routing


class Isolation(enum.Enum):
    """How the documents of a batch are kept from seeing each other. The fastest comes first."""

    VARLEN = enum.auto()
    """The rows are laid end to end, and our attention works by document."""
    POSITION_IDS = enum.auto()
    """The model makes its own masks, from positions that restart with each document."""
    MASKS = enum.auto()
    """An encoder-decoder's pairs share rows, and it is given the masks."""
    UNPACKED = enum.auto()
    """Each document has a row to itself."""


@dataclass(frozen=True)
class ModelTraits:
    isolation: Isolation
    lm_head: LMHead | None
    """For the chunked loss. None if only the model itself can compute its logits."""
    own_attention: str
    """The implementation of transformers' that suits the model."""
    attention_calls: tuple[AttentionCall, ...] = ()
    """Under Isolation.VARLEN, each kind that the model makes in training."""
    routing: Routing | None = None
    """Of a mixture of experts that gives its routers' logits."""

    @property
    def attention(self) -> str:
        """The implementation to train with."""
        return VARLEN_ATTENTION if self.isolation is Isolation.VARLEN else self.own_attention
