"""The routers' auxiliary loss, against the Switch Transformer's formula worked out from each router's input."""

import json

import pytest
import torch
from torch.distributed.tensor import DTensor
from transformers import AutoConfig

from launcher.config.trainer_args import parse_trainer_args
from launcher.pretrain.build import build_trainer
from launcher.pretrain.model.routing import COEFFICIENT_KEYS, Routing, are_router_logits, aux_loss_coefficient
from tests.pretrain.helpers import export, plain_loss, stop_after
from tests.pretrain.model.comparison import assert_same_tensors, first_step, gradients, plain_model, tensors_in
from tests.pretrain.ranks import on_ranks, output_of, train_on_ranks
from tests.support.tiny_models import tiny_model
from tests.support.training import losses, paths, train, trainer

EXPERTS, TOP_K, COEFFICIENT = 3, 2, 0.5
BASE = {"pretrained_model": "base", "clip_grad": 0.1}


def save_mixture(coefficient=COEFFICIENT):
    sizes = {"num_local_experts": EXPERTS, "num_hidden_layers": 2}
    tiny_model("mixtral", **sizes, router_aux_loss_coef=coefficient).save_pretrained("base")


def routed_by_hand(model, batch):
    """The mean over tokens of their row's loss; and each layer's count of tokens for each expert."""
    gates = [layer.mlp.gate for layer in model.model.layers]
    inputs = {gate: [] for gate in gates}
    hooks = [gate.register_forward_pre_hook(lambda gate, args: inputs[gate].append(args[0])) for gate in gates]
    for document in torch.from_numpy(batch.inputs).split(list(batch.document_lengths)):
        model(document[None], use_cache=False)
    for hook in hooks:
        hook.remove()
    total, counts = 0, torch.zeros(len(gates), EXPERTS)
    for layer, gate in enumerate(gates):
        for row in torch.cat(inputs[gate]).split(list(batch.row_lengths)):
            probabilities = (row @ gate.weight.T).softmax(-1)
            chosen = probabilities.argsort(descending=True)[:, :TOP_K]
            for expert in range(EXPERTS):
                fraction = (chosen == expert).sum() / len(row)
                total += len(row) * EXPERTS * fraction * probabilities[:, expert].mean() / len(gates)
                counts[layer, expert] += (chosen == expert).sum()
    return total / len(batch.inputs), counts


@pytest.mark.parametrize(
    "flags",
    [
        {"batch_size": 4},
        {"batch_size": 1, "global_batch_size": 4, "use_checkpoint": 1},
        {"batch_size": 4, "packing": False},
    ],
    ids=str,
)
def test_the_loss_the_load_and_the_gradient_are_the_formulas(flags):
    save_mixture()
    run = trainer(**BASE | flags | {"clip_grad": 0}, train_iters=1, save=False)
    run.train()
    plain, batch = plain_model("base"), run.dataloader.mixture.batch(0, 4)
    aux_loss, counts = routed_by_hand(plain, batch)
    cross_entropy = plain_loss(plain, batch)
    (cross_entropy + COEFFICIENT * aux_loss).backward()
    assert len(set(batch.row_lengths)) > 1
    assert losses() == pytest.approx([cross_entropy.item()], abs=1e-4)
    assert losses(key="aux_loss") == pytest.approx([aux_loss.item()], abs=1e-5)
    assert losses(key="expert_load") == pytest.approx([(counts.max() / counts.mean()).item()])
    torch.testing.assert_close(gradients(run.model.hf_model), gradients(plain), atol=2e-5, rtol=2e-3)


def test_it_evens_the_loads_and_a_resume_is_exact(monkeypatch, capfd):
    flags = BASE | {"train_iters": 12}
    save_mixture(0.0)
    train("without", **flags, save=False)
    assert "no loss is added to keep the experts' loads even" in capfd.readouterr().err
    save_mixture()
    unbroken = train("unbroken", **flags)
    assert losses("unbroken", "aux_loss")[-1] < losses("without", "aux_loss")[-1]
    stop_after(3, monkeypatch, **flags)
    assert train(**flags) == unbroken


def test_a_dense_models_metrics_have_no_such_fields():
    train(train_iters=1, save=False)
    assert not json.loads(paths().metrics.read_text()).keys() & {"aux_loss", "expert_load"}


def test_mfu_counts_only_the_experts_that_a_token_meets():
    save_mixture()
    counted = trainer(**BASE, save=False).metrics._mfu_meter.matrix_parameters
    attention, router, one_expert, head = 2 * 32 * 32 + 2 * 32 * 16, EXPERTS * 32, 3 * 32 * 48, 300 * 32
    assert counted == 2 * (attention + router + TOP_K * one_expert) + head


def test_probabilities_are_not_taken_for_logits():
    logits, routing = torch.randn(8, EXPERTS), Routing(EXPERTS, TOP_K, 1.0)
    assert are_router_logits([logits], 8, routing)
    assert not any(are_router_logits(one, 8, routing) for one in ([logits.softmax(1)], [logits[:, :2]], (), None))


def train_and_show_shards(args):
    run = build_trainer(parse_trainer_args(args))
    stacks = [one for one in run.model.hf_model.parameters() if isinstance(one, DTensor) and one.ndim == 3]
    print("shares", {one.to_local().numel() / one.numel() for one in stacks}, flush=True)
    run.train()


@pytest.mark.slow
@on_ranks
@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (2, {"batch_size": 2, "use_checkpoint": 1}),
        (4, {"batch_size": 1, "async_save": True, "save_iters": 3}),
        (2, {"batch_size": 4, "optimizer": "muon"}),
        (2, {"batch_size": 4, "lora_r": 2}),
        (2, {"batch_size": 4, "cp_size": 2}),
    ],
    ids=str,
)
def test_ranks_hold_equal_shares_of_the_experts_and_train_as_one_does(ranks, flags):
    save_mixture()
    shared = BASE | {"global_batch_size": 8, "train_iters": 4, "lr": 1e-3}
    alone = {"batch_size": 8, "cp_size": 1}
    train("one", **shared | flags | alone)
    train_on_ranks(ranks, "run", worker=train_and_show_shards, **shared | flags)
    assert all(f"shares {{{1 / ranks}}}" in output_of(rank) for rank in range(ranks))
    for key in ("loss", "aux_loss", "expert_load", "grad_norm"):
        assert losses("run", key) == pytest.approx(losses("one", key), rel=1e-3)
    torch.testing.assert_close(tensors_in(paths().final), tensors_in(paths("one").final), atol=1e-3, rtol=0)
    assert_same_tensors(paths().final, export())
    # Each goes on in the other's layout.
    longer = shared | flags | {"train_iters": 6}
    assert train(**longer | alone) == pytest.approx(train_on_ranks(ranks, "one", **longer), rel=1e-3)


@pytest.mark.slow
def test_compiled_blocks_give_the_same_losses():
    save_mixture()
    flags = BASE | {"train_iters": 3, "save": False}
    run = trainer(**flags, compile=1, use_checkpoint=1)
    assert run.speed.choices.compile
    run.train()
    train("plain", **flags)
    for key in ("loss", "aux_loss", "grad_norm"):
        assert losses("run", key) == pytest.approx(losses("plain", key), rel=1e-3)


WITH_COEFFICIENT = """dbrx deepseek_v4 ernie4_5_moe flex_olmo flint gpt_oss granitemoe granitemoe_swa
    granitemoehybrid granitemoeshared jamba jetmoe laguna lara_mini llama4 llama4_text mellum minimax minimax_m2
    minimax_m3_vl_text mixtral olmoe phimoe qwen2_moe qwen3_5_moe qwen3_5_moe_text qwen3_moe qwen3_next qwen4_exp
    qwen4_exp_text qwen4_moe qwen4_moe_text"""


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name == "qwen3_moe" else pytest.mark.models) for name in WITH_COEFFICIENT.split()],
)
def test_each_familys_coefficient_changes_the_gradient_and_not_the_loss(name):
    model = tiny_model(name)
    config = model.config.get_text_config()
    holder = getattr(config, "ffn_config", config)
    for run, coefficient in (("without", 0.0), ("with", 10.0)):
        setattr(holder, next(key for key in COEFFICIENT_KEYS if hasattr(holder, key)), coefficient)
        model.save_pretrained("model")
        first_step("model", run, save=False)
    assert losses("with") == losses("without")
    assert losses("with", "grad_norm") != pytest.approx(losses("without", "grad_norm"), rel=1e-4)


def test_a_coefficient_that_cannot_be_applied_gets_a_warning(monkeypatch, capfd):
    save_mixture()
    monkeypatch.setattr("launcher.pretrain.model.probe.are_router_logits", lambda *_: False)
    train(**BASE, train_iters=1, save=False)
    assert ("auxiliary loss is not applied" in capfd.readouterr().err, losses(key="aux_loss")) == (True, [None])


@pytest.mark.parametrize(
    ("model_type", "changes", "coefficient"),
    [("switch_transformers", {}, 0.001), ("doge", {}, 0), ("granitemoehybrid", {"num_local_experts": 0}, 0)],
)
def test_only_a_model_with_experts_has_a_coefficient_to_warn_of(model_type, changes, coefficient):
    config = AutoConfig.for_model(model_type, **changes)
    assert (Routing.of(config), aux_loss_coefficient(config)) == (None, coefficient)
