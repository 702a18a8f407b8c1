import math
import random

import pytest

from launcher.pretrain.divergence.detector import SpikeDetector
from launcher.runs.manifest import SeenStep, TrainState


def spikes_in(losses, harm=lambda step: 0, norms=None, targets=4000):
    """`losses` are those of sound weights on each step's rows; `harm` is what the weights of a step add to any."""
    state, now = TrainState(), 0
    detector = SpikeDetector(state, lambda rows: sum(losses[row] for row in rows) / len(rows) + harm(now + 1))
    for now, loss in enumerate(losses, 1):
        detector.observe(now, SeenStep(now - 1, loss + harm(now), targets, norms[now - 1] if norms else 1.0))
    return state.spikes


def falling(seed, steps=300, noise=0.03):
    dice = random.Random(seed)
    return [2 + 6 * math.exp(-step / 30) + dice.gauss(0, noise) for step in range(steps)]


@pytest.mark.parametrize("seed", range(5))
def test_a_spike_is_found_at_its_first_step_and_ends_with_the_recovery(seed):
    (spike,) = spikes_in(falling(seed), harm=lambda step: 1.5 * 0.8 ** (step - 200) * (step >= 200))
    assert (spike.step, spike.measure) == (200, "loss")
    assert 205 < spike.ended < 220


@pytest.mark.parametrize("seed", range(5))
def test_a_slow_divergence_is_found_too(seed):
    (spike,) = spikes_in(falling(seed), harm=lambda step: 0.03 * max(0, step - 200))
    assert 205 < spike.step < 230
    assert spike.ended is None


def test_a_blow_up_in_the_second_step():
    assert [spike.step for spike in spikes_in([4.5] * 3, harm={1: 0, 2: 121.5, 3: 4.2, 4: 3}.get)] == [2]


@pytest.mark.parametrize("seed", range(20))
def test_no_data_is_hard_enough_for_an_alarm(seed):
    dice = random.Random(seed)
    losses = [dice.lognormvariate(-2, 2) + 5 * (step > 150) for step in range(300)]
    norms = [min(loss, 1) * dice.lognormvariate(0, 0.5) for loss in losses]
    assert not spikes_in(losses, norms=norms, targets=dice.choice([1, 30, 4000]))


@pytest.mark.parametrize(("late", "steps"), [([500], [101]), ([20, 30, 40], [101]), ([20, 1, 20], [])])
def test_the_gradients_norm_counts_if_it_blows_up_or_stays_high(late, steps):
    norms = [1.0] * 100 + late + [1.0] * 50
    found = spikes_in([2.0] * len(norms), norms=norms)
    assert [(spike.step, spike.measure) for spike in found] == [(step, "grad_norm") for step in steps]
    assert all(spike.ended for spike in found)


def test_an_absurd_loss_counts_even_if_its_update_leaves_a_model_that_only_guesses():
    harm = {3: 3e6}
    norms = [1.0, 1.0, 5e8] + [0.0] * 20
    (spike,) = spikes_in([5.6] * len(norms), harm=lambda step: harm.get(step, 0), norms=norms)
    assert (spike.step, spike.measure, spike.ended) == (3, "loss", None)


@pytest.mark.parametrize(
    ("loss", "zeros", "found"),
    [(5.6, 40, [(11, None)]), (5.6, 5, [(11, 19)]), (5.6, 2, []), (0.0, 40, [])],
    ids=["for good", "for a while", "twice", "known by heart"],
)
def test_a_gradient_that_vanishes_counts_while_there_is_something_to_learn(loss, zeros, found):
    norms = ([1.0] * 10 + [0.0] * zeros + [1.0] * 40)[:50]
    assert [(spike.step, spike.ended) for spike in spikes_in([loss] * 50, norms=norms)] == found
