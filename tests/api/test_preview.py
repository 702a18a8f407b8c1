import os
import shutil

import pytest

from launcher.config.job import TrainJob
from launcher.data import preview
from launcher.runs.tool_calls import PreviewRequest
from tests.support.chats import answer, user
from tests.support.files import pairs, write, write_lines
from tests.support.training import MODEL, as_args, small_flags, train

LONG_CHAT = {"messages": [user("q"), answer("a" * 100)]}


def looked_at(**settings):
    usual = {"model_config": str(write("model.json", MODEL)), "tokenizer_path": "bytes", "max_length": 64}
    values = TrainJob.from_values(usual | settings).to_values()
    return preview.preview(
        PreviewRequest(settings=values, cache_dir="cache", vocabulary=259, rows_per_step=1, resumed="")
    )


def test_a_mistake_is_said_before_the_job_is_queued(fm, queue):
    write("json.py", "raise SystemExit('the working folder shadows a module')")
    outcome = fm(*queue, *as_args(small_flags(data=write_lines("a.jsonl", [LONG_CHAT]))))
    assert (outcome.status, "--max_length 120 would hold" in outcome.err) == (0, True)
    assert os.path.exists("submitted")
    assert not os.path.exists("data/cache")


def test_data_that_the_job_would_refuse_is_not_queued(fm, queue):
    flags = as_args(small_flags(data=write_lines("a.jsonl", [{"prompt": "q", "chosen": "a", "rejected": "b"}])))
    outcome = fm(*queue, *flags)
    assert (outcome.status, "a.jsonl:1: chosen and rejected" in outcome.err) == (2, True)
    assert not os.path.exists("submitted")
    assert fm(*queue, *flags, "--skip_checks").status == 0


def test_of_large_data_only_the_start_is_looked_at(monkeypatch):
    monkeypatch.setattr(preview, "WHOLE_UP_TO_BYTES", 100)
    found = looked_at(data=str(write_lines("a.jsonl", [*[LONG_CHAT] * 600, {"broken": 1}])), eval_share=0.001)
    assert ["500 of the first 500 records" in warning for warning in found.warnings] == [True]
    assert not found.refusal

    found = looked_at(data=str(write_lines("b.jsonl", [*[{"text": ""}] * 600, {"text": "late"}])))
    assert ["Going by its first 500 records" in warning for warning in found.warnings] == [True]
    assert not found.refusal


def test_what_may_work_on_the_nodes_is_only_a_warning():
    write("t.py", "import only_in_the_container")
    config = write("mix.json", [{"path": str(write("a.txt", "text")), "transforms": "t.py"}])
    for found in (looked_at(dataset_config=str(config)), looked_at(data="a.txt", tokenizer_path="./none.model")):
        assert (len(found.warnings), found.refusal) == (1, "")


@pytest.mark.parametrize("change", ["seed", "max_length", "records"])
def test_a_resume_on_other_data_is_refused_before_the_launch_and_the_state_stays(fm, quick_starts, change):
    train(train_iters=2)
    assert "already finished" in fm(*as_args(small_flags(train_iters=2))).err
    shutil.rmtree("data/checkpoints/logs")
    if change == "records":
        write_lines("pairs.jsonl", pairs(100))
    outcome = fm(*as_args(small_flags(train_iters=4, **({} if change == "records" else {change: 48}))))
    assert (outcome.status, "The data has changed since step 2" in outcome.err) == (2, True)
    assert not os.path.exists("data/checkpoints/logs")


@pytest.mark.parametrize(("reports", "is_queued"), [(True, False), (False, True)])
def test_a_long_look_is_waited_for_while_it_gets_on(fm, queue, monkeypatch, reports, is_queued):
    child = f"""
import time
from launcher import progress
for step in range(50):
    if {reports} or not step:
        progress.report(step)
    time.sleep(0.1)
print('{{{{"refusal": "another base"}}}}')
"""
    monkeypatch.setattr("launcher.api.preview.CHILD_CODE", child)
    monkeypatch.setattr("launcher.api.preview.TIMEOUT_S", 2)
    outcome = fm(*queue, *as_args(small_flags()))
    assert (os.path.exists("submitted"), "got nowhere in 2 s" in outcome.err) == (is_queued,) * 2
    assert ("another base" in outcome.err) != is_queued


def test_a_split_that_an_unknown_family_cannot_take_is_not_queued(fm, queue):
    model = {"model_type": "mamba", "vocab_size": 259, "hidden_size": 16, "num_hidden_layers": 1}
    outcome = fm(*queue, *as_args(small_flags(model=model, n_gpus=2, tp_size=2)))
    assert (outcome.status, "tp_size" in outcome.err, os.path.exists("submitted")) == (2, True, False)
