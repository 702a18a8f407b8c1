"""All that is particular to FM9G, the older trainer whose models and files we take over.

Its model is a Llama, or with muP's factors a Granite (see config/fm9g/model.py). Here is what those classes lack,
the names of its tensors, and its checkpoint folders.
"""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor, nn
from transformers import PreTrainedModel

from launcher.config.fm9g.model import Fm9gConfig
from launcher.config.model_folder import fm9g_files
from launcher.errors import InputError
from launcher.pretrain.model.recipe import ModelRecipe
from launcher.pretrain.model.structure import blocks_of
from launcher.pretrain.model.tensor_files import LazyWeights
from launcher.sizing.shape import shape_of
from launcher.storage import JsonObject

# FM9G's name, and Llama's. The muP factors stay factors in Granite, so no tensor is rescaled.
NAMES = [
    ("input_embedding.", "model.embed_tokens."),
    ("encoder.output_layernorm.", "model.norm."),
    ("encoder.layers.", "model.layers."),
    (".self_att.layernorm_before_attention.", ".input_layernorm."),
    (".self_att.self_attention.project_q.", ".self_attn.q_proj."),
    (".self_att.self_attention.project_k.", ".self_attn.k_proj."),
    (".self_att.self_attention.project_v.", ".self_attn.v_proj."),
    (".self_att.self_attention.attention_out.", ".self_attn.o_proj."),
    (".ffn.layernorm_before_ffn.", ".post_attention_layernorm."),
    (".ffn.ffn.w_in.w_0.", ".mlp.gate_proj."),
    (".ffn.ffn.w_in.w_1.", ".mlp.up_proj."),
    (".ffn.ffn.w_out.", ".mlp.down_proj."),
]
DTYPE_NAMES = {"bfloat16": "bf16", "float16": "fp16", "float32": "float32"}


@dataclass(frozen=True)
class Fm9gRecipe(ModelRecipe):
    config: Fm9gConfig

    def config_defaults(self, max_length: int) -> dict[str, int]:
        return {"max_position_embeddings": max_length}

    def adapt(self, model: PreTrainedModel) -> None:
        for block in blocks_of(model).values():
            if self.config.qkv_bias:
                # Llama's attention_bias adds one to the output too, which FM9G lacks.
                output_bias = block.get_parameter("self_attn.o_proj.bias")
                nn.init.zeros_(output_bias).requires_grad_(False)
            if self.config.dropout_p:
                _add_dropout(block, self.config.dropout_p)

    def init_weights(self, model: PreTrainedModel, modules: dict[str, nn.Module]) -> None:
        """Normal, biases included. muP narrows it within the blocks."""
        for prefix, module in modules.items():
            for name, parameter in module.named_parameters(prefix, recurse=False):
                if "norm" not in name and parameter.requires_grad:
                    width_factor = self.config.width_factor if _is_in_block(name) else 1
                    parameter.normal_(0, self.config.init_std / math.sqrt(width_factor))

    def lr_multiplier(self, name: str, parameter: Tensor) -> float:
        """muP lowers the rate of each block's seven matrices, but not that of their adapters."""
        if _is_in_block(name) and parameter.ndim == 2 and ".lora_" not in name:
            return 1 / self.config.width_factor
        return 1.0


def _is_in_block(name: str) -> bool:
    return ".layers." in name


def _add_dropout(block: nn.Module, probability: float) -> None:
    """Llama drops only attention's probabilities. FM9G also drops within the MLP, and each sublayer's output."""

    def drop(module: nn.Module, tensor: Tensor) -> Tensor:
        return nn.functional.dropout(tensor, probability, module.training)

    mlp = block.get_submodule("mlp")
    attention = block.get_submodule("self_attn")
    mlp.get_submodule("down_proj").register_forward_pre_hook(lambda module, args: (drop(module, args[0]),))
    mlp.register_forward_hook(lambda module, _, output: drop(module, output))
    attention.register_forward_hook(lambda module, _, output: (drop(module, output[0]), *output[1:]))


def name_from_fm9g(name: str) -> str:
    """Llama's name for a tensor of FM9G's. Any other name is left as it is."""
    for fm9g_part, llama_part in NAMES:
        name = name.replace(fm9g_part, llama_part)
    return name


def weights_to_fm9g(weights: LazyWeights) -> LazyWeights:
    """A Llama's or a Granite's tensors, as the old trainer would have saved them."""
    renamed = {}
    for name, tensor in weights.items():
        if name.endswith("o_proj.bias"):
            continue
        for fm9g_part, llama_part in NAMES:
            name = name.replace(llama_part, fm9g_part)
        renamed[name] = tensor
    return renamed


def config_to_fm9g(hf_config: JsonObject) -> JsonObject:
    """The FM9G config with the same maths. Raises InputError if there is none."""
    dtype = DTYPE_NAMES[hf_config["dtype"]]
    if "fm9g" in hf_config:
        return dict(hf_config["fm9g"], dtype=dtype)
    shape = shape_of(hf_config)
    model_type = hf_config["model_type"]
    rope = hf_config.get("rope_parameters") or {}
    is_plain = model_type in ("llama", "qwen2") and rope.get("rope_type") == "default"
    if not shape or not is_plain or hf_config.get("attention_bias") or hf_config.get("mlp_bias"):
        raise InputError(f"FM9G has no model with the maths of this {model_type}.", "Use --format hf.")
    config = Fm9gConfig.model_construct(
        vocab_size=shape.vocabulary,
        dim_model=shape.width,
        dim_ff=shape.ffn,
        dim_head=shape.head_dim,
        num_layers=shape.layers,
        num_heads=shape.heads,
        num_kv_heads=shape.kv_heads,
        tie_lm_head=shape.tied,
        qkv_bias=model_type == "qwen2",
        eps=hf_config["rms_norm_eps"],
        base=rope["rope_theta"],
        activate_fn=hf_config["hidden_act"],
    )
    return dict(config, dtype=dtype)


def fm9g_weights_file(path: Path) -> Path | None:
    """The `.pt` that `path` is or holds; None for a Hugging Face model."""
    if not path.is_dir():
        return path if path.exists() else None
    files = fm9g_files(path)
    if len(files) > 1:
        raise InputError(f"{path} has {len(files)} .pt files.", f"Name one, such as {files[0]}.")
    return files[0] if files else None


def fm9g_checkpoint_step(path: Path) -> int:
    """As the old trainer found it: from `.log_ckpt`, else from the last digits in the path."""
    file = fm9g_weights_file(path) or path
    for log in [file.with_suffix(".log_ckpt"), *file.parent.glob("*.log_ckpt")]:
        try:
            return int(json.loads(log.read_bytes())["iteration"])
        except (OSError, ValueError, LookupError, TypeError):
            continue
    folder = file if file.is_dir() else file.parent
    for name in (file.stem, folder.name):
        digits = re.search(r"(?:^|\w[-_])(\d+)$", name)
        if digits:
            return int(digits[1])
    raise InputError(f"Cannot tell which step {path} is.", "Pass --only_load_model 1 to start from it at step 0.")
