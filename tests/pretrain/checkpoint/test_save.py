import os
import resource
import signal
import time

import pytest
from torch.distributed.checkpoint import FileSystemWriter

from launcher.errors import LaunchError
from launcher.runs.checkpoints import find_checkpoint
from launcher.runs.manifest import CheckpointManifest
from tests.pretrain.helpers import steps_kept, stop_after
from tests.pretrain.ranks import on_ranks, train_as_rank, train_on_ranks
from tests.support.training import paths, train, trainer


def test_pruning_goes_by_the_order_of_saves_and_not_by_file_times(monkeypatch):
    stop_after(8, monkeypatch, save_iters=2, train_iters=10)
    for path in paths().checkpoints.glob("**/*"):
        os.utime(path, (1e9, 1e9))
    train(save_iters=2, train_iters=10, save_total_limit=2)
    assert steps_kept() == [10, 8]


def test_dying_in_a_background_save_leaves_the_earlier_step(monkeypatch):
    flags = {"save_iters": 2, "save_total_limit": 1, "async_save": True}
    stop_after(2, monkeypatch, **flags)
    with monkeypatch.context() as patch:
        patch.setattr(CheckpointManifest, "write", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train(**flags)
    assert steps_kept() == [2]
    assert train(**flags) == train("unbroken")
    assert sorted(path.name for path in paths().checkpoints.iterdir()) == ["6", "final"]


@pytest.mark.parametrize("in_background", [False, True])
def test_a_full_disk_fails_the_save_and_harms_no_earlier_one(in_background, monkeypatch):
    stop_after(2, monkeypatch)
    run = trainer(save_iters=2, save_total_limit=1, async_save=in_background)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(LaunchError, match="the disk is full"):
            run.train()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert [path.name for path in paths().checkpoints.iterdir()] == ["2"]
    assert train() == train("unbroken")


def train_with_a_late_shard(args):
    write_data = FileSystemWriter.write_data

    def write_late(self, plan, planner):
        if os.environ["RANK"] == "1":
            time.sleep(1)
            assert not (paths().checkpoints / "1").exists()
        return write_data(self, plan, planner)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FileSystemWriter, "write_data", write_late)
        train_as_rank(args)


@pytest.mark.slow
@on_ranks
def test_a_late_shard_is_part_of_the_checkpoint():
    train_on_ranks(2, "run", worker=train_with_a_late_shard, train_iters=1)
    assert {"__0_0.distcp", "__1_0.distcp"} <= find_checkpoint(paths().checkpoints).manifest.files.keys()
