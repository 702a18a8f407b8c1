import os
import socket
import subprocess

import pytest

from launcher.runs import lease
from tests.support.files import write
from tests.support.scripts import script

KEYS = ("nnodes", "node_rank", "master_addr")
SRUN = {"SLURM_JOB_ID": "77", "SLURM_JOB_NODELIST": "g[08-11]", "SLURM_NODEID": "2", "SLURM_STEP_ID": "0"}
HOST = socket.gethostname()


def topology(plan):
    return [plan["settings"][key]["value"] for key in KEYS]


@pytest.fixture
def within(monkeypatch):
    def enter(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return enter


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (SRUN, [4, 2, "g08"]),
        (SRUN | {"SLURM_STEP_NODELIST": "g[09-11]"}, [3, 2, "g09"]),
        ({"PBS_JOBID": "1.a", "PBS_NODEFILE": "nodes"}, [2, 1, "first"]),
        ({"JOB_ID": "5", "PE_HOSTFILE": "nodes"}, [2, 1, "first"]),
        ({"LSB_JOBID": "5", "LSB_MCPU_HOSTS": f"first 8 second 8 {HOST} 8"}, [3, 2, "first"]),
        ({"MASTER_ADDR": "job-0", "MASTER_PORT": "23456", "WORLD_SIZE": "4", "RANK": "3"}, [4, 3, "job-0"]),
        ({"MASTER_ADDR": "job-0", "WORLD_SIZE": "32", "PET_NNODES": "4", "RANK": "3"}, [4, 3, "job-0"]),
    ],
)
def test_the_topology_comes_from_the_environment(dry, within, variables, expected, monkeypatch):
    write("nodes", f"first 8 all.q\nfirst\n{HOST}.cluster 8\n")
    within(variables | {"PATH": "/nonexistent"})
    plan = dry("--config=tiny")
    assert topology(plan) == expected
    assert {plan["settings"][key]["source"] for key in KEYS} == {"derived"}
    assert plan["script"] is None
    assert topology(dry("--config=tiny", "--nnodes=1")) == [1, 0, "127.0.0.1"]


def test_the_nodes_and_requeues_of_a_job_agree_on_an_id_and_two_experiments_differ(dry, within):
    within(SRUN)
    first = dry("--config=tiny")
    within({"SLURM_NODEID": "0", "SLURM_RESTART_COUNT": "1"})
    again = dry("--config=tiny")
    assert again["run_id"] == first["run_id"] != dry("--config=tiny", "--lr=1")["run_id"]
    assert again["settings"]["master_port"] == first["settings"]["master_port"]
    assert first["run_id"].startswith("tiny-77-")
    within({"JEEVES_JOB_ID": "j9"})
    assert (dry()["run_id"], dry("--model_unique=mine")["run_id"]) == ("j9", "mine")


def test_two_experiments_in_one_job_differ_by_a_path_in_the_home_folder(dry, within):
    within(SRUN)
    assert dry("--config=tiny", "--data=~/a.txt")["run_id"] != dry("--config=tiny", "--data=~/b.txt")["run_id"]


def test_a_requeued_job_finds_the_run_that_the_first_release_named(dry, within):
    within(SRUN)
    # That release gave these IDs, and left a path with a ~ out of them.
    assert dry("--config=tiny", "--lr=1")["run_id"] == "tiny-77-1dcf9f1d"
    write("data/checkpoints/logs/tiny-77-4b397712/run.json", "{}")
    assert dry("--config=tiny", "--data=~/a.txt")["run_id"] == "tiny-77-4b397712"


def test_several_tasks_a_node_are_refused(fm, within):
    within(SRUN | {"SLURM_STEP_NUM_TASKS": "32"})
    assert "--ntasks-per-node=1" in fm("--dry-run").err


def test_nodes_started_by_hand_agree_and_only_node_0_hosts_the_store(dry, fm):
    flags = ["--config=tiny", "--nnodes=2", "--master_addr=n0.svc", "--rdzv_backend=c10d"]
    first, second = (dry(*flags, f"--node_rank={rank}") for rank in (0, 1))
    assert first["run_id"] == second["run_id"]
    assert set(first["command"]) ^ set(second["command"]) == {
        *("--node_rank=0", "--node_rank=1"),
        *(f"--rdzv_conf=is_host={is_host},join_timeout=3600,read_timeout=3600" for is_host in (0, 1)),
    }
    assert f"--rdzv_id={first['run_id']}" in first["command"]
    assert "--master_addr" in fm("--config=tiny", "--nnodes=2", "--node_rank=1").err
    assert fm(*flags, "--node_rank=2").status == 2


def test_two_launches_in_one_second_differ(dry):
    assert len({dry()["run_id"] for _ in range(5)}) == 5


@pytest.mark.parametrize(
    "flag",
    [*(f"--model_unique={name}" for name in ("../x", "/x", "..", "logs", "a\nb", "x" * 300)), "--exp_group=../../"],
)
def test_a_name_cannot_lead_out_of_its_folder(fm, flag):
    assert fm("--config=tiny", flag).status == 2
    assert not os.listdir()


def test_a_held_port_is_a_one_line_error(fm):
    with socket.create_server(("127.0.0.1", 0)) as server:
        outcome = fm("--config=tiny", f"--master_port={server.getsockname()[1]}")
    assert outcome.status == 2
    assert len(outcome.err.splitlines()) == 1
    assert "is in use" in outcome.err


def test_the_shell_of_srun_pty_starts_the_other_nodes_itself(dry, within):
    within(SRUN | {"SLURM_NODEID": "0", "SLURM_STEP_NUM_TASKS": "32", "SLURM_PTY_PORT": "4000"})
    assert "srun --nodes=4" in dry("--config=tiny")["script"]
    assert not dry("--config=tiny", "--setup=true")["warnings"]
    within({"SLURM_STEP_NUM_TASKS": "4"})
    for words, starts_them in ((["bash", "--norc"], True), (["bash", "-ec", "read; true"], False)):
        with subprocess.Popen(words, stdin=subprocess.PIPE) as task:
            within({"SLURM_TASK_PID": str(task.pid)})
            assert bool(dry("--config=tiny")["script"]) is starts_them


def test_one_node_ignores_an_environment_that_it_could_not_use(dry, fm, within):
    within({"MASTER_ADDR": "job-0", "PET_NNODES": "2:4"})
    assert fm("--config=tiny", "--dry-run").status == 2
    assert topology(dry("--config=tiny", "--nnodes=1")) == [1, 0, "127.0.0.1"]


def test_the_threads_that_pbs_sets_for_a_node_are_shared_among_its_ranks(dry, within, monkeypatch):
    monkeypatch.setattr("launcher.launch.command.usable_threads", lambda: 64)
    monkeypatch.setattr("launcher.launch.command.usable_cores", lambda: 64)
    for by_pbs, by_then, used in (("64", "64", "8"), ("4", "4", "4"), ("64", "32", "32")):
        within({"PBS_JOBID": "1", "NCPUS": by_pbs, "OMP_NUM_THREADS": by_then})
        assert dry("--config=tiny", "--n_gpus=8")["env"]["OMP_NUM_THREADS"] == used


def test_an_operators_restarted_pod_waits_for_the_lock_of_its_earlier_life(fm, within, quick_starts, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_S", 2)
    monkeypatch.setattr(lease, "WATCH_S", 1)
    write("data/checkpoints/logs/run/control/lock-0/1", {"host": "job-0", "pid": 1, "space": "of the dead pod"})
    assert "already running" in fm(*script("")).err
    within({"MASTER_ADDR": "localhost", "WORLD_SIZE": "1", "RANK": "0"})
    assert fm(*script("")).status == 0
