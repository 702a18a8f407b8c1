import copy

import pytest
import torch
from transformers import AutoModelForCausalLM

from launcher.errors import InputError
from launcher.pretrain.optim.muon import orthogonalised
from tests.pretrain.helpers import LLAMA, SMALL, spoil, stop_after
from tests.pretrain.ranks import on_ranks, train_on_ranks
from tests.support.files import write
from tests.support.training import losses, paths, train, trainer

MUON = {"optimizer": "muon"}


@pytest.mark.parametrize("width", [32, 96])
def test_the_update_is_that_of_torchs_muon_and_adamw_after_clipping(width):
    run = trainer(**MUON, model={"dim_model": width}, weight_decay=0.5)
    ours = dict(run.model.hf_model.named_parameters())
    theirs = copy.deepcopy(ours)
    matrices = [one for name, one in theirs.items() if name.endswith("_proj.weight")]
    others = [one for name, one in theirs.items() if not name.endswith("_proj.weight")]
    optimizers = [
        torch.optim.Muon(matrices, lr=0.01, weight_decay=0.5, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, lr=0.01, weight_decay=0.5, betas=(0.9, 0.95)),
    ]
    torch.manual_seed(0)
    for divisor in (1.0, 8.0, 2.0):
        for name, parameter in ours.items():
            parameter.grad = torch.randn_like(parameter)
            theirs[name].grad = parameter.grad / divisor
        run.optimizer.step(0.01, torch.tensor(divisor), torch.tensor(False))
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=0)


@pytest.mark.slow
def test_accumulation_changes_nothing_and_adamw_is_another_curve():
    whole = train(**MUON)
    assert train("accumulated", **MUON, batch_size=1, grad_accum=4) == pytest.approx(whole, abs=2e-3)
    assert train("adamw") != pytest.approx(whole, abs=0.02)
    assert train("bf16", **MUON, precision="bf16") == pytest.approx(whole, abs=0.03)


@pytest.mark.slow
@on_ranks
@pytest.mark.parametrize(("ranks", "flags"), [(2, {}), (4, {"tp_size": 2}), (4, {"replicas": 2})], ids=str)
def test_any_layout_gives_one_ranks_weights(ranks, flags):
    # No layout divides these rows evenly.
    common = MUON | {"model": {"dim_model": 33, "dim_ff": 50}, "global_batch_size": 8, "batch_size": 2, "save_iters": 3}
    alone = train("alone", **common)
    assert train_on_ranks(ranks, "run", **common, **flags) == pytest.approx(alone, abs=2e-3)
    one, other = (AutoModelForCausalLM.from_pretrained(paths(name).final).state_dict() for name in ("run", "alone"))
    torch.testing.assert_close(one, other, atol=2e-3, rtol=0)
    assert train("resumed", **common, resume=paths().checkpoints / "3") == pytest.approx(alone[3:], abs=2e-3)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_resume_is_exact_and_refuses_another_optimizer(precision, monkeypatch):
    stop_after(3, monkeypatch, **MUON, precision=precision)
    with pytest.raises(InputError, match="has the state of muon"):
        trainer(precision=precision)
    assert train(**MUON, precision=precision) == train("unbroken", **MUON, precision=precision)


def test_a_skipped_step_leaves_no_trace():
    run = trainer(**MUON)
    spoil(run, {3}, lambda out: out * torch.nan)
    run.train()
    assert losses(key="skipped")[-1] == 1
    assert all(tensor.isfinite().all() for tensor in run.optimizer.state_dict().values())
    assert losses()[-1] < losses()[0]


@pytest.mark.parametrize(
    ("model", "count"),
    [(SMALL | {"model_type": "gpt2"}, 4), (LLAMA | {"model_type": "mixtral"}, 6)],
    ids=["gpt2", "mixtral"],
)
def test_other_families_give_it_their_matrices(model, count):
    run = trainer(**MUON, model=model)
    assert len(run.optimizer.matrices) == 2 * count
    run.train()
    assert losses()[-1] < losses()[0]


def test_each_of_a_stack_of_matrices_is_made_nearly_orthogonal():
    torch.manual_seed(0)
    stack = torch.randn(3, 40, 16) * torch.tensor([1e-3, 1, 1e3])[:, None, None]
    values = torch.linalg.svdvals(orthogonalised(stack.bfloat16()).float())
    assert 0.6 < values.min() < values.max() < 1.25


def test_an_old_configs_own_optimizer_is_only_a_warning(dry):
    plan = dry(
        "--config",
        write("old.json", {"pretrain": {"optimizer": "adam"}}),
        "--model_config=tiny",
        "--dataset_config=tiny",
    )
    assert "--optimizer" not in plan["entry_args"]
    assert any("optimizer" in warning for warning in plan["warnings"])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_it_trains_a_lora_that_leaves_adamw_nothing(monkeypatch):
    flags = MUON | {"lora_r": 4}
    run = trainer("unbroken", **flags)
    assert run.optimizer.matrices.keys() == run.optimizer.parameters.keys()
    run.train()
    assert losses("unbroken")[2:] != pytest.approx(train("frozen", **flags, lr=1e-9, save=False)[2:], abs=1e-3)
    stop_after(3, monkeypatch, **flags)
    assert train(**flags) == losses("unbroken")
