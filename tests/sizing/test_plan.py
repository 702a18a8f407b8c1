import json
import os
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from launcher.config.parallel import BatchLayout, divisors
from launcher.sizing import fastest, forecast
from launcher.sizing.fit import as_chosen, fits_surely
from launcher.sizing.shape import FAMILIES, shape_of
from launcher.sizing.step_time import step_seconds
from tests.support.files import ROOT, write

KEYS = (
    "vocab_size",
    "dim_model",
    "dim_ff",
    "num_layers",
    "num_heads",
    "num_kv_heads",
    "dim_head",
    "tie_lm_head",
    "qkv_bias",
)
FM9G = {
    "4b": dict(zip(KEYS, (73448, 2560, 6400, 62, 40, 4, 64, True, False), strict=True)),
    "7b": dict(zip(KEYS, (73448, 3584, 18944, 28, 28, 28, 128, False, True), strict=True)),
    "70b": dict(zip(KEYS, (73448, 8192, 29568, 80, 64, 64, 128, False, True), strict=True)),
    "small": dict(zip(KEYS, (8000, 256, 704, 4, 4, 4, 64, False, False), strict=True)),
    "tied": dict(zip(KEYS, (30000, 128, 512, 6, 8, 2, 32, True, False), strict=True)),
    "llama-3.1-8b": dict(zip(KEYS, (128256, 4096, 14336, 32, 32, 8, 128, False, False), strict=True)),
}


def model_file(name):
    return str(write(f"{name}.json", FM9G[name]) if name in FM9G else ROOT / "model_configs" / f"{name}.json")


@pytest.fixture
def plan(fm):
    return lambda *flags: fm("plan", "--json", "--gpu=H100", *flags).json


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("8b", 8_765_444_096),
        ("2.4b", 2_724_880_896),
        ("4b", 4_129_681_920),
        ("7b", 7_668_831_744),
        ("70b", 80_814_546_944),
    ],
)
def test_parameter_counts_of_the_fm9g_models(plan, name, count):
    assert plan("--model_config", model_file(name))["parameters"] == count


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("extra", [{}, {"attention_bias": True, "num_key_value_heads": 8, "tie_word_embeddings": True}])
def test_parameter_counts_equal_transformers(family, extra):
    sizes = {"vocab_size": 200_000, "hidden_size": 512, "intermediate_size": 96, "num_hidden_layers": 4} | extra
    if FAMILIES[family].has_experts:
        sizes |= {"num_local_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, num_attention_heads=32, **sizes))
    assert shape_of({"model_type": family, "num_attention_heads": 32, **sizes}).parameters == model.num_parameters()


def test_sharding_saves_what_torchtitan_reports_for_llama_8b(plan):
    flags = [
        "--model_config",
        model_file("llama-3.1-8b"),
        "--n_gpus=8",
        "--batch_size=2",
        "--max_length=8192",
        "--offload=0",
        "--gpu=1",  # Which leaves no room to spend on speed.
    ]
    few, many = (plan(*flags, f"--nnodes={nodes}")["memory_gib"]["total"] for nodes in (1, 16))
    assert few - many == pytest.approx(15.2, rel=0.1)


@pytest.mark.parametrize(
    "flags", [["--gpu=A100-40", "--batch_size=8", "--use_checkpoint=0"], ["--gpu=24", "--offload=0", "--grad_accum=16"]]
)
def test_each_suggestion_fits_when_pasted_and_keeps_the_global_batch(plan, fm, flags):
    before = plan("--config=8b", *flags)
    assert not before["fits"]
    assert before["suggestions"]
    for suggestion in before["suggestions"]:
        after = plan("--config=8b", *flags, *suggestion["flags"].split())
        assert (after["fits"], after["global_batch_size"]) == (True, before["global_batch_size"])
    shown = fm("plan", "--config=8b", *flags)
    assert shown.status == 1
    assert before["suggestions"][0]["flags"] in shown.out


@pytest.mark.parametrize("flags", [["--nnodes=8", "--grad_accum=8"], ["--gpu=24", "--offload=0", "--use_checkpoint=0"]])
def test_the_fastest_layout_fits_when_pasted_and_is_then_still_the_fastest(plan, flags):
    before = plan("--config=8b", *flags)
    after = plan("--config=8b", *flags, *before["fastest"].split())
    assert (after["fits"], after["global_batch_size"]) == (True, before["global_batch_size"])
    assert before["fastest"].startswith(after["fastest"])


def test_the_fastest_layout_spares_traffic_where_memory_allows(plan):
    small = plan("--model_config", model_file("small"), "--n_gpus=1", "--grad_accum=8")
    assert "--tp_size 1 --replicas 1 --batch_size 8 --grad_accum 1 " in small["fastest"]
    assert "--replicas 1 " not in plan("--config=8b", "--nnodes=128")["fastest"]
    assert plan("--config=8b", "--gpu=1")["fastest"] is None


def test_auto_recomputes_no_more_blocks_than_it_must(plan):
    counts = [plan("--config=8b", f"--batch_size={rows}")["speed"]["recomputed_blocks"] for rows in (1, 4, 8, 64)]
    assert 0 == counts[0] < counts[1] < counts[2] < counts[3] == 32
    assert not plan("--config=8b", "--batch_size=4", "--use_checkpoint=none")["fits"]
    assert plan("--config=8b", "--batch_size=4")["fits"]


def test_costs(plan):
    report = plan("--config=8b", "--nnodes=8", "--mfu=0.5", "--save_total_limit=2")
    memory, parameters = report["memory_gib"], report["parameters"]
    assert memory.pop("total") == pytest.approx(sum(memory.values()))
    assert report["tokens"] == 20000 * 64 * 4096
    assert report["gpu_hours"] == pytest.approx(6 * parameters * report["tokens"] / 989e12 / 0.5 / 3600, rel=0.05)
    assert report["disk_gib"] == pytest.approx((3 * 12 + 2) * parameters / 2**30)
    assert plan("--config=8b", "--n_gpus=1")["host_memory_gib"] == pytest.approx(16 * parameters / 2**30)
    assert plan("--config=8b", "--nnodes=8", "--node_mtbf_days=25")["save_interval_s"] == pytest.approx(
        report["save_interval_s"] / 2
    )


def test_plan_says_when_it_cannot_judge_and_takes_the_detected_card(fm, gpus):
    assert "Cannot judge" in fm("plan", "--model_config", write("m.json", {"model_type": "mamba"})).err
    assert "on 8 x NVIDIA A100-SXM4-80GB: fits" in fm("plan", "--config=8b").out
    assert "H200" in fm("plan", "--gpu=Z9").err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--gpu=A100-40", "--float8"], "8.0 has no float8"),
        (["--gpu=H100", "--float8", "--precision=fp16"], "does not go with fp16"),
        (["--gpu=H100", "--float8", "--tp_size=2"], "does not go with tp_size"),
        (["--gpu=H100", "--matmul_library=onednn"], "is for fp32 on a CPU"),
    ],
)
def test_what_the_launch_would_refuse_is_not_said_to_fit(fm, flags, message):
    refused = fm("plan", "--config=8b", "--n_gpus=8", *flags)
    assert (refused.status, message in refused.err) == (2, True), refused.err


@pytest.mark.parametrize("model", [FM9G["small"] | {"dim_model": 72}, {"model_type": "gpt2"}], ids=["odd", "Conv1D"])
@pytest.mark.parametrize("command", [[], ["--dry-run"], ["plan", "--gpu=H100"]], ids=["launch", "dry run", "plan"])
def test_float8_with_no_layer_for_it_is_refused_before_the_launch(fm, command, model):
    refused = fm(*command, "--config=tiny", "--float8", "--model_config", write("odd.json", model))
    assert (refused.status, "multiples of 16" in refused.err, os.path.exists("data/checkpoints")) == (2, True, False)


def test_the_shipped_mixture_has_qwen3_30b_a3bs_counts_and_splitting_its_experts_pays(plan, fm):
    report = plan("--config=30b-a3b")
    assert (report["parameters"], report["active_parameters"]) == (30_532_122_624, 3_353_032_704)
    assert (report["gpu"]["count"], report["fits"]) == (16, True)
    few_rows = ["--config=30b-a3b", "--global_batch_size=16", "--batch_size=1"]
    sharded = plan(*few_rows, "--ep_size=1")
    assert "--ep_size 1 " not in sharded["fastest"]
    assert sharded["fastest_gain"] > plan(*few_rows)["fastest_gain"] >= 1
    assert plan(*few_rows, *sharded["fastest"].split())["fastest_gain"] == 1
    assert "longer than Time says" in fm("plan", *few_rows, "--ep_size=1", "--gpu=H100").out
    assert "longer than Time says" not in fm("plan", *few_rows, *sharded["fastest"].split(), "--gpu=H100").out
    assert "(3,353,032,704 active)" in fm("plan", "--config=30b-a3b", "--gpu=H100").out


def test_half_a_million_tokens_fit_only_with_their_rows_split(plan):
    flags = ["--config=8b", "--max_length=524288", "--nnodes=8"]
    whole = plan(*flags)
    assert not whole["fits"]
    for way in (whole["fastest"], whole["suggestions"][0]["flags"]):
        assert "--cp_size" in way
        assert plan(*flags, *way.split())["fits"]
    assert plan("--config=8b-512k")["fits"]


@pytest.mark.parametrize(
    "flags", [["--config=30b-a3b", "--nnodes=4"], ["--config=8b", "--max_length=65536", "--nnodes=2"]]
)
def test_the_search_finds_what_trying_every_layout_finds(plan, flags, monkeypatch):
    found = plan(*flags)

    def try_all(work, gpu, per_node):
        layouts = [
            replace(one, layout=BatchLayout(one.dims.dp, size, one.layout.grad_accum // size))
            for one in fastest._layouts(work, gpu, per_node)
            for size in divisors(one.layout.grad_accum)
        ]
        return min(
            (as_chosen(one, gpu) for one in layouts if fits_surely(one, gpu)),
            key=lambda one: step_seconds(one, gpu, per_node),
        )

    monkeypatch.setattr(forecast, "fastest_layout", try_all)
    assert plan(*flags)["fastest"] == found["fastest"]


LONGROPE = {"rope_scaling": {"rope_type": "longrope", "original_max_position_embeddings": 1024}}


@pytest.mark.parametrize(
    ("flags", "changes", "words"),
    [
        (["--ep_size=3", "--n_gpus=6"], {}, ["128 experts", "ranks: 1, 2, 4."]),
        (["--cp_size=3", "--n_gpus=6", "--ep_size=1"], {}, ["32 heads", "ranks: 1, 2, 4."]),
        (["--cp_size=16", "--tp_size=4", "--nnodes=8"], {}, ["8 heads that tp_size 4 leaves", "ranks: 1, 2, 4, 8."]),
        (["--tp_size=8"], {}, ["num_key_value_heads, 4", "ranks: 1, 2, 4."]),
        (["--ep_size=32"], {}, ["16 processes", "1, 2, 4, 8, 16."]),
        (["--compile=1"], {}, ["compile does not go with ep_size"]),
        ([], {"model_type": "qwen3", "intermediate_size": 64}, ["this model is dense"]),
        (["--cp_size=2"], LONGROPE, ["longrope RoPE beyond 1024"]),
        ([], {"model_type": "t5"}, ["cannot split an encoder-decoder"]),
    ],
    ids=str,
)
def test_a_split_that_cannot_work_is_refused_by_plan_and_before_the_launch(fm, flags, changes, words):
    config = write("m.json", json.loads((ROOT / "model_configs/30b-a3b.json").read_text()) | changes)
    for command in (["plan", "--gpu=H100"], ["--dry-run", "--scheduler=slurm"]):
        refused = fm(*command, "--config=30b-a3b", "--model_config", config, *flags)
        assert (refused.status, [word for word in words if word not in refused.err]) == (2, []), refused.err


@pytest.mark.parametrize("command", [["plan", "--gpu=H100"], ["--scheduler=slurm", "--dry-run"]])
def test_a_size_that_does_not_divide_the_ranks_is_refused_with_those_that_suit_the_model_too(fm, command):
    outcome = fm(*command, "--config=30b-a3b", "--nnodes=3", "--n_gpus=8", "--global_batch_size=96", "--ep_size=16")
    assert (outcome.status, "the model and the ranks: 1, 2, 4, 8." in outcome.err) == (2, True)
