"""The estimate of a rank's memory, against the trainer itself."""

import json

import pytest

from tests.pretrain.ranks import call_on_ranks, on_ranks
from tests.support.files import ROOT, write
from tests.support.memory import tracked_and_estimated_bytes

KEYS = ("vocab_size", "dim_model", "dim_ff", "num_layers", "num_heads", "num_kv_heads", "dim_head")
MODELS = {
    "small": dict(zip(KEYS, (8000, 256, 704, 4, 4, 4, 64), strict=True)),
    "tied": dict(zip(KEYS, (30000, 128, 512, 6, 8, 2, 32), strict=True), tie_lm_head=True),
    "70b": dict(zip(KEYS, (73448, 8192, 29568, 80, 64, 64, 128), strict=True), qkv_bias=True),
}
T5 = {"model_type": "t5", "vocab_size": 8000, "d_model": 256, "d_ff": 704, "num_layers": 3, "num_heads": 4, "d_kv": 64}
BART = {"ffn_dim": 704, "layers": 3, "attention_heads": 4}
MODELS |= {
    "t5": T5,
    "flan": T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    "bart": {"model_type": "bart", "vocab_size": 8000, "d_model": 256}
    | {f"{stack}_{key}": value for stack in ("encoder", "decoder") for key, value in BART.items()},
}
MODELS["mixtral"] = {
    "model_type": "mixtral",
    "vocab_size": 8000,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}
# A quarter of its blocks.
MODELS["a3b"] = json.loads((ROOT / "model_configs/30b-a3b.json").read_text()) | {"num_hidden_layers": 12}
# Model, ranks, precision, rows, length, recomputation, and any more settings.
REAL = [
    ("small", 1, "fp32", 4, 512, False, {}),
    ("small", 1, "fp32", 2, 1024, True, {"grad_accum": 2}),
    ("tied", 1, "fp32", 8, 128, False, {}),
    ("tied", 4, "fp32", 2, 256, True, {"grad_accum": 2}),
    ("small", 4, "fp32", 4, 256, False, {"tp_size": 2}),
    ("small", 1, "bf16", 1, 64, False, {"memory_gib": 99}),
    ("small", 4, "fp32", 4, 256, "selective", {"memory_gib": 99, "grad_accum": 2}),
    ("small", 1, "fp32", 4, 512, False, {"lora_r": 16}),
    ("tied", 1, "bf16", 4, 256, False, {"lora_r": 8, "lora_layer": "q_proj,v_proj,head", "lora_dropout": 0.1}),
    ("small", 4, "fp32", 2, 512, True, {"lora_r": 16, "grad_accum": 2}),
    ("t5", 1, "fp32", 8, 256, False, {"max_target_length": 64}),
    ("flan", 4, "fp32", 4, 256, True, {"max_target_length": 128}),
    ("bart", 1, "fp32", 8, 256, False, {"max_target_length": 64}),
    ("t5", 1, "fp32", 8, 256, False, {"max_target_length": 64, "lora_r": 8}),
    ("small", 4, "fp32", 1, 2048, False, {"cp_size": 2}),
    ("mixtral", 1, "fp32", 4, 512, False, {}),
    ("mixtral", 1, "fp32", 4, 512, False, {"lora_r": 8}),
]
FAKE = [
    ("8b", 8, "bf16", 1, 4096, True, {}),
    ("8b", 8, "bf16", 1, 2048, True, {"optimizer": "muon"}),
    ("8b", 8, "bf16", 1, 8192, False, {}),
    ("8b", 1024, "bf16", 2, 4096, True, {"replicas": 16}),
    ("8b", 16, "bf16", 4, 4096, False, {"tp_size": 4}),
    ("2.4b", 1, "bf16", 2, 2048, "auto", {"memory_gib": 79}),
    ("8b", 64, "bf16", 1, 65536, False, {"cp_size": 4, "tp_size": 4}),
    ("a3b", 4, "bf16", 1, 4096, True, {}),
    ("a3b", 4, "bf16", 1, 4096, "auto", {"ep_size": 2, "memory_gib": 79, "grad_accum": 2}),
    ("a3b", 64, "bf16", 2, 8192, False, {"ep_size": 64, "tp_size": 2, "cp_size": 2}),
    ("a3b", 256, "bf16", 4, 8192, True, {"ep_size": 8}),
    ("a3b", 8, "bf16", 1, 4096, False, {"ep_size": 8, "lora_r": 16}),
]
# These take 20 s or more each, and so are left to `make test-estimates`.
LARGEST = [
    ("8b", 1, "bf16", 1, 4096, True, {"lora_r": 16}),
    ("8b", 1, "bf16", 2, 2048, "auto", {"lora_r": 64, "memory_gib": 79, "grad_accum": 2}),
    ("8b", 8, "bf16", 1, 2048, False, {"lora_r": 16, "lora_layer": "all,embedding,head"}),
    ("70b", 8, "bf16", 1, 4096, True, {"lora_r": 16, "tp_size": 2}),
    ("2.4b", 1, "bf16", 2, 2048, True, {"grad_accum": 2}),
    ("2.4b", 1, "bf16", 8, 4096, "auto", {"memory_gib": 79, "grad_accum": 2}),
    ("8b", 16, "bf16", 1, 4096, "auto", {"memory_gib": 79, "grad_accum": 2}),
    ("70b", 8, "bf16", 1, 1024, False, {}),
    ("70b", 1024, "bf16", 2, 8192, True, {"tp_size": 8}),
    ("8b-512k", 64, "bf16", 1, 524288, True, {"cp_size": 16}),
    ("30b-a3b", 16, "bf16", 1, 4096, True, {"ep_size": 8}),
]


@on_ranks
@pytest.mark.estimates
@pytest.mark.parametrize(
    "case", [*(pytest.param(one, marks=pytest.mark.slow) for one in REAL + FAKE), *LARGEST], ids=str
)
def test_the_estimate_is_within_a_tenth_of_the_trainers_tracked_peak(case):
    name, ranks, precision, rows, length, recomputation, more_settings = case
    config = write("model.json", MODELS[name]) if name in MODELS else ROOT / "model_configs" / f"{name}.json"
    settings = {
        "model_config": str(config),
        "precision": precision,
        "batch_size": rows,
        "max_length": length,
        "use_checkpoint": recomputation,
        **more_settings,
    }
    memory_gib = settings.pop("memory_gib", 0)
    [(tracked, estimated)] = call_on_ranks(
        1, tracked_and_estimated_bytes, ranks, case not in REAL, settings, memory_gib
    )
    print(f"tracked {tracked / 2**30:.3f} GiB, estimated {estimated / tracked:.1%} of that")
    assert estimated == pytest.approx(tracked, rel=0.1)
