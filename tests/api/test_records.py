import json
import shutil
from pathlib import Path

import pytest

import launcher
from launcher.api.records import recorded_launch
from launcher.launch.frozen_job import FrozenJob
from launcher.runs.checkpoints import list_checkpoints
from launcher.runs.record import RunRecord
from launcher.storage import write_json
from tests.support.faults import flip_bit
from tests.support.files import pairs, write_lines
from tests.support.logs import recorded_plan
from tests.support.processes import processes_of, started, wait_for
from tests.support.training import as_args, paths, small_flags, train


@pytest.mark.parametrize(("key", "value"), [("warp_size", 9), ("lr_scheduler", "warp")])
def test_a_setting_of_a_later_release_names_both_versions(fm, monkeypatch, key, value):
    with monkeypatch.context() as later:
        later.setattr(launcher, "__version__", "7.0.0")
        job_file = FrozenJob.of(recorded_plan()).save()
    for file, part, kind in ((paths().record, "given", RunRecord), (job_file, "settings", FrozenJob)):
        content = json.loads(file.read_text())
        content[part]["given"][key] = {"value": value, "source": "cli", "where": "", "layer": 3}
        content.pop("checksum", None)
        write_json(file, content, kind.FORMAT)
    for words in (
        ["resume", "run"],
        ["eval", "run"],
        ["detached", job_file],
        ["node", job_file, "--job=1", "--start=0"],
    ):
        outcome = fm(*words)
        assert outcome.status == 2
        assert all(word in outcome.err for word in (key, "fmlaunch 7.0.0", f"fmlaunch {launcher.__version__}"))
    assert fm("status", "run", "--json").json["settings"][key]["value"] == value


def test_a_resume_takes_restart_data_only_from_its_own_flags():
    recorded_plan(restart_data="True")
    assert recorded_launch(paths(), {}).settings["restart_data"].value is False
    assert recorded_launch(paths(), {"restart_data": "True"}).settings["restart_data"].value is True


def test_a_resume_refuses_a_url(fm):
    recorded_plan()
    assert "not a URL" in fm("resume", "run", "--cache_dir=s3://b").err


@pytest.mark.slow
@pytest.mark.usefixtures("quick_starts")
def test_restart_data_applies_neither_to_a_restart_nor_to_a_later_resume(fm):
    train(train_iters=1)
    write_lines("pairs.jsonl", pairs(201))
    flags = small_flags(train_iters=10**5, save_iters=5, restart_data=True)
    with started(*as_args(flags)) as launch:
        wait_for(lambda: len(list_checkpoints(paths().checkpoints)) > 1)
        write_lines("pairs.jsonl", pairs(202))
        processes_of("run", rank=0)[0].kill()
        assert launch.wait(120) == 2
    status = fm("status", "run", "--json").json
    assert (status["restarts"], "data has changed" in status["diagnosis"]["cause"]) == (1, True)
    outcome = fm("resume", "run", "--train_iters=200")
    assert (outcome.status, "--restart_data" in outcome.err) == (2, True)


def learning_rate_of_a_resume(fm):
    return fm("resume", "run", "--dry-run", "--json").json["settings"]["lr"]["value"]


def damage(file):
    file.write_text(file.read_text().replace("0.25", "0.35"))


def test_a_damaged_copy_is_told_from_a_damaged_record_and_never_takes_its_place(fm):
    recorded_plan(lr=0.25)
    (copy,) = paths().launches.iterdir()
    damage(copy)
    assert [one["path"] for one in json.loads(fm("verify", "run", "--json").out)["damage"]] == [str(copy)]
    assert learning_rate_of_a_resume(fm) == 0.25
    for content in (copy.read_text(), "garbled"):
        paths().record.write_text(content)
        assert fm("resume", "run", "--dry-run").status == 2


def test_a_damaged_record_is_replaced_by_its_own_copy_and_not_by_the_newest(fm):
    recorded_plan(lr=0.25)
    (own,) = paths().launches.iterdir()
    recorded_plan(lr=0.5)
    paths().record.write_text(own.read_text()[:-9])
    assert learning_rate_of_a_resume(fm) == 0.25

    paths().record.write_text(own.read_text())
    damage(paths().record)
    refused = fm("resume", "run", "--dry-run")
    assert (refused.status, f"{own} over it" in refused.err) == (2, True)
    shutil.rmtree(paths().launches)
    assert learning_rate_of_a_resume(fm) == 0.35


def test_a_copy_of_the_first_release_has_no_checksum_and_is_compared(fm):
    recorded_plan(lr=0.25)
    next(paths().launches.iterdir()).rename(paths().launches / "20250101-120000-ab12.json")
    assert (learning_rate_of_a_resume(fm), fm("verify", "run").status) == (0.25, 0)
    damage(paths().record)
    assert fm("resume", "run", "--dry-run").status == 2


def test_a_jobs_damaged_config_is_written_again():
    job = FrozenJob.of(recorded_plan())
    file = Path(job.thaw_configs()["model_config"])
    content = file.read_bytes()
    flip_bit(file)
    assert Path(job.thaw_configs()["model_config"]).read_bytes() == content
