"""What a release stored is still used, and not merely opened or rebuilt. tests/fixtures/make-lab made the files."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from launcher.data.cache import audit
from tests.support.files import read_lines, write
from tests.support.labs import as_where_it_was_made, cache_files, contains, enter_lab, expected, expected_losses
from tests.support.training import losses, paths

pytestmark = pytest.mark.usefixtures("quick_starts")

SMALL = ["--model_config=model.json", "--tokenizer_path=bytes", "--max_length=32"]
MIXTURE = ["--dataset_config=./mix.json", "--eval_share=0.25", "--batch_size=2"]


@pytest.fixture(autouse=True)
def lab(empty_folder, monkeypatch):
    enter_lab("format-1/lab")
    monkeypatch.setenv("PATH", f"{os.getcwd()}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}")


def install(name, body):
    write(f"bin/{name}", f"#!/bin/bash\n{body}\n").chmod(0o755)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("mixture", MIXTURE),
        ("unpacked", ["--data=sums.jsonl", "--packing=False", "--stage=pt"]),
    ],
)
def test_a_cache_is_used_as_it_is(fm, monkeypatch, name, flags):
    as_where_it_was_made(monkeypatch, "notes.txt", "sums.jsonl")
    before = cache_files()
    assert contains(fm("prepare", *SMALL, *flags, "--json").json, expected(f"{name}.json"))
    assert cache_files() == before

    os.utime("notes.txt" if name == "mixture" else flags[0].removeprefix("--data="))
    fm("prepare", *SMALL, *flags)
    assert cache_files().keys() > before.keys()


def test_a_large_cache_is_audited_once(fm, monkeypatch):
    as_where_it_was_made(monkeypatch, "notes.txt", "sums.jsonl")
    monkeypatch.setattr(audit, "POOL_FROM_BYTES", 0)
    before = cache_files()
    assert contains(fm("prepare", *SMALL, *MIXTURE, "--json").json, expected("mixture.json"))
    assert {path.suffix for path in cache_files().keys() - before.keys()} == {".audit"}
    monkeypatch.delattr(audit, "plain_records")
    assert contains(fm("prepare", *SMALL, *MIXTURE, "--json").json, expected("mixture.json"))


def test_a_cached_file_whose_encoding_was_guessed_is_read_again_and_warned_of(fm, monkeypatch):
    as_where_it_was_made(monkeypatch, "words.csv")
    report = fm("prepare", *SMALL, "--data=words.csv", "--src_txt=source", "--tgt_txt=target", "--json").json
    assert "--data_encoding" in report["notes"][0]
    assert contains(report | {"notes": []}, expected("table.json"))


@pytest.mark.parametrize("name", ["tuned", "grid-lr_3", "grid"])
def test_records_and_sweeps_give_the_status_that_they_gave(fm, name):
    found, wanted = fm("status", name, "--json").json, expected(f"status-{name}.json")
    assert contains(found, wanted), (found, wanted)


def test_a_finished_run_stays_finished_and_goes_on_from_its_checkpoint(fm):
    assert "already finished" in fm("resume", "tuned").err
    # Its starting point is gone, so applying that again would fail.
    outcome = fm("resume", "tuned", "--train_iters=4", "--skip_checks")
    assert outcome.status == 0, outcome.err
    assert [line for line in outcome.err.splitlines() if line.startswith("Changed")] == ["Changed: train_iters 2 -> 4"]
    assert [line["step"] for line in read_lines(paths("tuned").metrics) if "loss" in line] == [1, 2, 3, 4]
    assert losses("tuned") == pytest.approx(expected_losses("longer"), abs=1e-5)


def test_a_run_keeps_the_defaults_of_its_release(fm):
    settings = fm("resume", "tuned", "--train_iters=4", "--dry-run", "--json").json["settings"]
    assert [settings[key]["value"] for key in ("use_checkpoint", "compile", "replicas")] == [True, False, 1]


def test_a_sweep_goes_on_with_the_runs_that_it_had(fm):
    listing = fm("sweep", "--config=tiny", "--entry=fit.py", "--model_unique=grid", "--lr=1,3", "--dry-run", "--json")
    assert [(run["run_id"], run["to_start"]) for run in listing.json["runs"]] == [
        ("grid-lr_1", False),
        ("grid-lr_3", True),
    ]


def test_a_job_that_waited_in_slurms_queue_trains_as_it_would_have(fm):
    install("squeue", "echo '41|PENDING|Priority'")
    assert fm("status", "in-slurm", "--json").json["state"] == "queued"
    install("srun", 'while [ "${1#--}" != "$1" ]; do shift; done; exec "$@"')
    job = {"SLURM_JOB_ID": "41", "SLURM_JOB_NODELIST": "localhost", "SLURM_NODEID": "0"}
    done = subprocess.run(["bash", paths("in-slurm").job_script], env=os.environ | job, timeout=120)
    assert done.returncode == 0, paths("in-slurm").job_log.read_text()
    assert losses("in-slurm") == pytest.approx(expected_losses("fresh"), abs=1e-5)
    assert fm("status", "in-slurm", "--json").json["state"] == "finished"


def test_a_job_that_waited_in_another_queue_starts_both_of_its_nodes(fm):
    install("pbsdsh", 'shift 3; exec "$@"')
    job = {"PBS_JOBID": "42.head", "PBS_NODEFILE": str(write("nodes", "127.0.0.1\nlocalhost\n"))}
    done = subprocess.run(["bash", paths("in-pbs").job_script], env=os.environ | job, timeout=120)
    assert done.returncode == 0, paths("in-pbs").job_log.read_text()
    status = fm("status", "in-pbs", "--json").json
    assert (status["state"], status["loss"], status["attempts"][0]["nnodes"]) == ("finished", 2, 2)


def test_the_hidden_commands_take_a_stored_job(fm):
    (job,) = (paths("grid-lr_1").logs / "jobs").glob("????????????.json")
    probe = subprocess.run(["fmlaunch", "probe", "cpu", job], input="{}\n", capture_output=True, text=True, timeout=60)
    answer = json.loads(probe.stdout.removeprefix("fmlaunch-probe "))
    assert (answer["sees_job"], answer["gpus"], answer["fault"]) == (True, 0, None)
    assert fm("detached", job).status == 0
    assert [attempt["outcome"] for attempt in fm("status", "grid-lr_1", "--json").json["attempts"]] == ["finished"] * 2


def test_a_sites_templates_keep_their_blocks_variables_and_filters(dry):
    request = ["--config=tiny", "--model_unique=a run", "--nnodes=2", "--n_gpus=4", "--time=2h", "--mem=1G"]
    script = dry(*request, "--scheduler=slurm", "--account=lab", "--setup=module load cuda", "--container=env")[
        "script"
    ]
    own = [line for line in script.splitlines() if line.startswith(("#SBATCH", "echo site", "module"))]
    assert own == Path("expected/site-slurm.txt").read_text().splitlines()

    manifest = dry(*request, "--scheduler=kubernetes", "--image=i", "--volume=v")["script"]
    pod = list(yaml.safe_load_all(manifest))[1]["spec"]["template"]["spec"]
    assert pod["priorityClassName"] == "site-fm-a-run"
    assert "echo site node of 'a run'" in pod["containers"][0]["command"][2]


def test_a_printed_command_still_finds_its_script(dry):
    stored = json.loads(paths("tuned").record.read_text())["command"]
    script = dry("--config=tiny")["command"][stored.index("--") + 1]
    assert script.endswith(stored[stored.index("--") + 1].removeprefix("/opt/fmlaunch"))
    assert os.path.isfile(script)
