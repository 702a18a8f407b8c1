"""What is asked of the schedulers' commands, which are shell lines here."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from launcher.schedulers.sge import GridEngine
from launcher.schedulers.slurm import Slurm
from tests.support.files import write
from tests.support.scripts import logs, script

SLURM = ["--scheduler=slurm", "--device=cpu", "--skip_checks"]
PARTITION = "PartitionName=p Default=YES MaxTime=UNLIMITED MinNodes=0 MaxNodes=UNLIMITED TotalNodes=9"


def calls():
    return Path("calls").read_text().splitlines()


def test_a_job_on_another_cluster_is_looked_for_and_cancelled_there(fm, programs):
    listing = '[[ $* != *--clusters=far* ]] || printf "CLUSTER: far\\n12|PENDING|Priority\\n"'
    programs(sbatch="cat >/dev/null; echo '12;far'", squeue=listing, scancel="")
    assert fm(*script(""), *SLURM, "--directives=--clusters=far", "--json").json["job_id"] == "12"
    assert "already queued" in fm("resume", "run").err
    assert fm("stop", "run").status == 0
    assert calls()[-1] == "scancel --clusters=far 12"


@pytest.mark.parametrize(
    ("code", "state"), [("SPECIAL_EXIT", "queued"), ("EXPEDITING", "queued"), ("REVOKED", "stopped")]
)
def test_slurms_rarer_states_are_not_taken_for_running(programs, code, state):
    programs(squeue=f"echo '12|{code}|None'")
    assert Slurm().job_statuses(["12"])["12"].state == state


@pytest.mark.parametrize(
    ("code", "state", "is_rerun"),
    [("r", "running", False), ("Rr", "running", True), ("dRr", "running", False), ("Rt", "queued", False)],
)
def test_grid_engines_states_after_a_rescheduling(programs, code, state, is_rerun):
    programs(qstat=f"echo '  12 0.5 run me {code} 12/30/2026'")
    job = GridEngine().job_statuses(["12"])["12"]
    assert (job.state, job.is_rerun) == (state, is_rerun)


@pytest.mark.parametrize(("scheduler", "variable"), [("pbs", "PBS_NODEFILE"), ("lsf", "LSB_MCPU_HOSTS")])
def test_a_job_that_gets_too_few_hosts_says_so_and_starts_nothing(dry, scheduler, variable):
    text = dry(*script(""), f"--scheduler={scheduler}", "--device=cpu", "--nnodes=2", "--time=10")["script"]
    hosts = {"pbs": str(write("hosts", "a\n")), "lsf": "a 4"}[scheduler]
    env = os.environ | {variable: hosts, "PBS_JOBID": "1", "LSB_JOBID": "1"}
    assert subprocess.run(["bash"], input=text, text=True, env=env, timeout=60).returncode == 1
    assert "The job got 1 hosts, not 2: a" in (logs() / "job.log").read_text()


def test_sbatchs_variables_do_not_beat_the_script_but_fill_its_gaps(fm, programs, monkeypatch):
    for name in ("GRES", "MEM_PER_NODE", "SIGNAL", "NO_REQUEUE", "OPEN_MODE", "ERROR", "WAIT", "ACCOUNT", "TIMELIMIT"):
        monkeypatch.setenv(f"SBATCH_{name}", "x")
    programs(sbatch='cat >/dev/null; echo "${!SBATCH_@}" >seen; echo 1')
    assert fm(*script(""), *SLURM, "--device=cuda", "--n_gpus=1", "--mem=1G").status == 0
    assert Path("seen").read_text().split() == ["SBATCH_ACCOUNT", "SBATCH_TIMELIMIT"]


@pytest.mark.parametrize("directive", ["--gpus-per-node=8", "--gres=gpu:h100:8", "-G 8"])
def test_a_directive_that_asks_for_gpus_is_the_only_one(dry, directive):
    lines = dry("--scheduler=slurm", f"--directives={directive}")["script"].splitlines()
    assert [line for line in lines if re.match("#SBATCH (--g|-G)", line)] == [f"#SBATCH {directive}"]


def test_a_sweep_is_split_at_the_largest_array(fm, programs):
    programs(sbatch="cat >/dev/null; grep -c sbatch calls", scontrol="echo 'MaxArraySize    = 2'")
    assert fm("sweep", *script(""), *SLURM, "--hang_timeout=1,2,3", "--json").json["jobs"] == ["1", "2"]
    assert re.findall(r"--array=(\S+)", " ".join(calls())) == ["0-1", "0-0"]


@pytest.mark.slow
def test_a_default_of_memory_that_cannot_hold_the_job_is_refused(fm, programs):
    programs(sbatch="cat >/dev/null; echo 1", scontrol=f"echo '{PARTITION} DefMemPerCPU=500'", squeue="")
    write("a.txt", "some text\n" * 99)
    job = ["--config=8b", "--data=a.txt", "--tokenizer_path=bytes", "--scheduler=slurm", "--save=False"]
    outcome = fm(*job, "--offload")
    assert (outcome.status, "Without --mem each node gets 7.8 GiB" in outcome.err) == (2, True), outcome.err
    assert "Without --mem" not in fm(*job, "--offload", "--mem=0").err


@pytest.mark.parametrize(
    ("kind", "qos_mode", "partition_mode", "since", "requeues"),
    [
        ("qos", "requeue", "OFF", "2026", True),
        ("qos", "cancel", "REQUEUE", "2026", False),
        ("qos", "cluster", "OFF", "2026", True),
        ("partition_prio", "cancel", "GANG,REQUEUE", "2026", True),
        ("partition_prio", "requeue", "CANCEL", "2026", False),
        ("qos", "requeue", "REQUEUE", "None", False),
    ],
)
def test_a_preempted_job_requeues_itself_by_the_mode_that_counts(
    programs, kind, qos_mode, partition_mode, since, requeues
):
    scontrol = f"""case $* in
        *job*) echo 'JobId=1 QOS=low PreemptTime={since} Partition=p ' ;;
        *config) printf 'PreemptMode = REQUEUE\\nPreemptType = preempt/{kind}\\n' ;;
        *'partition p') echo 'PreemptMode={partition_mode}' ;;
    esac"""
    programs(scontrol=scontrol, sacctmgr=f"[[ $* == *'qos low'* ]] && echo {qos_mode}")
    assert Slurm().is_being_preempted("1") is requeues


def container_words(dry, container, *flags):
    text = dry("--scheduler=slurm", f"--container={container}", *flags)["script"]
    return shlex.split(re.search(r"(?m)^ +(.*) fmlaunch node ", text)[1])


def test_a_container_gets_the_jobs_folders_and_nccls_variables(dry, tmp_path, monkeypatch):
    write("corpus/a.txt", "x")
    os.mkdir("here")
    monkeypatch.chdir("here")
    monkeypatch.setenv("NCCL_DEBUG", "INFO")
    monkeypatch.delenv("HF_HOME", raising=False)
    flags = ["--work_dir=../work", "--data=../corpus/*.txt", "--setup=export NCCL_IB_HCA=mlx5 PATH=/x"]
    corpus, here, work = (str(tmp_path / name) for name in ("corpus", "here", "work"))
    assert container_words(dry, "--container-image=i --container-mounts /a:/b", *flags) == [
        f"--container-mounts=/a:/b,{corpus}:{corpus},{here}:{here},{work}:{work}",
        "--container-env=NCCL_DEBUG,NCCL_IB_HCA",
        "--container-image=i",
    ]
    assert container_words(dry, f"apptainer -q exec --nv -B /other:{work} x.sif", *flags) == [
        *("apptainer", "-q", "exec", f"--bind={corpus},{here}", "--nv", "-B", f"/other:{work}", "x.sif")
    ]


def test_lsf_takes_a_dependency_with_spaces(dry):
    text = dry("--scheduler=lsf", "--dependency=done(1) && exit(2, > 3)")["script"]
    assert '#BSUB -w "done(1) && exit(2, > 3)"' in text


@pytest.mark.parametrize("flag", ["--pod_env=A", "--pod_volume=claim", "--pod_secret=a:b", "--pod_resource=a b=1"])
def test_what_a_pod_cannot_be_given_is_refused(fm, flag):
    outcome = fm("--scheduler=kubernetes", "--image=i", flag, "--dry-run")
    assert (outcome.status, "It reads like" in outcome.err) == (2, True)
