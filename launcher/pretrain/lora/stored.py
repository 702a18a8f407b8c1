"""Reading a LoRA that peft or FM9G has stored, in order to go on training it."""

import json
import math
import os
import re
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import PreTrainedModel
from transformers.utils import cached_file

from launcher.config.lora import ChosenLayers
from launcher.config.model_folder import ADAPTER_CONFIG_NAME, check_has_peft, local_file
from launcher.errors import InputError, first_line
from launcher.pretrain.lora.layers import layers_of, matrix_names
from launcher.pretrain.model.adapter import PLAIN_STARTS
from launcher.pretrain.model.fm9g import fm9g_weights_file, name_from_fm9g
from launcher.pretrain.model.structure import first_and_count
from launcher.pretrain.model.tensor_files import LazyWeights, open_file
from launcher.pretrain.model.tying import tied_names

PEFT_PREFIX = "base_model.model."
PEFT_WEIGHT_NAMES = ("adapter_model.safetensors", "adapter_model.bin")
PEFT_MATRIX = re.compile(r"\.lora_([AB])\.weight$")
FM9G_MATRIX = re.compile(r"\.lora\.lora_([AB])$")
# With any of these in peft's config, an adapter computes something else than scale * B @ A, or changes its base.
VARIANTS = ("use_dora", "use_qalora", "rank_pattern", "alpha_pattern", "layer_replication", "alora_invocation_tokens")
MERGE_IT = "Leave lora_r out: the adapter is then merged into its base, and all weights are trained."
ANOTHER_BASE = "Name the model that it was trained on with --pretrained_model, and the adapter with --resume_ckpt."


@dataclass(frozen=True)
class StoredAdapter:
    tensors: LazyWeights
    """By their names in the adapted model."""
    layers: ChosenLayers
    r: int
    alpha: float | None
    """FM9G's files do not say."""


def is_fm9g_adapter(source: str) -> bool:
    file = fm9g_weights_file(Path(source)) if source else None
    names = open_file(file) if file else {}
    return bool(names) and all(map(FM9G_MATRIX.search, names))


def open_adapter(source: str, model: PreTrainedModel) -> StoredAdapter:
    """Raises InputError unless it is a plain LoRA, with a place in `model` for each of its tensors."""
    config_path = local_file(source, ADAPTER_CONFIG_NAME)
    if not config_path:
        file = fm9g_weights_file(Path(source))
        assert file
        stored = open_file(file)
        tensors = {FM9G_MATRIX.sub(r".lora_\1.default.weight", name_from_fm9g(key)): stored[key] for key in stored}
        return _fitted(source, tensors, model, alpha=None)

    config = json.loads(config_path.read_bytes())
    variants = [key for key in VARIANTS if config.get(key)]
    if config.get("init_lora_weights", True) not in PLAIN_STARTS:
        variants.append(f"init_lora_weights {config['init_lora_weights']}")
    if config.get("peft_type") != "LORA" or variants:
        what = ", ".join(variants) or f"peft_type {config.get('peft_type')}"
        raise InputError(f"Only a plain LoRA can be trained further, and {source} has {what}.", MERGE_IT)
    tensors = {
        PEFT_MATRIX.sub(r".lora_\1.default.weight", key.removeprefix(PEFT_PREFIX).replace(".base_layer.", ".")): tensor
        for key, tensor in open_file(_peft_weights_file(source)).items()
    }
    # rsLoRA divides by the root of r, where LoRA divides by r.
    alpha = config["lora_alpha"] * (math.sqrt(config["r"]) if config.get("use_rslora") else 1)
    return _fitted(source, tensors, model, alpha)


def covers_its_targets(source: str, stored: StoredAdapter, model: PreTrainedModel) -> bool:
    """Whether a peft adapter has matrices for just those layers, and of that rank, which its config names."""
    check_has_peft(f"The adapter {source}")
    from peft import LoraConfig
    from peft.tuners.tuners_utils import check_target_module_exists

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of keys from another version.
        config = LoraConfig.from_pretrained(source)
    if not config.target_modules or config.r != stored.r or bool(config.modules_to_save) != bool(stored.layers.whole):
        return False
    named = {name for name, _ in model.named_modules() if check_target_module_exists(config, name)}
    return named == set(stored.layers.adapted)


def _peft_weights_file(source: str) -> Path:
    try:
        for name in PEFT_WEIGHT_NAMES:
            if os.path.isdir(source):
                path = local_file(source, name)
            else:
                path = cached_file(source, name, _raise_exceptions_for_missing_entries=False)
            if path:
                return Path(path)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load {source}: {first_line(error)}", "Check the way to the hub.") from None
    raise InputError(f"The adapter {source} has no {PEFT_WEIGHT_NAMES[0]}.", "Copy or download it again.")


def _fitted(source: str, tensors: LazyWeights, model: PreTrainedModel, alpha: float | None) -> StoredAdapter:
    layers = layers_of(model)
    adapted = tuple(name for name in layers.linear if set(matrix_names(name)) <= tensors.keys())
    whole = tuple(name for name in (*layers.embedding, *layers.head) if f"{name}.weight" in tensors)
    placed = {matrix for name in adapted for matrix in matrix_names(name)}
    placed |= {key for name in whole for key, _ in model.get_submodule(name).named_parameters(name)}
    extra = tensors.keys() - placed
    modules = dict(model.named_modules(remove_duplicate=False))
    homeless = [key for key in extra if key.partition(".lora_")[0].removesuffix(".weight") not in modules]
    if homeless or not (adapted or extra):
        lacked = f"this model has no place for its {first_and_count(homeless)}" if homeless else "it is empty"
        raise InputError(f"{source} is an adapter for another base: {lacked}.", ANOTHER_BASE)
    if extra:
        problem = f"{source} also trains {first_and_count(extra)}, which is no linear layer of the blocks."
        raise InputError(problem, MERGE_IT)

    for first, *others in tied_names(model):
        if not tensors.keys() & {first, *others}:
            continue
        if not {first, *others} <= tensors.keys() or not all(
            torch.equal(tensors[first].read(), tensors[name].read()) for name in others
        ):
            raise InputError(f"{source} has trained {first} and {others[-1]} apart, which the base ties.", MERGE_IT)
        tensors = {name: tensor for name, tensor in tensors.items() if name not in others}
    r = len(tensors[matrix_names(adapted[0])[0]].meta)
    return StoredAdapter(tensors, ChosenLayers(adapted, whole), r, alpha)
