"""The old trainer's weights: their names, and its checkpoint folders."""

import json
import re
from pathlib import Path

from launcher.errors import InputError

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


def from_fm9g(name: str) -> str:
    for old, new in NAMES:
        name = name.replace(old, new)
    return name


def to_fm9g(name: str) -> str:
    for old, new in NAMES:
        name = name.replace(new, old)
    return name


def weights_file(path: Path) -> Path | None:
    """The `.pt` that `path` is or holds; None for a Hugging Face model."""
    if not path.is_dir():
        return path if path.exists() else None
    files = sorted(path.glob("*.pt"))
    if len(files) > 1:
        raise InputError(f"{path} has {len(files)} .pt files.", f"Name one, such as {files[0]}.")
    return files[0] if files else None


def old_step(path: Path) -> int:
    """As the old trainer found it: from `.log_ckpt`, else from the last digits in the path."""
    file = weights_file(path) or path
    for log in [file.with_suffix(".log_ckpt"), *file.parent.glob("*.log_ckpt")]:
        try:
            return int(json.loads(log.read_bytes())["iteration"])
        except (OSError, ValueError, LookupError, TypeError):
            continue
    for name in (file.stem, file.name if file.is_dir() else file.parent.name):
        if digits := re.search(r"(?:^|\w[-_])(\d+)$", name):
            return int(digits[1])
    raise InputError(f"Cannot tell which step {path} is.", "Pass --only_load_model 1 to start from it at step 0.")
