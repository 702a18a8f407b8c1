"""FM9G's forward pass, written from its description with no help from transformers or from the launcher."""

import math

import torch
from torch.nn.functional import gelu, linear, silu

DEFAULTS = {"scale": False, "scale_emb": 1, "scale_depth": -1, "dim_model_base": 256, "eps": 1e-5, "base": 10000}


def random_weights(config, seed=0):
    torch.manual_seed(seed)
    width, ffn, size = config["dim_model"], config["dim_ff"], config["dim_head"]
    shapes = {"input_embedding.weight": (config["vocab_size"], width), "encoder.output_layernorm.weight": (width,)}
    if not config.get("tie_lm_head"):
        shapes["lm_head.weight"] = (config["vocab_size"], width)
    for layer in range(config["num_layers"]):
        own = {"self_att.layernorm_before_attention.weight": (width,), "ffn.layernorm_before_ffn.weight": (width,)}
        for name, heads in (("q", "num_heads"), ("k", "num_kv_heads"), ("v", "num_kv_heads")):
            own[f"self_att.self_attention.project_{name}.weight"] = (config[heads] * size, width)
            if config.get("qkv_bias"):
                own[f"self_att.self_attention.project_{name}.bias"] = (config[heads] * size,)
        own["self_att.self_attention.attention_out.weight"] = (width, config["num_heads"] * size)
        own |= {f"ffn.ffn.w_in.w_{n}.weight": (ffn, width) for n in (0, 1)} | {"ffn.ffn.w_out.weight": (width, ffn)}
        shapes |= {f"encoder.layers.{layer}.{name}": shape for name, shape in own.items()}
    return {name: 0.2 * torch.randn(shape) + ("norm" in name) for name, shape in shapes.items()}


def logits(config, weights, ids):
    config = DEFAULTS | config
    size, count = config["dim_head"], len(ids)
    w, e = (config["dim_model"] / config["dim_model_base"], config["scale_emb"]) if config["scale"] else (1, 1)
    r = config["scale_depth"] / math.sqrt(config["num_layers"]) if config["scale_depth"] > 0 else 1
    angles = torch.arange(count)[:, None] * config["base"] ** (-2 * torch.arange(size // 2) / size)

    def norm(x, name):
        return x / (x.square().mean(-1, keepdim=True) + config["eps"]).sqrt() * weights[f"{name}.weight"]

    def project(x, name):
        return linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    def rotate(x):
        low, high = x[..., : size // 2], x[..., size // 2 :]
        return torch.cat([low * angles.cos() - high * angles.sin(), high * angles.cos() + low * angles.sin()], -1)

    h = e * weights["input_embedding.weight"][ids]
    for layer in (f"encoder.layers.{n}" for n in range(config["num_layers"])):
        x, attention = norm(h, f"{layer}.self_att.layernorm_before_attention"), f"{layer}.self_att.self_attention"
        q, k, v = (project(x, f"{attention}.project_{n}").view(count, -1, size).transpose(0, 1) for n in "qkv")
        k, v = (t.repeat_interleave(len(q) // len(t), 0) for t in (k, v))
        scores = rotate(q) @ rotate(k).mT / math.sqrt(size) + torch.full((count, count), -math.inf).triu(1)
        h = h + r * project((scores.softmax(-1) @ v).transpose(0, 1).flatten(1), f"{attention}.attention_out")
        x, act = norm(h, f"{layer}.ffn.layernorm_before_ffn"), gelu if config.get("activate_fn") == "gelu" else silu
        gated = act(project(x, f"{layer}.ffn.ffn.w_in.w_0")) * project(x, f"{layer}.ffn.ffn.w_in.w_1")
        h = h + r * project(gated, f"{layer}.ffn.ffn.w_out")
    return norm(h, "encoder.output_layernorm") / w @ weights.get("lm_head.weight", weights["input_embedding.weight"]).T


def loss_by_document(batch, logits_of):
    """The batch's mean loss, with each document run alone through `logits_of`."""
    inputs, targets = (torch.from_numpy(a).split(batch.document_lengths) for a in (batch.inputs, batch.targets))
    return torch.nn.functional.cross_entropy(torch.cat([logits_of(ids) for ids in inputs]).float(), torch.cat(targets))
