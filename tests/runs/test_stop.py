import os
import signal

import pytest

from launcher.runs import control
from launcher.runs.paths import RunPaths
from launcher.runs.stop import StopMonitor, StopReason, request_stop, requested_reason


@pytest.fixture
def paths(monkeypatch):
    monkeypatch.setattr(control, "CALM_POLL_S", 0)
    paths = RunPaths("data", "run")
    paths.control.mkdir(parents=True)
    return paths


def test_a_request_from_before_the_start_counts_only_if_the_script_has_just_cleared_the_file(paths):
    request_stop(paths, StopReason.USER)
    monitor = StopMonitor(paths)
    assert (monitor.poll(), StopMonitor(paths, file_is_fresh=True).poll()) == (None, StopReason.USER)
    request_stop(paths, StopReason.USER)
    assert monitor.poll() is StopReason.USER


def test_what_a_user_stopped_is_not_turned_into_a_requeue(paths):
    monitor = StopMonitor(paths)
    request_stop(paths, StopReason.USER)
    with monitor.catching_signals():
        os.kill(os.getpid(), signal.SIGUSR1)
        assert monitor.poll() is requested_reason(paths) is StopReason.USER


def test_a_signal_reaches_the_other_nodes_and_a_second_ctrl_c_means_now(paths):
    monitor, other_node = StopMonitor(paths), StopMonitor(paths)
    with monitor.catching_signals():
        for reason in (StopReason.INT, StopReason.NOW):
            os.kill(os.getpid(), signal.SIGINT)
            assert monitor.poll() is other_node.poll() is reason
