"""A finished run does not pass for one with other settings."""

import re
import shutil
from pathlib import Path

import pytest

from tests.pretrain.helpers import LLAMA
from tests.support.files import pairs, write, write_lines
from tests.support.training import as_args, paths, small_flags, train


@pytest.mark.parametrize("length", [{}, {"epochs": 1, "train_iters": None, "batch_size": 32}], ids=["steps", "epochs"])
def test_changes_are_named_and_nothing_is_launched(fm, length):
    train(**length)
    same = fm(*as_args(small_flags(**length)))
    assert (same.status, "already finished" in same.err, "warning" in same.err) == (0, True, False)
    flags = as_args(small_flags(lr=0.5, model={"eps": 0.25}, **length))
    other = fm(*flags)
    assert (other.status, paths().record.exists()) == (0, False)
    assert re.search(r"do not apply to it: lr 0.01 -> 0.5; the model's \w+ \S+ -> 0.25\.", other.err)
    foreseen = fm(*flags, "--dry-run", "--json").json["warnings"]
    assert any("apply" in warning and warning in other.err for warning in foreseen)


def test_only_more_epochs_go_on(fm):
    flags = {"train_iters": None, "batch_size": 32}
    train(epochs=2, **flags)
    said = {epochs: fm(*as_args(small_flags(epochs=epochs, **flags)), "--dry-run").err for epochs in (1, 2, 3)}
    assert [epochs for epochs in said if "already finished" in said[epochs]] == [1, 2]
    assert [epochs for epochs in said if "do not apply" in said[epochs]] == [1]


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("llama", "num_hidden_layers", 5),
        ("llama", "tie_word_embeddings", True),
        ("llama", "head_dim", 32),
        ("llama", "mlp_bias", True),
        ("mixtral", "num_local_experts", 8),
    ],
)
def test_another_shape_is_refused_though_the_first_config_left_it_to_a_default(fm, family, key, value):
    model = LLAMA | {"model_type": family} | ({"num_local_experts": 4} if family == "mixtral" else {})
    train(model=model, train_iters=2)
    for steps in (2, 3):
        refused = fm(*as_args(small_flags(model=model | {key: value}, train_iters=steps)))
        assert refused.status == 2
        assert re.search(rf"shape differs .*: {key} \w+ -> {value}\.", refused.err)
    spelled_out = model | {"tie_word_embeddings": False, "attention_bias": False}
    assert "already finished" in fm(*as_args(small_flags(model=spelled_out, train_iters=2))).err


def test_configs_are_compared_by_what_they_say_and_need_not_be_there(fm):
    def unused(**changes):
        outcome = fm(*as_args(flags | changes))
        assert (outcome.status, "already finished" in outcome.err) == (0, True)
        return re.findall(r"apply to it: (.*)\. To train", outcome.err)

    for name in "ab":
        write_lines(f"{name}.jsonl", pairs(20))
        write(f"{name}.json", [{"task_name": "same", "path": f"{name}.jsonl"}])
    train(dataset_config="a.json")
    flags = small_flags(dataset_config="a.json")
    copies = {key: shutil.copy(flags[key], f"copy-{flags[key]}") for key in ("model_config", "dataset_config")}
    assert unused(**copies) == []
    assert unused(dataset_config="b.json") == [f"the sources in {Path('b.json').absolute()}"]
    assert unused(model_config=write("cut.json", "{")) == ["model_config cut.json, which cannot be read"]
    for key in copies:
        Path(flags[key]).unlink()
    assert unused() == unused(**copies) == []
