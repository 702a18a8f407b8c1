import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from launcher.hardware.network import free_port
from launcher.runs.events import Started, Submitted
from launcher.runs.paths import RunPaths
from tests.support.files import read_lines, write
from tests.support.processes import fmlaunch, processes_of, started, wait_for
from tests.support.scripts import are_ready, lives, logs, script

pytestmark = pytest.mark.usefixtures("lean_starts")

STUBBORN_CHILD = "subprocess.Popen(['sh', '-c', 'trap \"\" TERM; sleep 100'], start_new_session=True)\n"


def test_another_script_gets_its_arguments_and_its_launch_is_recorded(fm, monkeypatch):
    subprocess.run(
        "git init -q && git -c user.name=a -c user.email=a@b commit -qm x --allow-empty", shell=True, check=True
    )
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    flags = script("print(json.dumps(sys.argv[1:])); print('to stderr', rank, file=sys.stderr)")
    outcome = fm(*flags, "--n_gpus=2", "--", "--log", "x", "--m", "3")
    assert outcome.status == 0
    assert {'["--log", "x", "--m", "3"]', '[rank 1] ["--log", "x", "--m", "3"]'} <= set(outcome.out.splitlines())
    assert "to stderr 1" in fm("logs", "run", "--rank=1").out
    assert "[rank-1] to stderr 1" in fm("logs", "last", "--node=0").out
    record = json.loads((logs() / "run.json").read_text())
    assert record["git"]["commit"] == subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    assert record["command"][-2:] == ["--m", "3"]
    assert {"fmlaunch", "python", "torch"} <= record["versions"].keys()
    assert not any(b"hunter2" in path.read_bytes() for path in Path("data").rglob("*") if path.is_file())


def test_another_script_is_diagnosed_and_not_restarted_unasked(fm):
    outcome = fm(*script("if rank == 1:\n    {}['lr']\ntime.sleep(100)"), "--n_gpus=2")
    status = fm("status", "run", "--json").json
    assert (outcome.status, status["state"], lives(1)) == (1, "failed", 1)
    assert (status["diagnosis"]["rank"], status["diagnosis"]["cause"]) == (1, "KeyError: 'lr'")
    for said in (outcome.err, fm("status", "run").out):
        assert all(words in said for words in ("Rank 1 on", "{}['lr']", "rank-1.log"))
    assert not processes_of("run")


@pytest.mark.slow
def test_restarts_count_only_while_there_is_no_progress(fm):
    write("hook.py", "import sys; open('events', 'a').write(sys.stdin.read())")
    body = "progress.report(min(life, 1) + 1); time.sleep(0.3); os.kill(os.getpid(), 9)"
    assert fm(*script(body), "--max_restarts=1", f"--on_event={sys.executable} hook.py").status == 1
    status = fm("status", "run", "--json").json
    assert (lives(), status["restarts"], status["diagnosis"]["cause"]) == (3, 2, "it was killed by SIGKILL.")
    wait_for(lambda: len(read_lines("events")) == 3)
    assert [(one["event"], one["run_id"]) for one in read_lines("events")] == [("restart", "run")] * 2 + [
        ("failure", "run")
    ]
    assert read_lines("events")[0].keys() == {"event", "run_id", "time", "logs", "outcome", "next", "step", "diagnosis"}


HANG = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
if not life:
    # Only `training` has the short allowance, so a slow machine cannot seem to hang before this one does.
    progress.report(phase="starting")
    dist.barrier()
    if rank == 0:
        progress.report(1)
        dist.all_reduce(torch.zeros(1))
    time.sleep(0.3)
    progress.report(1)
    {how}
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_a_hang_names_the_rank_that_the_others_wait_for_and_the_job_restarts(fm):
    outcome = fm(*script(HANG.format(how="time.sleep(100)")), "--n_gpus=2", "--hang_timeout=1", "--max_restarts=1")
    diagnosis = fm("status", "run", "--json").json["attempts"][0]["diagnosis"]
    assert (outcome.status, diagnosis["kind"], diagnosis["rank"], lives()) == (0, "hang", 1, 2)
    assert "in all_reduce" in (logs() / "rank-0.log").read_text()
    assert "frozen" not in diagnosis["cause"]


@pytest.mark.slow
def test_a_frozen_rank_is_named_and_ended(fm):
    body = "progress.report(1)\nif rank:\n    os.kill(os.getpid(), signal.SIGSTOP)\ntime.sleep(100)"
    # Until both have reported, the first could seem to hang alone.
    both = "progress.report(phase='starting'); ready()\nwhile len(list(logs.glob('ready-*'))) < 2: time.sleep(0.05)\n"
    assert fm(*script(both + body), "--n_gpus=2", "--hang_timeout=1").status == 1
    diagnosis = fm("status", "run", "--json").json["diagnosis"]
    assert (diagnosis["kind"], diagnosis["rank"], "frozen" in diagnosis["cause"]) == ("hang", 1, True)
    assert not processes_of("run")


@pytest.mark.slow
@pytest.mark.parametrize("how", ["SIGUSR1", "SIGINT", "stop"])
def test_a_stop_waits_for_a_slow_save_and_exits_75(fm, how):
    body = "work(); progress.report(phase='saving'); time.sleep(1.5); (logs / f'saved-{rank}').touch()"
    with started(*script(STUBBORN_CHILD + body), "--n_gpus=2", "--stop_grace=1") as launch:
        wait_for(are_ready(2))
        if how == "stop":
            assert fm("stop", "ru", "--json").json["state"] == "stopped"
        for _ in range({"SIGUSR1": 4, "SIGINT": 1, "stop": 0}[how]):
            launch.send_signal(getattr(signal, how))
        assert launch.wait(60) == 75
    assert len(list(logs().glob("saved-*"))) == 2
    assert not processes_of("run")
    assert "fmlaunch resume run" in fm("status", "run").out


@pytest.mark.slow
def test_signals_are_forwarded_to_a_script_that_does_not_report_and_a_second_ctrl_c_ends_it():
    body = "signal.signal(signal.SIGINT, lambda *_: (logs / 'told').touch())\nready(); time.sleep(100)"
    with started(*script(body)) as launch:
        wait_for(are_ready())
        launch.send_signal(signal.SIGINT)
        wait_for((logs() / "told").exists)
        assert launch.poll() is None
        launch.send_signal(signal.SIGINT)
        assert launch.wait(60) == 75
    assert not processes_of("run")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("depth", "state"), [(0, "lost"), (1, "failed"), (2, "failed")], ids=["fmlaunch", "reaper", "torchrun"]
)
def test_whatever_is_killed_no_descendant_remains(fm, depth, state):
    with started(*script(STUBBORN_CHILD + "work()")) as launch:
        wait_for(are_ready())
        assert "already running" in fm(*script("")).err
        victim = psutil.Process(launch.pid)
        for _ in range(depth):
            victim = victim.children()[0]
        victim.kill()
        launch.wait(60)
        wait_for(lambda: not processes_of("run"))
    assert fm("status", "run", "--json").json["state"] == state


@pytest.mark.slow
def test_detached_runs_go_on_side_by_side_and_stop_now(fm):
    for run in ("one", "two"):
        assert json.loads(fmlaunch(*script("work()", run), "--detach", "--json").stdout)["run_id"] == run
    try:
        wait_for(lambda: are_ready(run="one")() and are_ready(run="two")())
        assert [run["state"] for run in fm("status", "--json").json] == ["running"] * 2
    finally:
        stopped = [fm("stop", run, "--now", "--json").json["state"] for run in ("one", "two")]
    assert stopped == ["stopped"] * 2
    assert not processes_of("one")


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["static", "c10d"])
def test_nodes_started_by_hand_in_reverse_order_restart_together(fm, backend):
    body = "ready()\nif rank == 1 and not life:\n    sys.exit(3)\ntime.sleep(rank if life else 100)"
    flags = [*script(body), "--nnodes=2", "--master_addr=127.0.0.1", f"--master_port={free_port()}", "--max_restarts=1"]
    with started(*flags, f"--rdzv_backend={backend}", "--node_rank=1") as second:
        wait_for((logs() / "control/locks/1").exists)
        assert fm(*flags, f"--rdzv_backend={backend}", "--node_rank=0").status == second.wait(60) == 0
    status = fm("status", "run", "--json").json
    assert (status["restarts"], lives(0), lives(1)) == (1, 2, 2)
    assert status["attempts"][0]["diagnosis"]["cause"] == "it exited with status 3."
    assert os.listdir("data/checkpoints/logs") == ["run"]


# What torch's NCCL backend does with these variables.
RECORDS_ITS_FLIGHT = """
pipe = f"{os.environ['TORCH_NCCL_DEBUG_INFO_PIPE_FILE']}{rank}.pipe"
os.mkfifo(pipe)
reader = os.open(pipe, os.O_RDWR)
progress.report(1)
os.read(reader, 1)
Path(f"{os.environ['TORCH_FR_DUMP_TEMP_FILE']}{rank}").write_text(os.environ["TORCH_FR_BUFFER_SIZE"])
time.sleep(100)
"""


@pytest.mark.slow
def test_after_a_hang_on_gpus_the_flight_recorder_is_dumped_and_pointed_to(fm, gpus, monkeypatch):
    gpus(gpus=1)
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "77")
    outcome = fm(*script(RECORDS_ITS_FLIGHT), "--hang_timeout=1")
    assert f"torchfrtrace {logs()}/flight-recorder" in outcome.err
    assert (logs() / "flight-recorder/rank_0").read_text() == "77"


def test_a_lost_attempt_lasted_until_its_last_report_and_the_wait_for_the_next_counts_as_queued(fm):
    paths, now = RunPaths("data", "run"), time.time()
    # The lost host's clock was a day ahead.
    write(paths.progress, {"pid": 1, "rank": 0, "phase": "training", "step": 5, "time": now + 86_400})
    Started(job="lost", host="far", nnodes=1, time=now + 85_400, fs_time=now - 1000).append_to(paths.events)
    os.utime(paths.progress, (0, now - 900))
    Submitted(scheduler="slurm", fs_time=now - 300).append_to(paths.events)
    assert fm(*script("")).status == 0
    status = fm("status", "run", "--json").json
    lost, next_one = status["attempts"]
    assert (lost["outcome"], lost["seconds"]) == ("lost", pytest.approx(100))
    assert status["seconds"]["starting"] == pytest.approx(100 + next_one["seconds"])
    assert status["seconds"]["queued"] == pytest.approx(next_one["started"] - now + 300, abs=5)
