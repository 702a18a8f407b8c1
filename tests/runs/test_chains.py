"""`after` on this machine. tests/schedulers/test_behaviour.py has it in the queues."""

import signal
from pathlib import Path

import pytest

from launcher import api
from launcher.errors import LaunchError
from launcher.runs.chains import check_turn, has_finished
from launcher.runs.events import Ended, NextAction, RunState, Started, Submitted
from launcher.runs.paths import RunPaths
from tests.support.files import write
from tests.support.processes import started, wait_for
from tests.support.scripts import lives, logs, script
from tests.support.training import as_args, losses, small_flags

pytestmark = pytest.mark.usefixtures("quick_starts")
STARTED, FINISHED = Started(job="1", host="h", nnodes=1), Ended(outcome=RunState.FINISHED)


def recorded(name, *events):
    paths = RunPaths("data", name)
    paths.logs.mkdir(parents=True, exist_ok=True)
    for event in events:
        event.append_to(paths.events)
    return paths


@pytest.mark.parametrize(
    "events",
    [
        [],
        [STARTED],
        [STARTED, Ended(outcome=RunState.STOPPED, next=NextAction.REQUEUE)],
        [STARTED, Ended(outcome=RunState.FAILED, next=NextAction.RESTART)],
        [STARTED, Ended(outcome=RunState.STOPPED)],
        [STARTED, FINISHED, Submitted(scheduler="slurm")],
    ],
)
def test_a_job_that_is_released_before_its_turn_does_not_start(events):
    first, second = recorded("first", *events), recorded("second")
    assert not has_finished(first)
    with pytest.raises(LaunchError, match="before run first had finished"):
        check_turn(second, "first", "1")
    check_turn(recorded("requeued", STARTED), "first", "1")
    check_turn(second, recorded("first", FINISHED).run_id, "1")


@pytest.mark.slow
def test_a_run_starts_from_the_model_that_the_one_before_has_yet_to_write(fm):
    flags = small_flags(model_unique="first", train_iters=3)
    assert fm(*as_args(flags), "--node_check=test -e mended").status == 1
    second = {key: value for key, value in flags.items() if key not in ("config", "model_config", "tokenizer_path")}
    second |= {"model_unique": "second", "pretrained_model": "data/checkpoints/first/final", "lr": 1e-9}
    run = api.launch(**second, after="first")
    assert (run.status().state, "held until first is resumed" in run.status().detail) == ("queued", True)
    assert "already queued, and held until" in fm(*as_args(second), "--after=first").err
    write("mended", "")
    assert fm("resume", "first").status == 0
    assert run.wait(120).state == "finished", fm("logs", "second", "--job").out
    assert losses("second")[0] < losses("first")[0]


@pytest.mark.slow
def test_a_waiting_run_is_stopped_by_command_or_signal_and_waits_again_when_resumed(fm):
    assert fm(*script("sys.exit(1)", "first")).status == 1
    for stop in (lambda _: fm("stop", "run"), lambda process: process.send_signal(signal.SIGINT)):
        with started(*(["resume", "run"] if logs().exists() else [*script(""), "--after=last"])) as waiting:
            wait_for(lambda: "held until first" in fm("status", "run").out)
            stop(waiting)
            assert waiting.wait(30) == 75
        assert fm("status", "run", "--json").json["state"] == "stopped"
    assert "first after run after first" in fm("resume", "first", "--after=run").err
    assert (fm("resume", "run", "--after=").status, lives()) == (0, 1)


@pytest.mark.slow
def test_a_sweep_waits_and_checks_its_runs_only_then(fm):
    assert fm(*script("sys.exit(not Path('mended').exists())", "first")).status == 1
    script("")
    settings = {"pass_settings": False, "model_unique": "grid", "after": "first"}
    sweep = api.sweep(entry=["run.py", "never.py"], snapshot=False, **settings)
    assert all("held until first" in entry.detail for entry in sweep.status())
    write("mended", "")
    assert fm("resume", "first").status == 0
    assert [run.wait(60).state for run in sweep] == ["finished", "failed"]
    assert "never.py" in Path(sweep[1].log_dir, "job.log").read_text()


def test_a_run_that_does_not_exist_is_not_waited_for(fm):
    write(recorded("stage10", FINISHED).record, "{}")
    outcome = fm(*script(""), "--after=stage1")
    assert (outcome.status, "after: No run 'stage1'" in outcome.err) == (2, True)


def test_a_config_that_names_no_run_starts_only_where_its_warning_is_shown(fm):
    write(recorded("stage10", FINISHED).record, "{}")
    write("train_configs/next.json", {"launch": {"after": "stage1"}})
    flags = [*script(""), "--config=next"]
    settings = {"config": "next", "entry": "run.py", "pass_settings": False}
    for start in (api.launch, lambda **given: api.sweep(**given, seed=[1, 2])):
        with pytest.raises(api.InputError, match="No run 'stage1'"):
            start(**settings)
    assert [run.id for run in api.runs()] == ["stage10"]
    assert api.launch(**settings, after="").wait(60).state == "finished"

    for outcome in (fm(*flags), fm("sweep", *flags, "--seed=1,2", "--dry-run")):
        assert outcome.status == 0
        assert all(words in outcome.err for words in ("next.json:", "starts at once", "Did you mean stage10?"))
