import pytest
import torch
from transformers import get_scheduler

from launcher.config.training import ScheduleSettings
from launcher.pretrain.optim.lr_schedule import LRSchedule

STEPS = [0, 1, 10, 20, 265, 510, 900, 901, 950, 1000, 1200]


def schedule(name, total=1000, start=0, **settings):
    """From the steps done to the multiplier."""
    values = {"lr_scheduler": name, "warmup_iters": 20, "drop_iters": 100, **settings}
    return LRSchedule(ScheduleSettings(**values), peak_lr=1.0, total_steps=total, rewarm_from=start).lr_after


@pytest.mark.parametrize(
    ("name", "begin", "factors"),
    [
        ("cosine", -1, [1, 0.868198, 0.55, 0.122925, 0.122473, 0.105768, 0.1, 0.1]),
        ("warmupstabledrop", -1, [1, 1, 1, 1, 0.991, 0.55, 0.1, 0.1]),
        ("warmupstableexp", 900, [1, 1, 1, 1, 0.993092, 0.707107, 0.5, 0.125]),
        (
            "warmupstableexp",
            -1,
            [0.864537, 0.15822, 0.0289559, 0.00193963, 0.00192624, 0.00137153, 0.000969817, 0.000242454],
        ),
    ],
)
def test_the_old_schedules_have_the_old_trainers_values(name, begin, factors):
    assert list(map(schedule(name, drop_begin=begin), STEPS)) == pytest.approx([0, 0.05, 0.5, *factors], rel=1e-5)


def test_corners_of_the_schedules():
    again = schedule("warmupstabledrop", start=950, resume_no_optimze=10)
    assert list(map(again, [950, 955, 959, 960])) == pytest.approx([0, 0.5, 0.9, 0.46])
    assert list(map(schedule("cosine", total=10), [10, 20, 21])) == pytest.approx([0.5, 1, 0.1])
    assert list(map(schedule("noam", warmup_iters=100), [0, 99, 399])) == pytest.approx([0.001, 0.1, 0.05])
    assert schedule("warmupstabledrop", drop_iters=0)(1001) == pytest.approx(0.1)
    assert schedule("warmupstableexp", drop_iters=-1)(900) == schedule("constant")(5000) == 1
    assert schedule("constant", warmup_iters=0.1)(50) == 0.5


@pytest.mark.parametrize("name", ["linear", "cosine"])
def test_a_floor_of_zero_gives_transformers_schedule(name):
    theirs = get_scheduler(name, torch.optim.SGD([torch.zeros(1)]), 20, 1000).lr_lambdas[0]
    assert list(map(schedule(name, lr_floor=0), range(1001))) == pytest.approx(list(map(theirs, range(1001))))
