import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from launcher.api.planning import unchecked_plan
from launcher.config.dataset import training_sources
from launcher.config.layers import resolve
from launcher.config.locate import BUNDLED
from launcher.config.loose_json import plain
from launcher.config.model import load_model_spec
from launcher.config.reader import read_config
from launcher.config.settings import Settings
from launcher.config.training import DataSettings
from launcher.errors import InputError
from launcher.launch.frozen_job import FrozenJob
from tests.support.files import write
from tests.support.training import train

CONFIG = """\
# Größen à é
pretrain_base: &base
  lr: 1e-5
  seed: 1
pretrain:
  <<: *base
  seed: 2
  train-iters: 2e4
  save: no
  async_save: On
  resume_ckpt: ~
  model_unique: 007
  exp_group: 2026-01-31
  data: [a.txt, "b c.txt"]
launch:
  time: 12:00:00
  account: no
  qos: 1.10
  setup:
    - module load cuda
"""
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text("ab: #-'\"\n0.~é数"),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text("ab -", min_size=1), inner, max_size=4),
)


@pytest.mark.parametrize(
    ("name", "encoding", "line_end"),
    [("x.yaml", "utf-8", "\n"), ("x.yml", "utf-8-sig", "\r\n"), ("x.YAML", "utf-16", "\r")],
)
def test_a_value_has_the_type_of_its_setting(name, encoding, line_end):
    write(name, CONFIG.replace("\n", line_end).encode(encoding))
    settings = resolve({"config": name})
    assert {key: one.value for key, one in settings.given.items() if one.source == "file"} == {
        "lr": 1e-5,
        "seed": 2,
        "train_iters": 20000,
        "save": False,
        "async_save": True,
        "model_unique": "007",
        "exp_group": "2026-01-31",
        "data": "a.txt,b c.txt",
        "time": "12:00:00",
        "account": "no",
        "qos": "1.10",
        "setup": ("module load cuda",),
    }
    assert (settings["lr"].where, settings["save"].where, settings.warnings) == (f"{name}:3", f"{name}:9", ())


@given(json_values, st.booleans())
def test_what_pyyaml_writes_is_read_back(value, in_brackets):
    content = ["padding", value, value]  # The second is written as an alias.
    text = yaml.safe_dump(content, default_flow_style=in_brackets)
    assert plain(read_config(write("x.yaml", text))[0]) == content


@given(
    st.lists(st.sampled_from([*"{}[],:\"'\\*&!#%?|>-\t\n a1", "pretrain:\n ", "lr: ", "<<: ", "&a ", "*a", "---\n"]))
)
def test_any_file_gives_settings_or_a_plain_error(pieces):
    write("x.yaml", "".join(pieces))
    try:
        assert isinstance(resolve({"config": "x.yaml"}), Settings)
    except InputError as error:
        assert "x.yaml" in error.message
        assert error.hint


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(25))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("pretrain:\n  lr: 1\n   seed: 2\n", ["x.yaml:3", "indentation"]),
        ("pretrain:\n\tlr: 1\n", ["x.yaml:2", "no tabs"]),
        ("pretrain:\n\xa0\xa0lr: 1\n", ["x.yaml:2", "plain spaces"]),
        ("pretrain:\n  lr:\xa01\n  seed: 2\n", ["x.yaml:3", "plain spaces"]),
        ("pretrain:\n  seed: 2\n  lr:\xa01\n", ["x.yaml:3", "plain spaces"]),
        ("```yaml\npretrain:\n  lr: 1\n```\n", ["x.yaml:1", "backticks"]),
        ("pretrain:\n  lr: 1\n  lr: 2\n", ["x.yaml:3", "line 2"]),
        ("pretrain:\n  data: *.txt\n", ["x.yaml:2", "quotes"]),
        ("pretrain:\n  data: 'a\n  lr: 1\n", ["x.yaml:2"]),
        ('pretrain:\n  data: "C:\\data"\n', ["x.yaml:2", "backslash"]),
        ("pretrain:\n  data: !include a\n", ["x.yaml:2", "!include"]),
        ("pretrain: !!python/object/apply:os.mkdir [made]\n", ["x.yaml:1", "not supported"]),
        ("pretrain:\n  data: {{ name }}\n", ["x.yaml:2", "template"]),
        ("pretrain: {lr:1}\n", ["x.yaml:1", "space after the colon"]),
        ("pretrain:\n  data: None\n", ["x.yaml:2", "null"]),
        ("pretrain:\n  seed: 0x10\n", ["x.yaml:2", "whole number"]),
        ("pretrain:\n  lr: .inf\n", ["x.yaml:2", "lr cannot be"]),
        ("pretrain:\n  <<: 5\n", ["x.yaml:2", "mapping"]),
        ("pretrain:\n  learning_rate: 1\n", ["x.yaml:2", "Did you mean lr"]),
        ("pretrain:\n  seed: 1\nlr: 1\n", ["x.yaml:3", "below a line `pretrain:`"]),
        ("pretrain:\n  lr: 1\n---\npretrain:\n  lr: 2\n", ["x.yaml:4", "second document"]),
        ("pretrain:\n  data: a\x07" + "b" * 200, ["x.yaml:2"]),
        ("# nothing\n", ["is empty"]),
        ("pretrain: &a [*a]\n", ["levels deep"]),
        pytest.param("- " * 2000, ["levels deep"], id="deep"),
        pytest.param(BOMB, ["x.yaml:", "values"], id="many"),
    ],
)
def test_a_slip_is_located_and_has_a_way_out(fm, text, words, monkeypatch):
    monkeypatch.setattr("launcher.config.yaml.MAX_VALUES", 5000)
    write("x.yaml", text)
    outcome = fm("--config=x.yaml", "--dry-run")
    assert outcome.status == 2
    assert all(word in outcome.err for word in words), outcome.err


def test_yaml_under_another_ending_is_told_so(fm):
    assert "end its name in .yaml" in fm("--config", write("x.json", CONFIG), "--dry-run").err


def as_yaml(folder, name, new_name):
    content = json.loads((BUNDLED / folder / f"{name}.json").read_text())
    return write(f"{folder}/{new_name}.yaml", yaml.safe_dump(content))


@pytest.mark.parametrize("name", ["tiny", "2.4b", "8b"])
def test_the_bundled_configs_mean_the_same_in_yaml(name, dry):
    for folder in ("train_configs", "model_configs"):
        as_yaml(folder, name, "mine")
    ours, bundled = (dry("--config", one, "--model_unique=run") for one in ("mine", name))
    assert ours["entry_args"][1] == "model_configs/mine.yaml"
    assert ours["entry_args"][2:] == bundled["entry_args"][2:]
    assert load_model_spec(ours["entry_args"][1]).config == load_model_spec(bundled["entry_args"][1]).config


def test_a_run_trains_alike_from_yaml_and_from_json():
    model = {"model_type": "llama", "vocab_size": 259, "hidden_size": 32, "intermediate_size": 48}
    model |= {"num_hidden_layers": 1, "num_attention_heads": 2, "rms_norm_eps": 1e-3, "tie_word_embeddings": True}
    expected = train("json", model, train_iters=2)
    write("model.yml", yaml.safe_dump(model).replace("true", "yes").replace("0.001", "1e-3"))
    write("mix.yml", "- path: pairs.jsonl\n")
    assert train("yaml", model_config="model.yml", dataset_config="mix.yml", train_iters=2) == expected


def test_a_queued_job_keeps_names_that_look_like_numbers():
    write("mix.yaml", "- &a {path: 2024.10, task_name: no, abs_weight: 2, allow_repeat: no}\n- {<<: *a, task_name: 07}")
    job = FrozenJob.of(unchecked_plan(resolve({"config": "tiny", "dataset_config": "mix.yaml"})))
    frozen = FrozenJob.load(job.save()).thaw_configs()["dataset_config"]
    assert json.loads(Path(frozen).read_text()) == [
        {"path": "2024.10", "task_name": name, "abs_weight": 2, "allow_repeat": False} for name in ("no", "07")
    ]
    written, thawed = (training_sources(DataSettings(dataset_config=path))[0] for path in ("mix.yaml", frozen))
    assert [source.options for source in written] == [source.options for source in thawed]


def test_yaml_is_found_by_name_and_never_passed_over_in_silence(dry, fm):
    write("train_configs/defaults.yml", "pretrain: {seed: 7}")
    write("train_configs/tiny.yaml", "pretrain: {lr: 3}")
    assert "train_configs/tiny.yaml" in fm("init", "--json").json["kept"]
    assert [dry("--config=tiny")["settings"][key]["value"] for key in ("seed", "lr")] == [7, 3]

    write("train_configs/tiny.json", {"pretrain": {"lr": 4}})
    plan = dry("--config=tiny")
    assert plan["settings"]["lr"]["value"] == 4
    assert any("train_configs/tiny.yaml is ignored" in warning for warning in plan["warnings"])
    assert dry("--config=tiny.yaml")["settings"]["lr"]["value"] == 3
    assert "No train config '8b.yaml'" in fm("--config=8b.yaml", "--dry-run").err
