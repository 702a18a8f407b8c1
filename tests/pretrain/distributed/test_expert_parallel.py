"""Experts that are split among ranks, against one process that has them all."""

import json
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from launcher.config.trainer_args import parse_trainer_args
from launcher.pretrain.build import build_trainer
from launcher.pretrain.optim import muon
from tests.pretrain.helpers import LLAMA, export
from tests.pretrain.model.comparison import assert_same_tensors, gradients, tensors_in
from tests.pretrain.ranks import call_on_ranks, on_ranks, train_on_ranks
from tests.support.tiny_models import tiny_model
from tests.support.training import entry_args, losses, paths, train

pytestmark = on_ranks

SHARED = {"pretrained_model": "base", "global_batch_size": 8, "train_iters": 4, "lr": 1e-3, "clip_grad": 0.1}
LAYOUTS = [
    (2, {"ep_size": 2, "batch_size": 2, "use_checkpoint": 1}),
    (4, {"ep_size": 4, "batch_size": 2, "async_save": True, "save_iters": 3}),
    (4, {"ep_size": 2, "batch_size": 1}),
    (4, {"ep_size": 2, "replicas": 2, "batch_size": 1}),
    (4, {"ep_size": 4, "tp_size": 2, "batch_size": 4, "use_checkpoint": 1}),
    (4, {"ep_size": 2, "tp_size": 2, "cp_size": 2, "batch_size": 8}),
    (2, {"tp_size": 2, "batch_size": 4}),
    (2, {"ep_size": 2, "batch_size": 4, "optimizer": "muon"}),
    (4, {"ep_size": 2, "cp_size": 2, "batch_size": 4, "optimizer": "muon"}),
    (4, {"ep_size": 2, "tp_size": 2, "cp_size": 2, "batch_size": 4, "lora_r": 2}),
]
OF_THE_LAYOUT = ("ep_size", "tp_size", "cp_size", "replicas")


def save_mixture():
    tiny_model("qwen3_moe", num_hidden_layers=2, num_experts=4, router_aux_loss_coef=0.5).save_pretrained("base")


def on_one_rank(flags):
    return {key: value for key, value in flags.items() if key not in OF_THE_LAYOUT} | {"batch_size": 8}


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "flags"), LAYOUTS, ids=str)
def test_every_layout_trains_as_one_rank_does_and_each_goes_on_in_the_other(ranks, flags):
    save_mixture()
    train("one", **SHARED | on_one_rank(flags))
    train_on_ranks(ranks, "run", **SHARED | flags)
    assert min(losses("one", "grad_norm")) > SHARED["clip_grad"]
    for key in ("loss", "aux_loss", "expert_load", "grad_norm", "tokens"):
        assert losses("run", key) == pytest.approx(losses("one", key), rel=1e-3), key
    torch.testing.assert_close(tensors_in(paths().final), tensors_in(paths("one").final), atol=1e-3, rtol=0)
    assert_same_tensors(paths().final, export())
    longer = SHARED | {"train_iters": 6}
    on_ranks = train_on_ranks(ranks, "one", **longer | flags)
    assert train(**longer | on_one_rank(flags)) == pytest.approx(on_ranks, rel=1e-3)


def train_with_muon_in_fp32(args):
    with patch.object(muon, "UPDATE_DTYPE", torch.float32):
        build_trainer(parse_trainer_args(args)).train()


@pytest.mark.slow
def test_only_muons_bf16_keeps_a_layout_from_one_ranks_very_losses():
    save_mixture()
    flags = SHARED | {"optimizer": "muon", "lr": 1e-2, "train_iters": 8, "save": False}
    train_with_muon_in_fp32(entry_args("one", **flags, batch_size=8))
    layout = {"ep_size": 2, "tp_size": 2, "batch_size": 4}
    split = train_on_ranks(4, "run", worker=train_with_muon_in_fp32, **flags, **layout)
    assert split == pytest.approx(losses("one"), abs=2e-6)


@pytest.mark.slow
def test_experts_of_a_width_that_grouped_products_cannot_take_train_all_the_same_and_without_a_warning(fm):
    tiny_model("qwen3_moe", num_hidden_layers=1, num_experts=4, moe_intermediate_size=10).save_pretrained("base")
    alone = train("one", **SHARED, batch_size=8)
    assert train_on_ranks(2, "run", **SHARED, batch_size=8, ep_size=2, tp_size=2) == pytest.approx(alone, rel=1e-4)
    assert "view tensor" not in Path("rank-0.log").read_text()
    assert fm("generate", paths("one").final, "--prompt=a", "--max_new_tokens=1").status == 0


def first_gradients(args, only_experts):
    run = build_trainer(parse_trainer_args(args))

    def choose(_gate, _args, output):
        logits, weights, chosen = output
        return logits, weights, torch.tensor(only_experts).expand_as(chosen)

    for layer in run.model.hf_model.model.layers if only_experts else ():
        layer.mlp.gate.register_forward_hook(choose)
    run.train()
    return {name: grad.numpy() for name, grad in gradients(run.model.hf_model).items()}


@pytest.mark.parametrize(
    ("ranks", "flags", "only_experts"),
    [
        (2, {"ep_size": 2}, [0, 1]),
        pytest.param(4, {"ep_size": 2}, [0, 3], marks=pytest.mark.slow),
        pytest.param(4, {"ep_size": 4, "tp_size": 2}, None, marks=pytest.mark.slow),
    ],
    ids=["a rank with no token", "an expert with no token", "with split layers"],
)
def test_every_gradient_is_one_ranks(ranks, flags, only_experts):
    """Adam would hide a constant factor."""
    save_mixture()
    usual = SHARED | {"train_iters": 1, "clip_grad": 0, "save": False, "batch_size": 2}
    alone = first_gradients(entry_args("one", **usual), only_experts)
    split = call_on_ranks(ranks, first_gradients, entry_args(**usual | flags, n_gpus=ranks), only_experts)[0]
    torch.testing.assert_close(split, alone, atol=2e-5, rtol=2e-3)
    is_trained = [bool(one.any()) for one in split["model.layers.0.mlp.experts.down_proj"]]
    assert is_trained == [number in (only_experts or range(4)) for number in range(4)]


@pytest.mark.slow
def test_a_resume_is_exact_and_16_bits_stay_close():
    save_mixture()
    flags = SHARED | {"ep_size": 2, "batch_size": 2, "save_iters": 2, "precision": "bf16"}
    unbroken = train_on_ranks(2, "run", **flags)
    assert train_on_ranks(2, "resumed", **flags, resume=paths().checkpoints / "2", save=False) == unbroken[2:]
    assert unbroken == pytest.approx(train("one", **SHARED, batch_size=8, save=False), abs=0.05)
    assert losses("run", "aux_loss") == pytest.approx(losses("one", "aux_loss"), abs=0.05)


OWN_CODE = """
import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM


class Config(LlamaConfig):
    model_type = "modules"


class Mixture(nn.Module):
    chosen = 0

    def __init__(self, width):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(3))

    def forward(self, hidden):
        return self.experts[self.chosen](hidden)


class Model(LlamaForCausalLM):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp = Mixture(config.hidden_size)
"""


def train_with_an_expert_for_each_micro_batch(args):
    run = build_trainer(parse_trainer_args(args))
    dims, rank = run.model.context.dims, run.model.context.rank
    calls = iter(range(100))

    def choose(*_):
        chosen = rank if dims.world_size > 1 else next(calls) % 2
        for layer in run.model.hf_model.model.layers:
            layer.mlp.chosen = chosen

    run.model.root.register_forward_pre_hook(choose)
    run.train()


@pytest.mark.slow
def test_ranks_may_use_different_experts_where_each_is_a_module():
    Path("model").mkdir()
    Path("model/code.py").write_text(OWN_CODE)
    auto_map = {"AutoConfig": "code.Config", "AutoModelForCausalLM": "code.Model"}
    Path("model/config.json").write_text(json.dumps(LLAMA | {"model_type": "modules", "auto_map": auto_map}))
    flags = {"model_config": "model", "trust_remote_code": True, "batch_size": 2, "global_batch_size": 4, "save": False}
    train_with_an_expert_for_each_micro_batch(entry_args("one", **flags))
    train_on_ranks(2, "run", worker=train_with_an_expert_for_each_micro_batch, **flags)
    for key in ("loss", "grad_norm"):
        assert losses("run", key) == pytest.approx(losses("one", key), rel=1e-4)
