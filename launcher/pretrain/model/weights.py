"""Pretrained weights, fitted to the model and read one tensor at a time."""

import logging
import re
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from launcher.config.model import UNQUANTISED_ONLY
from launcher.errors import InputError
from launcher.pretrain.model.conversion import as_in_memory
from launcher.pretrain.model.fm9g import fm9g_weights_file, name_from_fm9g
from launcher.pretrain.model.structure import first_and_count, stored_tensors
from launcher.pretrain.model.tensor_files import (
    LazyWeights,
    open_file,
    open_hugging_face_files,
)
from launcher.pretrain.model.tying import tied_names, untie

logger = logging.getLogger(__name__)

Shapes = dict[str, tuple[int, ...]]

# Buffers that older releases of transformers saved.
OBSOLETE = ("inv_freq", ".attn.bias", ".masked_bias", ".attention.bias", ".position_ids", ".causal_mask")
# The parts for images and sound, where AutoModelForCausalLM takes only the text part of a model.
OTHER_SENSES = re.compile(r"(^|\.)(vision_\w+|visual|audio_\w+|multi_modal_projector|vqmodel)\.")


def open_weights(source: str, model: PreTrainedModel, strict: bool) -> LazyWeights:
    """The tensors of a Hugging Face model, or of an FM9G file or folder, by their names in `model`.

    Unties what the model ties and these weights do not. Raises InputError if they cannot be read, or do not fit.
    """
    return _fitted(_open(source, model), model, source, strict)


def _open(source: str, model: PreTrainedModel) -> LazyWeights:
    lone_file = fm9g_weights_file(Path(source))
    stored = open_file(lone_file) if lone_file else open_hugging_face_files(source)
    wanted = model.state_dict()
    renamed = {name_from_fm9g(key) if name_from_fm9g(key) in wanted else key: stored[key] for key in stored}
    return as_in_memory(renamed, model, source)


def _fitted(found: LazyWeights, model: PreTrainedModel, source: str, strict: bool) -> LazyWeights:
    found = _without_other_parts(with_ties_settled(found, model, source), model, source)
    wanted = stored_tensors(model)
    for name in sorted(found.keys() & wanted.keys()):
        stored = found[name].meta
        if wanted[name].is_floating_point() and (not stored.is_floating_point() or stored.itemsize == 1):
            raise InputError(f"{source} is quantised: its {name} is {stored.dtype}.", UNQUANTISED_ONLY)

    # A frozen parameter, such as a table of sines, is computed.
    optional = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
    optional |= {name for name in wanted if _matches(model._keys_to_ignore_on_load_missing, name)}
    expected = shapes_of({name: wanted[name] for name in wanted if name in found or name not in optional})
    missing = expected.keys() - found.keys()
    in_base = f"{model.base_model_prefix}."
    if strict and missing and found.keys() <= expected.keys() and not any(name.startswith(in_base) for name in missing):
        raise InputError(
            f"{source} lacks {first_and_count(missing)}: it was saved without its output head.",
            "If the head is the embedding, set tie_word_embeddings in the config. "
            "To train a new head, pass --strict_state_dict 0.",
        )
    names = matching_tensors(expected, shapes_of({name: found[name].meta for name in found}), source, strict)
    return {name: found[name] for name in names}


def with_ties_settled(found: LazyWeights, model: PreTrainedModel, source: str) -> LazyWeights:
    """As in transformers, any of a tied parameter's names will do, and two that differ are not tied after all."""
    found = dict(found)
    differing = []
    for group in tied_names(model):
        present = {name: found.pop(name) for name in group if name in found}
        if not present:
            continue
        found[group[0]] = kept = present.pop(next(iter(present)))
        for name, tensor in present.items():
            if not torch.equal(tensor.read().float(), kept.read().float()):
                found[name] = tensor
                differing.append(name)
                logger.warning(
                    f"the config ties {name} to {group[0]}, but in {source} they differ, so they are untied."
                )
    untie(model, differing)
    return found


def _without_other_parts(found: LazyWeights, model: PreTrainedModel, source: str) -> LazyWeights:
    """Leaves out what is known to have no place in the model. Any other extra tensor is a sign of a wrong config."""
    extra = found.keys() - model.state_dict().keys()
    buffers = {name for name in extra if name.endswith(OBSOLETE)} | (extra & dict(model.named_buffers()).keys())
    parts = {
        name
        for name in extra - buffers
        if OTHER_SENSES.search(name) or _matches(model._keys_to_ignore_on_load_unexpected, name)
    }
    if parts:
        logger.warning(
            f"{source} has {first_and_count(parts)}, which {type(model).__name__} leaves out. So will the export."
        )
    return {name: tensor for name, tensor in found.items() if name not in buffers and name not in parts}


def _matches(patterns: Iterable[str] | None, name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns or ())


def shapes_of(tensors: dict[str, Tensor]) -> Shapes:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def matching_tensors(expected: Shapes, found: Shapes, source: str, strict: bool) -> list[str]:
    """The names on both sides. Raises InputError if their shapes differ, or with `strict` if there are others."""
    shared = [name for name in expected if name in found]
    for name in shared:
        if expected[name] != found[name]:
            raise InputError(
                f"{source} does not fit the model: {name} is {found[name]} there and {expected[name]} here.",
                "Use the model config that these weights were trained with.",
            )
    missing = expected.keys() - found.keys()
    unexpected = found.keys() - expected.keys()
    differences = []
    if missing:
        differences.append(f"lacks {first_and_count(missing)}")
    if unexpected:
        differences.append(f"has an extra {first_and_count(unexpected)}")
    if not differences:
        return shared

    problem = f"{source} {' and '.join(differences)}"
    if not shared:
        raise InputError(f"{problem}.", "Check the model config.")
    if strict:
        raise InputError(f"{problem}.", "Check the model config, or pass --strict_state_dict 0 to load what matches.")
    logger.warning(f"{problem}; what it lacks keeps its new weights.")
    return shared
