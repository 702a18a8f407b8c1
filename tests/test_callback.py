"""A supervised Trainer, in this process, against one that is left alone."""

import contextlib
import os
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

from launcher import callback, progress
from launcher.callback import ProgressCallback, supervise
from launcher.runs.output_dir import WHOLE_MARK
from tests.support.files import write

SIZES = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
HANGS_ONCE = f"""
import os, time
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments
from launcher.callback import supervise

class Hangs(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        with open("steps", "a") as file:
            print(state.global_step, file=file)
        if len(open("steps").readlines()) == 4:
            time.sleep(100)

model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **{SIZES}))
args = TrainingArguments(os.environ["FMLAUNCH_CHECKPOINT_DIR"], use_cpu=True, max_steps=6, save_steps=2)
rows = [dict(input_ids=[1, 2], labels=[1, 2])] * 80
supervise(Trainer(model, args, train_dataset=rows, callbacks=[Hangs()])).train()
"""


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


def test_the_callback_alone_gives_each_silence_its_allowance_and_saves_on_a_stop(monkeypatch):
    reports = []
    monkeypatch.setattr(progress, "report", lambda step=None, phase="training", **_: reports.append((step, phase)))
    one = trainer(stop_at=3)
    one.add_callback(ProgressCallback())
    one.train()
    assert reports[:4] == [(0, "compiling"), (1, "training"), (2, "saving"), (3, "saving")]
    assert (reports[-1], steps_in("own")) == ((3, "finishing"), [2, 3])


@pytest.mark.slow
def test_a_trainer_that_hangs_is_restarted_from_its_checkpoint(fm, quick_starts):
    write("trainer_script.py", HANGS_ONCE)
    flags = ["--pass_settings=0", "--model_unique=run", "--hang_timeout=3", "--max_restarts=1"]
    outcome = fm("--entry=trainer_script.py", *flags)
    assert outcome.status == 0, outcome.err
    assert fm("status", "run", "--json").json["attempts"][0]["diagnosis"]["kind"] == "hang"
    assert Path("steps").read_text().split() == [*"0123", *"2345"]


class FirstStep(TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        self.step = state.global_step


@pytest.fixture
def launched(dry, monkeypatch):
    """Trains with the variable that these flags give a script, and returns the step from which it went on."""

    def train(*flags, stop_at=None, given=None):
        plan = dry("--entry", write("train.py", ""), "--pass_settings=0", *flags)
        monkeypatch.setenv("FMLAUNCH_RESUME", plan["env"].get("FMLAUNCH_RESUME", ""))
        one, first = supervise(trainer(stop_at=stop_at)), FirstStep()
        one.callback_handler.callbacks.insert(0, first)
        with pytest.raises(SystemExit) if stop_at else contextlib.nullcontext():
            one.train(given)
        return first.step

    return train


def steps_in(pattern):
    return sorted(int(folder.name.partition("-")[2]) for folder in Path().glob(f"{pattern}/checkpoint-*"))


def test_resume_never_starts_anew_once_and_keeps_the_earlier_checkpoints(launched, capfd):
    launched(stop_at=7)
    # Many scripts pass the latest checkpoint of their output_dir themselves.
    assert launched("--resume=never", stop_at=3, given="own/checkpoint-7") == 0
    assert (steps_in("own"), steps_in("own/earlier-*")) == ([2, 3], [2, 4, 6, 7])
    assert launched("--resume=never", stop_at=5) == 3
    assert "resume was applied once" in capfd.readouterr().err
    assert launched() == 5


def test_resume_takes_a_checkpoint_of_the_run_or_of_another_once(launched):
    trainer("another").train()
    launched(stop_at=7)
    assert launched("--resume=own/checkpoint-4", stop_at=5) == 4
    assert (steps_in("own"), steps_in("own/earlier-*")) == ([2, 4, 5], [6, 7])
    assert launched("--resume=./own/checkpoint-4/", stop_at=6) == 5
    assert launched("--resume=another/checkpoint-2", stop_at=3, given="another/checkpoint-6") == 2
    assert launched("--resume=another/checkpoint-2") == 3


@pytest.mark.parametrize("path", ["absent", "own", "own/checkpoint-2", "own/second/checkpoint-4"])
def test_resume_refuses_what_is_no_whole_checkpoint_of_this_training_and_moves_nothing(launched, path):
    launched(stop_at=4)
    shutil.copytree("own/checkpoint-4", "own/second/checkpoint-4")
    for name in (WHOLE_MARK, "rng_state.pth"):
        os.unlink(f"own/checkpoint-2/{name}")
    with pytest.raises(RuntimeError, match=f"resume {path} "):
        launched(f"--resume={path}")
    assert launched() == 4


def test_one_checkpoint_is_not_taken_for_two_trainings(launched):
    trainer("another").train()
    launched("--resume=another/checkpoint-6")
    second = trainer("own/second")
    callback._outputs_in_use.add(Path("own").resolve())
    with pytest.raises(RuntimeError, match="trains more than once"):
        supervise(second).train()


def test_the_launch_says_how_resume_reaches_a_script(dry):
    (warning,) = dry("--entry", write("train.py", ""), "--pass_settings=0", "--resume=never")["warnings"]
    assert "only as FMLAUNCH_RESUME" in warning
