"""A supervised Trainer, in this process, against one that is left alone."""

import os
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

from launcher import callback, progress
from launcher.callback import WHOLE_MARK, supervise
from tests.support.files import write

SIZES = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture(autouse=True)
def under_fmlaunch(empty_folder, monkeypatch):
    monkeypatch.setenv("FMLAUNCH_RUN_ID", "run")
    monkeypatch.setenv("FMLAUNCH_CHECKPOINT_DIR", os.path.abspath("own"))
    monkeypatch.setenv(progress.CONTROL_VARIABLE, os.getcwd())
    # With a beat, the module leaves this process's signals alone.
    monkeypatch.setattr(progress, "_beat", {"pid": 0, "rank": 0, "phase": "", "step": 0})


class StopAt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_begin(self, args, state, control, **_):
        if state.global_step + 1 == self.step:
            write("stop", "")


def trainer(output="own", stop_at=None):
    """As in a new process."""
    Path("stop").unlink(missing_ok=True)
    callback._outputs_in_use.clear()
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **SIZES))
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(16, (10, 4))]
    options = {"max_steps": 8, "save_steps": 2, "per_device_train_batch_size": 2, "lr_scheduler_type": "constant"}
    return Trainer(
        model, TrainingArguments(output, use_cpu=True, **options), train_dataset=rows, callbacks=[StopAt(stop_at)]
    )


def weights_after(one):
    one.train()
    return torch.cat([parameter.detach().flatten() for parameter in one.model.parameters()])


def test_through_a_stop_a_broken_save_and_a_restart_after_the_end_it_has_the_unbroken_weights():
    unbroken = weights_after(trainer("unbroken"))
    with pytest.raises(SystemExit) as stop:
        supervise(trainer(stop_at=5)).train()
    assert (stop.value.code, sorted(os.listdir("own"))[-1]) == (0, "checkpoint-5")
    for name in (WHOLE_MARK, "trainer_state.json", "optimizer.pt"):
        os.unlink(f"own/checkpoint-5/{name}")
    os.unlink(f"own/checkpoint-4/{WHOLE_MARK}")
    before = Path("own/checkpoint-4/optimizer.pt").stat().st_mtime_ns
    assert torch.equal(weights_after(supervise(trainer(stop_at=8))), unbroken)
    assert Path("own/checkpoint-4/optimizer.pt").stat().st_mtime_ns == before
    assert torch.equal(weights_after(supervise(trainer())), unbroken)


def test_a_run_does_not_go_on_from_the_checkpoints_of_another(monkeypatch):
    supervise(trainer("shared")).train()
    supervise(trainer("shared")).train()
    monkeypatch.setenv("FMLAUNCH_RUN_ID", "another")
    with pytest.raises(RuntimeError, match="belongs to another run"):
        supervise(trainer("shared")).train()


def test_a_second_training_of_one_script_does_not_go_on_from_the_first():
    first, second = supervise(trainer()), supervise(trainer())
    first.train()
    with pytest.raises(RuntimeError, match="already trained into own"):
        second.train()
