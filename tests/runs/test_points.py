"""The quick reader of metrics.jsonl, against the plain ones."""

import random

import pytest

from launcher import storage
from launcher.api.report.series import read_series
from launcher.runs.metrics import EvalMetrics, kept_steps, lines_that_hold, read_metrics
from launcher.runs.points import points_that_hold
from launcher.runs.reported import read_reported
from tests.support.logs import eval_line, log, logged_run, step_line


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("is_own_script", [False, True])
def test_the_same_lines_hold_through_any_restarts_and_damage(seed, is_own_script, monkeypatch):
    monkeypatch.setattr(storage, "LINES_READ_BYTES", 700)
    dice, step, run = random.Random(seed), 0, logged_run([])
    for attempt in range(6):
        step = dice.randint(0, step)
        for _ in range(dice.randint(1, 30)):
            step += 1
            if is_own_script:
                log([{"step": step, "time": 1.0, "attempt": attempt, "loss": dice.random()}])
            else:
                log([step_line(step, dice.random()), *[eval_line(step, dice.random())] * (step % 4 == 0)])
        with run.metrics.open("ab") as file:
            file.write(dice.choice([b'{"step": 3, "lo\n', b"\0\0\0\n", b"[]\n", b"7\n", b""]))

    if is_own_script:
        losses = {line.step: line.numbers["loss"] for line in read_reported(run)}
    else:
        losses = {line.step: line.loss for line in kept_steps(run)}
    scores = {one.step: one.eval_loss for one in lines_that_hold(read_metrics(run)) if isinstance(one, EvalMetrics)}
    points, series = list(points_that_hold(run.metrics)), read_series(run.metrics)
    for name, expected in (("loss", losses), ("eval_loss", scores)):
        assert {point.step: point.numbers[name] for point in points if name in point.numbers} == expected
        assert not expected or list(zip(series[name].steps, series[name].values, strict=True)) == list(expected.items())
    whole = run.metrics.read_bytes()
    assert {whole[point.end - 2 : point.end] for point in points} == {b"}\n"}
