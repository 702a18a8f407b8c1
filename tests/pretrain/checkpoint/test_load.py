"""Resuming, and the other starting points."""

import os
import shutil

import pytest

from launcher.config.trainer_args import parse_trainer_args
from launcher.errors import InputError
from launcher.pretrain.build import build_trainer
from tests.pretrain.helpers import LLAMA, steps_kept, stop_after
from tests.support.files import FIXTURES, pairs, read_lines, write_lines
from tests.support.training import as_args, losses, paths, small_flags, train, trainer

# Of the run in the fixture, had it gone on unbroken.
FORMAT_1_LOSSES = [5.692572, 5.449905, 5.304503, 5.149392]
DROPOUT = {"dropout_p": 0.1}


def steps_logged(run="run"):
    return [line["step"] for line in read_lines(paths(run).metrics)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "extra", [{}, {"async_save": True, "save_iters": 1, "use_checkpoint": 1}, {"precision": "fp16"}]
)
def test_ten_steps_as_3_3_4_are_the_unbroken_run_bit_for_bit(extra, monkeypatch):
    flags = {"model": DROPOUT, "train_iters": 10, "batch_size": 2, "grad_accum": 2} | extra
    for step in (3, 6):
        stop_after(step, monkeypatch, **flags)
        assert steps_kept()[0] == step
        assert not paths().final.exists()
    assert train(**flags) == train("unbroken", **flags) != train("no-dropout", **flags | {"model": {}})
    assert steps_logged() == list(range(1, 11))


@pytest.mark.parametrize("damage", ["emptied", "cut", "flipped"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(damage, capfd):
    unbroken = train(save_iters=3)
    shard = paths().checkpoints / "6" / "__0_0.distcp"
    content = shard.read_bytes()
    if damage == "emptied":
        shutil.rmtree(shard.parent)
        shard.parent.mkdir()
    else:
        shard.write_bytes(
            content[:-1] if damage == "cut" else content[:900] + bytes([content[900] ^ 1]) + content[901:]
        )
    assert train(save_iters=3) == unbroken
    said = capfd.readouterr().err
    assert "Resuming from step 3" in said
    assert "passed over" in said
    assert steps_logged()[6:] == [4, 5, 6]
    assert (paths().checkpoints / "6.replaced-1").is_dir()


def test_after_a_rollback_the_lower_step_is_the_latest(monkeypatch):
    train(save_iters=1, train_iters=7)
    rollback = {"resume": paths().checkpoints / "1", "save_total_limit": 1, "train_iters": 7, "lr": 1e-3}
    stop_after(2, monkeypatch, **rollback)
    assert steps_kept() == [2, 7, 6, 5, 4, 3, 1]
    # The same command again: the starting point is not applied twice.
    assert trainer(**rollback).state.step == trainer().state.step == 2
    assert trainer(resume=os.path.abspath(paths().checkpoints / "1")).state.step == 2
    assert trainer(resume=paths().checkpoints / "5").state.step == 5


def test_resume_never_is_applied_once():
    train()
    assert trainer(resume="never").state.step == 0
    train(resume="never", train_iters=2)
    assert trainer(resume="never").state.step == 2


def test_resume_ckpt_has_the_wrappers_meaning():
    unbroken = train(save_iters=3)
    source = paths().checkpoints / "3"
    weights_only = trainer("a", resume_ckpt=source, load_grad=True)
    assert (weights_only.state.step, weights_only.state.rows) == (0, 0)
    assert not any(moment.any() for moment in weights_only.optimizer.exp_avg.values())
    with_step = trainer("b", resume_ckpt=source, only_load_model=0)
    assert (with_step.state.step, with_step.state.rows, with_step.state.adam_step) == (3, 0, 0)
    assert train("c", resume_ckpt=source, only_load_model=0, load_grad=True, load_dataloader_ckpt=1) == unbroken[3:]


def test_changed_data_is_refused_but_copied_data_is_not():
    train(train_iters=2)
    assert trainer(data=write_lines("copy.jsonl", pairs(200)[::-1])).state.rows == 8
    write_lines("pairs.jsonl", pairs(201))
    with pytest.raises(InputError, match="--restart_data"):
        trainer()
    state = trainer(restart_data=True).state
    assert (state.step, state.rows) == (2, 0)


def test_new_settings_win_and_are_shown_but_a_new_shape_is_refused(capfd):
    train(train_iters=2, lr_scheduler="constant")
    train(train_iters=4, lr_scheduler="constant", lr=0.003)
    assert losses(key="lr")[2:] == [0.003, 0.003]
    assert "Changed: lr 0.01 -> 0.003" in capfd.readouterr().err
    with pytest.raises(InputError, match="num_attention_heads 4 -> 8"):
        trainer(model={"num_heads": 8, "num_kv_heads": 4, "dim_head": 4})


def test_a_finished_run_trains_no_further_unless_it_grew(capfd):
    train()
    train()
    assert "already finished" in capfd.readouterr().err
    train(train_iters=7)
    assert steps_logged() == list(range(1, 8))


def test_a_change_within_the_model_config_is_shown_at_a_resume(fm):
    llama = LLAMA | {"model_type": "llama"}
    train(model=llama | {"rms_norm_eps": 1e-6})
    changed = llama | {"attention_dropout": 0.1, "use_cache": False, "eos_token_id": 2}
    said = fm(*as_args(small_flags(model=changed, train_iters=7)), "--dry-run").err.splitlines()
    assert [line for line in said if line.startswith("Changed: the model's")] == [
        "Changed: the model's rms_norm_eps 1e-06 -> unset",
        "Changed: the model's attention_dropout unset -> 0.1",
    ]


def test_the_files_of_format_1_still_open(fm):
    shutil.copytree(FIXTURES / "format-1", ".", dirs_exist_ok=True)
    status = fm("status", "old", "--json").json
    assert (status["state"], status["step"], status["checkpoints"][0]["damage"]) == ("finished", 2, None)
    plan = fm("resume", "old", "--train_iters", 4, "--dry-run", "--json").json
    assert "Resuming from step 2" in plan["start"]
    build_trainer(parse_trainer_args(plan["entry_args"])).train()
    assert losses("old") == pytest.approx(FORMAT_1_LOSSES, abs=1e-5)
