"""What a family of models may do in its own way, beyond what its transformers class says."""

import math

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
        for module in reversed(modules.values()):
            model._init_weights(module)
        for matrix in matrices:
            if matrix.isnan().any():  # A custom model that initialises it only in its constructor.
                matrix.normal_(0, FALLBACK_INIT_STD)

    def lr_multiplier(self, name: str, parameter: Tensor) -> float:
        """The parameter's learning rate, as a multiple of the schedule's."""
        return 1.0
