"""Rendered scripts are run, with stand-ins for the schedulers' commands and for fmlaunch on the nodes."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.launch.frozen_job import FrozenJob
from tests.support.files import write
from tests.support.scripts import lives, logs, script

pytestmark = pytest.mark.usefixtures("quick_starts")

BATCH = ["slurm", "pbs", "lsf", "sge"]
OWN_FLAGS = {"ssh": ["--hosts=a,b"], "kubernetes": ["--image=i", "--volume=v"]}
REQUEST = ["--nnodes=2", "--n_gpus=4", "--time=90", "--mem=2G", "--partition=p", "--account=a", "--cpus_per_task=8"]
IN_A_JOB = {"SLURM_JOB_ID": "1", "PBS_JOBID": "1.s", "LSB_JOBID": "1", "JOB_ID": "1", "JOB_COMPLETION_INDEX": "0"} | {
    "PBS_NODEFILE": "nodes",
    "PE_HOSTFILE": "nodes",
    "LSB_MCPU_HOSTS": "127.0.0.1 8 localhost 8",
}
# Each passes its words on as the real one does: as they are, or through a shell.
STARTERS = {
    "srun": 'while [ "${1#--}" != "$1" ]; do shift; done; exec "$@"',
    "pbsdsh": 'shift 3; exec "$@"',
    "blaunch": 'shift 2; exec bash -c "$*"',
    "qrsh": 'shift 4; exec bash -c "$*"',
    "ssh": 'while [ "$1" != -- ]; do shift; done; shift 2; exec bash -c "$*"',
}
NASTY = ["$(touch pwned)", "`touch pwned`", "'", '"', " ", "%j", "\\", "$$", "$(HOME)", "é😀", "#", ";", "{{ x }}"]
DIRECTIVES = ["\n#SBATCH --hold", "\n#$ -h", "\n#BSUB -H", "\n#PBS -h", "\nFMLAUNCH_JOB\n", "\r"]


def text_of(pieces):
    return st.lists(st.sampled_from(pieces), min_size=1, max_size=4).map("".join)


@pytest.fixture
def programs(programs, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))  # PBS and Grid Engine start login shells, and a profile may be slow.
    write("nodes", "127.0.0.1\nlocalhost\n")
    programs(**STARTERS)
    return programs


def run_script(scheduler, text):
    env = os.environ | IN_A_JOB | dict.fromkeys(["PBS_O_PATH", "SGE_O_PATH"], os.environ["PATH"])
    if scheduler == "kubernetes":
        (container,) = list(yaml.safe_load_all(text))[1]["spec"]["template"]["spec"]["containers"]
        text, job = (word.replace("$$", "$") for word in (container["command"][2], container["env"][0]["value"]))
        text, env["FMLAUNCH_JOB"] = text.replace("/tmp/fmlaunch-job.json", f"{os.getcwd()}/pod.json"), job
    return subprocess.run(["bash", write("job.sh", text)], env=env, timeout=120, start_new_session=True).returncode


@pytest.mark.parametrize("scheduler", [*BATCH, "ssh", "kubernetes"])
@settings(max_examples=12)
@given(name=text_of(NASTY), folder=text_of(NASTY + DIRECTIVES), argument=text_of(NASTY + DIRECTIVES))
def test_users_text_stays_text(dry, programs, scheduler, name, folder, argument):
    # It tells the job's script, as node 0 would, that the run has finished.
    finish = '[[ $2 != */jobs/* ]] || echo 0 >"${2%/jobs/*}/control/outcome"'
    programs(fmlaunch=f'cp "$2" {os.getcwd()}/received.json; {finish}')
    Path("received.json").unlink(missing_ok=True)
    usual = [f"--scheduler={scheduler}", "--nnodes=2", "--device=cpu", "--container=env", *OWN_FLAGS.get(scheduler, [])]
    text = dry(
        *usual, f"--model_unique={name}", f"--work_dir={folder}", f"--data={argument}", "--entry=x.py", "--", argument
    )["script"]
    assert run_script(scheduler, text) == 0
    job = FrozenJob.load(Path("received.json")).requested
    assert (job.names.model_unique, job.entry.work_dir, job.text("data"), job.extra_args) == (
        name,
        folder,
        argument,
        (argument,),
    )
    assert not list(Path().rglob("pwned"))
    assert not {line.strip() for line in DIRECTIVES[:4]} & set(text.splitlines())


@pytest.mark.parametrize(
    "flag", ["--partition=a b", "--account=a\n#SBATCH -H", "--qos=$x", "--directives=--a\nid", "--directives=id"]
)
def test_what_a_directive_cannot_hold_is_refused(fm, flag):
    assert fm("--scheduler=slurm", "--dry-run", flag).status == 2


def test_a_host_cannot_be_an_option(fm):
    assert "not a host name" in fm("--scheduler=ssh", "--hosts=-oProxyCommand=id", "--dry-run").err


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="needs shellcheck")
@pytest.mark.parametrize("scheduler", [*BATCH, "ssh"])
def test_scripts_pass_shellcheck(dry, scheduler):
    text = dry(f"--scheduler={scheduler}", *REQUEST, *OWN_FLAGS.get(scheduler, []), "--setup=module load cuda")[
        "script"
    ]
    done = subprocess.run(["shellcheck", "-"], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    ("scheduler", "lines"),
    [
        (
            "slurm",
            [
                "--nodes=2",
                "--ntasks-per-node=1",
                "--gres=gpu:4",
                "--time=01:30:00",
                "--mem=2048M",
                "--signal=B:USR1@300",
            ],
        ),
        (
            "pbs",
            ["-l select=2:mpiprocs=1:ncpus=8:ngpus=4:mem=2048mb:ompthreads=1", "-l walltime=01:30:00", "-q p", "-A a"],
        ),
        ("lsf", ["-n 16", "-W 90", '-q "p"', '-P "a"']),
        ("sge", ["-pe mpi 16", "-l gpu=4", "-l h_rt=01:30:00", "-q p", "-P a"]),
    ],
)
def test_the_request_comes_from_the_settings(dry, scheduler, lines):
    text = dry(f"--scheduler={scheduler}", *REQUEST, "--directives=--x=1")["script"]
    assert {*lines, "--x=1"} <= {line.partition(" ")[2] for line in text.splitlines() if line.startswith("#")}
    on_cpu = dry(f"--scheduler={scheduler}", "--device=cpu")["script"]
    assert not any("gpu" in line for line in on_cpu.splitlines() if line.startswith("#"))


def test_a_gpu_job_must_name_its_gpus_and_another_script_is_not_requeued(fm, dry):
    assert "--n_gpus" in fm("--config=tiny", "--scheduler=slurm").err
    assert "#SBATCH --no-requeue" in dry("--scheduler=slurm", "--entry=x.py")["script"]


def test_a_site_extends_or_replaces_a_template(fm, dry):
    write(
        "templates/slurm.sh.j2",
        '{% extends "bundled/slurm.sh.j2" %}{% block extra_directives %}#SBATCH --site\n{% endblock %}',
    )
    assert {"#SBATCH --site", "#SBATCH --nodes=1"} <= set(dry("--scheduler=slurm")["script"].splitlines())
    flags = ["--scheduler=slurm", "--model_unique=a b", "--template=own.j2"]
    write("own.j2", "{{ run_id | shell }} {{ settings.lr }}")
    assert dry(*flags)["script"] == "'a b' 1e-05"
    write("own.j2", "{{ runid | shell }}")
    assert "'runid' is undefined" in fm(*flags, "--dry-run").err


def test_configs_are_frozen_with_their_transforms(dry, programs):
    write("dataset_configs/mix.json", '[{"path": "x", "transforms": "t.py"},]')
    programs(fmlaunch=f'cp "$2" {os.getcwd()}/received.json')
    text = dry("--scheduler=slurm", "--container=env", "--dataset_config=mix")["script"]
    shutil.rmtree("dataset_configs")
    run_script("slurm", text)
    thawed = FrozenJob.load(Path("received.json")).thaw_configs()
    assert json.loads(Path(thawed["dataset_config"]).read_text())[0]["transforms"] == os.path.abspath(
        "dataset_configs/t.py"
    )
    assert json.loads(Path(thawed["model_config"]).read_text())["dim_ff"] == 14336


ANSWERS = {
    "pbs": ("qsub", "1.s", "qstat", "Job Id: 1.s\n    Job_Name = x\n    job_state = Q", "qdel"),
    "lsf": ("bsub", "Job <1> is submitted to queue <p>.", "bjobs", "1 PEND", "bkill"),
    "sge": ("qsub", "1", "qstat", "job-ID prior name user state\n---\n   1 0.5 x root qw 12/25/2026 1", "qdel"),
}


@pytest.mark.parametrize("scheduler", ANSWERS)
def test_a_job_is_submitted_shown_run_on_two_nodes_and_cancelled(fm, programs, scheduler):
    submit, receipt, query, listing, cancel = ANSWERS[scheduler]
    programs(
        **{submit: f"cat >submitted; echo '{receipt}'", query: f"echo '{listing}'", cancel: 'echo "$1" >cancelled'}
    )
    run = f"on-{scheduler}"  # The port comes from the ID, and these tests may run at once.
    flags = [f"--scheduler={scheduler}", "--nnodes=2", "--device=cpu", "--time=10", "--json"]
    job = fm(*script("", run), *flags).json["job_id"]
    assert fm("status", run, "--json").json["state"] == "queued"
    assert run_script(scheduler, Path("submitted").read_text()) == 0
    assert (fm("status", run, "--json").json["state"], lives(1, run)) == ("finished", 1)
    fm("resume", run)
    assert fm("stop", run, "--json").json["state"] == "stopped"
    assert Path("cancelled").read_text() == f"{job}\n"


def test_one_query_serves_the_table_and_a_vanished_job_is_lost(fm, programs):
    for job in (1, 2, 3):
        programs(sbatch=f"cat >/dev/null; echo {job}")
        assert fm(*script("", f"run{job}"), "--scheduler=slurm", "--device=cpu", "--skip_checks").status == 0
    programs(squeue="echo >>queries; echo '1|PENDING|Priority'; echo '2|PREEMPTED|None'")
    assert [run["state"] for run in fm("status", "--json").json] == ["queued", "stopped", "lost"]
    assert Path("queries").read_text() == "\n"
    programs(squeue="echo 'Socket timed out' >&2; exit 1")
    outcome = fm("status")
    assert "Socket timed out" in outcome.err
    assert "lost" not in outcome.out


def test_a_pod_runs_its_node(dry, programs):
    programs(fmlaunch=f'exec {sys.executable} -m launcher "$@"')
    assert (
        run_script(
            "kubernetes",
            dry(*script(""), "--scheduler=kubernetes", "--image=i", "--device=cpu")["script"].replace(
                "fm-run", "localhost"
            ),
        )
        == 0
    )
    assert lives() == 1


@pytest.mark.parametrize(
    ("code", "status", "is_asked_to_stop"), [("Rq", -9, False), ("hRq", -9, False), ("dr", 75, True)]
)
def test_grid_engines_notice_ends_a_rescheduled_job_at_once_and_lets_a_deleted_one_save(
    dry, programs, code, status, is_asked_to_stop
):
    """With a stand-in, since the real one races with itself when it reschedules."""
    # The job's script leads the session.
    node = 'control=${2%/jobs/*}/control; kill -USR2 $(cut -d" " -f6 /proc/$$/stat)\n'
    node += 'until [[ -e $control/stop ]]; do sleep 0.05; done; echo 75 >"$control/outcome"'
    programs(fmlaunch=node, qstat=f"echo '  1 0.5 run me {code} 12/30/2026'")
    Path("nodes").write_text("127.0.0.1\n")
    text = dry(*script(""), "--scheduler=sge", "--device=cpu", "--container=env")["script"]
    assert (run_script("sge", text), (logs() / "control/stop").exists()) == (status, is_asked_to_stop)
