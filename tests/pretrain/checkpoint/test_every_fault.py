"""Saving, pruning and resuming beside a model of them, with each file operation failing in turn."""

import contextlib
import errno
import random
import shutil
from dataclasses import dataclass, field

import pytest
import torch

from launcher.config.training import CheckpointSettings
from launcher.errors import LaunchError
from launcher.pretrain.checkpoint.load import by_checkpoint_key, load_checkpoint, verified_start
from launcher.pretrain.checkpoint.save import CheckpointWriter
from launcher.pretrain.distributed.context import DistributedContext
from launcher.runs.append_log import AppendLog
from launcher.runs.checkpoints import list_checkpoints, remove_unfinished
from launcher.runs.manifest import CheckpointManifest, Score, TrainState
from launcher.runs.resume import committed, count_saves
from launcher.runs.retention import Retention
from tests.support.faults import failing
from tests.support.training import paths

CONTEXT = DistributedContext(torch.device("cpu"))
LAUNCH = {"history": 1, "points": {}, "settings": {}, "model": {}, "data": "", "precision": "fp32", "lr": 0.1}
LAUNCH |= {"world_size": 1, "global_batch_size": 1, "time": 0, "files": {}}


@dataclass
class Run:
    """Its weights at step N are all N. It knows which saves it has been told are whole."""

    keep: int
    saved: list[tuple[int, bool]] = field(default_factory=list)
    step: int = 0
    """The furthest that it has begun to save."""

    def resume(self):
        start = verified_start(CheckpointSettings(), "", paths().checkpoints, CONTEXT)
        weights = {"w": torch.zeros(3)}
        if start.checkpoint:
            load_checkpoint(start.checkpoint, weights, {}, strict=True)
        step = start.checkpoint.step if start.checkpoint else 0
        assert weights["w"].tolist() == [step] * 3
        assert step in (self.saved[-1][0] if self.saved else 0, self.step)
        if step and (not self.saved or step > self.saved[-1][0]):
            self.saved.append((step, start.checkpoint.manifest.sound))
        remove_unfinished(paths().checkpoints)
        self.step, self.sequence = step, count_saves(paths().checkpoints)
        log = AppendLog(paths().trainer_events)
        self.writer = CheckpointWriter(
            CONTEXT,
            paths().checkpoints,
            lambda: {"config.json": b"{}"},
            Retention(latest=self.keep, best=1),
            on_commit=lambda manifest: log.write(committed(manifest).to_line()),
        )

    def save(self, sound=True):
        self.step += 1
        self.sequence += 1
        state = TrainState(step=self.step)
        manifest = CheckpointManifest(**LAUNCH, step=self.step, sequence=self.sequence, state=state, sound=sound)
        tensors = by_checkpoint_key({"w": torch.full([3], float(self.step))})
        # The latest is always the best, so that the scores keep no other.
        self.writer.write(tensors, manifest, Score(eval_loss=1 / self.step, data="held out"), in_background=False)
        self.saved.append((self.step, sound))

    def due_to_stay(self):
        sound = [step for step, is_sound in self.saved if is_sound]
        return {*(step for step, _ in self.saved[-self.keep :]), *sound[-self.keep :]}


def live(run, soundness):
    for sound in soundness:
        run.resume()
        run.save(sound)


def on_disk():
    return {checkpoint.step for checkpoint in list_checkpoints(paths().checkpoints) if not checkpoint.damage()}


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["one error", "a full disk for a while", "a crash"])
@pytest.mark.parametrize("seed", [0, 1, 2, 5])
def test_no_save_is_lost_whichever_operation_fails(fault, seed, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    monkeypatch.setenv("FMLAUNCH_STORAGE_PATIENCE", "2")
    dice = random.Random(seed)
    keep, soundness = 1 + seed % 2, [True, *(dice.random() < 0.7 for _ in range(1 + seed % 3))]
    with failing(lambda *_: False) as operations:
        live(Run(keep), soundness)
    assert len(operations) > 40

    for first in range(1, len(operations) + 1):
        shutil.rmtree("data")
        run = Run(keep)
        # After a crash nothing more happens, not even the tidying up.
        last = {"one error": first, "a full disk for a while": first + 3, "a crash": 10**9}[fault]
        number = errno.ENOSPC if "full" in fault else errno.EIO
        with (
            failing(lambda count, *_, first=first, last=last: first <= count <= last, number),
            contextlib.suppress(*[LaunchError] if fault == "a crash" else []),
        ):
            live(run, soundness)
        where = operations[first - 1]
        assert fault == "a crash" or len(run.saved) == len(soundness), where

        run.resume()
        assert on_disk() >= run.due_to_stay(), where
        run.save()
        assert on_disk() == run.due_to_stay(), where
        assert not list(paths().checkpoints.glob(".unfinished*")), where
