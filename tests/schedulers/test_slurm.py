import json
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest

from tests.support.files import write
from tests.support.processes import FMLAUNCH, processes_of, supervisor_of, wait_for
from tests.support.scripts import are_ready, lives, logs, script
from tests.support.slurm_bed import SlurmBed
from tests.support.training import as_args, losses, paths, small_flags, train

pytestmark = [pytest.mark.schedulers, pytest.mark.xdist_group("slurm")]
TWO_NODES = ["--scheduler=slurm", "--device=cpu", "--nnodes=2"]
SHOW = (
    "(logs / f'saw-{rank}').write_text(json.dumps({**os.environ, 'host': os.uname().nodename, 'argv': sys.argv[1:]}))"
)


@pytest.fixture(scope="module")
def bed(beds):
    return beds(SlurmBed)


@pytest.fixture(autouse=True)
def slurm(bed, empty_folder, monkeypatch):
    for name, value in bed.variables.items():
        monkeypatch.setenv(name, value)
    yield bed
    bed.cancel_all()


def seen(rank, folder=None):
    return json.loads(((folder or logs()) / f"saw-{rank}").read_text())


def state(fm, run="run"):
    return fm("status", run, "--json").json["state"]


def test_two_nodes_train_through_a_kill_and_a_requeue_to_the_losses_of_a_local_run(fm, slurm):
    # It would train for hours, so none of what follows races its end.
    flags = {"global_batch_size": 4, "batch_size": 2, "save_iters": 5, "lr": 1e-3, "lr_scheduler": "constant"}
    job = fm(*as_args(small_flags(train_iters=10**7, **flags)), *TWO_NODES, "--json", "--setup=sleep 1").json["job_id"]
    write("run-model.json", "edited while the job waits")

    def trains_on():
        written = paths().metrics.stat().st_size
        wait_for(lambda: paths().metrics.stat().st_size > written, 150)

    wait_for(lambda: len(losses()) > 6, 150)
    processes_of("run", rank=1)[0].kill()
    restarted = wait_for(lambda: (status := fm("status", "run", "--json").json)["restarts"] and status)
    assert [restarted["attempts"][0]["diagnosis"][key] for key in ("rank", "host", "kind")] == [1, "node2", "killed"]

    trains_on()
    slurm.call("scancel", "--batch", "--signal=USR1", job)
    wait_for(lambda: slurm.call("squeue", "-hj", job, "-o%T") == "PENDING")
    saved = len(losses())
    assert state(fm) == "queued"
    trains_on()
    assert fm("stop", "run", "--json").json["state"] == "stopped"

    status = fm("status", "run", "--json").json
    assert (status["step"], status["restarts"]) == (len(losses()), 2)
    assert 0 < status["goodput"] < 1
    assert f"Resuming from step {saved}:" in fm("logs", "run", "--follow").out
    assert paths().job_log.read_text().count("Run run\n") == 2
    local = train("local", train_iters=len(losses()), **flags)
    assert losses()[:60] == pytest.approx(local[:60], abs=1e-4)
    assert losses(key="tokens") == losses("local", "tokens")


def test_a_gpu_job_gets_its_request_and_not_its_parents_variables(fm, slurm, nvml_library, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "4242")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "999999")
    work_dir, words = "a b%j'$x`y`", ["$(touch pwned)", "x\n#SBATCH --hold", "%j"]
    setup = f"--setup=export LD_LIBRARY_PATH={nvml_library.parent} FAKE_GPUS=4"
    request = [
        "--scheduler=slurm",
        "--nnodes=2",
        "--n_gpus=2",
        "--cpus_per_task=6",
        "--time=1h",
        "--mem=1G",
        "--gpu_type=fake",
    ]
    outcome = fm(
        *script(SHOW),
        *request,
        setup,
        "--container=env WRAPPED=1",
        f"--setup=PATH={Path(FMLAUNCH[0]).parent}:$PATH",
        f"--work_dir={work_dir}",
        "--follow",
        "--",
        *words,
    )
    assert outcome.status == 0, outcome.err
    first, last = (seen(rank, Path(work_dir, "checkpoints/logs/run")) for rank in (0, 3))
    assert (first["host"], last["host"], last["argv"]) == ("node1", "node2", words)
    expected = {"SLURM_CPUS_PER_TASK": "6", "CUDA_VISIBLE_DEVICES": "0,1", "FMLAUNCH_DEVICE": "cuda", "WRAPPED": "1"}
    assert expected.items() <= last.items()
    assert "SLURM_MEM_PER_CPU" not in last
    wait_for(lambda: not slurm.call("squeue", "-h"))
    shown = slurm.call("scontrol", "show", "job", last["SLURM_JOB_ID"])
    assert all(field in shown for field in ("TimeLimit=01:00:00", "JobState=COMPLETED", "ExitCode=0:0"))


def test_the_printed_script_works_with_sbatch_and_has_the_trainings_status(fm, slurm):
    printed = fm(*script("sys.exit(5 * rank)"), *TWO_NODES, "--dry-run").out
    assert os.listdir() == ["run.py"]
    job = slurm.call("sbatch", "--parsable", input=printed)
    wait_for(lambda: slurm.call("squeue", "-htall", "-j", job, "-o%T") == "FAILED")
    assert "ExitCode=1:0" in slurm.call("scontrol", "show", "job", job)
    assert "Rank 1 on node2 failed: it exited with status 5." in fm("status", "run").out


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--time=2d"], "limit of 1-00:00:00"),
        (["--nnodes=3"], "limits of 0 to 2"),
        (["--partition=single"], "limits of 0 to 1"),
        (["--partition=gpus"], "gpu, urgent, single"),
        (["--device=cuda", "--n_gpus=5", "--cpus_per_task=1"], "sbatch refused"),
    ],
)
def test_a_request_that_could_never_run_is_not_submitted(fm, slurm, flags, words):
    outcome = fm(*script(""), *TWO_NODES, *flags)
    assert outcome.status in (1, 2)
    assert words in outcome.err
    assert (os.listdir(), slurm.call("squeue", "-h")) == (["run.py"], "")


def test_a_queued_run_is_not_launched_twice_and_can_be_stopped(fm, slurm):
    flags = [*script(""), *TWO_NODES, "--directives=--hold"]
    assert "fmlaunch logs run -f" in fm(*flags).out
    assert "queued (JobHeldUser)" in fm("status", "run").out.replace("Admin", "User")
    assert "already queued" in fm(*flags).err
    assert fm("stop", "run", "--json").json["state"] == state(fm) == "stopped"
    assert not slurm.call("squeue", "-h")


def test_a_failing_setup_line_is_reported(fm):
    outcome = fm(*script(""), *TWO_NODES, "--setup=module-nonesuch load", "--follow")
    assert outcome.status == 1
    assert "module-nonesuch: command not found" in outcome.err
    assert "before fmlaunch started" in fm("status", "run").out


def test_a_dead_supervisor_is_replaced_and_scancel_saves_without_a_requeue(fm, slurm):
    body = "import torch\nwork(); time.sleep(1); (logs / f'saved-{rank}').touch()"
    job = fm(*script(body), *TWO_NODES, "--max_restarts=1", "--json").json["job_id"]
    wait_for(are_ready(2))
    supervisor_of("run", 1).kill()
    wait_for(are_ready(2, life=1))
    for path in logs().glob("saved-*"):
        path.unlink()
    slurm.call("scancel", job)
    wait_for(lambda: not slurm.call("squeue", "-h"))
    assert len(list(logs().glob("saved-*"))) == 2
    status = fm("status", "run", "--json").json
    assert (status["state"], status["restarts"], lives()) == ("stopped", 1, 2)
    assert status["attempts"][0]["diagnosis"]["host"] == "node2"
    assert "fmlaunch resume run" in fm("status", "run").out
    assert not processes_of("run")


def test_a_job_that_saves_within_its_grace_time_is_requeued(fm, slurm):
    fm(*script("work()"), *TWO_NODES, "--max_restarts=1")
    wait_for(are_ready(2))
    slurm.call("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=sleep 60")
    wait_for(lambda: state(fm) == "queued")
    assert [fm("status", "run", "--json").json["attempts"][0][key] for key in ("outcome", "next")] == [
        "stopped",
        "requeue",
    ]


@pytest.mark.parametrize("starter", [["srun", "--ntasks-per-node=1"], ["salloc"]], ids=lambda words: words[0])
def test_inside_an_allocation_the_topology_is_the_jobs(slurm, starter):
    slurm.call(
        *starter,
        "--nodes=2",
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount --bind "$0" /etc/hosts; exec "$@"',
        slurm.folder / "hosts.ctl",
        *FMLAUNCH,
        *script(SHOW)[:2],
    )
    (folder,) = Path("data/checkpoints/logs").iterdir()
    assert re.fullmatch(r"run-\d+-\w{8}", folder.name)
    assert [seen(rank, folder)["host"] for rank in (0, 1)] == ["node1", "node2"]


def test_a_sweep_is_one_array_and_goes_on_with_what_is_unfinished(fm, slurm):
    write(
        "fit.py",
        "import sys; from launcher import progress\n"
        "lr = float(sys.argv[sys.argv.index('--lr') + 1])\nprogress.report(1, loss=abs(lr - 2))",
    )
    flags = ["sweep", "--entry=fit.py", "--model_unique=grid", *TWO_NODES[:2], "--json"]
    (job,) = fm(*flags, "--lr=4,2").json["jobs"]
    wait_for(lambda: not slurm.call("squeue", "-h"))
    ranking = fm("status", "grid", "--json").json
    assert [(run["settings"], run["state"], run["job"]["job"]) for run in ranking] == [
        ({"lr": 2}, "finished", f"{job}_1"),
        ({"lr": 4}, "finished", f"{job}_0"),
    ]
    assert [run["to_start"] for run in fm(*flags, "--lr=4,2,1", "--dry-run").json["runs"]] == [False, False, True]


def test_doctor_runs_an_all_reduce_across_the_nodes(fm, slurm):
    checks = {one["check"]: one for one in fm("doctor", *TWO_NODES, "--json").json["checks"]}
    assert re.fullmatch(r"2 ranks, bus bandwidth [\d.]+ GB/s", checks["all-reduce"]["detail"])
    wait_for(lambda: not slurm.call("squeue", "-h"))
    assert slurm.call("squeue", "-htall", "--sort=i", "-o%T").split()[-1] == "COMPLETED"


ECC_FAULT = (
    "if os.uname().nodename == 'node1':\n    raise RuntimeError('CUDA error: uncorrectable ECC error encountered')"
)


def test_a_node_with_a_hardware_fault_is_excluded_though_the_first_requeue_fails(fm, slurm, monkeypatch):
    real = shutil.which("scontrol")
    failing_once = f'[ "$1" = requeue ] && [ ! -e refused ] && touch refused && exit 1\nexec {real} "$@"'
    write("bin/scontrol", f"#!/bin/sh\n{failing_once}").chmod(0o755)
    monkeypatch.setenv("PATH", os.path.abspath("bin"), prepend=os.pathsep)
    job = fm(*script(f"{ECC_FAULT}\n{SHOW}"), *TWO_NODES[:2], "--max_restarts=1", "--json").json["job_id"]
    wait_for(lambda: state(fm) in ("finished", "failed", "stopped"))
    assert (state(fm), seen(0)["host"], lives(), Path("refused").exists()) == ("finished", "node2", 2, True)
    assert "ExcNodeList=node1" in slurm.call("scontrol", "show", "job", job)
    assert "Host node1 was taken out" in fm("status", "run").out


def test_where_no_other_node_could_take_its_place_it_is_only_named(fm):
    assert fm(*script(ECC_FAULT), *TWO_NODES, "--max_restarts=1", "--follow").status == 1
    status = fm("status", "run", "--json").json
    assert [(host["host"], host["taken_out"]) for host in status["bad_hosts"]] == [("node1", False)]
    assert [attempt["next"] for attempt in status["attempts"]] == ["restart", None]


@pytest.mark.parametrize(
    "request_", [["--gpus-per-task=1", "-c2"], ["--gres=gpu:4", "-c2"]], ids=["by task", "by node"]
)
def test_in_a_batch_job_that_is_cut_into_tasks_each_node_gets_its_whole_share(
    slurm, nvml_library, monkeypatch, request_
):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(nvml_library.parent))
    monkeypatch.setenv("FAKE_GPUS", "4")
    # What torchrun would start its ranks with.
    shown = f"env >{os.getcwd()}/env-$SLURM_NODEID; scontrol show step >{os.getcwd()}/steps"
    write("bin/torchrun", f'#!/bin/sh\necho "$@" >{os.getcwd()}/words; {shown}').chmod(0o755)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    command = f"#!/bin/sh\nPATH=$PWD/bin:$PATH {shlex.join([*FMLAUNCH, *script('')])}"
    slurm.call("sbatch", "--nodes=2", "--ntasks-per-node=4", *request_, input=command)
    wait_for(lambda: not slurm.jobs())
    assert Path("words").exists(), next(Path().glob("slurm-*.out")).read_text()
    assert "--nproc_per_node=4" in Path("words").read_text()
    assert "CUDA_VISIBLE_DEVICES=0,1,2,3" in Path("env-1").read_text()
    assert "Nodes=2 CPUs=16 Tasks=2" in Path("steps").read_text()


def test_the_job_script_requeues_a_preempted_job_whose_container_has_no_scontrol(fm, slurm):
    write("image/scontrol", "#!/bin/sh\nexit 127").chmod(0o755)
    container = f"--container=env PATH={os.getcwd()}/image:{Path(FMLAUNCH[0]).parent}:/usr/bin:/bin"
    fm(*script("work()"), *TWO_NODES, "--max_restarts=1", container)
    wait_for(are_ready(2))
    slurm.call("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=sleep 60")
    wait_for(lambda: state(fm) == "queued")


def test_an_adapter_for_another_base_is_not_queued(fm, slurm):
    from tests.pretrain.helpers import export  # The other tests here need no torch to be collected.
    from tests.pretrain.lora.helpers import LORA, save_base

    save_base()
    train("first", **LORA, train_iters=1)
    adapter = export("first", "peft")
    save_base(seed=1)
    refused = fm(*as_args(small_flags(pretrained_model=adapter, lora_r=3)), *TWO_NODES)
    assert (refused.status, "is an adapter for another base" in refused.err) == (2, True), refused.err
    assert not paths().job_script.exists()
    assert "run" not in slurm.call("squeue", "--noheader", "--states=PENDING,RUNNING", "--format=%j").split()
