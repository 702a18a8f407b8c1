import pytest

from launcher.pretrain.optim.scaler import LossScaler
from launcher.runs.manifest import TrainState
from tests.support.training import losses, train, trainer


def test_an_fp16_overflow_lowers_the_scale_and_loses_no_rows():
    run = trainer("half", precision="fp16")
    run.state.loss_scale = 2.0**24
    run.train()
    assert 1 < run.state.loss_scale < 2**24
    assert losses("half") == pytest.approx(train(), abs=0.01)


def test_the_scale_doubles_after_2000_good_steps_in_a_row():
    scaler = LossScaler(TrainState(loss_scale=8.0, updates_at_scale=1998), "fp16")
    scaler.count_good_step()
    assert scaler.scale == 8
    scaler.count_good_step()
    assert (scaler.scale, scaler.state.updates_at_scale) == (16, 0)
    scaler.count_good_step()
    assert scaler.back_off()
    assert (scaler.scale, scaler.state.updates_at_scale) == (8, 0)


def test_other_precisions_are_never_scaled():
    scaler = LossScaler(TrainState(updates_at_scale=1999), "bf16")
    scaler.count_good_step()
    assert not scaler.back_off()
    assert scaler.scale == 1
