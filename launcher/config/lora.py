"""Which of a model's layers the setting `lora_layer` names. It needs only their names, and so no torch."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from launcher.config.fields import SettingValue
from launcher.errors import InputError, closest, shorten

FM9G_DEFAULTS: dict[str, SettingValue] = {
    "lora_r": 32,
    "lora_alpha": 64.0,
    "lora_dropout": 0.1,
    "lora_layer": "project_q,project_v",
}
FM9G_LAYERS = {
    "project_q": "q_proj",
    "project_k": "k_proj",
    "project_v": "v_proj",
    "attention_out": "o_proj",
    "w_0": "gate_proj",
    "w_1": "up_proj",
    "w_out": "down_proj",
    "input_embedding": "embedding",
}
ALL = ("all", "all-linear", "all_linear")
"""Ours and LLaMA-Factory's word, and peft's."""
EMBEDDING = ("embedding", "embeddings", "embed_tokens")
HEAD = ("head", "lm_head")
ROUTER = re.compile(r"router|(^|[._])gate$")


@dataclass(frozen=True)
class ModelLayers:
    """Modules, by their names in the model."""

    linear: Sequence[str]
    """Those within the blocks."""
    embedding: Sequence[str]
    """Several, where an encoder and a decoder each have one."""
    head: Sequence[str]
    is_tied: bool


@dataclass(frozen=True)
class ChosenLayers:
    adapted: tuple[str, ...]
    whole: tuple[str, ...]
    """The embedding and the head, where they are trained too."""


def layer_words(text: str) -> list[str]:
    """FM9G's files hold a list within a string, so brackets and quotes only separate."""
    return re.findall(r"""[^\s,\[\]"']+""", text) or [ALL[0]]


def choose_layers(text: str, model: ModelLayers) -> ChosenLayers:
    """As in peft, a word names the layers whose dotted names end in it. Raises InputError if one names none."""
    chosen: set[str] = set()
    for word in layer_words(text):
        found = _named(word, model) or _named(FM9G_LAYERS.get(word.rpartition(".")[2], ""), model)
        if not found:
            raise _no_such_layer(word, model)
        chosen.update(found)
    ends = (*model.embedding, *model.head)
    if model.is_tied and chosen.intersection(ends):
        chosen.update(ends)
    adapted = tuple(name for name in model.linear if name in chosen)
    if not adapted:
        raise InputError(f"lora_layer {shorten(text)} names no linear layer.", "Add `all`, or the names of some.")
    return ChosenLayers(adapted, tuple(name for name in ends if name in chosen))


def _named(word: str, model: ModelLayers) -> Sequence[str]:
    if word in ALL:
        # A router that moves sends tokens to experts that never saw their like.
        return [name for name in model.linear if not ROUTER.search(name)]
    for words, names in ((EMBEDDING, model.embedding), (HEAD, model.head)):
        if word in words or _ending_in(word, names):
            return names
    return _ending_in(word, model.linear)


def _ending_in(word: str, names: Sequence[str]) -> list[str]:
    return [name for name in names if f".{name}".endswith(f".{word}")]


def short_names(names: Sequence[str]) -> list[str]:
    """The last part of each, once."""
    return list(dict.fromkeys(name.rpartition(".")[2] for name in names))


def _no_such_layer(word: str, model: ModelLayers) -> InputError:
    known = short_names(model.linear)
    if not known:
        return InputError("This model's blocks have no linear layer for LoRA to adapt.", "Leave lora_r out.")
    near = closest(word, [*known, *FM9G_LAYERS])
    hint = f"It has {', '.join(known)}; `all` takes those, and `embedding` and `head` can be added."
    return InputError(
        f"lora_layer {shorten(word)} names no layer of this model.", f"Did you mean {near}? {hint}" if near else hint
    )
