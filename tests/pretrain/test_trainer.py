import copy
import math

import pytest
import torch

from launcher.errors import LaunchError
from tests.pretrain.helpers import (
    plain_loss,
    spoil,
    stop_after,
)
from tests.support.files import pairs, write, write_lines
from tests.support.training import losses, paths, train, trainer


@pytest.mark.parametrize("decay_norms", [True, False])
def test_steps_equal_a_plain_torch_loop(decay_norms):
    run = trainer(decay_norms=decay_norms, weight_decay=2, clip_grad=0.5, adam_beta2=0.99, batch_size=2, grad_accum=2)
    model = copy.deepcopy(run.model.hf_model)
    groups = [{"params": [p], "weight_decay": 2 if decay_norms or p.ndim > 1 else 0} for p in model.parameters()]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99))
    expected_losses, expected_norms = [], []
    run.train()
    for step, rate in enumerate(losses(key="lr")):
        loss = plain_loss(model, run.dataloader.mixture.batch(4 * step, 4))
        optimizer.zero_grad()
        loss.backward()
        expected_losses.append(loss.item())
        expected_norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
    assert losses(key="lr")[:3] == [0, 0.005, 0.01]
    assert losses() == pytest.approx(expected_losses, abs=1e-5)
    assert losses(key="grad_norm") == pytest.approx(expected_norms, rel=1e-4)


@pytest.mark.parametrize(
    ("flags", "tolerance"),
    [
        ({"use_checkpoint": 1, "dataloader_num_workers": 0}, 0),
        ({"precision": "bf16"}, 0.05),
        ({"precision": "fp16"}, 0.01),
    ],
)
def test_speed_settings_keep_the_losses(flags, tolerance):
    assert train("other", **flags) == pytest.approx(train(), abs=tolerance)


def run_out_of_memory(_):
    raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize(
    ("effect", "precision"),
    [(lambda out: out * torch.nan, "fp32"), (run_out_of_memory, "fp32"), (run_out_of_memory, "bf16")],
)
def test_a_bad_step_is_skipped_and_counted(effect, precision):
    run = trainer(precision=precision, loss_chunk=256)  # So `auto` has no memory to give up.
    spoil(run, {3}, effect)
    run.train()
    assert losses(key="skipped") == [0, 0, 1, 1, 1, 1]
    assert losses()[-1] < losses()[0]
    assert run.state.rows == 7 * 4
    assert {step.item() for step in run.optimizer.steps.values()} == {6}


def test_bad_steps_in_a_row_end_the_run_with_a_reason():
    run = trainer(max_skipped_updates=3)
    spoil(run, range(2, 100), lambda out: out * torch.inf)
    with pytest.raises(LaunchError, match="3 steps in a row had a non-finite"):
        run.train()
    run = trainer("strict", ignore_cuda_oom=0, loss_chunk=256)
    spoil(run, {1}, run_out_of_memory)
    with pytest.raises(torch.OutOfMemoryError):
        run.train()


def test_epochs_see_every_token_that_often_and_end_with_a_short_batch():
    run = trainer(epochs=2, train_iters=None, batch_size=7, grad_accum=3, lr_scheduler="linear")
    source = run.dataloader.mixture.streams[0].rows
    run.train()
    assert 2 * source.rows % 21
    assert losses(key="tokens")[-1] == 2 * source.tokens
    assert len(losses()) == math.ceil(2 * source.rows / 21)
    assert losses(key="lr")[-1] == pytest.approx(1e-2 / (len(losses()) - 2))


def test_a_finite_mixture_ends_with_a_save(capfd):
    write("mix.json", [{"path": str(write_lines("few.jsonl", pairs(20))), "allow_repeat": False}])
    steps = len(train(dataset_config="mix.json", train_iters=1000))
    assert "The data ran out" in capfd.readouterr().err
    assert steps < 10
    assert (paths().checkpoints / str(steps)).is_dir()
    assert paths().final.is_dir()


def test_without_stop_when_end_training_goes_on(monkeypatch):
    stop_after(9, monkeypatch, stop_when_end=0)
    assert len(losses()) == 9


def test_settings_that_can_have_no_effect_are_pointed_out(capfd):
    train(warmup_iters=100, eval_iters=2, save=False, train_iters=None, epochs=0.5)
    said = capfd.readouterr().err
    assert said.count("steps are warm-up") == 1
    assert said.count("warning: eval_iters has no effect") == 1
