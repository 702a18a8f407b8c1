import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.namespaces import SshBed
from tests.support.processes import FMLAUNCH, processes_of, started, supervisor_of, wait_for
from tests.support.scripts import are_ready, lives, logs, script
from tests.support.training import as_args, losses, small_flags, train

pytestmark = [pytest.mark.schedulers, pytest.mark.xdist_group("ssh")]


@pytest.fixture(scope="module")
def bed(beds):
    return beds(SshBed)


@pytest.fixture
def over_ssh(bed, monkeypatch):
    monkeypatch.setenv("PATH", bed.variables["PATH"])
    return ["--scheduler=ssh", f"--ssh_config={bed.config}", "--hosts=h[1-2]", "--device=cpu"]


def test_two_hosts_that_resolve_no_names_train_to_the_losses_of_a_local_run(fm, over_ssh):
    Path("hostfile").write_text("h1 slots=1\nh2 slots=1\n")
    outcome = fm(*as_args(small_flags(batch_size=2)), *over_ssh, "--hosts=hostfile")
    assert outcome.status == 0, outcome.err
    assert "[h1] step 6/6" in outcome.err
    assert losses() == pytest.approx(train("local"), abs=1e-4)


def test_chosen_variables_are_forwarded_but_not_recorded_and_text_stays_text(fm, over_ssh, monkeypatch):
    for name, value in {"NCCL_DEBUG": "a 'b'\n$c", "MY_TOKEN": "hunter2", "OTHER": "x"}.items():
        monkeypatch.setenv(name, value)
    body = "assert [os.environ.get(name) for name in ('NCCL_DEBUG', 'OTHER')] == [\"a 'b'\\n$c\", None]\n"
    body += "assert sys.argv[1:] == ['`id` \\n%']\nprint(len(os.environ['MY_TOKEN']), os.environ['FROM_SETUP'])"
    outcome = fm(
        *script(body),
        *over_ssh,
        "--forward_env=MY_*",
        "--setup=export FROM_SETUP=$(hostname)",
        "--work_dir=it's $a",
        "--",
        "`id` \n%",
    )
    assert outcome.status == 0, outcome.err
    assert {"[h1] 7 h1", "[h2] [rank 1] 7 h2"} <= set(outcome.out.splitlines())
    assert not any(b"hunter2" in path.read_bytes() for path in Path().rglob("*") if path.is_file())


def test_the_printed_script_works(fm, over_ssh):
    printed = fm(*script(""), *over_ssh, "--master_addr=10.77.0.1", "--dry-run").out
    assert subprocess.run(["bash"], input=printed, text=True, timeout=120).returncode == 0
    assert lives(1) == 1


def test_all_unfit_hosts_are_named_at_once_and_nothing_starts(fm, over_ssh, nvml_library):
    outcome = fm(*script(""), *over_ssh, "--hosts=h1,stranger,closed")
    assert outcome.status == 1
    assert "stranger cannot be reached: Host key verification failed" in outcome.err
    assert "closed cannot be reached" in outcome.err
    gpus = f"--setup=export LD_LIBRARY_PATH={nvml_library.parent} FAKE_GPUS=${{HOSTNAME#h}}"
    assert "h1 has 1, h2 has 2" in fm(*script(""), *over_ssh, "--device=auto", gpus).err
    hide = f"--container=unshare -m sh -c '[ $(hostname) = h1 ] || mount -t tmpfs none data; exec {FMLAUNCH[0]} \"$@\"'"
    assert "h2 does not see" in fm(*script(""), *over_ssh, hide).err
    assert not (logs() / "lives-0").exists()


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 75), (signal.SIGKILL, -9)])
def test_no_worker_outlives_the_head(over_ssh, number, status):
    with started(*script("work()"), *over_ssh) as head:
        wait_for(are_ready(2))
        head.send_signal(number)
        assert head.wait(60) == status
    wait_for(lambda: not processes_of("run"))


def test_a_dead_node_is_started_again_and_a_cut_link_leaves_no_worker(fm, bed, over_ssh):
    with started(*script("work()"), *over_ssh, "--max_restarts=2", "--start_timeout=1") as head:
        wait_for(are_ready(2))
        supervisor_of("run", 0).kill()
        wait_for(are_ready(2, life=1))
        bed.set_link("h2", "down")
        try:
            assert head.wait(90) == 1
            wait_for(lambda: not processes_of("run"))
        finally:
            bed.set_link("h2", "up")
    status = fm("status", "run", "--json").json
    assert (status["state"], status["restarts"]) == ("failed", 1)
    assert "h2 cannot be reached" in status["diagnosis"]["cause"]


def test_a_spare_takes_the_place_of_a_host_that_fails_its_check(fm, over_ssh):
    check = "--node_check=sh -c '[ $(hostname) != h1 ]'"
    outcome = fm(*script("print(os.uname().nodename)"), *over_ssh, "--nnodes=1", check, "--max_restarts=1")
    assert (outcome.status, "[h2] h2" in outcome.out, lives()) == (0, True, 1), outcome.err
    assert "Host h1 was taken out" in fm("status", "run").out
