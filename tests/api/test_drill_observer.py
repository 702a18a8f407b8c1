"""Each of the drill's checks can fail, also for a fault that came and went between two looks."""

import shutil

import pytest

from launcher.api.drill_observer import Observer
from launcher.runs.checkpoints import find_checkpoint
from launcher.runs.faults import DealtFault, Fault, FaultLog
from launcher.runs.metrics import TrainingStarted, latest_step
from tests.support.faults import flip_bit
from tests.support.files import FIXTURES
from tests.support.training import paths

RUN = paths("old")
LOG = FaultLog(RUN.dealt_fault)


@pytest.fixture(autouse=True)
def a_run_with_one_checkpoint(empty_folder):
    shutil.copytree(FIXTURES / "format-1", ".", dirs_exist_ok=True)
    RUN.control.mkdir(exist_ok=True)


def deal(number, *kinds, saves=0, trainings=1):
    fault = DealtFault(
        kinds=kinds, rank=0, step=number, number=number, host="h", attempts=1, trainings=trainings, saves=saves
    )
    LOG.add(fault)
    return fault


def result_of(first, **then):
    """The first look comes only after the next fault."""
    faults = [first, deal(1, Fault.CLOCK_STEP, **then)]
    return Observer(RUN, faults).results(has_finished=True)[0]


def test_a_checkpoint_is_read():
    fault = deal(0, Fault.CLOCK_STEP)
    assert result_of(fault).checkpoint_whole
    flip_bit(RUN.checkpoints / "2/__0_0.distcp")
    assert not result_of(fault).checkpoint_whole


def test_a_checkpoint_from_before_the_fault_is_not_enough():
    assert not result_of(deal(0, Fault.CLOCK_STEP, saves=find_checkpoint(RUN.checkpoints).sequence)).checkpoint_whole


def test_a_kill_has_to_be_followed_by_a_restart():
    fault = deal(0, Fault.KILL_RANK)
    assert result_of(fault).recovery_s is None
    sizes = {"total": None, "lr": 1, "global_batch_size": 1, "world_size": 1, "precision": "fp32"}
    TrainingStarted(step=0, undone=7, **sizes).append_to(RUN.trainer_events)
    assert result_of(fault, trainings=2).repeated == 7


def test_a_step_from_before_the_restart_is_no_recovery_however_late_its_time():
    observer = Observer(RUN, [deal(0, Fault.KILL_RANK)])
    sizes = {"total": None, "lr": 1, "global_batch_size": 1, "world_size": 1, "precision": "fp32"}
    TrainingStarted(step=0, undone=2, time=5, **sizes).append_to(RUN.trainer_events)
    assert observer.results(has_finished=False)[0].recovery_s is None
    latest_step(RUN.metrics).model_copy(update={"step": 1, "time": 0}).append_to(RUN.metrics)
    assert observer.results(has_finished=False)[0].recovery_s is not None


@pytest.mark.parametrize("kind", [Fault.FULL_DISK, Fault.WRITE_ERRORS, Fault.READ_ERRORS])
def test_a_fault_of_the_disk_has_to_be_met(kind):
    fault = deal(0, kind)
    assert (result_of(fault).took_effect, result_of(fault).unmet) == (False, [kind])
    LOG.note_met(fault, kind)
    assert (result_of(fault).took_effect, result_of(fault).unmet) == (True, [])
