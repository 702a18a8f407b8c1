"""LoRA's settings, as people give them."""

import pytest

from launcher import api
from launcher.config.lora import choose_layers
from launcher.errors import InputError
from launcher.sizing.shape import shape_of
from tests.support.files import write
from tests.support.training import as_args, small_flags

LLAMA = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
LAYERS = shape_of({"model_type": "llama", **LLAMA}).model_layers
KEYS = ("lora_r", "lora_alpha", "lora_dropout", "lora_layer")


def lora_of(report):
    return [report["settings"][key]["value"] for key in KEYS]


@pytest.mark.parametrize(
    "text", ["q_proj,up_proj", " up_proj, q_proj ", '["project_q","w_1"]', "['self_attn.q_proj', 'w_in.w_1']"]
)
def test_layers_are_named_in_any_of_the_usual_ways(text):
    assert choose_layers(text, LAYERS).adapted == ("model.layers.0.self_attn.q_proj", "model.layers.0.mlp.up_proj")


@pytest.mark.parametrize(("text", "message"), [("proj", "names no layer"), ("head", "names no linear layer")])
def test_a_name_must_be_a_whole_part_and_one_a_linear_layer(text, message):
    with pytest.raises(InputError, match=message):
        choose_layers(text, LAYERS)


def test_the_other_names_serve_as_flags_keys_and_keywords(dry):
    expected = [4, None, 0, "q_proj,v_proj"]
    assert lora_of(dry("--config", "tiny", "--lora-rank", 4, "--lora_target", "q_proj,v_proj")) == expected
    write(
        "train_configs/mine.json",
        {"pretrain": {"model_config": "tiny", "lora_rank": 4, "lora_target": ["q_proj", "v_proj"]}},
    )
    assert lora_of(dry("--config", "mine")) == expected
    assert lora_of(api.dry_run(config="tiny", lora_rank=4, lora_target=["q_proj", "v_proj"]).to_json()) == expected


def test_the_finetune_section_has_the_wrappers_defaults_and_place(dry):
    sections = {"pretrain": {"model_config": "tiny", "lr": 0.1}, "finetune": {"lora_r": 8, "lr": 0.2}}
    write("train_configs/mine.json", sections)
    report = dry("--config", "mine", "--lora_dropout", 0.3)
    assert (lora_of(report), report["settings"]["lr"]["value"]) == ([8, 64, 0.3, "project_q,project_v"], 0.2)
    own = dry("--config", "mine", "--entry", write("own.py", ""))
    assert (own["settings"]["lr"]["value"], own["settings"]["lora_r"]["value"]) == (0.1, None)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--lora_r", 0], "lora_r cannot be"),
        (["--lora_r=-4"], "at least 1"),
        (["--lora_r", 4, "--lora_layer", "q_proj,vproj"], "Did you mean v_proj?"),
    ],
)
def test_a_dry_run_refuses(fm, flags, message):
    outcome = fm("--config", "tiny", "--dry-run", *flags)
    assert (outcome.status, message in outcome.err) == (2, True), outcome.err


def test_what_would_go_unnoticed_is_said(dry):
    assert "lora_alpha has no effect" in " ".join(dry("--config", "tiny", "--lora_alpha", 4)["warnings"])
    assert "this one has new weights" in " ".join(dry("--config", "tiny", "--lora_r", 4)["warnings"])


def test_the_advice_for_an_adapter_is_ten_times_the_rate(fm):
    whole, adapter = (fm("lr", *as_args(small_flags(lora_r=rank)), "--json").json["lr"] for rank in (None, 4))
    assert adapter == pytest.approx(10 * whole)
