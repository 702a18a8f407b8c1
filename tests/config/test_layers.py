import os
from pathlib import Path

import pytest

from launcher.cli.reference import reference_page
from launcher.config.settings import SPECS
from tests.support.files import ROOT, write


def values(plan, *keys):
    return [(plan["settings"][key]["value"], plan["settings"][key]["source"]) for key in keys]


def test_defaults_then_site_then_file_then_flags(dry):
    write("train_configs/defaults.json", {"pretrain": {"lr": 1, "seed": 1, "save_iters": 1}, "launch": {"qos": "q"}})
    write("train_configs/8b.json", {"pretrain": {"lr": 2, "seed": 2}})
    plan = dry("--config", "8b", "--lr", "3")
    assert values(plan, "lr", "seed", "save_iters", "qos", "max_length", "nnodes") == [
        *[(3, "cli"), (2, "file"), (1, "file"), ("q", "file"), (4096, "default"), (1, "derived")]
    ]
    assert not any("qos" in warning for warning in plan["warnings"])


def test_the_wrapper_has_40_keys():
    assert sum(spec.role == "wrapper" for spec in SPECS.values()) == 40


@pytest.mark.parametrize(
    "words", [["--batch_size", "2"], ["--batch-size", "2"], ["--batch-size=2"], ["--Batch_Size=2.0"]]
)
def test_spellings_of_a_flag(dry, words):
    assert values(dry(*words), "batch_size") == [(2, "cli")]


@pytest.mark.parametrize(
    ("words", "value"), [([], True), (["yes"], True), (["1"], True), (["FALSE"], False), (["0"], False)]
)
def test_switches(dry, words, value):
    assert values(dry("--async_save", *words, "--drop_begin", "-1"), "async_save") == [(value, "cli")]


def test_the_higher_layer_of_two_rivals_wins(dry, fm):
    write("train_configs/tiny.json", {"pretrain": {"epochs": 2, "data": "a.txt"}})
    assert values(dry("--config=tiny", "--train_iters=5", "--dataset_config=tiny"), "epochs", "data") == [
        (None, "default"),
        ("", "default"),
    ]
    assert "--epochs" in dry("--config=tiny")["entry_args"]
    assert fm("--config=tiny", "--dry-run", "--epochs=1", "--train_iters=5").status == 2


def test_a_config_key_in_the_file_redirects_only_the_model_and_only_without_the_flag(dry):
    write("train_configs/8b.json", {"pretrain": {"config": "2.4b", "lr": 7}})
    assert dry()["entry_args"][1].endswith("model_configs/2.4b.json")
    assert dry("--config=8b")["entry_args"][1].endswith("model_configs/8b.json")


def test_a_config_as_a_path_finds_the_model_beside_it(dry):
    write("old/train_configs/x.json", {"pretrain": {}})
    write("old/model_configs/x.json", {"dim_model": 64})
    assert dry("--config=old/train_configs/x.json")["entry_args"][1] == "old/model_configs/x.json"


def test_a_pretrained_model_brings_its_config_and_tokenizer(dry):
    write("model/config.json", {"model_type": "llama"})
    plan = dry("--config=tiny", "--pretrained_model=model")
    assert values(plan, "model_config", "tokenizer_path") == [("model", "derived")] * 2
    assert values(dry("--pretrained_model=model", "--tokenizer_path=bytes"), "tokenizer_path", "n_gpus") == [
        ("bytes", "cli"),
        (1, "derived"),
    ]


def test_a_model_in_the_home_folder_brings_its_config_too(dry, monkeypatch):
    monkeypatch.setenv("HOME", os.getcwd())
    write("model/config.json", {"model_type": "llama"})
    plan = dry("--pretrained_model=~/model")
    assert values(plan, "model_config", "tokenizer_path") == [(os.path.abspath("model"), "derived")] * 2
    assert values(plan, "n_gpus") == [(1, "derived")]


@pytest.mark.parametrize(
    ("content", "flags", "words"),
    [
        ("{}", ["--batch_sise", "2"], ["--batch_sise", "Did you mean --batch_size"]),
        ("{}", ["--batch_size", "0"], ["batch_size", "'0'", "at least 1"]),
        ("{}", ["--lr", "nan", "--flash", "cdua"], ["2 problems", "lr", "Did you mean cuda"]),
        ("{}", ["--exp_group", "--dry-run"], ["--exp_group needs a value"]),
        ("{}", ["stray"], ["stray"]),
        ("{}", ["--data=a", "--data", "b"], ["--data A,B"]),
        ("{}", ["--config", "8c"], ["No train config '8c'", "8b"]),
        ("{}", ["--", "--nonesuch", "1"], ["no argument '--nonesuch'", "--entry"]),
        ("{}", ["--n_gpus=2", "--global_batch_size=3"], ["global_batch_size 3", "multiple of 2"]),
        ('{"pretrain": {\n"lr": 1,\n"train_iter": 5}}', [], ["x.json:3", "Did you mean train_iters"]),
        ("{}", ["--max_steps", "2"], ["Did you mean --train_iters"]),
        ('{"pretrain": {"learning_rate": 1e-4}}', [], ["Did you mean lr"]),
        ('{"pretrain": {"rl": 5}}', [], ["Did you mean lr"]),
        ('{"pretrian": {}}', [], ["Did you mean pretrain"]),
        ('{"lr": 1}', [], ['outside "pretrain"']),
        ('{"pretrain": {\n"max_length": "4,096"}}', [], ["x.json:2", "'4,096'", "comma"]),
        ('{"pretrain": {"train_iters": 20.000}}', [], ["20 or 20000"]),
        ('{"pretrain": {"batch_size": 1.5}}', [], ["1.5", "whole number"]),
        ('{"pretrain": {"batch_size": true}}', [], ["True", "whole number"]),
        ('{"pretrain": {"lr": 1,\n"LR": 2}}', [], ["x.json:1", "x.json:2"]),
        ('{"pretrain": {"lr": 1,\n"lr": 2}}', [], ["x.json:2", "line 1"]),
        ('{"pretrain": {"lr": 1\n"seed": 2}}', [], ["x.json:2", "comma"]),
        ('{"pretrain": {"data": "C:\\data"}}', [], ["backslash"]),
        ('{"pretrain": {"exp_group": "a\\u0000"}}', [], ["NUL"]),
        ("", [], ["is empty"]),
        ("[1]", [], ["not a train config"]),
        pytest.param("[" * 100_000, [], ["levels deep"], id="deep"),
        pytest.param(" " * 10_000_001, [], ["over 10 MB"], id="large"),
        ('{"pretrain": {}, "finetune": {"lora_r": 0}}', ["--skip_checks"], ["lora_r", "at least 1"]),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(fm, content, flags, words):
    write("train_configs/x.json", content)
    write("model_configs/x.json", {"dim_model": 64})
    outcome = fm("--config=x", *flags)
    assert (outcome.status, outcome.out) == (2, "")
    assert all(word in outcome.err for word in words), outcome.err
    assert sorted(os.listdir()) == ["model_configs", "train_configs"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--eps=1e-3"], "eps has no effect: the model config's eps decides"),
        (["--partition=p", "--qos=q"], "partition, qos have no effect: the scheduler is local"),
        (["--drop_rate=0.1"], "lr_scheduler is cosine"),
        (["--load_grad"], "there is no resume_ckpt"),
        (["--entry=x.py", "--grad_accum=2"], "gets only the wrapper's arguments"),
        (["--entry=x.py", "--pass_settings=0", "--lr=1"], "pass_settings is off"),
    ],
)
def test_a_setting_that_cannot_act_says_so(dry, flags, words):
    assert any(words in warning for warning in dry(*flags)["warnings"])


@pytest.mark.parametrize("empty", [None, ""])
def test_an_empty_size_in_a_model_config_names_the_default_that_it_gets(dry, empty):
    write("model_configs/tiny.json", {"dim_model": 64, "vocab_size": empty, "half_type": empty})
    [warning] = [text for text in dry("--config=tiny")["warnings"] if "no value" in text]
    assert "model_configs/tiny.json:3: vocab_size" in warning
    assert "122753" in warning


def test_extras_in_a_file_and_opts_are_warnings(dry, monkeypatch):
    monkeypatch.setenv("OPTS", "--x")
    write("train_configs/8b.json", {"pretrain": {"wandb_project": "p", "_comment": "hi"}, "finetune": {"lora_r": 8}})
    warnings = "\n".join(dry("--entry=x.py")["warnings"])
    assert all(word in warnings for word in ("wandb_project", "LoRA", "$OPTS"))
    assert "_comment" not in warnings


@pytest.mark.parametrize(
    ("folder", "content", "words"),
    [
        ("model", {"dim_model": 64, "num_heads": 4}, "num_kv_heads, which is 32 if omitted"),
        ("model", {"dim_model": 64, "num_layer": 4}, "Did you mean num_layers"),
        ("model", {"hidden_size": 64}, "model_type"),
        ("dataset", [{"path": "a", "task_name": "t"}, {"path": "b", "task_name": "t"}], "task_name 't' is used at"),
        ("dataset", [{"path": "a", "abs_weight": 1}, {"path": "b"}], "abs_weight is missing"),
        ("dataset", [{"path": "a", "oversize_rule": "cut"}], "segment, head, drop"),
        ("dataset", [{"task_name": "a"}], "path must be given"),
    ],
)
def test_a_broken_model_or_dataset_config_fails_even_a_dry_run(fm, folder, content, words):
    write(f"{folder}_configs/tiny.json", content)
    outcome = fm("--config=tiny", "--dry-run")
    assert outcome.status == 2
    assert words in outcome.err


def test_the_reference_page_is_current():
    assert Path(ROOT, "docs/settings.md").read_text() == reference_page(), "run `make docs`"


@pytest.mark.parametrize(
    "keys", [{"module": "a b"}, {"module": "a", "entry": "b.py"}, {"after": "lunch"}, {"snapshot": "latest"}]
)
def test_a_key_that_an_old_config_had_for_another_program_is_still_only_a_warning(dry, keys):
    write("train_configs/old.json", {"pretrain": keys})
    plan, key = dry("--config=old", "--model_config=tiny"), next(iter(keys))
    assert plan["settings"][key]["source"] == "default"
    assert any(key in warning and "ignored" in warning for warning in plan["warnings"])
