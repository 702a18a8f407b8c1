"""What a user can count on under every scheduler, on two nodes."""

import json
import os
from pathlib import Path

import pytest

from tests.support.clusters import BEDS, end_of, launch, on, status, supervisor_of_rank
from tests.support.files import write
from tests.support.processes import processes_of, wait_for
from tests.support.scripts import are_ready, lives, logs, script

pytestmark = pytest.mark.schedulers
ODD_WORDS = ["$(touch pwned)", "a b", "", "'", '"', "x\n#SBATCH --hold", "%j", "$$", "$(HOME)", "é😀", "*", "--m"]
SHOW = "(logs / f'saw-{rank}').write_text(json.dumps({**os.environ, 'argv': sys.argv[1:]}))"
SAVING = "if work():\n    time.sleep(0.5)\n    (logs / f'saved-{rank}-{life}').touch()"


def assert_nothing_is_left(cluster):
    wait_for(lambda: not (cluster.jobs() or processes_of("run")), 60, gap=0.5)


@on(*BEDS)
def test_variables_arguments_and_setup_arrive_on_every_node(fm, cluster, monkeypatch):
    given = {"NCCL_DEBUG": "a 'b' $c, \\d", "MY_TOKEN": "hunter2"}
    if cluster.name not in ("ssh", "kubernetes"):
        given |= {"HF_HOME": "/no where", "LD_LIBRARY_PATH": "/own/lib", "PYTHONHASHSEED": "7"}
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    setup = "module load cuda" if cluster.name in ("pbs", "sge") else "export LOADED=cuda"
    launch(fm, *script(SHOW), *cluster.flags, "--forward_env=MY_*", f"--setup={setup}", "--", *ODD_WORDS)
    assert end_of(fm)["state"] == "finished", (logs() / "job.log").read_text()
    for rank in (0, 1):
        seen = json.loads((logs() / f"saw-{rank}").read_text())
        assert (given | {"LOADED": "cuda", "argv": ODD_WORDS}).items() <= seen.items()
        (logs() / f"saw-{rank}").unlink()
    assert_nothing_is_left(cluster)
    assert sorted(os.listdir()) == ["data", "run.py"]
    assert not any(b"hunter2" in path.read_bytes() for path in Path().rglob("*") if path.is_file())


@on(*BEDS)
def test_a_dead_node_is_named_and_replaced_and_a_stop_saves(fm, cluster):
    # The ranks never talk, so nothing but fmlaunch can notice the loss.
    launch(fm, *script(SAVING), *cluster.flags, "--max_restarts=2")
    for life, node in enumerate((1, 0)):
        wait_for(are_ready(2, life))
        wait_for(lambda: status(fm)["state"] == "running", gap=0.5)
        supervisor_of_rank(node).kill()
    wait_for(are_ready(2, life=2))
    wait_for(lambda: status(fm)["state"] == "running", gap=0.5)
    assert fm("stop", "run", "--json").json["state"] == "stopped"
    assert len(list(logs().glob("saved-*-2"))) == 2
    assert_nothing_is_left(cluster)
    after = status(fm)
    assert (after["state"], after["restarts"], lives(0), lives(1)) == ("stopped", 2, 3, 3)
    blamed = [(attempt["diagnosis"]["kind"], attempt["diagnosis"]["host"]) for attempt in after["attempts"][:2]]
    names = (
        [f"{after['job']['job'].partition('/')[2]}-{node}" for node in (0, 1)] if not cluster.nodes else cluster.nodes
    )
    assert blamed == [("node", names[1]), ("node", names[0])]


@on("pbs", "lsf", "sge", "kubernetes")
@pytest.mark.parametrize("node", [0, 1])
def test_a_setup_line_that_fails_on_one_node_ends_the_job_at_once(fm, cluster, node):
    setup = f'--setup=[[ "${{fmlaunch_arguments[*]}}" != *"--node_rank {node} "* ]] || no-such-module load'
    launch(fm, *script("work()"), *cluster.flags, setup, "--max_restarts=3")
    end = end_of(fm, seconds=60)
    assert (end["state"], end["diagnosis"]["kind"], end["restarts"]) == ("failed", "script", 0)
    said = "\n".join(end["diagnosis"]["frames"]) or Path(end["diagnosis"]["log"]).read_text()
    assert "no-such-module: command not found" in said
    if node and cluster.name != "kubernetes":
        assert end["diagnosis"]["host"] == cluster.nodes[1]
    assert_nothing_is_left(cluster)


@on(*BEDS)
def test_a_run_waits_while_the_one_before_restarts_or_has_failed_and_then_runs_its_frozen_code(fm, cluster):
    first = "while not Path('go').exists(): time.sleep(0.1)\nsys.exit(0 if Path('mended').exists() else 3)"
    launch(fm, *script(first, "first"), *cluster.flags, "--max_restarts=1")
    write("helper.py", "WORD = 'as submitted'")
    launch(fm, *script("import helper; (logs / 'word').write_text(helper.WORD)"), *cluster.flags, "--after=first")
    write("helper.py", "WORD = 'edited'")
    assert status(fm)["detail"].startswith("waits for first, which is")
    write("go", "")
    assert end_of(fm, "first")["restarts"] == 1
    assert (status(fm)["state"], "exited with status 3" in status(fm)["detail"]) == ("queued", True)
    write("mended", "")
    wait_for(lambda: len(cluster.jobs()) <= 1 and not processes_of("first"), gap=0.5)
    assert not (logs() / "lives-0").exists()
    wait_for(lambda: fm("resume", "first", *["--detach"] * (cluster.name == "ssh")).status == 0, gap=0.5)
    assert end_of(fm)["state"] == "finished"
    assert (logs() / "word").read_text() == "as submitted"


@on("pbs", "lsf", "sge", "kubernetes")
def test_the_run_saves_before_a_time_limit_even_if_that_is_the_queues_own(fm, cluster):
    flags = []
    if cluster.name == "kubernetes":
        flags = ["--time=0:32"]
    elif cluster.name == "sge":
        flags = ["--directives=-l h_rt=32"]
    else:
        write(cluster.bed.folder / "default-limit", "32")
        write(cluster.bed.folder / "minute", "8")
    launch(fm, *script(SAVING), *cluster.flags, *flags, "--stop_grace=8")
    assert end_of(fm)["state"] == "stopped"
    assert len(list(logs().glob("saved-*-0"))) == 2
    assert_nothing_is_left(cluster)
    assert (status(fm)["state"], lives()) == ("stopped", 1)


@on("pbs", "lsf", "sge")
def test_the_schedulers_own_cancellation_saves(fm, cluster):
    job = fm(*script(SAVING), *cluster.flags, "--max_restarts=1", "--json").json["job_id"]
    wait_for(are_ready(2))
    assert os.system(f"{'bkill' if cluster.name == 'lsf' else 'qdel'} {job}") == 0
    assert end_of(fm)["state"] == "stopped"
    assert (len(list(logs().glob("saved-*-0"))), lives()) == (2, 1)
    assert_nothing_is_left(cluster)
