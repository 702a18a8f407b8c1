"""max_length and the model's positions."""

import os

import pytest
import torch
from transformers import AutoConfig

from launcher.config.trainer_args import parse_trainer_args
from launcher.errors import InputError
from launcher.pretrain.build import build_trainer
from tests.pretrain.model.comparison import first_step, plain_model
from tests.support.files import write
from tests.support.tiny_models import POSITIONS, tiny_model
from tests.support.training import as_args, paths, small_flags, train, trainer

LLAMA = {"model_type": "llama", "vocab_size": 300, "max_position_embeddings": 512}
GPT2 = {"model_type": "gpt2", "vocab_size": 300, "n_positions": 512}


def flags_for(config, **flags):
    return as_args(small_flags(model=config, **{"max_length": None} | flags))


@pytest.mark.parametrize(
    ("config", "length"),
    [
        (LLAMA, 512),
        (GPT2, 512),
        (LLAMA | {"max_position_embeddings": 8192}, 4096),
        ({"model_type": "gemma3", "text_config": LLAMA}, 512),
        ({"model_type": "roberta", "max_position_embeddings": 514, "pad_token_id": 1}, 512),
        ({"model_type": "mamba"}, 4096),
    ],
)
def test_the_default_never_exceeds_the_models_positions(dry, config, length):
    plan = dry(*flags_for(config))
    assert plan["settings"]["max_length"]["value"] == length
    assert parse_trainer_args(plan["entry_args"]).batch.max_length == length
    assert not any("positions" in text for text in plan["warnings"])


@pytest.mark.parametrize("flags", [["--max_length=513"], ["--", "--max_length=513"]])
def test_a_longer_row_is_refused_for_a_table_and_a_warning_for_rope(fm, dry, flags):
    outcome = fm("--dry-run", *flags_for(GPT2), *flags)
    assert (outcome.status, "Pass --max_length 512" in outcome.err) == (2, True)
    assert any("513 is more than the 512 positions" in text for text in dry(*flags_for(LLAMA), *flags)["warnings"])


def test_another_entry_point_keeps_the_wrappers_default(dry):
    plan = dry(*flags_for(LLAMA), "--entry", write("own.py", ""))
    assert plan["settings"]["max_length"]["value"] == 4096


def test_the_ranks_fit_the_default_where_only_transformers_knows_the_positions(dry, monkeypatch):
    config = {"model_type": "gpt2", "vocab_size": 300, "n_embd": 8, "n_layer": 1, "n_head": 1}
    plan = dry(*flags_for(config))
    with pytest.raises(InputError, match="Pass --max_length 1024"):
        trainer(model=config, max_length=4096)
    for name, value in plan["env"].items():
        monkeypatch.setenv(name, value)
    run = build_trainer(parse_trainer_args([*plan["entry_args"], "--tensorboard", os.path.abspath("board")]))
    assert run.objective.collator.max_length == AutoConfig.for_model("gpt2").n_positions


def test_a_run_that_began_at_the_full_default_keeps_it(dry):
    tiny_model("llama").save_pretrained("model")
    # Its ranks had the same arguments as those of the first release, whose default was always 4096.
    train(pretrained_model="model", max_length=4096, batch_size=1, train_iters=1)
    flags = {"pretrained_model": "model", "max_length": None, "batch_size": 1, "train_iters": 2}
    assert len(train(**flags)) == 2
    assert dry(*as_args(small_flags(**flags)))["settings"]["max_length"]["value"] == 4096
    assert dry(*as_args(small_flags("new", **flags)))["settings"]["max_length"]["value"] == POSITIONS


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "default"},
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "yarn", "factor": None, "original_max_position_embeddings": 8},
        {
            "rope_type": "longrope",
            "original_max_position_embeddings": 8,
            "short_factor": [2.0] * 4,
            "long_factor": [2.0] * 4,
        },
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_the_export_takes_the_trained_length_and_keeps_its_maths(rope):
    model = tiny_model("llama", max_position_embeddings=16, rope_parameters={"rope_theta": 100.0} | rope)
    model.save_pretrained("model")
    first_step("model", max_length=64)
    exported = plain_model(paths().final)
    # Dynamic scaling has no limit: its number says where the scaling sets in.
    assert exported.config.max_position_embeddings == (16 if rope["rope_type"] == "dynamic" else 64)
    ids = torch.arange(3, 67)[None]
    torch.testing.assert_close(exported(ids).logits, plain_model("model")(ids).logits)
