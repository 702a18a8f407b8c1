"""The real clients: MLflow's against its own server, and W&B's offline and against a stand-in."""

import json
import os
from pathlib import Path

import psutil
import pytest

from launcher.runs.events import RunState
from launcher.tracking.sender import Sender
from launcher.tracking.state import read_state
from tests.pretrain.model.comparison import assert_same_tensors
from tests.support.logs import eval_line, log, logged_run, recorded_plan, step_line
from tests.support.processes import processes_of, started, wait_for
from tests.support.scripts import script
from tests.support.trackers import NO_TELEMETRY, Gate, WandbServer, mlflow_server, offline_records, offline_rows
from tests.support.training import as_args, losses, paths, small_flags, train

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("trackers")]

KEY = "0123456789abcdef0123456789abcdef01234567"


@pytest.fixture(scope="module")
def mlflow_url(tmp_path_factory):
    with mlflow_server(tmp_path_factory.mktemp("mlflow")) as url:
        yield url


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path, tmp_path_factory):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    home = str(tmp_path_factory.mktemp("wandb"))
    folders = dict.fromkeys(("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"), home)
    wandb = {"WANDB_MODE": "offline", "WANDB_API_KEY": KEY, "WANDB_BASE_URL": "http://127.0.0.1:9", **folders}
    mlflow = {"MLFLOW_EXPERIMENT_NAME": tmp_path.name, "MLFLOW_TRACKING_TOKEN": KEY}
    for name, value in (NO_TELEMETRY | wandb | mlflow).items():
        monkeypatch.setenv(name, value)
    yield
    import wandb

    wandb.teardown()  # It would keep this test's variables.


@pytest.fixture
def gate(mlflow_url, monkeypatch):
    with Gate(mlflow_url) as gate:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", gate.url)
        yield gate


def in_mlflow(url):
    """The experiment's one run, and a function that gives a metric's steps and values in the order of their times."""
    from mlflow import MlflowClient

    client = MlflowClient(url)
    (run,) = client.search_runs([client.get_experiment_by_name(os.environ["MLFLOW_EXPERIMENT_NAME"]).experiment_id])

    def history(name):
        metrics = sorted(client.get_metric_history(run.info.run_id, name), key=lambda one: (one.timestamp, one.step))
        return [(metric.step, metric.value) for metric in metrics]

    return run, history


def offline_folder():
    (folder,) = (paths().logs / "wandb").glob("offline-run-*")
    return folder


def steps(first, last, shift=0.0, later=0):
    return [step_line(step, 1 / step + shift, time=1.7e9 + step + later) for step in range(first, last + 1)]


def curve(lines):
    return [(line["step"], line["loss"]) for line in lines if "loss" in line]


def files_with_key():
    return [path for path in Path("data").rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


def test_mlflow_has_one_run_with_each_step_once_through_restarts_and_the_last_word_after_a_rollback(gate, mlflow_url):
    run = logged_run([*steps(1, 20), eval_line(20, 3.0, **{"web <b>": 2.0, "../x": 4.0})], lr="0.001")
    assert Sender(run, "mlflow").catch_up(closes=True)
    recorded_plan(lr="0.002")
    sender = Sender(run, "mlflow")
    for lines in (steps(11, 15, later=100), steps(16, 25, later=100)):
        log(lines)
        assert sender.catch_up(closes=False)
    remote, history = in_mlflow(mlflow_url)
    assert (history("loss"), remote.info.status) == (curve(steps(1, 25)), "RUNNING")
    assert (remote.data.params["lr"], remote.data.tags["changed.lr"]) == ("0.001", "0.002")
    assert (history("eval_loss/web _b_"), history("eval_loss/_/x")) == ([(20, 2.0)], [(20, 4.0)])

    log(steps(21, 30, shift=1, later=200))
    assert sender.catch_up(closes=True)
    remote, history = in_mlflow(mlflow_url)
    assert (list(dict(history("loss")).values()), remote.info.status) == (losses(), "FINISHED")


@pytest.mark.parametrize("request_name", ["runs/create", "log-batch"])
def test_an_answer_that_is_lost_makes_no_second_run_and_no_second_point(gate, mlflow_url, request_name):
    sender = Sender(logged_run(steps(1, 700)), "mlflow")
    gate.mood, gate.mute_for = "mute", request_name
    assert not sender.catch_up(closes=False)
    gate.mood = "open"
    assert sender.catch_up(closes=True)
    assert in_mlflow(mlflow_url)[1]("loss") == curve(steps(1, 700))


def test_sync_sends_a_run_that_never_had_a_tracker_and_says_why_it_cannot(fm, gate, mlflow_url, monkeypatch):
    logged_run([*steps(1, 9), *steps(5, 12, shift=1)], outcome=RunState.FAILED, extra_args=["--hub_token", KEY])
    assert "has no tracker" in fm("sync", "run").err
    gate.mood = "failing"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", gate.url.replace("://", "://me:hunter2@"))
    outcome = fm("sync", "run", "--report_to=mlflow")
    assert (outcome.status, "INTERNAL_ERROR" in outcome.out) == (1, True)
    assert "hunter2" not in outcome.out + paths().tracker_state("mlflow").read_text()
    gate.mood = "open"
    for _ in range(2):
        monkeypatch.delenv("MLFLOW_TRACKING_URI")
        assert [one["step"] for one in fm("sync", "run", "--json").json] == [12]
        remote, history = in_mlflow(mlflow_url)
        assert (history("loss"), remote.info.status) == (list(enumerate(losses(), 1)), "FAILED")
    assert remote.data.params["arguments"] == "--hub_token '***'"


def test_offline_wandb_has_one_folder_that_holds_exactly_the_steps_that_hold():
    run = logged_run([*steps(1, 20), eval_line(20, 3.0, web=2.0)], exp_group="ablation/")
    assert Sender(run, "wandb").catch_up(closes=True)
    first = offline_folder()
    sender = Sender(run, "wandb")
    for lines in (steps(21, 30), steps(26, 35, shift=1)):
        log(lines)
        assert sender.catch_up(closes=False), sender.state.error
    assert sender.catch_up(closes=True)
    rows = offline_rows(offline_folder())
    assert [(row["_step"], row["loss"]) for row in rows] == list(enumerate(losses(), 1))
    assert (rows[19]["eval_loss"], rows[19]["eval_loss/web"]) == (3.0, 2.0)
    records = list(offline_records(offline_folder()))
    remote = next(record.run for record in records if record.HasField("run"))
    assert (remote.run_id, remote.display_name, remote.run_group) == (first.name.split("-")[-1], "run", "ablation")
    assert ("lr", "0.003") in {(item.key, item.value_json) for record in records for item in record.config.update}


def test_a_script_that_counts_its_steps_anew_in_each_epoch_has_all_of_them_sent():
    run = logged_run([{"step": 1 + line % 400, "time": 1, "attempt": 1, "loss": line} for line in range(1200)])
    assert Sender(run, "wandb").catch_up(closes=True)
    assert [row["loss"] for row in offline_rows(offline_folder())] == list(range(1200))


def test_online_wandb_goes_on_from_what_the_server_has(monkeypatch):
    with WandbServer() as server:
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        run = logged_run(steps(1, 20))
        assert Sender(run, "wandb").catch_up(closes=True), read_state(run, "wandb")
        log(steps(11, 25, later=100))
        assert Sender(run, "wandb").catch_up(closes=True)
        assert curve(server.rows()) == curve(steps(1, 25))
        log(steps(21, 30, shift=1))
        for _ in range(2):
            assert Sender(run, "wandb").catch_up(closes=True)
            assert (len(server.rows()), list(dict(curve(server.rows())).values())) == (35, losses())
        (config,) = server.configs.values()
        assert json.loads(config)["lr"]["value"] == 0.003
    assert not files_with_key()


def test_a_killed_training_is_one_run_in_both_trackers_and_no_key_is_stored(fm, gate, mlflow_url, lean_starts):
    flags = {"train_iters": 300, "save_iters": 50, "lr": 1e-3}
    with started(*as_args(small_flags(**flags)), "--report_to=wandb", "--report_to=mlflow") as launch:
        wait_for(lambda: len(losses()) > 60)
        processes_of("run", rank=0)[0].kill()
        gate.mood = "failing"
        wait_for(lambda: read_state(paths(), "mlflow").error or launch.poll() is not None)
        gate.mood = "open"
        assert launch.wait(200) == 0
    assert fm("sync", "run").status == 0
    assert in_mlflow(mlflow_url)[1]("loss") == curve(offline_rows(offline_folder())) == list(enumerate(losses(), 1))
    assert (fm("status", "run", "--json").json["restarts"], files_with_key()) == (1, [])
    train("untracked", **flags)
    assert_same_tensors(paths().final, paths("untracked").final)


def test_trackers_that_hang_hold_up_no_step_and_are_left_with_a_way_to_send_later(fm, gate, mlflow_url, monkeypatch):
    monkeypatch.setattr("launcher.supervisor.trackers.LAST_WAIT_S", 1)
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setenv("WANDB_BASE_URL", gate.url)
    gate.mood = "hanging"
    body = "for step in range(1, 31):\n    progress.report(step, reward=step / 2)\n    time.sleep(0.2)\n"
    before = set(children())
    outcome = fm(*script(body), "--report_to=wandb,mlflow")
    assert (outcome.status, outcome.err.count("To send the rest: fmlaunch sync run")) == (0, 2)
    assert set(children()) <= before
    gate.mood = "open"
    assert fm("sync", "run", "--report_to=mlflow").status == 0
    assert in_mlflow(mlflow_url)[1]("reward") == [(step, step / 2) for step in range(1, 31)]


def children():
    return [child.pid for child in psutil.Process().children(recursive=True) if child.status() != "zombie"]
