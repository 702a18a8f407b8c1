"""Real trainings, whose weights are wrecked by an update on certain rows."""

import itertools
import random

import pytest
import torch

from launcher import progress
from launcher.config.trainer_args import parse_trainer_args
from launcher.errors import FailureKind, LaunchError
from launcher.pretrain.build import build_trainer
from launcher.runs.checkpoints import list_checkpoints
from launcher.runs.manifest import ExportMark
from launcher.runs.metrics import Diverged, Recovered, RolledBack, read_trainer_events
from tests.pretrain.helpers import steps_kept, stop_after
from tests.pretrain.ranks import on_ranks, train_on_ranks
from tests.support.files import pairs, sentences, write, write_lines
from tests.support.training import as_args, losses, paths, small_flags, train, trainer

FLAGS = {"train_iters": 40, "save_iters": 10, "save_total_limit": 1, "lr": 3e-3}
ROWS_PER_STEP = 4


def poisoned(run, is_poison, factor=40):
    """`is_poison` gets a step's first row."""
    step = run.optimizer.step

    def wrecking(*args, **options):
        step(*args, **options)
        if is_poison(run.state.rows):
            with torch.no_grad():
                run.model.hf_model.model.norm.weight.mul_(-factor)

    run.optimizer.step = wrecking
    return run


def in_step(step):
    return lambda row: row == (step - 1) * ROWS_PER_STEP


def logged(kind, run="run"):
    return [event for event in read_trainer_events(paths(run)) if isinstance(event, kind)]


@pytest.mark.parametrize("step", [15, 20], ids=["between saves", "on a save"])
def test_the_last_checkpoint_from_before_a_spike_outlasts_the_retention(step, capfd):
    poisoned(trainer(**FLAGS), in_step(step)).train()
    (event,) = logged(Diverged)
    assert (event.spike.step, event.spike.kept) == (step + 1, 10)
    assert event.spike.value == pytest.approx(losses()[step], rel=1e-4)
    assert [(one.step, one.manifest.sound) for one in list_checkpoints(paths().checkpoints)] == [
        (40, False),
        (10, True),
    ]
    assert "without having recovered" in capfd.readouterr().err


def test_it_stays_after_the_run_has_recovered_too():
    run = poisoned(poisoned(trainer(**FLAGS), in_step(15), 40), in_step(17), 1 / 40)
    run.train()
    assert [event.spike.step for event in logged(Recovered)] == [16]
    assert steps_kept() == [40, 10]


def test_stop_leaves_the_sound_checkpoint_as_the_latest():
    with pytest.raises(LaunchError, match=r"diverged: the loss went from .* at step 21") as raised:
        poisoned(trainer(**FLAGS, on_divergence="stop"), in_step(20)).train()
    assert (raised.value.kind, raised.value.retryable, steps_kept()) == (FailureKind.DIVERGENCE, False, [10])


def test_weights_so_large_that_every_logit_is_0_stop_the_run():
    run = trainer(**FLAGS, on_divergence="stop")
    embedding = run.model.hf_model.get_input_embeddings().weight
    run.optimizer.step = lambda *_, **__: embedding.data.fill_(1e25)  # The norms' squares overflow.
    with pytest.raises(LaunchError, match=r"diverged: the gradient's norm went from \S+ to 0 at step 2"):
        run.train()


def skipping(run, rows):
    """A run that never sees those rows, by other means than a rollback's."""
    batch, (first, end) = run.dataloader.mixture.batch, rows
    run.dataloader.mixture.batch = lambda start, count: batch(start + (end - first) * (start >= first), count)
    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "save_iters", "rows"), [(25, 20, (80, 104)), (25, 100, (40, 104)), (20, 10, (40, 80))]
)
def test_a_rollback_gives_the_losses_of_a_run_without_those_rows(step, save_iters, rows):
    flags = FLAGS | {"save_iters": save_iters, "model": {"init_std": 0.1}}
    poisoned(trainer(**flags, on_divergence="rollback"), in_step(step)).train()
    assert [event.rows for event in logged(RolledBack)] == [rows]
    skipping(trainer("plain", **flags), rows).train()
    assert losses() == losses("plain")


@pytest.mark.slow
def test_a_resume_after_a_rollback_skips_the_same_rows_and_an_epoch_ends_sooner(monkeypatch):
    flags = FLAGS | {"train_iters": None, "epochs": 1, "save_iters": 100, "on_divergence": "rollback", "packing": False}
    poisoned(trainer("unbroken", **flags), in_step(25)).train()
    run = poisoned(trainer(**flags), in_step(25))
    with monkeypatch.context() as patch:
        patch.setattr(progress, "stop_requested", lambda: bool(run.state.passed_over) and run.state.step == 4)
        run.train()
    assert steps_kept()[0] == 5
    assert train(**flags) == losses("unbroken")
    assert len(losses()) == 200 // ROWS_PER_STEP - 16


@pytest.mark.slow
@pytest.mark.parametrize("last_step", [30, 99], ids=["stopped", "finished"])
def test_a_run_that_only_warned_can_be_rolled_back_by_a_resume(last_step, monkeypatch, fm, quick_starts):
    run = poisoned(trainer(**FLAGS), in_step(15))
    with monkeypatch.context() as patch:
        patch.setattr(progress, "stop_requested", lambda: run.state.step == last_step)
        run.train()
    assert fm(*as_args(small_flags(**FLAGS, on_divergence="rollback"))).status == 0
    latest = list_checkpoints(paths().checkpoints)[0]
    assert (latest.step, latest.manifest.sound) == (40, True)
    assert ExportMark.read(paths().final / "fmlaunch.json").sequence == latest.sequence
    assert [event.rows for event in logged(RolledBack)] == [(40, 64)]
    assert (len(losses()), max(losses())) == (40, losses()[0])


def test_rollbacks_give_up():
    run = trainer(**FLAGS, on_divergence="rollback")
    with pytest.raises(LaunchError, match="again after 3 rollbacks"):
        poisoned(run, lambda _: run.state.step == 14).train()
    assert steps_kept() == [10]


def test_weights_that_turn_to_nan_are_rolled_back_too():
    poisoned(trainer(**FLAGS, on_divergence="rollback"), in_step(15), float("nan")).train()
    assert (len(logged(RolledBack)), len(losses())) == (1, 40)


def test_a_rate_that_is_far_too_high_is_noticed_in_the_first_steps():
    train(lr=5, warmup_iters=1, train_iters=4, save_iters=1, save_total_limit=1)
    assert (logged(Diverged)[0].spike.step, steps_kept()) == (3, [4, 1])


def roll_back_as_rank(args):
    poisoned(build_trainer(parse_trainer_args(args)), in_step(15)).train()


@pytest.mark.slow
@on_ranks
def test_two_ranks_roll_back_as_one_does():
    flags = FLAGS | {"train_iters": 20, "on_divergence": "rollback"}
    poisoned(trainer("one", **flags), in_step(15)).train()
    two = train_on_ranks(2, "two", worker=roll_back_as_rank, batch_size=2, **flags)
    assert two == pytest.approx(losses("one"), abs=1e-4)
    assert len(logged(RolledBack, "two")) == 1


def noise(dice, count):
    return ["".join(dice.choices("#$%&0123456789QXZ", k=50)) for _ in range(count)]


@pytest.mark.slow
def test_batches_of_one_row_raise_no_alarm():
    """Most answers are soon known by heart, and a few can never be."""
    dice = random.Random(0)
    records = [*pairs(30), *({"input": f"{n}?", "output": "yes"} for n in range(60))]
    records += [{"input": "?", "output": text[: dice.randint(1, 50)]} for text in noise(dice, 6)]
    curve = train(data=write_lines("mixed.jsonl", records), batch_size=1, packing=False, train_iters=400, lr=3e-3)
    assert max(curve[200:]) > 20 * min(curve[200:])
    assert not logged(Diverged)


@pytest.mark.slow
def test_a_change_of_mixture_raises_no_alarm(monkeypatch):
    write("easy.txt", "\n".join(sentences(400)))
    write("hard.txt", "\n".join(noise(random.Random(0), 400)))
    sources = [{"path": "easy.txt", "abs_weight": 1, "allow_repeat": False}, {"path": "hard.txt", "abs_weight": 0.001}]
    curve = train(dataset_config=write("both.json", sources), train_iters=120, save_iters=7)
    assert max(later - earlier for earlier, later in itertools.pairwise(curve)) > 2
    stop_after(50, monkeypatch, run="changed", data="easy.txt", train_iters=100)
    train("changed", data="hard.txt", train_iters=100, restart_data=True)
    assert not logged(Diverged) + logged(Diverged, "changed")
