"""Real launches, on machines whose clocks, disks or file servers misbehave."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from launcher.hardware.network import free_port
from launcher.runs import lease
from tests.support.faults import client_of, fill, on_another_host, require, small_disk
from tests.support.files import write
from tests.support.processes import FMLAUNCH, fmlaunch, processes_of, started, supervisor_of, wait_for
from tests.support.scripts import are_ready, lives, logs, script
from tests.support.training import as_args, losses, paths, small_flags, train

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_starts")]
ENDLESS = {"train_iters": 10**7, "lr_scheduler": "constant", "lr": 1e-3}


@pytest.fixture
def real_starts(quick_starts, monkeypatch):
    """A fork would be neither frozen, traced nor given another clock."""
    monkeypatch.setenv("PYTHONPATH", os.environ["PYTHONPATH"].partition(os.pathsep)[2])


def status_of(fm, *flags):
    return fm("status", "run", "--json", *flags).json


def trains_on():
    steps = len(losses())
    wait_for(lambda: len(losses()) > steps + 5)


def test_a_host_whose_clock_is_ahead_sees_the_run_alive_and_stops_it():
    elsewhere = [*on_another_host(write("offset", "90")), *FMLAUNCH]
    with started(*script("work()")) as launch:
        wait_for(are_ready())
        assert b"running" in subprocess.check_output([*elsewhere, "status"])
        assert (
            "already running" in subprocess.run([*elsewhere, *script("work()")], capture_output=True, text=True).stderr
        )
        subprocess.run([*elsewhere, "stop", "run"], check=True)
        assert launch.wait(60) == 75


def test_a_clock_that_steps_back_kills_no_run(fm, real_starts):
    body = "work(1); Path('offset').write_text('-3600'); work(5)"
    subprocess.run([*on_another_host(write("offset", "0")), *FMLAUNCH, *script(body), "--hang_timeout=3"], check=True)
    (attempt,) = status_of(fm)["attempts"]
    assert attempt["ended"] < attempt["started"] < attempt["started"] + attempt["seconds"]


def test_a_launch_that_was_taken_for_dead_writes_nothing_when_it_wakes(real_starts):
    with started(*as_args(small_flags(**ENDLESS, save_iters=5, save_total_limit=1))) as launch:
        wait_for(lambda: len(losses()) > 6)
        frozen = [supervisor_of("run"), *processes_of("run", rank=0)]
        job = lease.node_lease(paths().control, 0).holder().job
        for process in frozen:
            process.suspend()
        time.sleep(1.5)
        assert lease.node_lease(paths().control, 0).acquire(job, "a later life")
        files = [paths().events, *paths().checkpoints.glob("[0-9]*/checkpoint.json")]
        before, steps = [path.read_bytes() for path in files], len(losses())
        for process in frozen:
            process.resume()
        assert launch.wait(60) == 1
    assert "taken this run over" in Path("fmlaunch.log").read_text()
    assert [path.read_bytes() for path in files] == before
    assert len(losses()) <= steps + 1  # It may have been frozen between its look and its write.
    assert not processes_of("run")


def test_nodes_that_cache_what_they_see_for_a_minute_restart_and_stop_together():
    body = "if rank == 1 and not life:\n    work(1); sys.exit(3)\nwork()"
    flags = [*script(body), "--nnodes=2", "--master_addr=127.0.0.1", f"--master_port={free_port()}", "--max_restarts=1"]
    with client_of("data", "a"), client_of("data", "b"), client_of("data", "login"):

        def state():
            return json.loads(fmlaunch("status", "run", "--json", "--work_dir=login").stdout)["state"]

        with started(*flags, "--work_dir=b", "--node_rank=1") as second:
            wait_for((logs() / "control/locks/1").exists)
            with started(*flags, "--work_dir=a", "--node_rank=0") as first:
                wait_for(are_ready(2, life=1), 50)
                assert state() == "running"
                stop = subprocess.run([*FMLAUNCH, "stop", "run", "--work_dir=login"], timeout=50)
                assert (stop.returncode, first.wait(10), second.wait(10)) == (0, 75, 75)
        assert (state(), lives(0), lives(1)) == ("stopped", 2, 2)


def test_a_lease_holds_through_such_caches(monkeypatch):
    monkeypatch.setattr(lease, "_process_space", lambda: "")
    monkeypatch.setattr(lease, "EXPIRY_S", 1)
    monkeypatch.setattr(lease, "WATCH_S", 0.5)
    monkeypatch.setattr(lease, "RENEW_S", 0.1)
    with client_of("server", "a") as a, client_of("server", "b") as b:
        here, there = lease.Lease(a / "lock"), lease.Lease(b / "lock")
        assert there.holder() is None
        assert here.acquire("first")
        for _ in range(3):
            assert there.holder().job == "first"
            time.sleep(0.6)
        here._released.set()  # It goes silent.
        wait_for(lambda: there.acquire("second"), 20)
        assert (here.fence.is_lost(now=True), there.fence.is_lost(now=True)) == (True, False)
        there.release()
        assert here.fence.claim.is_lost()


def test_one_read_error_at_the_only_checkpoint_loses_nothing(real_starts):
    require(shutil.which("strace"), "strace")
    flags = {"save_total_limit": 1, "lr_scheduler": "constant"}
    train(train_iters=3, **flags)
    shard = (paths().checkpoints / "3/__0_0.distcp").absolute()
    injecting = ["strace", "-f", "--seccomp-bpf", "-o", "trace", "-P", shard, "-e", "trace=read"]
    injecting += ["-e", "inject=read:error=EIO:when=1"]
    done = subprocess.run([*injecting, *FMLAUNCH, *as_args(small_flags(**flags))], capture_output=True, text=True)
    assert (done.returncode, "INJECTED" in Path("trace").read_text()) == (0, True), done.stderr
    assert len(paths().metrics.read_text().splitlines()) == 6
    assert losses() == train("unbroken", **flags)


def test_a_disk_that_is_full_for_a_while_is_waited_out_and_a_stop_that_cannot_save_fails(fm, monkeypatch):
    monkeypatch.setenv("FMLAUNCH_STORAGE_PATIENCE", "1")
    with small_disk("data", "16m"):
        with started(*as_args(small_flags(**ENDLESS, save_iters=20, save_total_limit=1))) as launch:
            wait_for(lambda: len(losses()) > 25)
            fill("data")
            time.sleep(2)
            os.remove("data/filler")
            trains_on()
            launch.send_signal(signal.SIGTERM)
            assert launch.wait(60) == 75
        assert status_of(fm)["restarts"] == 0

        with started("resume", "run", "--save_iters=1000000") as launch:
            trains_on()
            fill("data")
            assert fm("stop", "run").status == 1
            assert launch.wait(60) == 1
        diagnosis = status_of(fm)["diagnosis"]
        assert (diagnosis["kind"], "the stop did not save" in diagnosis["cause"]) == ("disk", True)
        os.remove("data/filler")
        steps = status_of(fm)["checkpoints"][0]["step"] + 3
        fmlaunch("resume", "run", f"--train_iters={steps}")
        assert losses() == train("unbroken", **ENDLESS | {"train_iters": steps})


@pytest.mark.parametrize("how", ["stop", "TERM"])
def test_a_reader_that_has_stopped_holds_up_no_supervision(fm, how):
    body = "for _ in range(3000):\n    print('x' * 100)\nwork()"
    with subprocess.Popen([*FMLAUNCH, *script(body)], stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as launch:
        try:
            wait_for(lambda: are_ready()() and (logs() / "progress.json").exists())
            if how == "stop":
                assert fm("stop", "run", "--now", "--json").json["state"] == "stopped"
            else:
                launch.terminate()
            assert launch.wait(60) == 75
        finally:
            launch.kill()


def test_a_slow_reader_gets_every_line():
    with subprocess.Popen(
        [*FMLAUNCH, *script("for n in range(50000):\n    print(n)")], stdout=subprocess.PIPE
    ) as launch:
        wait_for(lambda: paths().events.exists() and "finished" in paths().events.read_text())
        assert launch.stdout.read().split()[:50000] == [b"%d" % number for number in range(50000)]


def test_output_does_not_fill_the_temporary_folder_and_one_that_is_full_is_named(fm, real_starts):
    talkative = "for _ in range(60):\n    print(('x' * 999 + '\\n') * 100, end=''); time.sleep(0.03)\n"
    filling = "from tests.support.faults import fill\nwork(0.2); fill(os.environ['TMPDIR']); work(3)\nready(); 1 / 0"
    with small_disk("scratch", "4m") as folder:
        env = os.environ | {"TMPDIR": str(folder)}
        env["PYTHONPATH"] = str(Path(__file__).parents[2])
        fmlaunch(*script(talkative + filling), "--hang_timeout=2", env=env, status=1)
        assert paths().rank_log(0).stat().st_size >= 6 * 10**6
        status = status_of(fm)
        assert (status["diagnosis"]["kind"], status["step"]) == ("temporary_folder", 59)
        assert "is full" in fmlaunch("resume", "run", env=env, status=1).stderr
    assert lives() == 1


def test_a_node_is_checked_before_each_attempt(fm):
    write("check.sh", "echo >>checks; [ $(wc -l <checks) = 1 ] || { echo 'link down'; exit 4; }")
    assert fm(*script("sys.exit(1)"), "--node_check=sh check.sh", "--max_restarts=3").status == 1
    status = status_of(fm)
    assert (lives(), status["diagnosis"]["cause"]) == (1, "node_check exited with status 4: 'link down'")
    assert [host["host"] for host in status["bad_hosts"]] == [os.uname().nodename]


def test_a_gpu_with_faulty_memory_is_not_trained_on(fm, gpus):
    gpus(gpus=2, remapping=1)
    assert "GPU 1 has faulty memory" in fm(*script("")).err
    assert fm(*script(""), "--n_gpus=1").status == 0


def test_a_spike_is_told_at_once_and_shown(fm):
    write("hook.py", "import sys; open('told', 'a').write(sys.stdin.read())")
    flags = small_flags(lr=30, warmup_iters=0, lr_scheduler="constant", on_event=f"{sys.executable} hook.py")
    fmlaunch(*as_args(flags), "--on_divergence=stop", status=1)
    told = {line["event"]: line for line in map(json.loads, Path("told").read_text().splitlines())}
    assert told["divergence"].keys() == told["failure"].keys()
    assert (told["divergence"]["step"], told["failure"]["diagnosis"]["kind"]) == (2, "divergence")
    assert [spike["step"] for spike in status_of(fm)["divergences"]] == [2]
    assert re.search(r"Spike: the loss went from [\d.]+ to .* at step 2", fm("status", "run").out)
