"""A transformers model from a config, with no memory for its matrices yet; and FM9G's differences from it."""

import math
import os
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoConfig, AutoModelForCausalLM

from launcher.config.fm9g.model import Fm9gConfig
from launcher.config.job import TrainJob
from launcher.config.model import CAUSAL_ONLY, ModelSpec
from launcher.data.tokenizers.base import Tokenizer
from launcher.errors import InputError, first_line

Model = Any
"""A transformers PreTrainedModel for causal language modelling."""


def load_config(spec: ModelSpec, job: TrainJob) -> Any:
    try:
        if os.path.isfile(spec.name) and "auto_map" not in spec.config:
            lengths = {"max_position_embeddings": job.batch.max_length} if spec.fm9g else {}
            config = AutoConfig.for_model(**lengths | spec.config)
        else:
            config = AutoConfig.from_pretrained(spec.name, trust_remote_code=job.model.trust_remote_code)
    except Exception as error:  # From the hub, a validator, or the model's own code.
        raise _unloadable(spec, error) from None
    if config.is_encoder_decoder:
        raise InputError(f"{spec.name} is an encoder-decoder model.", CAUSAL_ONLY)
    if getattr(config, "quantization_config", None):
        raise InputError(f"{spec.name} is quantised, so its weights cannot be trained.", "Use its unquantised version.")
    return config


def _unloadable(spec: ModelSpec, error: Exception) -> InputError:
    if "trust_remote_code" in str(error):
        return InputError(f"{spec.name} comes with code of its own.", "If you trust it, pass --trust_remote_code.")
    reason = " ".join(str(error).split())[:300] or first_line(error)
    return InputError(
        f"Cannot build a causal language model from {spec.name}: {reason}", "Check the name and the config."
    )


def build_skeleton(spec: ModelSpec, config: Any, job: TrainJob) -> Model:
    """Matrices are on the meta device. Vectors and buffers are real, since only a constructor knows their values."""

    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> Any:
        is_matrix = parameter.ndim > 1 and not parameter.is_meta
        return nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad) if is_matrix else None

    torch.manual_seed(job.seed)
    try:
        with register_module_parameter_registration_hook(to_meta):
            model = AutoModelForCausalLM.from_config(
                config, dtype=torch.float32, trust_remote_code=job.model.trust_remote_code
            )
    except (ValueError, ImportError, OSError) as error:
        raise _unloadable(spec, error) from None
    _check_positions(model, job.batch.max_length)
    if spec.fm9g:
        for block in blocks_of(model).values():
            _adapt_block(block, spec.fm9g)
    return model


def _check_positions(model: Model, max_length: int) -> None:
    limit = getattr(model.config, "max_position_embeddings", None) or max_length
    tables = (name for name, module in model.named_modules() if isinstance(module, nn.Embedding))
    if limit < max_length and any("pos" in name or name.endswith("wpe") for name in tables):
        raise InputError(
            f"max_length {max_length} is more than the model's {limit} positions.",
            f"Pass --max_length {limit}.",
        )


def _adapt_block(block: Any, fm9g: Fm9gConfig) -> None:
    if fm9g.qkv_bias:
        # Llama's attention_bias adds one to the output too, which FM9G lacks.
        nn.init.zeros_(block.self_attn.o_proj.bias).requires_grad_(False)
    if fm9g.dropout_p:

        def drop(module: nn.Module, tensor: torch.Tensor) -> torch.Tensor:
            return nn.functional.dropout(tensor, fm9g.dropout_p, module.training)

        block.mlp.down_proj.register_forward_pre_hook(lambda module, args: (drop(module, args[0]),))
        block.mlp.register_forward_hook(lambda module, _, output: drop(module, output))
        block.self_attn.register_forward_hook(lambda module, _, output: (drop(module, output[0]), *output[1:]))


def blocks_of(model: Model) -> dict[str, nn.Module]:
    """The repeated layers, by name: the members of the list that holds the most parameters."""
    lists = [(name, module) for name, module in model.named_modules() if isinstance(module, nn.ModuleList)]
    if not lists:
        return {}
    prefix, layers = max(lists, key=lambda item: sum(parameter.numel() for parameter in item[1].parameters()))
    return {f"{prefix}.{name}": block for name, block in layers.named_children()}


def adopt_special_tokens(config: Any, tokenizer: Tokenizer) -> None:
    """For a new model, so that its export knows when to stop generating."""
    config.bos_token_id, config.eos_token_id = tokenizer.bos, tokenizer.eos


def initialise(model: Model, modules: dict[str, nn.Module], fm9g: Fm9gConfig | None) -> None:
    """Draws from the global generator. `modules` has parents before their children."""
    own = {
        f"{prefix}.{name}": p
        for prefix, module in modules.items()
        for name, p in module.named_parameters(recurse=False)
    }
    if fm9g:
        for name, parameter in own.items():
            if "norm" not in name and parameter.requires_grad:
                parameter.normal_(0, fm9g.init_std / math.sqrt(fm9g.width_factor if ".layers." in name else 1))
        return
    matrices = [parameter for parameter in own.values() if parameter.ndim > 1]
    for matrix in matrices:
        matrix.fill_(math.nan)
    # Children first, as transformers does: GPT-2's blocks rescale what their children drew.
    for module in reversed(modules.values()):
        model._init_weights(module)
    for matrix in matrices:
        if matrix.isnan().any():  # A custom model that initialises it only in its constructor.
            matrix.normal_(0, 0.02)


def rate_factor(name: str, parameter: torch.Tensor, fm9g: Fm9gConfig | None) -> float:
    """muP lowers the rate of each block's seven matrices."""
    return 1 / fm9g.width_factor if fm9g and ".layers." in name and parameter.ndim == 2 else 1.0


def stored_tensors(model: Model) -> dict[str, torch.Tensor]:
    """Parameters and persistent buffers, with a tied head only once."""
    untied = dict(model.named_parameters()).keys() | dict(model.named_buffers()).keys()
    return {name: tensor for name, tensor in model.state_dict().items() if name in untied}
