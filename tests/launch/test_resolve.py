"""No shell expands a `~` after `=`, after a comma, or in a config."""

import os

import pytest

from launcher.config.trainer_args import parse_trainer_args
from tests.support.files import sentences, write
from tests.support.training import MODEL, train


@pytest.fixture(autouse=True)
def home(empty_folder, monkeypatch):
    monkeypatch.setenv("HOME", os.path.abspath("home"))
    return os.path.abspath("home")


def test_a_tokenizer_and_a_config_in_the_home_folder_win_over_the_models_own(dry, home):
    for folder in ("model", "other"):
        write(f"{home}/{folder}/config.json", {"model_type": "llama"})
    plan = dry("--pretrained_model=~/model", "--tokenizer_path=~/tokenizer", "--model_config=~/other")
    model = parse_trainer_args(plan["entry_args"]).model
    assert model.pretrained_model == f"{home}/model"
    assert (model.tokenizer_path, model.config_path) == (f"{home}/tokenizer", f"{home}/other")


def test_a_train_config_in_the_home_folder_finds_the_model_config_beside_it(dry, home):
    write(f"{home}/train_configs/8b.json", {"pretrain": {"lr": 0.1}})
    own = write(f"{home}/model_configs/8b.json", MODEL)
    assert parse_trainer_args(dry("--config=~/train_configs/8b.json")["entry_args"]).model.config_path == str(own)


def test_every_path_of_a_list_may_be_in_the_home_folder(home):
    for seed, name in enumerate("ab"):
        write(f"{home}/{name}.txt", "\n".join(sentences(20, seed)))
    spelt_out = train("spelt", data=f"{home}/a.txt,{home}/b.txt", train_iters=3)
    assert train(data="~/a.txt,~/b.txt", train_iters=3) == spelt_out
