"""On a real Grid Engine."""

import json
import time

import pytest

from tests.support.clusters import end_of, launch, on, status
from tests.support.processes import processes_of, wait_for
from tests.support.scripts import are_ready, lives, logs, script

pytestmark = [pytest.mark.schedulers, on("sge")]


def test_a_gpu_job_starts_and_takes_the_idle_gpu(fm, cluster, nvml_library, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    gpus = f"--setup=export LD_LIBRARY_PATH={nvml_library.parent} FAKE_GPUS=2 FAKE_USED_GIB=60"
    body = "(logs / f'saw-{rank}').write_text(json.dumps(dict(os.environ)))"
    outcome = launch(fm, *script(body), *cluster.flags, "--device=cuda", "--n_gpus=1", "--mem=100M", gpus)
    assert "does not get HF_TOKEN" in outcome.err
    assert end_of(fm)["state"] == "finished"
    for rank in (0, 1):
        seen = json.loads((logs() / f"saw-{rank}").read_text())
        assert (seen["CUDA_VISIBLE_DEVICES"], "HF_TOKEN" in seen) == ("GPU-0001cafe-0000", False)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--device=cuda", "--n_gpus=2", "--mem=1G"], "no suitable queues"),
        (["--nnodes=3"], "no suitable queues"),
        (["--cpus_per_task=4"], "Pass --cpus_per_task 2"),
        (["--parallel_env=absent"], "absent"),
    ],
)
def test_a_request_that_could_never_run_is_not_submitted(fm, cluster, flags, words):
    wait_for(lambda: not cluster.jobs(), gap=0.5)
    outcome = fm(*script(""), *cluster.flags, *flags)
    assert (outcome.status > 0, words in outcome.err, cluster.jobs()) == (True, True, []), outcome.err


def test_a_job_in_error_waits_with_its_reason_and_can_be_stopped(fm, cluster):
    launch(fm, *script(""), *cluster.flags, "--directives=-wd /no/such/folder")
    wait_for(lambda: "can't chdir to /no/such/folder" in status(fm)["detail"], gap=0.5)
    assert (status(fm)["state"], fm("stop", "run", "--json").json["state"]) == ("queued", "stopped")
    assert not cluster.jobs()


def submit(fm, cluster, body, *flags):
    return launch(fm, *script(body), *cluster.flags, *flags, "--json").json["job_id"]


def test_a_job_that_is_deleted_while_it_waits_has_stopped_also_after_an_earlier_one_ran(fm, cluster):
    submit(fm, cluster, "sys.exit(3)")
    assert end_of(fm)["state"] == "failed"
    wait_for(lambda: not cluster.jobs(), gap=0.5)
    cluster.bed.call("qdel", fm("resume", "run", "--directives=-h", "--json").json["job_id"])
    assert (status(fm)["state"], status(fm)["detail"]) == ("stopped", "left the queue before it began")


def test_a_deleted_job_that_is_killed_before_it_has_ended_has_stopped(fm, cluster):
    cluster.bed.call("qconf", "-mattr", "queue", "notify", "0:0:2", "all.q")
    try:
        job = submit(fm, cluster, "work()\ntime.sleep(100)")
        wait_for(are_ready(2))
        cluster.bed.call("qdel", job)
        assert end_of(fm, seconds=40)["state"] == "stopped"
    finally:
        cluster.bed.call("qconf", "-mattr", "queue", "notify", "0:0:60", "all.q")
    assert status(fm)["attempts"][0]["outcome"] is None
    wait_for(lambda: not processes_of("run"), 30, gap=0.5)


def test_a_job_that_is_killed_with_no_warning_is_lost_even_in_its_setup(fm, cluster):
    submit(fm, cluster, "", "--setup=kill -KILL 0")
    assert end_of(fm)["state"] == "lost"


def test_a_suspension_neither_stops_the_run_nor_costs_it_the_save_before_its_time_limit(fm, cluster):
    job = submit(fm, cluster, "work()", "--time=0:40", "--stop_grace=10")
    wait_for(are_ready(2))
    cluster.bed.call("qmod", "-sj", job)
    time.sleep(3)
    cluster.bed.call("qmod", "-usj", job)
    time.sleep(3)
    assert (status(fm)["state"], (logs() / "control/stop").exists()) == ("running", False)
    assert (end_of(fm)["attempts"][0]["outcome"], lives()) == ("stopped", 1)
