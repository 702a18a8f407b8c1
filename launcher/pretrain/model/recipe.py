"""What a family of models may do in its own way, beyond what its transformers class says."""

import contextlib
import math
from collections.abc import Iterator

from torch import Tensor, nn
from transformers import PreTrainedModel

FALLBACK_INIT_STD = 0.02


class ModelRecipe:
    """transformers' own way. A subclass overrides what differs."""

    def config_defaults(self, max_length: int) -> dict[str, int]:
        """Values for what the model's config file leaves out."""
        return {}

    def adapt(self, model: PreTrainedModel) -> None:
        """Changes a model that has just been built, and whose matrices have no memory yet."""

    def init_weights(self, model: PreTrainedModel, modules: dict[str, nn.Module]) -> None:
        """Draws the parameters of `modules`, one part of `model`, from torch's global generator.

        The modules are given by their names in the model, parents before their children.
        """
        parameters = [parameter for module in modules.values() for parameter in module.parameters(recurse=False)]
        matrices = [parameter for parameter in parameters if parameter.ndim > 1]
        for matrix in matrices:
            matrix.fill_(math.nan)
        # Children first, as transformers does: GPT-2's blocks rescale what their children drew.
        for name, module in reversed(modules.items()):
            with _head_apart(model) if module is model else contextlib.nullcontext():
                _innermost_model(model, name)._init_weights(module)
        for matrix in matrices:
            if matrix.isnan().any():  # A custom model that initialises it only in its constructor.
                matrix.normal_(0, FALLBACK_INIT_STD)

    def lr_multiplier(self, name: str, parameter: Tensor) -> float:
        """The parameter's learning rate, as a multiple of the schedule's."""
        return 1.0


@contextlib.contextmanager
def _head_apart(model: PreTrainedModel) -> Iterator[None]:
    """transformers ties the head after the draw, so what a model draws for its head never reaches the embedding."""
    head = model.get_output_embeddings()
    weight = getattr(head, "weight", None)
    uses = [parameter for _, parameter in model.named_parameters(remove_duplicate=False) if parameter is weight]
    if weight is None or len(uses) < 2:
        yield
        return
    head.weight = nn.Parameter(weight.to("meta"))
    yield
    head.weight = weight


def _innermost_model(model: PreTrainedModel, module_name: str) -> PreTrainedModel:
    """Of those that hold the module, or are it. In a model that is made of several, each draws its own parts."""
    module = model.get_submodule(module_name)
    if isinstance(module, PreTrainedModel):
        return module
    return _innermost_model(model, module_name.rpartition(".")[0])
