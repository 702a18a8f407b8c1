"""The names, shapes and types with which transformers' save_pretrained would write a model's weights.

Other engines read only those. They are not always the model's own: each layer's experts, for one, are a single tensor
in memory, and three for each expert in a file.
"""

import re
from collections import defaultdict

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from launcher.pretrain.model.structure import blocks_of


class SavedLayout:
    def __init__(self, weights: dict[str, Tensor], model: PreTrainedModel | None, dtype: torch.dtype) -> None:
        """Only the shapes and types of `weights` are looked at.

        `model` is an `empty_model` in `dtype`; or None for one with code of its own, which is saved as it is in memory.
        """
        self._model = model
        dtypes = _dtypes_once_loaded(model, dtype) if model else {}
        self.weights = {
            name: torch.empty(
                tensor.shape,
                dtype=dtypes.get(name, dtype) if tensor.is_floating_point() else tensor.dtype,
                device="meta",
            )
            for name, tensor in weights.items()
        }
        """By the model's names, on the meta device, and each in the type in which it is to be saved."""

    def parts(self) -> list[list[str]]:
        """The weights in groups that can each be converted alone: the blocks, and the rest."""
        if not self._model:
            return [[name] for name in self.weights]
        prefixes = [f"{name}." for name in blocks_of(self._model)]
        parts = defaultdict(list)
        for name in self.weights:
            parts[next(filter(name.startswith, prefixes), "")].append(name)
        return list(parts.values())

    def convert(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """One or more whole parts, as they stand in a file."""
        if not self._model:
            return tensors
        left_out = self._model._keys_to_ignore_on_save or ()
        kept = {self._name_in_tie(name): tensor for name, tensor in tensors.items() if name not in left_out}
        converted: dict[str, Tensor] = revert_weight_conversion(self._model, kept)
        return converted

    def _name_in_tie(self, name: str) -> str:
        """We hold a tied parameter under the first of its names, and transformers saves it under the tie's source."""
        assert self._model
        source: str = self._model.all_tied_weights_keys.get(name, name)
        return name if source in self.weights else source


def _dtypes_once_loaded(model: PreTrainedModel, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """from_pretrained keeps some tensors in fp32, such as the biases by which a router chooses its experts."""
    exceptions = model._get_dtype_plan(dtype)
    return {
        name: next(
            (kept for glob, kept in exceptions.items() if re.search(glob.replace("*", ".*"), name)), tensor.dtype
        )
        for name, tensor in model.state_dict().items()
    }
