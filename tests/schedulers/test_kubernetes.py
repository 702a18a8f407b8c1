"""With real pods."""

import json

import pytest

from tests.support.clusters import end_of, launch, on, status, supervisor_of_rank
from tests.support.files import write
from tests.support.processes import wait_for
from tests.support.scripts import are_ready, lives, logs, script
from tests.support.training import as_args, losses, small_flags, train

pytestmark = [pytest.mark.schedulers, on("kubernetes")]


def kubectl(cluster, *args, **options):
    return cluster.bed.call("kubectl", *args, **options)


def pod(cluster, index):
    selector = f"--selector=batch.kubernetes.io/job-completion-index={index}"
    return wait_for(lambda: kubectl(cluster, "get", "pods", selector, "--output=name").split(), gap=0.5)[-1]


@pytest.mark.timeout(600)  # Four trainers start cold, and a lease of a minute runs out.
def test_training_goes_on_through_an_eviction_and_a_pod_0_that_stays_away_for_over_a_minute(fm, cluster):
    flags = {"global_batch_size": 4, "batch_size": 2, "save_iters": 5, "lr": 1e-3, "lr_scheduler": "constant"}
    launch(fm, *as_args(small_flags(train_iters=10**7, **flags)), *cluster.flags, "--max_restarts=1")

    def trains_on():
        wait_for(lambda: status(fm)["state"] == "running", gap=0.5)
        steps = len(losses())
        wait_for(lambda: len(losses()) > steps + 10, 150, gap=0.5)

    trains_on()
    kubectl(cluster, "delete", pod(cluster, 1))
    wait_for(lambda: len(status(fm)["attempts"]) == 2, gap=0.5)
    trains_on()
    follower = supervisor_of_rank(1)
    kubectl(cluster, "cordon", "n1")
    supervisor_of_rank(0).kill()
    waiting = wait_for(lambda: "Unschedulable" in (one := status(fm))["detail"] and one, gap=0.5)
    assert (waiting["state"], waiting["detail"].partition(";")[0]) == ("queued", "1 of 2 pods run")
    wait_for((logs() / "control/lock-0/expired").exists, 120, gap=0.5)  # The other pod has taken it for dead.
    kubectl(cluster, "uncordon", "n1")
    trains_on()
    assert follower.is_running()
    assert fm("stop", "run", "--json").json["state"] == "stopped"
    assert [attempt["diagnosis"] and attempt["diagnosis"]["kind"] for attempt in status(fm)["attempts"]] == [
        None,
        "node",
        None,
    ]
    steps = min(len(losses()), 200)
    assert losses()[:steps] == pytest.approx(train("local", train_iters=steps, **flags), abs=1e-3)
    wait_for(lambda: "fm-run" not in kubectl(cluster, "get", "jobs,services,pods"), gap=0.5)


@pytest.mark.parametrize("late", [0, 1])
def test_a_pod_that_starts_late_is_waited_for(fm, cluster, late):
    gate = "{% block pod %}      schedulingGates: [{name: a.b/late}]\n{% endblock %}"
    write("gated.j2", '{% extends "bundled/kubernetes.yaml.j2" %}' + gate)
    # Pod 1 gives up on pod 0 before that comes, and is started again.
    patience = ["--start_timeout=12"] if late == 0 else []
    launch(fm, *script(""), *cluster.flags, "--template=gated.j2", *patience)

    def open_gate(index):
        waiting = f"--selector=batch.kubernetes.io/job-completion-index={index}"
        names = wait_for(
            lambda: kubectl(cluster, "get", "pods", waiting, "--field-selector=status.phase=Pending", "-oname"), gap=0.5
        )
        kubectl(cluster, "patch", names, '--patch={"spec":{"schedulingGates":null}}')

    open_gate(1 - late)
    wait_for(lambda: status(fm)["detail"].startswith("1 of 2 pods run; SchedulingGated"), gap=0.5)
    assert status(fm)["state"] == "queued"
    if late == 0:
        wait_for(lambda: "Node 0 has not started" in (logs() / "job-1.log").read_text(), gap=0.5)
        wait_for(lambda: "Error" in kubectl(cluster, "get", "pods"), gap=0.5)
        open_gate(1)
    open_gate(late)
    end = end_of(fm)
    assert (end["state"], end["restarts"], lives(0), lives(1)) == ("finished", 0, 1, 1)


def test_pods_get_what_the_user_adds_and_the_job_owns_what_was_made_for_it(fm, cluster, monkeypatch):
    kubectl(cluster, "create", "secret", "generic", "keys", "--from-literal=FROM_SECRET=s3")
    extend = '[{"op": "add", "path": "/status/capacity/example.org~1nic", "value": "2"}]'
    kubectl(cluster, "patch", "node/n1", "--subresource=status", "--type=json", f"--patch={extend}")
    monkeypatch.setenv("MY_TOKEN", "hunter2")
    body = (
        "assert [os.environ[name] for name in ('A', 'FROM_SECRET', 'MY_TOKEN')] == ['$(HOME) = x', 's3', 'hunter2']\n"
    )
    body += "assert Path('/keys/FROM_SECRET').read_text() == 's3' and os.listdir('/again')\n"
    body += "assert not os.access('/again', os.W_OK)"
    added = ["--pod_env=A=$(HOME) = x", "--pod_secret=keys", "--pod_secret=keys:/keys", "--pod_volume=work:/again:ro"]
    added += ["--pod_resource=example.org/nic=1", "--pod_label=team=a", "--pod_capability=IPC_LOCK"]
    launch(fm, *script(body), *cluster.flags, *added, "--forward_env=MY_TOKEN")
    assert end_of(fm)["state"] == "finished", fm("status", "run").out
    (job,) = json.loads(kubectl(cluster, "get", "jobs", "--selector=team=a", "--output=json"))["items"]
    (container,) = job["spec"]["template"]["spec"]["containers"]
    assert container["resources"]["limits"] == {"example.org/nic": "1"}
    assert container["securityContext"]["capabilities"]["add"] == ["IPC_LOCK"]
    assert "hunter2" not in json.dumps(job)
    assert "Run run" in fm("logs", "run", "--job").out
    kubectl(cluster, "patch", f"job/{job['metadata']['name']}", '--patch={"spec":{"ttlSecondsAfterFinished":0}}')
    wait_for(lambda: "fm-run" not in kubectl(cluster, "get", "jobs,services,secrets,pods"), gap=0.5)
    assert status(fm)["state"] == "finished"


def test_a_pod_that_cannot_start_says_why(fm, cluster):
    launch(fm, *script(""), *cluster.flags, "--pod_secret=absent")
    wait_for(lambda: 'secret "absent" not found' in status(fm)["detail"], gap=0.5)
    assert (status(fm)["state"], fm("stop", "run", "--json").json["state"]) == ("queued", "stopped")


def test_without_restarts_a_lost_pod_fails_the_job_with_its_name(fm, cluster):
    launch(fm, *script("work()"), *cluster.flags)
    wait_for(are_ready(2))
    supervisor_of_rank(1).kill()
    end = end_of(fm)
    assert (end["state"], end["diagnosis"]["kind"], end["diagnosis"]["host"][-2:], lives()) == (
        "failed",
        "node",
        "-1",
        1,
    )
    wait_for(lambda: not cluster.jobs(), gap=0.5)


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--device=cpu", "--time=2h", "--mem=64G", "--partition=default"],
        ["--model_unique=2.4B_'run' é" + "x" * 99, "--entry=x.py"],
    ],
)
def test_manifests_pass_the_servers_dry_run(cluster, dry, flags):
    manifest = dry("--config=8b", "--scheduler=kubernetes", "--image=a.org/b:1", "--volume=work:/work", *flags)[
        "script"
    ]
    trial = ["apply", "--dry-run=server", "--filename=-"]
    assert "job.batch" in kubectl(cluster, *trial, input=manifest)
    assert "job.batch" not in kubectl(cluster, *trial, input=manifest.replace("subdomain", "subdomian"), check=False)


def test_a_pod_0_that_is_killed_while_it_saves_is_replaced(fm, cluster):
    launch(fm, *script("if work() and not life:\n    time.sleep(100 * (1 - rank))"), *cluster.flags, "--max_restarts=1")
    wait_for(are_ready(2))
    kubectl(cluster, "delete", pod(cluster, 0), "--grace-period=5")
    wait_for(are_ready(2, life=1))
    assert (status(fm)["restarts"], fm("stop", "run", "--json").json["state"]) == (1, "stopped")


def test_a_pod_that_is_killed_again_and_again_before_fmlaunch_starts_ends_the_job(fm, cluster):
    launch(fm, *script(""), *cluster.flags, "--nnodes=1", "--setup=kill -9 $BASHPID")
    end = end_of(fm)
    assert (end["state"], "before fmlaunch started" in end["diagnosis"]["frames"][-1]) == ("failed", True)
