"""Which ways of packing documents into a row could suit a model, beyond what a few short documents can show."""

import inspect
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from launcher.errors import InputError
from launcher.pretrain.model.attention import AttentionCall
from launcher.pretrain.model.structure import layer_values
from launcher.pretrain.model.traits import Isolation

RECORDING_ATTENTION = "fmlaunch_recording"
# From this many tokens on, a model does something that it counts from the row's start, and not from the document's:
# Llama 4's chunks and its temperature, and Doge's choice of keys.
ROW_LIMIT_KEYS = ("attention_chunk_size", "floor_scale", "keep_window_size")
# Models hand these to attention too, which has no need of them.
IDLE_TENSORS = ("position_ids", "cache_position")


def packing_candidates(model: PreTrainedModel, max_length: int) -> list[Isolation]:
    """The ways to pack documents that are worth a try, the fastest first."""
    row_limits = [limit for key in ROW_LIMIT_KEYS for limit in layer_values(model.config, key) if limit]
    if "position_ids" not in inspect.signature(model.forward).parameters or any(max_length >= n for n in row_limits):
        return []
    # A model that runs on flash attention needs no mask tensor, and hands its window to the kernel.
    can_swap = getattr(model, "_supports_attention_backend", False) and getattr(model, "_supports_flash_attn", False)
    if can_swap and _layer_types(model) <= {"full_attention", "sliding_attention"} and not row_limits:
        return [Isolation.VARLEN, Isolation.POSITION_IDS]
    return [Isolation.POSITION_IDS]


def cannot_split_rows(model: PreTrainedModel, cp_size: int) -> InputError:
    problem = f"cp_size {cp_size}: {model.config.model_type} models mix tokens in a way that cannot be split here."
    return InputError(problem, "Pass --cp_size 1. To save memory, use --tp_size or a shorter --max_length.")


def _layer_types(model: PreTrainedModel) -> set[str]:
    return set(getattr(model.config.get_text_config(), "layer_types", None) or ())


@dataclass
class AttentionCalls:
    """What a model asks of its attention. Ours would pass over a sink or a bias, and in 16 bits no logit shows that."""

    calls: list[AttentionCall] = field(default_factory=list)
    """Each kind once."""
    asks_too_much: bool = False

    def listen(self) -> None:
        """From now on, a model whose attention is RECORDING_ATTENTION calls this object."""
        AttentionInterface.register(RECORDING_ATTENTION, self._record)

    def suit_varlen(self, model: PreTrainedModel, max_length: int) -> bool:
        """Not if the model has a window that only its masks know of."""
        layer_types = _layer_types(model)
        reads_window = model.is_custom_code() or hasattr(type(model.config.get_text_config()), "sliding_window")
        slides = reads_window and (not layer_types or "sliding_attention" in layer_types)
        windows = {size for size in layer_values(model.config, "sliding_window") if size and size < max_length}
        has_windows = windows <= {call.sliding_window for call in self.calls}
        return bool(self.calls) and not self.asks_too_much and (not slides or has_windows)

    def _record(
        self, _module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: object = None, **options: Any
    ) -> tuple[Tensor, None]:
        tensors = [name for name, option in options.items() if isinstance(option, Tensor) and name not in IDLE_TENSORS]
        self.asks_too_much |= mask is not None or bool(tensors) or "documents" not in options
        call = AttentionCall(
            heads=query.shape[1],
            kv_heads=key.shape[1],
            head_dim=query.shape[3],
            value_dim=value.shape[3],
            dtype=query.dtype,
            dropout=options.get("dropout") or 0.0,
            sliding_window=options.get("sliding_window"),
            softcap=options.get("softcap"),
        )
        if call not in self.calls:
            self.calls.append(call)
        return query.new_zeros(*query.shape[:3], value.shape[3]).transpose(1, 2).contiguous(), None
