import math
import re
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from pydantic import BaseModel

from launcher.config.job import TrainJob
from launcher.config.settings import JOB_SPECS
from launcher.config.trainer_args import parse_trainer_args
from launcher.config.training import JOB_GROUPS, DataSettings
from launcher.pretrain.build import build_trainer
from launcher.sizing.policy import resolve_offload
from tests.pretrain.helpers import spoil
from tests.support.files import pairs, read_lines, write, write_lines
from tests.support.training import entry_args, losses, paths, train, trainer


def test_only_run_dataloader_reports_and_does_not_train(capfd):
    assert trainer(only_run_dataloader=1) is None
    assert re.search(r"pairs +200 ", capfd.readouterr().out)
    assert not paths().metrics.exists()


def test_lr_auto_follows_the_rule_and_is_kept_when_the_run_grows():
    # Each row is one record, with five targets: the answer's four bytes and the end token.
    write_lines("even.jsonl", [{"input": f"{n:03}", "output": "abcd"} for n in range(50)])
    expected = 3e-4 * math.sqrt(4 * 5 / 4_000_000)
    train(lr="auto", data="even.jsonl", packing=False)
    assert max(losses(key="lr")) == read_lines(paths().trainer_events)[0]["lr"] == pytest.approx(expected)

    train("uneven", lr="auto")
    longer = trainer("uneven", lr="auto", train_iters=9)
    assert longer.lr_schedule.peak_lr == max(losses("uneven", "lr"))
    assert longer.lr_schedule.peak_lr != trainer("anew", lr="auto", train_iters=9).lr_schedule.peak_lr


def test_lr_auto_is_what_the_lr_command_advises(fm):
    flags = ["--config=tiny", "--data=pairs.jsonl", "--max_length=64", "--batch_size=4", "--train_iters=6"]
    assert trainer(lr="auto").lr_schedule.peak_lr == fm("lr", "--json", *flags).json["lr"]


@pytest.fixture
def with_a_gpus_memory(monkeypatch):
    """On a CPU the setting `offload` is not even looked at."""
    monkeypatch.setattr(
        "launcher.pretrain.build.resolve_offload",
        lambda parallel, state, dims, _: resolve_offload(parallel, state, dims, gpu_bytes=2**30),
    )


def test_offload_keeps_the_losses(with_a_gpus_memory, capfd):
    assert train("offloaded", offload=True, grad_accum=2) == pytest.approx(train(grad_accum=2), abs=1e-5)
    assert capfd.readouterr().err.count("fp32, offloaded") == 1


def record_reads(monkeypatch):
    """The keys of the settings that are read from now on. Listing them all, as for a checkpoint, does not count."""
    keys = set()

    def record(owner, names):
        def recording(self, name):
            callers = (sys._getframe(1).f_code.co_name, sys._getframe(2).f_code.co_name)
            if name in names and "to_values" not in callers:
                keys.add(names[name])
            return object.__getattribute__(self, name)

        monkeypatch.setattr(owner, "__getattribute__", recording)

    for group in JOB_GROUPS:
        record(group, dict(zip(group.model_fields, group().to_values(), strict=True)))
    record(TrainJob, {"seed": "seed"})

    def dump_some(self, include):
        keys.update(include)
        return BaseModel.model_dump(self, include=include)

    monkeypatch.setattr(DataSettings, "model_dump", dump_some)
    return keys


def test_training_reads_every_setting_but_the_inert_ones(with_a_gpus_memory, monkeypatch):
    def read_by(name, **flags):
        job = parse_trainer_args(entry_args(name, **flags))
        with monkeypatch.context() as patch:
            keys = record_reads(patch)
            run = build_trainer(job)
            spoil(run, {1}, lambda hidden: hidden * torch.nan)
            run.train()
        return keys

    # Between them, three runs take every branch that hides a setting.
    read = read_by(
        "first", train_iters=3, lr_scheduler="warmupstableexp", drop_iters=1, eval_share=0.1, inspect_iters=3
    )
    write("mix.json", [{"path": str(write_lines("other.jsonl", pairs(30, seed=1)))}])
    write(
        "dataset_info.json",
        {"named": {"file_name": "other.jsonl", "columns": {"prompt": "input", "response": "output"}}},
    )
    read |= read_by(
        "second",
        train_iters=4,
        dataset_config="mix.json",
        eval_data="named",
        resume_ckpt=paths("first").checkpoints / "3",
        only_load_model=0,
        load_dataloader_ckpt=1,
        restart_data=True,
    )
    read |= read_by("third", train_iters=1, lora_r=2, save_total_limit=1)
    assert read == {key for key, spec in JOB_SPECS.items() if not spec.inert}


def unusual_value(spec):
    if spec.kind is bool:
        return not spec.default
    if spec.kind is None:
        return spec.words[-1]
    return {int: 7, float: 0.25, str: f"--{spec.key} $x"}[spec.kind]


def test_every_training_setting_reaches_the_entry_point():
    # The launcher resolves these names to paths, and every other test here depends on their arrival.
    resolved = ("model_config", "dataset_config", "resume_ckpt")
    constrained = {
        "epochs": {"epochs": 0.25, "train_iters": None},
        "global_batch_size": {"global_batch_size": 8},
        "tp_size": {"tp_size": 2, "n_gpus": 2},
        "max_target_length": {"max_target_length": 7, "model": {"model_type": "t5"}},
        "replicas": {"replicas": 2, "n_gpus": 2},
        "cp_size": {"cp_size": 2, "n_gpus": 2},
        "ep_size": {"ep_size": 2, "n_gpus": 2, "model": {"model_type": "mixtral"}},
    }
    write(Path(unusual_value(JOB_SPECS["dataset_dir"]), "dataset_info.json"), {})
    for key, spec in JOB_SPECS.items():
        if key not in resolved and not spec.inert:
            flags = constrained.get(key, {key: unusual_value(spec)})
            assert parse_trainer_args(entry_args(**flags)).to_values()[key] == flags[key], key


def test_a_second_epoch_gives_each_source_exactly_one_more():
    entries = [
        {"path": str(write(f"{name}.txt", "\n".join(f"{name}{n:02}" for n in range(20)))), "abs_weight": weight}
        for name, weight in (("a", 0.9), ("b", 0.1))
    ]
    seen = Counter()
    for epochs in (1, 2):
        run = trainer(dataset_config=write("mix.json", entries), packing=False, epochs=epochs, train_iters=None)
        first = run.state.rows
        run.train()
        seen.update(run.dataloader.mixture.documents(row)[0].tobytes() for row in range(first, run.state.rows))
    assert (len(seen), set(seen.values())) == (40, {2})
