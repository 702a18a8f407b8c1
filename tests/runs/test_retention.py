"""Real trainings with scripted evaluations. What should be kept is worked out here, from the script alone."""

import math
import random
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from launcher.errors import InputError
from launcher.runs.checkpoints import list_checkpoints
from launcher.runs.retention import best_step
from tests.pretrain.divergence.test_guard import in_step, poisoned
from tests.support.files import read_lines, sentences, write
from tests.support.training import as_args, evaluations, paths, small_flags, train, trainer

FLAGS = {"eval_share": 0.1, "eval_rows": 2, "save_total_limit": 1, "save_iters": 2, "keep_best": 1, "lr": 1e-3}


class Killed(BaseException):
    pass


class Scripted:
    def __init__(self, run, score_of):
        self.run, self.real, self.score_of = run, run.evaluator, score_of
        self.fingerprint = self.real.fingerprint
        run.evaluator = self

    def evaluate(self):
        return replace(self.real.evaluate(), task_losses=[self.score_of(self.run.state.step)], task_targets=[1])


def scripted(score_of, **flags):
    return Scripted(trainer(**FLAGS | flags), score_of).run


def kept():
    return sorted(checkpoint.step for checkpoint in list_checkpoints(paths().checkpoints))


@pytest.mark.parametrize("seed", range(4))
def test_the_latest_the_best_and_the_multiples_stay_through_restarts_ties_and_nans(seed):
    dice = random.Random(seed)
    scores = {step: dice.choice([1.0, 1.0, 2.0, dice.uniform(0, 3), math.nan]) for step in range(25)}
    latest, best = dice.randint(1, 2), dice.randint(1, 2)
    flags = {"save_total_limit": latest, "keep_best": best, "keep_every": 10, "eval_iters": 3, "async_save": seed % 2}
    saved = set()
    for end in (*sorted(dice.sample(range(1, 24), 2)), 24):
        scripted(scores.get, train_iters=end, **flags).train()
        saved |= {*range(2, end, 2), end}
        ranked = sorted((step for step in saved if not math.isnan(scores[step])), key=lambda step: (scores[step], step))
        assert kept() == sorted({*sorted(saved)[-latest:], *ranked[:best], *(saved & {10, 20})})
    assert best_step(paths().checkpoints) == ranked[0]


def test_a_checkpoint_whose_evaluation_was_cut_short_is_evaluated_at_the_next_start():
    def killed_at_the_end(step):
        if step == 5:
            raise Killed
        return 2.0

    with pytest.raises(Killed):
        scripted(killed_at_the_end, train_iters=5).train()
    scripted(lambda step: 1.0 if step == 5 else 3.0, train_iters=8).train()
    assert kept() == [5, 8]


def test_what_a_rollback_has_undone_is_not_the_best_however_it_scored():
    flags = {"train_iters": 18, "save_iters": 5, "lr": 3e-3}
    run = scripted(lambda step: 0.1 if step == 18 else 2.0, **flags)
    poisoned(run, in_step(17)).train()
    assert best_step(paths().checkpoints) == 18
    scripted(lambda step: 1.0 if step == 20 else 2.0, **flags | {"train_iters": 26}, on_divergence="rollback").train()
    assert (kept(), best_step(paths().checkpoints)) == ([15, 20, 26], 20)


def test_scores_on_other_evaluation_data_are_not_compared():
    scripted(lambda step: step / 10, train_iters=4).train()
    scripted(lambda step: 5.0 if step == 8 else 6.0, train_iters=10, eval_rows=3).train()
    assert (kept(), best_step(paths().checkpoints)) == ([2, 8, 10], 8)


def test_keep_best_is_refused_without_evaluation_data_and_idle_settings_are_named(fm):
    with pytest.raises(InputError, match="keep_best chooses by eval_loss"):
        trainer(keep_best=1)
    assert "keep_every has no effect" in fm(*as_args(small_flags(keep_every=500)), "--dry-run").err
    flags = small_flags(keep_every=6, save_iters=4, save_total_limit=1)
    assert "one every 12 steps" in fm(*as_args(flags), "--dry-run").err
    train()
    with pytest.raises(InputError, match="none is the best"):
        best_step(paths().checkpoints)


@pytest.mark.slow
def test_the_commands_name_the_best_of_a_run_that_overfits_and_it_scores_as_it_did(fm, quick_starts):
    write("train.txt", "\n".join(sentences(3)))
    write("a.txt", "\n".join(sentences(20, 1)))
    write("b.txt", "Quite other: 12345!")
    flags = {"data": "train.txt", "eval_data": "a.txt,b.txt", "train_iters": 60, "save_iters": 5}
    assert fm(*as_args(small_flags(**flags, keep_best=1, save_total_limit=1))).status == 0
    best = min(evaluations(), key=evaluations().get)
    assert best < 60
    assert kept() == [best, 60]

    scored = fm("eval", "run", "--step=best", "--json").json
    (logged,) = (line for line in read_lines(paths().metrics) if line["step"] == best and "eval_loss" in line)
    assert (scored["step"], scored["loss"]) == (best, pytest.approx(logged["eval_loss"], rel=1e-5))
    alone = fm("eval", "run", "--step=best", "--eval_data=b.txt", "--json").json
    assert logged["eval_loss_by_task"]["b.txt"] == pytest.approx(alone["loss"], rel=1e-5)
    assert fm("export", "run", "--step=best", "--json").json["step"] == best
    assert fm("generate", "run", "--step=best", "--prompt=a", "--max_new_tokens=2", "--json").json["step"] == best
    assert f"The best is {best}," in fm("status", "run").out
    assert "neither a step nor `best`" in fm("export", "run", "--step=worst").err


def test_the_best_outlasts_damage_to_its_score():
    scripted(float, train_iters=4).train()
    write(paths().checkpoints / "2" / "score.json", b"\0" * 99)
    scripted(float, train_iters=8).train()
    assert kept() == [2, 8]


def test_the_best_is_among_all_of_one_training_also_after_going_back_by_hand_but_not_after_starting_anew():
    scripted(float, train_iters=4).train()
    scripted(float, train_iters=8, resume=paths().checkpoints / "4").train()
    assert (kept(), best_step(paths().checkpoints)) == ([2, 4, 8], 2)
    scripted(lambda _: 9.0, train_iters=1, resume="never").train()
    assert best_step(paths().checkpoints) == 1


def test_an_adapters_base_stays_for_as_long_as_the_adapter_does(fm):
    train(train_iters=2)
    flags = {"pretrained_model": paths().checkpoints / "2", "lora_r": 2}
    train("adapter", train_iters=1, **flags)
    train(train_iters=3, save_total_limit=1)
    assert kept() == [2, 3]

    flags["pretrained_model"].rename("moved")
    assert "run/2, which is gone" in fm(*as_args(small_flags("adapter", **flags))).err
    Path("moved").rename(flags["pretrained_model"])
    for folder in (paths("adapter").checkpoints, paths("adapter").logs):
        shutil.rmtree(folder)
    train(train_iters=4, save_total_limit=1)
    assert kept() == [4]
