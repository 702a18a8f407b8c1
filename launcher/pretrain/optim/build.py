"""The optimizer that the settings name."""

from launcher.config.training import OptimizerSettings
from launcher.errors import InputError
from launcher.pretrain.distributed.parallel_model import ParallelModel
from launcher.pretrain.model.recipe import ModelRecipe
from launcher.pretrain.model.structure import trained_parameters
from launcher.pretrain.optim.adamw import AdamW
from launcher.pretrain.optim.base import Optimizer
from launcher.pretrain.optim.muon import Muon, muon_matrices


def build_optimizer(
    model: ParallelModel, settings: OptimizerSettings, recipe: ModelRecipe, steps_taken: int, compiled: bool
) -> Optimizer:
    """`compiled` lets AdamW update large weights and their working copies in one pass."""
    matrices = muon_matrices(model.hf_model) if settings.optimizer == "muon" else {}
    if settings.optimizer == "muon" and not matrices:
        raise InputError("optimizer muon finds no linear layer in this model's blocks.", "Pass --optimizer adamw.")
    others = {name: one for name, one in trained_parameters(model.hf_model).items() if name not in matrices}
    adamw = AdamW(others, settings, recipe.lr_multiplier, steps_taken, model.working_copies if compiled else None)
    return Muon(matrices, adamw, recipe.lr_multiplier, model.context) if matrices else adamw
