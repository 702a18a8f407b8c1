"""A training on a disk that fails, fills up or changes what it holds."""

import errno
import os
import resource
import shutil
from pathlib import Path

import pytest

from launcher import progress
from launcher.config.trainer_args import parse_trainer_args
from launcher.data.cache import requests
from launcher.data.cache.blocks import CacheError
from launcher.errors import FailureKind, InputError, LaunchError
from launcher.pretrain.build import build_trainer
from launcher.pretrain.checkpoint import save
from launcher.runs.lease import Lease, LeaseLostError
from tests.pretrain.helpers import export, steps_kept, stop_after
from tests.pretrain.ranks import call_on_ranks, on_ranks, train_on_ranks
from tests.support.faults import failing, flip_bit
from tests.support.files import write
from tests.support.training import entry_args, evaluations, losses, paths, train, trainer


def at_step(run, step, action):
    log_step = run.metrics.log_step

    def logging(state, report):
        log_step(state, report)
        if state.step == step:
            action()

    run.metrics.log_step = logging
    return run


def test_a_checkpoint_that_cannot_be_read_is_neither_passed_over_nor_pruned():
    train(train_iters=4, save_iters=2)
    with failing(lambda _, __, path: path.endswith("4/__0_0.distcp")), pytest.raises(LaunchError) as raised:
        build_trainer(parse_trainer_args(["--save", str(paths().checkpoints)]))
    assert (raised.value.kind, raised.value.retryable) == (FailureKind.STORAGE, True)
    assert steps_kept() == [4, 2]


@pytest.mark.parametrize("harm", ["tensors", "manifest", "deleted", "logs too"])
@pytest.mark.parametrize("pretrained", [False, True])
def test_a_run_that_has_saved_starts_anew_only_if_told_to(harm, pretrained):
    flags = {}
    if pretrained:
        train("base", train_iters=1)
        flags = {"pretrained_model": paths("base").final}
    train(train_iters=2, **flags)
    if harm == "deleted":
        shutil.rmtree(paths().checkpoints)
    else:
        flip_bit(paths().checkpoints / "2" / ("__0_0.distcp" if harm == "tensors" else "checkpoint.json"))
    if harm == "logs too":
        shutil.rmtree(paths().logs)
    with pytest.raises(InputError, match=r"(?s)This run has saved.*--resume never"):
        trainer(**flags)
    train(resume="never", train_iters=1, **flags)
    assert trainer(**flags).state.step == 1


def test_a_damaged_save_of_a_new_starting_point_does_not_bring_back_the_old_one():
    train(train_iters=4)
    train(train_iters=2, resume="never")
    flip_bit(paths().checkpoints / "2/checkpoint.json")
    with pytest.raises(InputError, match="another --model_unique"):
        trainer(resume="never")


def test_side_files_are_made_again_and_an_export_takes_them_from_another_checkpoint():
    train(train_iters=2)
    folder = paths().checkpoints / "2"
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    (folder / "generation_config.json").unlink()
    flip_bit(folder / "config.json")
    assert (export() / "generation_config.json").read_bytes() == before["generation_config.json"]
    shutil.rmtree(paths().final)
    flip_bit(folder / "tokenizer.json")
    assert trainer().state.step == 2
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before


def test_what_the_disk_changes_as_it_is_written_is_never_committed(monkeypatch):
    stop_after(2, monkeypatch)
    write_shards = save.write_shards

    def write_badly(tensors, folder, *rest):
        checksums = write_shards(tensors, folder, *rest)
        flip_bit(folder / "__0_0.distcp")
        return checksums

    monkeypatch.setattr(save, "write_shards", write_badly)
    with pytest.raises(LaunchError, match="when it is read back"):
        train(save_total_limit=1)
    assert os.listdir(paths().checkpoints) == ["2"]


def test_logs_that_cannot_be_written_end_nothing_and_are_made_up_for(capfd):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = trainer(inspect_iters=1, print_inspect=False, eval_share=0.1, eval_iters=2)
    with failing(lambda _, __, path: "/cache/" not in path and 1 < run.state.step < 5, errno.ENOSPC):
        run.train()
    assert "cannot write" in capfd.readouterr().err
    assert losses() == train("unbroken", eval_share=0.1)
    assert list(evaluations()) == [2, 4, 6]
    assert len(EventAccumulator(str(paths().tensorboard)).Reload().Scalars("Loss/train")) == 6

    run = trainer("no-logs")
    with failing(lambda _, __, path: "/logs/" in path or "tensorboard" in path):
        run.train()
    assert (steps_kept("no-logs"), "lacks its last lines" in capfd.readouterr().err) == ([6], True)


def zero_out(ending):
    for path in Path("data/cache").rglob(f"*{ending}"):
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size // 2))


def delete_cache():
    zero_out(".rows")  # As NFS would: on a local disk, an open file outlives its name.
    shutil.rmtree("data/cache")


@pytest.mark.parametrize("harm", [".shard", ".pieces", ".rows", "deleted"])
def test_a_cache_that_goes_bad_in_mid_run_is_saved_for_and_made_again(harm, monkeypatch):
    monkeypatch.setattr(requests, "CHECKED_AT_START_BYTES", 0)
    unbroken = train("unbroken", train_iters=12)
    run = trainer(train_iters=12, dataloader_num_workers=0)
    with pytest.raises(CacheError) as raised:
        at_step(run, 3, delete_cache if harm == "deleted" else lambda: zero_out(harm)).train()
    assert raised.value.retryable
    assert steps_kept() == [len(losses())]
    assert train(train_iters=12) == unbroken


@pytest.mark.parametrize("ending", [".shard", ".pieces", ".rows", ".json"])
def test_a_small_cache_is_mended_before_the_first_step(ending):
    unbroken = train("unbroken")
    (path,) = Path("data/cache").rglob(f"*{ending}")
    sound = path.read_bytes()
    flip_bit(path)
    assert (train(), path.read_bytes()) == (unbroken, sound)


def lose_the_rows_on_rank_1(args):
    run = build_trainer(parse_trainer_args(args))

    def fail(*_):
        raise CacheError("Gone.")

    if os.environ["RANK"] == "1":
        at_step(run, 2, lambda: setattr(run.dataloader.mixture, "batch", fail))
    with pytest.raises(CacheError, match="Gone"):
        run.train()


@pytest.mark.slow
@on_ranks
def test_all_ranks_save_when_one_loses_its_rows():
    call_on_ranks(2, lose_the_rows_on_rank_1, entry_args(n_gpus=2, dataloader_num_workers=0))
    assert steps_kept() == [2]
    assert train_on_ranks(2, "run") == train_on_ranks(2, "unbroken")


@pytest.mark.slow
def test_more_sources_than_open_files():
    sources = [{"path": str(write(f"{number}.txt", f"text {number}"))} for number in range(120)]
    run = trainer(dataset_config=write("many.json", sources), batch_size=32, train_iters=4)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 200, limits[1]))
    try:
        run.train()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(losses()) == 4


def test_a_stop_on_an_evaluation_step_evaluates_and_so_does_the_resume_if_it_could_not(monkeypatch):
    flags = {"eval_share": 0.1, "eval_iters": 2}
    stop_after(2, monkeypatch, **flags)
    assert list(evaluations()) == [2]
    run = trainer(**flags)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(progress, "stop_requested", lambda: run.state.step == 3)
        patch.setattr(run, "_evaluate", lambda: 1 / 0)
        run.train()
    train(**flags)
    train("unbroken", **flags)
    assert evaluations() == evaluations("unbroken")


def test_a_trainer_that_has_lost_its_lease_writes_nothing_more(monkeypatch):
    lease = Lease(Path("lock"))
    lease.acquire("job", "first life")
    for name, value in lease.fence.claim.variables.items():
        monkeypatch.setenv(name, value)
    run = at_step(trainer(save_iters=2, save_total_limit=1), 4, lambda: Lease(Path("lock")).acquire("job", "second"))
    with pytest.raises(LeaseLostError):
        run.train()
    assert os.listdir(paths().checkpoints) == ["2"]


@pytest.mark.slow
def test_a_resume_survives_an_error_at_any_one_file_operation():
    flags = {"eval_share": 0.1, "eval_iters": 1, "save_total_limit": 1, "lr_scheduler": "constant"}
    unbroken = train("unbroken", train_iters=3, **flags)
    train(train_iters=2, **flags)
    args = entry_args(train_iters=3, **flags)
    shutil.copytree("data", "before")
    with failing(lambda *_: False) as operations:
        build_trainer(parse_trainer_args(args)).train()
    for number, operation in enumerate(operations, 1):
        shutil.rmtree("data")
        shutil.copytree("before", "data")
        with failing(lambda count, *_, number=number: count == number):
            build_trainer(parse_trainer_args(args)).train()
        assert (losses(), steps_kept()[0], paths().final.exists()) == (unbroken, 3, True), operation
        assert len(paths().metrics.read_text().splitlines()) == 6, operation


def test_a_checkpoint_that_has_failed_its_checksum_takes_the_place_of_no_sound_one():
    train(train_iters=3, save_iters=2, save_total_limit=2)
    tensors = paths().checkpoints / "3" / "__0_0.distcp"
    whole = tensors.read_bytes()
    flip_bit(tensors)
    run = trainer(train_iters=4, save_iters=2, save_total_limit=2)
    assert [one.step for one in run.checkpointer.sound_before(4)] == [2]
    run.train()
    assert steps_kept() == [4, 3, 2]
    tensors.write_bytes(whole)
    train("again", train_iters=4, resume=tensors.parent)
    assert not (tensors.parent / "damaged.txt").exists()


def test_a_damaged_export_is_no_starting_point():
    train("base", train_iters=1)
    flip_bit(paths("base").final / "model.safetensors")
    with pytest.raises(InputError, match=r"final is damaged: model\.safetensors fails its checksum"):
        train(train_iters=1, pretrained_model=paths("base").final)


def test_a_damaged_version_is_not_taken_for_a_later_one():
    unbroken = train(train_iters=4, save_iters=2)
    manifest = paths().checkpoints / "4/checkpoint.json"
    manifest.write_text(manifest.read_text().replace('"format": 3', '"format": 4'))
    assert steps_kept() == [2]
    assert train(train_iters=4, save_iters=2) == unbroken
