"""On a real Grid Engine."""

import json

import pytest

from tests.support.clusters import end_of, launch, on, status
from tests.support.processes import wait_for
from tests.support.scripts import logs, script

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
