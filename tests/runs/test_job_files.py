"""What a job is started from is repaired where there is a source, and otherwise named and not used."""

import json
import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest

from launcher.api.launching import thaw_plan
from launcher.api.planning import scheduler_of, unchecked_plan
from launcher.config.layers import resolve
from launcher.errors import LaunchError
from launcher.launch.frozen_job import FrozenJob
from launcher.runs.events import Diagnosis
from launcher.runs.speed import SpeedChoices, SpeedRecord
from launcher.schedulers import ssh
from launcher.schedulers.local import Local
from launcher.supervisor import node
from launcher.supervisor.coordinator import NodeReport
from tests.support.faults import flip_bit
from tests.support.files import FIXTURES
from tests.support.processes import wait_for
from tests.support.scripts import script
from tests.support.training import paths

SLURM = ["--scheduler=slurm", "--device=cpu", "--skip_checks"]
IN_SLURM = {"SLURM_JOB_ID": "1", "SLURM_ARRAY_TASK_ID": "0"}


@pytest.fixture
def programs(programs):
    programs(sbatch="cat >submitted; echo 1", scontrol="", squeue="", srun="touch started")
    return programs


def frozen_job(**flags):
    return FrozenJob.of(unchecked_plan(resolve({"config": "tiny", "model_unique": "run", "lr": 0.25, **flags})))


def run_submitted():
    return subprocess.run(["bash", "submitted"], env=os.environ | IN_SLURM, timeout=60).returncode


def verified(fm, run="run"):
    return json.loads(fm("verify", run, "--json").out)


def test_verify_notices_any_bit_of_what_a_job_starts_from(fm, programs):
    assert fm(*script(""), *SLURM).status == 0
    job = frozen_job()
    SpeedRecord(conditions="c", steps=9, choices=SpeedChoices(recomputed_blocks=1, compile=False, loss_chunk=2)).keep(
        paths().speed
    )
    files = [job.save(), *map(Path, job.thaw_configs().values()), paths().job_script, paths().speed]
    assert (len(files), verified(fm)["damage"], verified(fm)["unchecked"]) == (5, [], [])
    dice = random.Random(0)
    for path in files:
        content = path.read_bytes()
        for at in dice.sample([at for at, byte in enumerate(content) if not chr(byte).isspace()], 6):
            flip_bit(path, at, dice.randrange(5))
            assert [Path(one["path"]).absolute() for one in verified(fm)["damage"]] == [path.absolute()], at
            path.write_bytes(content)
    (archive,) = paths().snapshots.glob("*.zip")
    flip_bit(archive)
    assert [one["path"] for one in verified(fm)["damage"]] == [str(archive)]


def test_those_of_the_first_release_are_said_to_be_unchecked(fm):
    shutil.copytree(FIXTURES / "format-1/lab", ".", dirs_exist_ok=True)
    for run, name in [("in-slurm", "job.script"), ("grid-lr_1", "4dbf2ef1cf09.json")]:
        result = verified(fm, run)
        assert (result["damage"], [f"{name} has no checksum" in line for line in result["unchecked"]]) == ([], [True])


def test_an_edited_job_is_refused_until_its_checksum_is_deleted(fm):
    file = frozen_job().save()
    file.write_text(file.read_text().replace("0.25", "0.35"))
    for words in (["detached", file], ["node", file, "--job=1", "--start=0"]):
        outcome = fm(*words)
        assert (outcome.status, "were edited" in outcome.err, 'line with "checksum"' in outcome.err) == (1, True, True)
    file.write_text("".join(line for line in file.read_text().splitlines(True) if '"checksum"' not in line))
    assert FrozenJob.load(file).requested["lr"].value == 0.35


def test_the_script_writes_the_job_again_before_it_restarts_the_nodes(fm, programs):
    outcome = paths().absolute().outcome
    first = f'touch once; echo damaged >"$job"; echo running >{outcome}'
    second = f'cp "$job" received.json; echo 0 >{outcome}'
    programs(srun=f"job=$(ls {paths().jobs}/*.json); if [ -e once ]; then {second}; else {first}; fi")
    assert fm(*script(""), *SLURM).status == 0
    assert run_submitted() == 0
    assert FrozenJob.load(Path("received.json")).paths.run_id == "run"


def test_so_does_the_ssh_head_which_tells_on_event_every_field_when_it_gives_up(monkeypatch):
    flags = {"scheduler": "ssh", "hosts": "a,b", "max_restarts": 1, "on_event": "cp /dev/stdin event.json"}
    plan = unchecked_plan(resolve({"config": "tiny", "model_unique": "run", **flags}))
    file, seen = FrozenJob.of(plan).file, []

    def run_nodes(*_, **__):
        seen.append(FrozenJob.read(file))
        flip_bit(file)
        if len(seen) == 1:
            paths().outcome.write_text("running")
        return "a"

    monkeypatch.setattr(ssh, "healthy_hosts", lambda *_, **__: ["a", "b"])
    monkeypatch.setattr(ssh._Head, "_run_nodes", run_nodes)
    assert scheduler_of(plan).run(plan) == 1
    assert [job is not None for job in seen] == [True, True]
    wait_for(lambda: Path("event.json").exists() and Path("event.json").read_text())
    fields = {"event", "run_id", "time", "logs", "outcome", "next", "step", "diagnosis"}
    assert json.loads(Path("event.json").read_text()).keys() == fields


def test_a_task_of_an_array_runs_an_edited_script_only_without_its_checksum(fm, programs):
    run = paths(fm("sweep", *script(""), *SLURM, "--hang_timeout=1,2", "--json").json["runs"][0]["run_id"])
    whole = run.job_script.read_text()
    run.job_script.write_text(whole.replace("--export=ALL", "--export=NONE"))
    assert (run_submitted(), Path("started").exists()) == (1, False)
    status = fm("status", run.run_id, "--json").json
    assert status["state"] == "failed"
    assert "job.script fails its checksum" in Path(status["diagnosis"]["log"]).read_text()

    run.job_script_checksum.rename("checksum")
    run_submitted()
    Path("started").unlink()
    Path("checksum").rename(run.job_script_checksum)
    run.job_script.write_text(whole)
    run_submitted()
    assert Path("started").exists()


def test_a_config_that_is_damaged_in_one_attempt_is_whole_for_the_next(monkeypatch):
    plan = thaw_plan(frozen_job(max_restarts=1).save())
    config, seen = Path(plan.job.model.config_path), []

    def attempt(*_):
        seen.append(config.read_bytes())
        flip_bit(config)
        return NodeReport(node=0, failures=[Diagnosis.of(LaunchError("It died.", retryable=True))])

    monkeypatch.setattr(node, "run_attempt", attempt)
    assert Local().run(plan) == 1
    assert seen == [seen[0]] * 2
    # With no sound copy to go by, nothing is started.
    assert (Local().run(plan), len(seen)) == (1, 2)
