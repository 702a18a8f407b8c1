"""Parameters that stand in the model under several names, such as an embedding that is also the output head."""

from collections import defaultdict
from collections.abc import Collection

import torch
from torch import nn
from transformers import PreTrainedModel


def tied_names(model: nn.Module) -> list[list[str]]:
    """The names of each such parameter. Checkpoints store it under the first."""
    names = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[parameter].append(name)
    return [group for group in names.values() if len(group) > 1]


def give_own_copy(model: nn.Module, name: str) -> None:
    parameter = model.get_parameter(name)
    owner, _, attribute = name.rpartition(".")
    with torch.no_grad():
        setattr(model.get_submodule(owner), attribute, nn.Parameter(parameter.clone(), parameter.requires_grad))


def untie(model: PreTrainedModel, names: Collection[str]) -> None:
    """Makes each of `names` a parameter of its own, and the config say so."""
    for name in names:
        give_own_copy(model, name)
    if names and not tied_names(model):
        for config in (model.config, model.config.get_text_config()):
            config.tie_word_embeddings = False


def untie_as_stored(model: PreTrainedModel, stored: Collection[str]) -> None:
    """For a checkpoint, which stores a parameter under two of its names only if the run had untied them."""
    untie(model, [name for first, *others in tied_names(model) for name in others if {first, name} <= set(stored)])


def untie_head(model: PreTrainedModel) -> None:
    """For a T5 whose file says so: transformers ties its head regardless, and drops that word from the config."""
    head = model.get_output_embeddings()
    if head.weight is model.get_input_embeddings().weight:
        head.weight = nn.Parameter(torch.empty_like(head.weight))
    model.config.tie_word_embeddings = False
