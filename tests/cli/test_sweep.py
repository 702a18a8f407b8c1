import json
import os
from pathlib import Path

import pytest

from launcher.api.keywords import as_flags
from launcher.api.sweeps import plan_sweep, with_commas_as_lists
from launcher.config.dataset import training_sources
from launcher.runs.events import Ended, RunState, Started
from launcher.runs.heartbeat import Heartbeat
from launcher.runs.sweeps import SweepRecord, record_sweep
from tests.support.files import write
from tests.support.processes import started, wait_for
from tests.support.training import as_args, paths, small_flags, train

pytestmark = pytest.mark.usefixtures("quick_starts")

FIT = """
import os, sys, time
from launcher import progress
lr = float(sys.argv[sys.argv.index("--lr") + 1])
open(f"gpus-{lr}", "a").write(os.environ["CUDA_VISIBLE_DEVICES"] + "\\n")
progress.report(1, loss=abs(lr - 2))
sys.exit(lr == 5 and not os.path.exists("mended"))
"""


@pytest.mark.slow
def test_a_local_sweep_uses_disjoint_gpus_ranks_its_runs_and_goes_on(fm, gpus, nvml_library, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(nvml_library.parent))
    gpus("2,5")
    flags = ["sweep", "--config=tiny", "--entry", write("fit.py", FIT), "--n_gpus=1", "--lr=5,2"]
    outcome = fm(*flags)
    assert outcome.status == 1
    assert [line.split()[:2] for line in outcome.out.splitlines()] == [
        ["lr", "state"],
        ["2", "finished"],
        ["5", "failed"],
    ]
    assert [Path(f"gpus-{lr}").read_text()[:8] for lr in (5.0, 2.0)] == ["GPU-0002", "GPU-0005"]
    write("mended", "")
    runs = fm(*flags, "--json").json
    assert [len(Path(f"gpus-{lr}").read_text().split()) for lr in (5.0, 2.0)] == [2, 1]
    record = json.loads(paths(runs[0]["run_id"]).record.read_text())
    assert record["paths"]["tensorboard"].endswith(f"/{runs[0]['run_id'].removesuffix('-lr_2')}/{runs[0]['run_id']}")


@pytest.mark.slow
def test_stopping_a_sweep_keeps_its_waiting_runs_from_starting(fm):
    script = "import time\nfrom launcher import progress\nprogress.report(1)\nopen('began', 'a').write('.')\n"
    script += "while not progress.should_stop():\n    time.sleep(0.05)\n"
    with started(
        "sweep", "--entry", write("wait.py", script), "--n_gpus=1", "--model_unique=grid", "--lr=1,2"
    ) as sweep:
        wait_for(Path("began").exists)
        assert [run["state"] for run in fm("status", "grid", "--json").json] == ["running", "queued"]
        assert fm("stop", "grid", "--json").json == [{"run_id": "grid-lr_1", "state": "stopped"}]
        assert sweep.wait(60) == 75
    assert [(run["state"], run["detail"]) for run in fm("status", "grid", "--json").json] == [
        ("stopped", ""),
        ("stopped", "never started"),
    ]
    assert Path("began").read_text() == "."


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--lr=1,x"], "lr cannot be 'x'"),
        (["--lr=1,2", "--tp_size=1,3"], "tp_size=3"),
        (["--seed=1,2,3,4,5,6", "--lr=1,2,3,4,5,6"], "--max_runs 36"),
        (["--lr=1"], "needs a list"),
    ],
)
def test_a_sweep_checks_every_combination_before_it_starts_any(fm, flags, words):
    outcome = fm("sweep", "--config=tiny", *flags)
    assert (outcome.status, os.listdir()) == (2, [])
    assert words in outcome.err


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("a,b", ["a", "b"]),
        ("[ab],a[0-9]", ["[ab]", "a[0-9]"]),
        ("[a,b],c", ["a,b", "c"]),
        ("[a], [a, b[0-9]], [ab]/[cd]", ["a", "a, b[0-9]", "[ab]/[cd]"]),
    ],
)
def test_a_comma_makes_another_run_unless_it_is_in_a_mixtures_brackets(fm, text, values):
    runs = fm("sweep", "--config=tiny", "--data", text, "--dry-run", "--json").json["runs"]
    assert [run["settings"] for run in runs] == [{"data": value} for value in values]


@pytest.mark.parametrize(
    ("flags", "mixtures"),
    [
        (with_commas_as_lists({"data": "[a,b]", "lr": "1,2"}), [["a", "b"]] * 2),
        (as_flags({"data": [["a", Path("b")], "c"]}, lists_are_swept=True), [["a", "b"], ["c"]]),
        (with_commas_as_lists({"dataset_config": "one.yaml,two.yaml"}), [["a"], ["a", "b"]]),
    ],
)
def test_each_run_of_a_sweep_gets_its_whole_mixture(flags, mixtures):
    write("one.yaml", "- path: a")
    write("two.yaml", "- path: a\n- path: b")
    sweep = plan_sweep({"config": "tiny", **flags}, [], max_runs=2, dry_run=True)
    assert [[one.path for one in training_sources(plan.job.data)[0]] for plan in sweep.to_start] == mixtures


@pytest.mark.parametrize("how", [[], ["--rank_by=loss"], ["--rank_by=reward", "--highest"]])
def test_runs_that_failed_or_were_lost_come_last_and_do_not_choose_the_measure(fm, how):
    runs = {
        "lost": (None, {"loss": 0.2, "reward": 8}),
        "failed": (RunState.FAILED, {"loss": 0.1, "reward": 9}),
        "overfitted": (RunState.FINISHED, {"loss": 1, "eval_loss": 4, "reward": 1}),
        "good": (RunState.FINISHED, {"loss": 2, "eval_loss": 3, "reward": 2}),
    }
    for name, (outcome, numbers) in runs.items():
        paths(name).logs.mkdir(parents=True)
        Started(job="1", host="h", nnodes=1).append_to(paths(name).events)
        if outcome:
            Ended(outcome=outcome).append_to(paths(name).events)
        Heartbeat(pid=0, rank=0, phase="training", step=1, time=0, **numbers).write(paths(name).progress)
    record_sweep("data", SweepRecord(name="grid", runs={name: {} for name in runs}))
    best = ["overfitted", "good"] if how == ["--rank_by=loss"] else ["good", "overfitted"]
    assert [run["run_id"] for run in fm("status", "grid", "--json", *how).json] == [*best, "failed", "lost"]


def test_a_sweep_says_once_which_changes_its_finished_runs_lack(fm):
    model = small_flags()["model_config"]
    for seed in (1, 2):
        train(f"grid-seed_{seed}", model_config=model, seed=seed, exp_group="grid/")
        Started(job="1", host="h", nnodes=1).append_to(paths(f"grid-seed_{seed}").events)
        Ended(outcome=RunState.FINISHED).append_to(paths(f"grid-seed_{seed}").events)
    said = fm("sweep", *as_args(small_flags("grid", model_config=model, seed="1,2,3", lr=0.5)), "--dry-run").err
    assert said.count("not trained again") == 1
    assert "do not apply to it: lr 0.01 -> 0.5." in said
