import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.config.job import JobPaths, TrainJob
from launcher.config.settings import JOB_SPECS
from launcher.config.trainer_args import parse_trainer_args, render_trainer_args, with_arguments
from launcher.errors import InputError
from tests.support.files import FIXTURES

PATHS = JobPaths(save="s/", save_model="m/", log_dir="l", tensorboard="t/", cache_dir="c")
TEXTS = st.sampled_from(["a", "--lr", "-x", "a=b", "größe $x", "--", " "])


def values_of(spec):
    choices = [st.sampled_from(spec.words)] if spec.words else []
    if spec.kind:
        kinds = {bool: st.booleans(), int: st.integers(4, 200), float: st.sampled_from([0.25, 1e-5]), str: TEXTS}
        choices.append(kinds[spec.kind])
    return st.one_of(choices)


@given(st.fixed_dictionaries({}, optional={key: values_of(spec) for key, spec in JOB_SPECS.items() if not spec.inert}))
def test_a_worker_reads_back_the_job_that_the_launcher_rendered(values):
    job = TrainJob.from_values(values, PATHS)
    parsed = parse_trainer_args(render_trainer_args(job))
    assert parsed.to_values() == job.to_values()
    assert parsed.paths == PATHS or not job.checkpoint.save


def test_the_arguments_that_the_first_release_printed_mean_what_they_meant():
    data = FIXTURES / "format-1/lab/data/checkpoints"
    args = json.loads((data / "logs/tuned/run.json").read_text())["entry_args"]
    as_its_trainer_read_them = json.loads((data / "tuned/2/checkpoint.json").read_text())["settings"]
    job = parse_trainer_args(args)
    assert all(job.to_values()[key] == value for key, value in as_its_trainer_read_them.items() if key in JOB_SPECS)
    assert render_trainer_args(job) == args


def test_later_arguments_win_in_any_spelling():
    job = with_arguments(TrainJob.from_values({"lr": 1}), ["--LR=2", "--batch-size", "3", "--offload", "--load", "x"])
    assert (job.schedule.lr, job.batch.batch_size, job.parallel.offload, job.checkpoint.resume_ckpt) == (
        2,
        3,
        True,
        "x",
    )


@pytest.mark.parametrize(
    ("args", "words"),
    [(["--lr"], "--lr needs a value"), (["stray"], "no argument 'stray'"), (["--batch_sise", "2"], "--batch_size")],
)
def test_a_bad_argument_is_named(args, words):
    with pytest.raises(InputError, match=words):
        parse_trainer_args(args)


def test_arguments_after_the_dashes_are_checked_like_flags(fm):
    outcome = fm("--config=tiny", "--dry-run", "--", "--tp_size", "3")
    assert (outcome.status, "tp_size 3 does not divide" in outcome.err) == (2, True)
