"""What a name may stand for, and that its model is the one that transformers or peft opens."""

import json
import os
import shutil
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch

from tests.support.files import pairs, write, write_lines
from tests.support.training import paths
from tests.support.trying import Plain, model_folder, recorded_run

RECORDS = pairs(6)
PAIRS = [(record["input"], record["output"]) for record in RECORDS]


def loss_of(fm, name):
    return fm("eval", name, "--eval_data", write_lines("six.jsonl", RECORDS), "--samples=0", "--json").json["loss"]


def test_a_folder_gives_the_samples_and_the_loss_of_transformers(fm):
    plain = Plain(model_folder("base"))
    torch.manual_seed(3)
    expected = plain.answer("one", 1, do_sample=True, temperature=0.8, top_p=0.95, top_k=0)
    result = fm("generate", "base", "--prompt=one", "--max_new_tokens=1", "--seed=3", "--json").json
    assert result == {"step": None, "prompt": "one", "text": expected, "continues_prompt": True}
    assert loss_of(fm, "base") == pytest.approx(plain.loss(PAIRS), abs=1e-5)
    assert not os.path.exists("data")


def test_a_run_its_checkpoint_and_its_final_folder_are_one_model(fm):
    recorded_run()
    losses = [loss_of(fm, name) for name in ("run", paths().checkpoints / "6", paths().final)]
    assert losses == pytest.approx([Plain(paths().final).loss(PAIRS)] * 3, abs=1e-5)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("folder", ["adapter", "base"])
def test_an_adapter_gives_the_loss_of_peft(fm, folder):
    plain = Plain(model_folder("base", tie_word_embeddings=True))
    without = plain.loss(PAIRS)
    config = peft.LoraConfig(r=2, lora_alpha=5, target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    plain.model = peft.get_peft_model(plain.model, config)
    plain.model.save_pretrained(folder, save_embedding_layers=False)
    assert abs(plain.loss(PAIRS) - without) > 1e-3
    assert loss_of(fm, folder) == pytest.approx(plain.loss(PAIRS), abs=1e-5)


def drop_head():
    tensors = safetensors.torch.load_file("base/model.safetensors")
    del tensors["lm_head.weight"]
    safetensors.torch.save_file(tensors, "base/model.safetensors")


def change_config(**changes):
    write("base/config.json", json.loads(Path("base/config.json").read_text()) | changes)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (drop_head, "lacks lm_head.weight"),
        (lambda: change_config(num_hidden_layers=2), "has an extra model.layers.2"),
        (lambda: change_config(intermediate_size=40), "has another shape"),
        (lambda: write("base/model.safetensors", "cut"), "Cannot load"),
        (lambda: os.remove("base/model.safetensors"), "has no weights"),
        (lambda: os.remove("base/config.json"), "no config.json"),
        (lambda: [file.unlink() for file in Path("base").glob("tokenizer*")], "holds no tokenizer"),
    ],
)
def test_a_folder_that_is_no_whole_model_is_refused(fm, spoil, words):
    model_folder("base", tie_word_embeddings=False)
    spoil()
    outcome = fm("generate", "base")
    assert (outcome.status, words in outcome.err) == (2, True), outcome.err


def test_names_and_flags_that_cannot_be_meant(fm):
    recorded_run("base-1", pretrained_model=model_folder("base"), tokenizer_path=None, train_iters=2)
    for args, words in [
        (["generate", "nonesuch"], "No run 'nonesuch'"),
        (["generate", "./nonesuch"], "no folder './nonesuch'"),
        (["generate", "base/config.json"], "is a file"),
        (["generate", "./base", "--step=2"], "./base is no run"),
        (["generate", "./base", "--temperature=nan"], "not a finite number"),
        (["eval", "./base"], "--eval_data"),
        (["eval", "./base", "--eval_data=pairs.jsonl", "--eval_rows=0"], "eval_rows"),
        (["eval", "./base", "--eval_data=nonesuch.jsonl"], "--eval_data"),
        (["eval", "last", "base"], "Write ./base"),
        (["chat", "base"], "Write ./base"),
        (["eval", "last", "base-1"], "are both base-1"),
    ]:
        outcome = fm(*args)
        assert (outcome.status, words in outcome.err) == (2, True), (args, outcome.err)

    shutil.copytree("base", "base-1")
    for name in ("base", "base-1"):
        outcome = fm("generate", name, "--max_new_tokens=1", "--json")
        assert (outcome.json["step"], f"write ./{name}." in outcome.err) == (2, True)
