"""One process against several."""

import pickle

import pytest
import torch
from transformers import AutoModelForCausalLM

from launcher.config.trainer_args import parse_trainer_args
from launcher.pretrain.build import build_trainer
from tests.pretrain.helpers import LLAMA
from tests.pretrain.model.comparison import tensors_in
from tests.pretrain.ranks import call_on_ranks, on_ranks, train_on_ranks
from tests.support.files import pairs, write_lines
from tests.support.tiny_models import tiny_model
from tests.support.training import entry_args, evaluations, losses, paths, train

pytestmark = on_ranks

MUP = {"qkv_bias": True, "scale": True, "dim_model_base": 16, "scale_depth": 1.4, "tie_lm_head": True}
COMMON = {"model": MUP, "global_batch_size": 8, "clip_grad": 0.3, "eval_share": 0.1, "batch_size": 2}
# The number of ranks, and the flags.
LAYOUTS = {
    "sharded": (2, {"batch_size": 4}),
    "sharded and accumulated": (2, {"use_checkpoint": 1, "async_save": True, "save_iters": 3}),
    "replicated": (2, {"replicas": 2}),
    "split": (2, {"tp_size": 2, "eval_iters": 2, "batch_size": 4}),
    "sharded and split": (4, {"tp_size": 2, "async_save": True, "save_iters": 3, "use_checkpoint": 1, "batch_size": 4}),
    "sharded and replicated": (4, {"replicas": 2, "batch_size": 1}),
    "rows split": (2, {"cp_size": 2, "eval_iters": 2, "batch_size": 4}),
    "rows split among more ranks than key heads": (4, {"cp_size": 4, "use_checkpoint": 1, "batch_size": 4}),
    "rows split and sharded": (4, {"cp_size": 2, "batch_size": 2}),
    "rows split and replicated": (4, {"cp_size": 2, "replicas": 4, "batch_size": 4}),
    "rows and layers split": (4, {"cp_size": 2, "tp_size": 2, "batch_size": 8}),
    "split and replicated": (4, {"tp_size": 2, "replicas": 2, "batch_size": 4}),
}


def train_on_one_rank(save=False):
    return train("one", **COMMON | {"batch_size": 8}, save=save)


def assert_equals_one_batch_on_one_rank():
    train_on_one_rank(save=True)
    assert min(losses("one", "grad_norm")) > COMMON["clip_grad"]
    for key in ("loss", "grad_norm", "tokens"):
        assert losses("run", key) == pytest.approx(losses("one", key), abs=1e-4)
    assert evaluations("run")[6] == pytest.approx(evaluations("one")[6], abs=1e-4)
    ids = torch.arange(3, 30)[None]
    ours, alone = (AutoModelForCausalLM.from_pretrained(paths(run).final)(ids).logits for run in ("run", "one"))
    torch.testing.assert_close(ours, alone, atol=1e-3, rtol=0)


def test_accumulation_gives_the_losses_and_the_model_of_one_batch():
    train(**COMMON)
    assert_equals_one_batch_on_one_rank()


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_losses_and_the_model_of_one_process(layout):
    ranks, flags = LAYOUTS[layout]
    train_on_ranks(ranks, "run", **COMMON | flags)
    assert_equals_one_batch_on_one_rank()


@pytest.mark.slow
def test_a_resume_on_another_layout_keeps_the_rows_and_the_losses():
    unbroken = train_on_one_rank()
    train_on_ranks(2, "sharded", **COMMON | {"batch_size": 4, "save_iters": 3})
    # With no global_batch_size, it has to come from the checkpoint.
    flags = COMMON | {"resume": paths("sharded").checkpoints / "3", "batch_size": 4, "global_batch_size": None}
    train("on-one", **flags, save=False)
    train_on_ranks(2, "split", **flags, save=False, tp_size=2)
    train_on_ranks(4, "on-four", **flags, save=False)
    for run in ("on-one", "split", "on-four"):
        assert losses(run, "tokens") == losses("one", "tokens")[3:], run
        assert losses(run) == pytest.approx(unbroken[3:], abs=1e-4), run


@pytest.mark.slow
def test_a_resume_on_the_same_layout_is_exact_with_dropout():
    flags = COMMON | {"model": MUP | {"dropout_p": 0.1}, "save_iters": 3}
    unbroken = train_on_ranks(2, "run", **flags)
    assert train_on_ranks(2, "resumed", **flags, resume=paths().checkpoints / "3", save=False) == unbroken[3:]
    assert unbroken != pytest.approx(train_on_one_rank(), abs=1e-3)


@pytest.mark.slow
def test_norms_that_heads_share_are_trained_by_all_of_them():
    qwen = {"model_type": "qwen3", **LLAMA, "vocab_size": 261, "initializer_range": 0.1}
    train("one", qwen, save=False)
    train_on_ranks(2, "split", qwen, tp_size=2, use_checkpoint=1, batch_size=2, grad_accum=2)
    for key in ("loss", "grad_norm"):
        assert losses("split", key) == pytest.approx(losses("one", key), abs=1e-4)


@pytest.mark.parametrize("model_type", ["mixtral", "zamba2"], ids=["converted experts", "blocks that share weights"])
def test_sharded_weights_are_trained_and_exported_as_by_one_process(model_type):
    tiny_model(model_type).save_pretrained("model")
    flags = {"pretrained_model": "model", "global_batch_size": 2, "train_iters": 3, "lr": 1e-3}
    alone = train("one", **flags, batch_size=2)
    assert train_on_ranks(2, "run", **flags, batch_size=1) == pytest.approx(alone, abs=1e-4)
    assert tensors_in(paths().final).keys() == tensors_in("model").keys()
    torch.testing.assert_close(tensors_in(paths().final), tensors_in(paths("one").final), atol=5e-4, rtol=0)


def test_rows_with_2_and_14_targets_give_one_gradient():
    write_lines("uneven.jsonl", [{"input": "a" * 12, "output": "b"}, {"input": "c", "output": "d" * 13}])
    flags = {"data": "uneven.jsonl", "max_length": 16, "packing": False, "train_iters": 1, "save": False}
    train("one-batch", **flags, batch_size=2)
    train("accumulated", **flags, batch_size=1, grad_accum=2)
    train_on_ranks(2, "ranks", **flags, batch_size=1)
    for run in ("accumulated", "ranks"):
        assert losses(run, "grad_norm") == pytest.approx(losses("one-batch", "grad_norm"), rel=1e-5)


def test_a_last_batch_that_leaves_a_rank_idle_is_trained_on():
    data = {"data": write_lines("few.jsonl", pairs(9)), "epochs": 1, "train_iters": None, "packing": False}
    flags = {**data, "global_batch_size": 8, "batch_size": 2, "save": False}
    assert train_on_ranks(2, "ranks", **flags) == pytest.approx(train("one", **flags), abs=1e-4)
    assert len(losses("one")) == 2


@pytest.mark.slow
def test_bf16_stays_close():
    split = train_on_ranks(2, "split", **COMMON | {"batch_size": 4}, precision="bf16", tp_size=2)
    assert split == pytest.approx(train_on_one_rank(), abs=0.05)


def collectives_on_record(args):
    build_trainer(parse_trainer_args(args))
    return len(pickle.loads(torch._C._distributed_c10d._dump_fr_trace()).get("entries", ()))


def test_cpu_ranks_keep_no_record_of_their_collectives():
    """Its entries would keep the memory of every gathered block from being used again."""
    assert call_on_ranks(2, collectives_on_record, entry_args(n_gpus=2)) == [0, 0]
