"""A mixture that changes in mid-run. Each row names its source and its record, so no count of ours is trusted."""

import json
import os
import random
import shutil
from collections import Counter, defaultdict
from pathlib import Path

import pytest

from launcher.config.trainer_args import parse_trainer_args
from launcher.errors import InputError
from launcher.pretrain.build import build_trainer
from launcher.runs.checkpoints import find_checkpoint
from launcher.runs.metrics import Diverged, RolledBack
from launcher.runs.sources import SourcesReport
from tests.pretrain.divergence.test_guard import in_step, logged, poisoned
from tests.pretrain.helpers import stop_after
from tests.pretrain.ranks import train_on_ranks
from tests.support.data import prepared
from tests.support.files import sentences, write
from tests.support.labs import contains, enter_lab, expected, expected_losses
from tests.support.logs import recorded_plan
from tests.support.training import as_args, losses, paths, small_flags, train, trainer

RECORDS = 50
TOKENS_PER_RECORD = 5
FLAGS = {"dataset_config": "./mix.json", "packing": False, "lr": 1e-3, "lr_scheduler": "constant"}


def entries(**weights):
    for name in "abcd":
        if not os.path.exists(f"{name}.txt"):
            write(f"{name}.txt", "\n".join(f"{name}{number:03}" for number in range(RECORDS)))
    return [{"task_name": name, "path": f"{name}.txt", "abs_weight": weight} for name, weight in weights.items()]


def mix(**weights):
    write("mix.json", entries(**weights))


def text_of(ids):
    return bytes(id - 3 for id in ids if id > 2).decode()


def rows_of(mixture, start, end):
    return [text_of(mixture.documents(row)[0].tolist()[1:]) for row in range(start, end)]


def trained_rows(run):
    """What the model is really given."""
    seen = []
    step = run.forward_backward_optimize

    def spy(batches, lr):
        for batch in batches:
            text = text_of(batch.targets.tolist())
            seen.extend(text[at : at + 4] for at in range(0, len(text), 4))
        return step(batches, lr)

    run.forward_backward_optimize = spy
    run.train()
    return seen


def assert_each_source_goes_epoch_by_epoch(rows):
    by_source = defaultdict(list)
    for row in rows:
        by_source[row[0]].append(row)
    for own in by_source.values():
        for start in range(0, len(own), RECORDS):
            epoch = own[start : start + RECORDS]
            assert len(set(epoch)) == len(epoch)


def test_sources_are_reweighted_added_dropped_and_taken_up_with_no_row_replayed_or_skipped(fm, capfd):
    plans = [{"a": 3, "b": 1}, {"b": 3, "a": 1}, {"c": 1, "a": 1, "b": 2}, {"c": 1, "b": 1}, {"a": 1, "c": 1}]
    rows = []
    for number, weights in enumerate(plans, 1):
        mix(**weights)
        new = trained_rows(trainer(train_iters=12 * number, **FLAGS))
        assert Counter(row[0] for row in new) == {name: 48 * w // sum(weights.values()) for name, w in weights.items()}
        rows += new
    assert_each_source_goes_epoch_by_epoch(rows)
    unbroken = rows_of(prepared(entries=entries(a=1), packing=False, max_length=64).train, 0, 84)
    assert [row for row in rows if row[0] == "a"] == unbroken

    said = capfd.readouterr().err
    for change in ("a 75.0% -> 25.0%", "c is added, with 25.0%", "a is dropped", "a is taken up again, with 50.0%"):
        assert f"Changed: {change}" in said

    counts = Counter(row[0] for row in rows)
    recorded_plan()
    assert fm("status", "run", "--json").json["sources"] == [
        {"name": name, "tokens": TOKENS_PER_RECORD * counts[name], "epochs": counts[name] / RECORDS, "share": share}
        for name, share in (("a", 0.5), ("b", 0), ("c", 0.5))
    ]


def test_another_order_unit_or_name_of_the_same_sources_changes_no_row(capfd):
    mix(a=3, b=1)
    whole = trained_rows(trainer("whole", train_iters=9, **FLAGS))
    rows = trained_rows(trainer(train_iters=3, **FLAGS))
    mix(b=0.25, a=0.75)
    rows += trained_rows(trainer(train_iters=6, **FLAGS))
    assert "of the tokens" not in capfd.readouterr().err
    first, second = entries(a=3, b=1)
    write("mix.json", [first | {"task_name": "web"}, second])
    assert rows + trained_rows(trainer(train_iters=9, **FLAGS)) == whole
    assert "a is now called web" in capfd.readouterr().err


def test_a_resume_that_keeps_no_source_or_has_other_content_under_a_name_is_refused():
    mix(a=1, b=1)
    train(train_iters=2, **FLAGS)
    mix(c=1, d=1)
    with pytest.raises(InputError, match=r"none of the sources that it had \(a, b\)"):
        trainer(**FLAGS)
    mix(a=1, b=1)
    write("b.txt", "other")
    with pytest.raises(InputError, match=r"(?s)b has other content.*another task_name"):
        trainer(**FLAGS)
    state = trainer(restart_data=True, **FLAGS).state
    assert (state.step, state.rows, state.source_tokens) == (2, 0, ())


def test_a_schedule_holds_from_its_steps_also_across_a_stop_and_another_batch(monkeypatch):
    mix(a={"0": 1, "4": 0.5, "8": 0}, b={"0": 0, "4": 0.5, "8": 1})
    whole = trained_rows(trainer("whole", train_iters=10, **FLAGS))
    assert [Counter(row[0] for row in whole[start:end]) for start, end in ((0, 16), (16, 32), (32, 40))] == [
        {"a": 16},
        {"a": 8, "b": 8},
        {"b": 8},
    ]
    stop_after(5, monkeypatch, train_iters=10, **FLAGS)
    assert train(train_iters=10, **FLAGS) == losses("whole")

    train("wider", train_iters=2, **FLAGS)
    rows = trained_rows(trainer("wider", train_iters=5, batch_size=8, **FLAGS))
    assert Counter(row[0] for row in rows[:16]) == {"a": 16}
    assert Counter(row[0] for row in rows[16:]) == {"a": 4, "b": 4}


@pytest.mark.parametrize("seed", range(10))
def test_any_schedule_gives_each_row_of_its_epochs_once_however_it_is_batched(seed):
    dice = random.Random(seed)
    weights = {
        name: {0: dice.randint(0, 3), **{dice.randint(1, 200): dice.randint(0, 3) for _ in "123"}} for name in "ab"
    }
    last = {name: weights[name] | {300: 1} for name in weights}
    mixture = prepared(entries=entries(**last, c=0.5), packing=False, epochs=2).train
    rows = rows_of(mixture, 0, mixture.length)
    assert Counter(rows) == {f"{name}{number:03}": 2 for name in "abc" for number in range(RECORDS)}
    assert_each_source_goes_epoch_by_epoch(rows)
    start, count = dice.randint(0, 200), dice.randint(1, 150)
    assert text_of(mixture.batch(start, count).targets.tolist()) == "".join(rows[start : start + count])


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        ({"100": 1}, "no value for step 0"),
        ({"0": 1, "soon": 2}, "step cannot be 'soon'"),
        ({"0": 1, "5": -1}, "abs_weight cannot be -1"),
        ({"0": 1, "1000": 1, "1e3": 2}, "two values for step 1000"),
        ({"0": 1, "7": 0}, "every abs_weight is 0 after step 7"),
    ],
)
def test_a_schedule_that_cannot_be_meant_is_refused(weight, message):
    with pytest.raises(InputError, match=message):
        prepared(entries=entries(a=weight))


def test_a_schedule_that_the_run_never_reaches_is_warned_of(fm):
    mix(a={"0": 1, "8000": 2}, b=1)
    assert "changes after step 8,000, but the run ends at 6" in fm("prepare", *as_args(small_flags(**FLAGS))).err


@pytest.mark.parametrize("is_cached", [True, False])
def test_a_rollback_across_a_change_meets_the_same_rows_or_stays_on_this_side_of_it(is_cached):
    flags = FLAGS | {"on_divergence": "rollback", "save_iters": 10}
    mix(a=1, b=1)
    train(train_iters=20, **flags)
    mix(b=1, c=1)
    if not is_cached:
        shutil.rmtree("data/cache")
    run = trainer(train_iters=40, **flags)
    planned = rows_of(run.dataloader.mixture, 0 if is_cached else 80, 400)
    if is_cached:
        (paths().checkpoints / "20" / "checkpoint.json").unlink()
    rows = trained_rows(poisoned(run, in_step(23)))

    (rollback,) = logged(RolledBack)
    assert rollback.spike.kept == (10 if is_cached else 20)
    again = rows[4 * 4 :]
    first = rollback.rows[1] - (0 if is_cached else 80)
    assert again == planned[first : first + len(again)]
    assert {row[0] for row in again} == {"b", "c"}
    assert sum(run.state.source_tokens) == run.state.tokens
    later = trainer(train_iters=41, **flags).dataloader.mixture
    assert rows_of(later, 0 if is_cached else 80, 400) == planned


def test_a_checkpoint_from_before_the_change_that_was_saved_after_it_still_has_it_ahead(monkeypatch):
    mix(a=1)
    train(train_iters=4, save_iters=2, **FLAGS)
    mix(a=1, b=1)
    run = trainer(train_iters=8, **FLAGS)
    planned = rows_of(run.dataloader.mixture, 0, 32)
    vars(run.state).update(vars(run.checkpointer.go_back_before(3)))
    run.state.step, run.state.rows = 3, 12
    run.checkpointer.save(run.state)
    assert trained_rows(trainer(train_iters=8, **FLAGS)) == planned[12:]
    assert not logged(Diverged)


def test_a_run_that_has_had_its_epochs_goes_on_with_an_added_source(fm):
    flags = FLAGS | {"epochs": 1, "train_iters": None}
    mix(a=1)
    train(**flags)
    mix(a=1, b=1)
    assert "already finished" not in fm(*as_args(small_flags(**flags)), "--dry-run").err
    assert sorted(trained_rows(trainer(**flags))) == [f"b{number:03}" for number in range(RECORDS)]


def test_a_run_of_the_first_release_takes_a_further_source(fm, quick_starts):
    enter_lab("format-1/lab")
    before = find_checkpoint(paths("tuned").checkpoints).manifest
    write("more.txt", "\n".join(sentences(30)))
    write("mix.json", [*json.loads(Path("mix.json").read_text()), {"path": "more.txt", "abs_weight": 1}])
    outcome = fm("resume", "tuned", "--train_iters=4", "--skip_checks")
    assert outcome.status == 0, outcome.err
    after = find_checkpoint(paths("tuned").checkpoints).manifest
    *kept, added = after.data_history.phases[-1].taken
    assert (sum(kept), added, "more.txt is added" in outcome.err) == (before.state.rows, 0, True)


@pytest.mark.slow
@pytest.mark.xdist_group("ranks")
def test_two_ranks_go_through_a_change_and_a_schedule_as_one_does():
    flags = FLAGS | {"global_batch_size": 4, "batch_size": 2}
    for run in ("one", "run"):
        mix(a=1, b=1)
        train(run, train_iters=3, **flags)
    mix(b={"0": 1, "5": 3}, c=1)
    alone = train("one", train_iters=8, **flags)
    train_on_ranks(2, "run", train_iters=8, **flags)
    assert losses() == pytest.approx(alone, abs=1e-5)
    states = [find_checkpoint(paths(run).checkpoints).manifest.state for run in ("one", "run")]
    assert states[0].source_tokens == states[1].source_tokens == (30, 95, 35)


def test_a_stored_history_score_and_trackers_state_are_still_used(fm):
    enter_lab("format-3/mixture")
    status, stored = fm("status", "mixed", "--json").json, expected("status-mixed.json")
    for key in ("sources", "trackers", "checkpoints"):
        assert stored[key]
        assert contains(status[key], stored[key])
    args = fm("resume", "mixed", "--train_iters=8", "--dry-run", "--json").json["entry_args"]
    build_trainer(parse_trainer_args(args)).train()
    assert losses("mixed") == pytest.approx(expected_losses("longer"), abs=1e-5)


def test_an_edited_file_is_named_as_such_before_the_launch_however_its_path_is_typed(fm):
    entries()
    train(data="a.txt,b.txt", train_iters=2)
    write("a.txt", "edited")
    for data in ("a.txt,b.txt", "./a.txt,b.txt"):
        outcome = fm(*as_args(small_flags(data=data)))
        assert (outcome.status, "a.txt has other content" in outcome.err) == (2, True)


def test_a_change_that_a_rollback_has_brought_nearer_is_reported_at_the_step_at_which_it_came():
    mix(a={"0": 1, "20": 0}, b={"0": 0, "20": 1})
    run = trainer(train_iters=24, on_divergence="rollback", save_iters=10, **FLAGS)
    rows = trained_rows(poisoned(run, in_step(13)))
    steps_of_b = sum(row[0] == "b" for row in rows) // 4
    assert [change.step for change in SourcesReport.read(paths().sources).mixtures] == [0, 24 - steps_of_b] != [0, 20]
