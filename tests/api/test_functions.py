import inspect
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest

from launcher import api
from tests.support.files import ROOT, write
from tests.support.processes import processes_of, wait_for
from tests.support.scripts import OPENING, are_ready, lives
from tests.support.training import as_args, losses, small_flags

pytestmark = pytest.mark.usefixtures("quick_starts")

FIT = """
import os, sys, time
from launcher import progress
lr = float(sys.argv[sys.argv.index("--lr") + 1])
progress.report(1, loss=abs(lr - 2))
while not os.path.exists("go") and not progress.should_stop():
    time.sleep(0.05)
"""


def own_script(body):
    return {"entry": write("run.py", OPENING + body), "pass_settings": False, "model_unique": "run"}


def as_json(result):
    return json.loads(json.dumps(result.to_json()))


def test_a_dry_run_and_a_plan_have_the_fields_of_the_commands_json(fm, dry):
    ours = api.dry_run(
        config="8b", lr=1e-5, model_unique="a", master_port=1, work_dir=Path("w"), extra_args=["--seed", 1]
    )
    flags = ["--config=8b", "--lr=1e-5", "--model_unique=a", "--master_port=1", "--work_dir=w", "--", "--seed", "1"]
    assert as_json(ours) == dry(*flags)
    assert (ours.settings["lr"].value, ours.paths.logs) == (1e-5, os.path.abspath("w/checkpoints/logs/a"))

    forecast = api.plan(config="8b", gpu="H100", nnodes=8)
    assert as_json(forecast) == fm("plan", "--config=8b", "--gpu=H100", "--nnodes=8", "--json").json
    assert (forecast.fits, api.plan(config="8b", gpu=8, offload=False).fits) == (True, False)
    assert os.listdir() == []


def test_none_unsets_what_may_be_unset_and_leaves_the_rest():
    settings = api.dry_run(config="8b", n_gpus=None, train_iters=None).settings
    assert (settings["n_gpus"].value, settings["train_iters"].value) == (1, 20000)


@pytest.mark.parametrize(
    ("key", "given", "value"),
    [
        ("lr", np.array(0.5), 0.5),
        ("batch_size", np.int64(2), 2),
        ("save", np.bool_(False), False),
        ("data", [Path("a.txt"), "b.txt"], "a.txt,b.txt"),
        ("setup", ["a, b", "c"], ("a, b", "c")),
        ("time", timedelta(days=2), "172800s"),
        ("hang_timeout", timedelta(minutes=2), 120),
        ("exp_group", api.RunState.QUEUED, "queued"),
    ],
)
def test_values_as_programs_have_them(key, given, value):
    assert api.dry_run(config="tiny", **{key: given}).settings[key].value == value


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: api.dry_run(learning_rate=1), "Did you mean lr"),
        (lambda: api.launch(config="tiny", batch_size=1.5), "whole number"),
        (lambda: api.launch(config="tiny", batch_size=True), "whole number"),
        (lambda: api.launch(config="tiny", lr=[1, 2]), "lr cannot be"),
        (lambda: api.launch(config="tiny", data="nonesuch.txt"), "does not exist"),
        (lambda: api.launch(config="tiny", extra_args="--lr 1"), "list of words"),
        (lambda: api.launch(config="tiny", extra_args={"--lr": 1}), "list of words"),
        (lambda: api.launch(config="tiny", extra_args=["--lr", None]), "list of words"),
        (lambda: api.launch(config="tiny", on_event=print), "on_event cannot be"),
        (lambda: api.dry_run(lr="fast"), "keyword argument"),
        (lambda: api.sweep(config="tiny", lr="1,2"), "lr cannot be"),
        (lambda: api.Run(123), "No run '123'"),
        (lambda: api.plan(gpu="H100", mfu=40), "mfu cannot be 40"),
        (lambda: api.sweep(config="tiny", lr=1), "needs a list"),
        (lambda: api.sweep(config="tiny", lr=[1, 2], parallel=0), "parallel cannot be"),
        (lambda: api.Run("nonesuch"), "No run 'nonesuch'"),
    ],
)
def test_bad_input_raises_and_leaves_nothing(call, words):
    with pytest.raises(api.InputError, match=words):
        call()
    assert os.listdir() == []


PROGRAM = """
import json, os, sys, threading
from launcher import api

def work():
    api.dry_run(config="8b", eps=1)  # It has warnings.
    api.plan(config="8b", gpu="H100")
    print(api.launch(**json.loads(sys.argv[1])).status().state, len(api.runs()))

before = os.getcwd()
thread = threading.Thread(target=work)
thread.start()
thread.join()
print(os.getcwd() == before, {"torch", "transformers", "numpy"} & set(sys.modules))
"""


@pytest.mark.slow
def test_a_thread_launches_a_training_that_outlives_its_program_which_is_not_printed_at(fm):
    settings = small_flags(train_iters=4, eval_share=0.1, eps=1)
    program = subprocess.Popen(
        [sys.executable, "-W", "error", "-c", PROGRAM, json.dumps(settings)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    assert program.communicate(timeout=60)[0] == "running 1\nTrue set()\n"
    with pytest.raises(ProcessLookupError):  # Nothing of the run is in the group that a notebook's restart kills.
        os.killpg(program.pid, 0)

    run = api.Run("last")
    status = run.wait(timeout=200)
    assert (status.state, status.step, status.loss) == (api.RunState.FINISHED, 4, losses()[-1])
    assert as_json(status) == fm("status", "run", "--json", "--work_dir", os.path.abspath("data")).json
    assert [(line["step"], "loss" in line) for line in run.metrics()] == [
        *((n, True) for n in (1, 2, 3, 4)),
        (4, False),
    ]
    assert (run.checkpoint_dir / "final" / "model.safetensors").is_file()
    assert api.launch(**settings) == run.resume() == api.runs()[0]
    assert len(run.status().attempts) == 1


@pytest.mark.slow
def test_a_run_is_stopped_and_resumed_from_another_directory_and_thread(monkeypatch, tmp_path):
    body = "print(os.getcwd(), sys.argv[1:])\nif not life:\n    work()"
    run = api.launch(**own_script(body), extra_args=["first"])
    with pytest.raises(TimeoutError, match="still running"):
        run.wait(timeout=0)
    with pytest.raises(api.InputError, match="already running"):
        api.launch(**own_script(body))
    wait_for(are_ready())

    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert run.stop().state == "stopped"
    with pytest.raises(api.InputError, match="does not exist"):
        run.resume(entry="nonesuch.py")
    with ThreadPoolExecutor(1) as thread:
        status = thread.submit(lambda: run.resume(extra_args=["second"]).wait(timeout=120)).result(150)
    assert [attempt.outcome for attempt in status.attempts] == ["stopped", "finished"]
    assert (run.log_dir / "rank-0.log").read_text().splitlines() == [f"{tmp_path} ['first']", f"{tmp_path} ['second']"]
    assert Path.cwd() == tmp_path / "elsewhere"
    assert api.runs(work_dir="../data") == [api.Run("ru", work_dir=tmp_path / "data")] == [run]


def test_of_several_launches_of_one_run_at_once_all_but_one_are_refused():
    settings = own_script("print(sys.argv[1])\nwork()")
    with ThreadPoolExecutor(3) as threads:
        launches = [threads.submit(api.launch, **settings, extra_args=[number]) for number in range(3)]
    (winner,) = (number for number, launch in enumerate(launches) if not launch.exception())
    wait_for(are_ready())
    run = launches[winner].result()
    run.stop()
    assert sum("already running" in str(launch.exception()) for launch in launches) == 2
    assert (run.log_dir / "rank-0.log").read_text() == f"{winner}\n"


def test_paths_that_a_resume_is_given_start_where_the_caller_is(fm, monkeypatch):
    assert fm(*as_args(small_flags(train_iters=1))).status == 0
    for name in ("a.txt", "b1.txt"):
        write(f"elsewhere/{name}", "text")
    monkeypatch.chdir("elsewhere")
    expected = f"{os.path.abspath('a.txt')},{os.path.abspath('b*.txt')}"
    changes = "--data=a.txt,b*.txt", "--train_iters=9"
    plan = fm("resume", "run", "--work_dir=../data", *changes, "--dry-run", "--json").json
    assert (plan["settings"]["data"]["value"], plan["warnings"]) == (expected, [])


def test_a_failure_is_a_state_with_a_diagnosis():
    status = api.launch(**own_script("import nonesuch"), max_restarts=3).wait(timeout=120)
    assert (status.state, status.diagnosis.kind, "nonesuch" in status.diagnosis.cause) == ("failed", "exception", True)
    assert lives() == 1  # It would only recur.


def test_a_sweep_goes_on_in_the_background_and_one_of_its_runs_can_be_taken_off():
    settings = {"config": "tiny", "entry": write("fit.py", FIT), "model_unique": "grid"}
    sweep = api.sweep(**settings, lr=(5, 2, 3))
    assert [run.id for run in sweep] == ["grid-lr_5", "grid-lr_2", "grid-lr_3"]
    assert [run.status().state for run in sweep.runs[1:]] == ["queued", "queued"]
    with pytest.raises(api.InputError, match="already queued, in a sweep"):
        api.launch(**settings | {"model_unique": "grid-lr_2"})
    assert api.Run("grid-lr_3").stop().state == "stopped"
    with pytest.raises(api.InputError, match="never started"):
        sweep[2].resume()
    write("go", "")
    assert [(one.settings, one.state) for one in sweep.wait(timeout=120)] == [
        ({"lr": 2}, "finished"),
        ({"lr": 5}, "finished"),
        ({"lr": 3}, "stopped"),
    ]
    wait_for(lambda: not any(processes_of(run.id) for run in sweep))


def test_a_job_is_submitted_and_cancelled(monkeypatch):
    monkeypatch.setenv("PATH", f"{os.getcwd()}/bin:{os.environ['PATH']}")
    for name, body in {"qsub": "cat >/dev/null; echo 7", "qstat": "echo '7 0.5 x me qw'", "qdel": "touch gone"}.items():
        write(f"bin/{name}", f"#!/bin/sh\n{body}\n").chmod(0o755)
    run = api.launch(**own_script(""), scheduler="sge", device="cpu")
    assert (run.status().state, run.status().job.job) == ("queued", "7")
    write("bin/qstat", "#!/bin/sh\n[ -e gone ] || echo '7 0.5 x me qw'\n")
    assert (run.stop().state, Path("gone").exists()) == ("stopped", True)


def test_every_public_name_is_there_and_typed():
    assert all(getattr(api, name) for name in api.__all__)
    assert (ROOT / "launcher/py.typed").is_file()


EVERY_CALL = """
import json, os, sys
from launcher import api

os.chdir("start")
calls, changes, here = set(), [], os.getpid()

def note_change(event, arguments):
    if event == "os.chdir" and os.getpid() == here:
        changes.append(arguments[0])

def call(owner, name, *args, **settings):
    calls.add(name if owner is api else f"{type(owner).__name__}.{name}")
    return getattr(owner, name)(*args, **settings)

sys.addaudithook(note_change)
settings = {"entry": "../job.py", "pass_settings": False, "work_dir": "../data"}
call(api, "dry_run", config="tiny")
call(api, "plan", config="8b", gpu="H100")
sweep = call(api, "sweep", **settings, model_unique="grid", lr=[1, 2])
for name in ("status", "wait", "stop"):
    call(sweep, name)
run = call(api, "launch", **settings, model_unique="run")
call(run, "wait")
os.chdir("..")  # A resume is planned where the run was launched.
for name in ("resume", "status", "metrics", "stop"):
    call(run, name)
call(api, "runs")
print(json.dumps([sorted(calls), changes]))
"""


@pytest.mark.slow
def test_no_public_call_changes_the_directory_even_for_a_moment():
    write("job.py", "")
    os.mkdir("start")
    calls, changes = json.loads(subprocess.check_output([sys.executable, "-c", EVERY_CALL], timeout=200))
    assert changes == [".."]
    functions = [name for name in api.__all__ if inspect.isfunction(getattr(api, name))]
    methods = [
        f"{handle.__name__}.{name}"
        for handle in (api.Run, api.Sweep)
        for name, member in vars(handle).items()
        if inspect.isfunction(member) and not name.startswith("_")
    ]
    assert calls == sorted([*functions, *methods])
