"""One process against several. All of it shares two launches."""

import contextlib
import os
import re

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.files import pairs, write_lines
from tests.support.training import entry_args, evaluations, losses, paths, train, train_on_ranks

pytestmark = pytest.mark.xdist_group("parallel")

MODEL = {"qkv_bias": True, "scale": True, "dim_model_base": 16, "scale_depth": 1.4, "tie_lm_head": True}
QWEN = {"model_type": "qwen3", "vocab_size": 261, "hidden_size": 32, "intermediate_size": 48, "head_dim": 8} | {
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
}
COMMON = {"model": MODEL, "global_batch_size": 8, "clip_grad": 0.3, "eval_share": 0.1, "save_iters": 3, "batch_size": 2}
TWO = {
    "sharded": {"batch_size": 4, "inspect_iters": 6},
    "sharded-accumulated": {"use_checkpoint": 1, "async_save": True},
    "replicated": {"replicas": 2},
    "split": {"tp_size": 2, "eval_iters": 2},
}
FOUR = {"2x2": {"tp_size": 2, "async_save": True, "use_checkpoint": 1}, "groups": {"replicas": 2, "batch_size": 1}}
UNEVEN = {"data": "uneven.jsonl", "max_length": 16, "packing": False, "batch_size": 1, "train_iters": 1}
FINITE = {
    "data": "few.jsonl",
    "epochs": 1,
    "train_iters": None,
    "packing": False,
    "global_batch_size": 8,
    "batch_size": 2,
}


@contextlib.contextmanager
def inside(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("FMLAUNCH_DEVICE", "cpu")
        yield


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    with inside(tmp_path_factory.mktemp("parallel")):
        write_lines("uneven.jsonl", [{"input": "a" * 12, "output": "b"}, {"input": "c", "output": "d" * 13}])
        write_lines("few.jsonl", pairs(9))
        train("one", **COMMON | {"batch_size": 8})
        train("accumulated", **COMMON)
        from_two = {"resume": paths("sharded").checkpoints / "3", "batch_size": 4, "global_batch_size": None}
        dropout = COMMON | {"model": MODEL | {"dropout_p": 0.1}}
        said = train_on_ranks(
            2,
            *(entry_args(name, **COMMON | flags) for name, flags in TWO.items()),
            entry_args("to-split", **COMMON | from_two, tp_size=2),
            entry_args("dropout", **dropout),
            entry_args("dropout-resumed", **dropout, resume=paths("dropout").checkpoints / "3"),
            entry_args("qwen-split", QWEN, tp_size=2, use_checkpoint=1, batch_size=2, grad_accum=2),
            entry_args("uneven-ranks", **UNEVEN),
            entry_args("finite-ranks", **FINITE),
            entry_args("late", train_iters=1),
            entry_args("half", **COMMON, precision="bf16", tp_size=2),
        )
        train_on_ranks(
            4,
            *(entry_args(name, **COMMON | flags) for name, flags in FOUR.items()),
            entry_args("to-four", **COMMON | from_two),
        )
        train("to-one", **COMMON | from_two)
        return os.getcwd(), said


@pytest.fixture(autouse=True)
def said(trained, empty_folder, monkeypatch):
    monkeypatch.chdir(trained[0])
    return trained[1]


@pytest.mark.parametrize("layout", ["accumulated", *TWO, *FOUR])
def test_every_layout_gives_the_losses_and_the_model_of_one_process(layout):
    assert min(losses("one", "grad_norm")) > COMMON["clip_grad"]
    for key in ("loss", "grad_norm", "tokens"):
        assert losses(layout, key) == pytest.approx(losses("one", key), abs=1e-4)
    assert evaluations(layout)[6] == pytest.approx(evaluations("one")[6], abs=1e-4)
    ids = torch.arange(3, 30)[None]
    ours, alone = (AutoModelForCausalLM.from_pretrained(paths(run).final)(ids).logits for run in (layout, "one"))
    torch.testing.assert_close(ours, alone, atol=1e-3, rtol=0)


@pytest.mark.parametrize("layout", ["to-one", "to-split", "to-four"])
def test_a_resume_on_another_layout_keeps_the_rows_and_the_losses(layout):
    assert losses(layout, "tokens") == losses("one", "tokens")[3:]
    assert losses(layout) == pytest.approx(losses("one")[3:], abs=1e-4)


def test_a_resume_on_the_same_layout_is_exact_with_dropout():
    assert losses("dropout-resumed") == losses("dropout")[3:] != losses("sharded-accumulated")[3:]


def test_norms_that_heads_share_are_trained_by_all_of_them():
    assert losses("qwen-split") == pytest.approx(train("qwen", QWEN), abs=1e-4)
    assert losses("qwen-split", "grad_norm") == pytest.approx(losses("qwen", "grad_norm"), abs=1e-4)


def test_rows_with_2_and_14_targets_give_one_gradient():
    train("uneven-batch", **UNEVEN | {"batch_size": 2})
    train("uneven-accumulated", **UNEVEN, grad_accum=2)
    for run in ("uneven-accumulated", "uneven-ranks"):
        assert losses(run, "grad_norm") == pytest.approx(losses("uneven-batch", "grad_norm"), rel=1e-5)


def test_a_last_batch_that_leaves_a_rank_idle_is_trained_on():
    assert losses("finite-ranks") == pytest.approx(train("finite", **FINITE), abs=1e-4)
    assert len(losses("finite")) == 2


def test_a_late_shard_is_part_of_the_checkpoint():
    from launcher.runs.checkpoints import find_checkpoint

    assert {"__0_0.distcp", "__1_0.distcp"} <= find_checkpoint(paths("late").checkpoints).manifest.files.keys()


def test_bf16_stays_close():
    assert losses("half") == pytest.approx(losses("one"), abs=0.05)


def test_inspection_is_of_whole_parameters(said):
    weight = AutoModelForCausalLM.from_pretrained(paths("sharded").final).model.embed_tokens.weight
    figures = re.search(r"inspect 6 +model.embed_tokens.weight +259x32 +(.*)", said)[1].split()
    assert list(map(float, figures[:3])) == pytest.approx(
        [weight.max().item(), weight.min().item(), weight.std().item()], rel=2e-3
    )
