"""An adapter of peft's, such as a LoRA, merged into the weights of its base."""

import copy
import logging
import warnings
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from launcher.config.model_folder import check_has_peft, check_is_downloaded
from launcher.errors import InputError, first_line
from launcher.pretrain.model.structure import first_and_count
from launcher.pretrain.model.tensor_files import LazyTensor, LazyWeights
from launcher.pretrain.model.tying import tied_names

logger = logging.getLogger(__name__)

ADAPTER_NAME = "default"
TRIAL_TOKENS = 8
MERGE_TOLERANCE = 1e-3
"""How far merging may move the logits, as a share of their spread."""
USE_THE_BASE = "Start from the base model; or merge the two yourself, and name the folder that save_pretrained writes."


@torch.no_grad()
def merge_adapter(adapter: str, base: LazyWeights, model: PreTrainedModel, strict: bool) -> LazyWeights:
    """`base` with the adapter's changes, a tied parameter under each of its names. The rank holds it all, in fp32."""
    check_has_peft(f"The adapter {adapter}")
    for file in Path(adapter).glob("adapter_model.*"):
        check_is_downloaded(file)
    # An adapter of a tied head leaves the embedding alone, so each name needs numbers of its own.
    base = base | {name: base[first] for first, *others in tied_names(model) if first in base for name in others}
    whole = _filled_copy(model, base)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # What they tell of is checked here.
        merged = _merge(_load_adapter(whole, adapter, strict), adapter)
    return {name: LazyTensor.of(tensor) for name, tensor in merged.state_dict().items() if name in base}


def _filled_copy(model: PreTrainedModel, weights: LazyWeights) -> PreTrainedModel:
    """Of a model whose matrices are on the meta device. Nothing in it is tied."""
    whole = copy.deepcopy(model)
    for name, old in whole.state_dict().items():
        # What the base lacks is only needed for the trial, and is drawn later.
        tensor = torch.zeros_like(old, device="cpu") if old.is_meta else old.clone()
        if name in weights:
            tensor.copy_(weights[name].read())
        owner_name, _, attribute = name.rpartition(".")
        owner = whole.get_submodule(owner_name)
        is_parameter = isinstance(getattr(owner, attribute), nn.Parameter)
        setattr(owner, attribute, nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor)
    return whole


def _load_adapter(base: PreTrainedModel, adapter: str, strict: bool) -> nn.Module:
    from peft import PeftConfig, PeftModel

    try:
        config = PeftConfig.from_pretrained(adapter)
        if config.is_prompt_learning:
            raise InputError(f"{adapter} is a learned prompt, which cannot be merged into weights.", USE_THE_BASE)
        adapted = PeftModel(base, config, ADAPTER_NAME)
        report = adapted.load_adapter(adapter, ADAPTER_NAME, torch_device="cpu")
    except InputError:
        raise
    except Exception as error:  # From the hub, the files, or any of peft's methods.
        reason = " ".join(str(error).split())[:300] or first_line(error)
        raise InputError(f"Cannot put the adapter {adapter} on its base: {reason}", USE_THE_BASE) from None

    differences = []
    if report.missing_keys:
        differences.append(f"lacks {first_and_count(report.missing_keys)}")
    if report.unexpected_keys:
        differences.append(f"has an extra {first_and_count(report.unexpected_keys)}")
    problem = f"The adapter {adapter} {' and '.join(differences)}"
    if differences and strict:
        raise InputError(f"{problem}.", "Check its base model, or pass --strict_state_dict 0 to merge what matches.")
    if differences:
        logger.warning(f"{problem}; only what matches is merged.")
    return cast(nn.Module, adapted.eval())


def _merge(adapted: nn.Module, adapter: str) -> nn.Module:
    before = _trial_logits(adapted)
    try:
        merged: nn.Module = adapted.merge_and_unload(safe_merge=True)  # type: ignore[operator]
    except (AttributeError, NotImplementedError, ValueError, RuntimeError) as error:
        raise InputError(f"The adapter {adapter} cannot be merged: {first_line(error)}", USE_THE_BASE) from None
    if (_trial_logits(merged) - before).norm() > MERGE_TOLERANCE * (before - before.mean()).norm():
        raise InputError(f"The adapter {adapter} gives other logits once it is merged.", USE_THE_BASE)
    return merged


def _trial_logits(model: nn.Module) -> Tensor:
    """(1, tokens, vocab)."""
    logits: Tensor = model(input_ids=torch.arange(TRIAL_TOKENS)[None], use_cache=False).logits
    return logits
