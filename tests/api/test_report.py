"""The page as a real browser shows it."""

import math
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.api.report.series import Series
from launcher.errors import FailureKind
from launcher.runs.events import Diagnosis, Ended, RunState, Started
from launcher.runs.retention import best_step
from tests.pretrain.divergence.test_guard import in_step, poisoned
from tests.support.files import FIXTURES, sentences, write
from tests.support.logs import eval_line, logged_run, recorded_plan, step_line
from tests.support.training import paths, train, trainer

HOSTILE = "<img src=x onerror=document.title='run'></svg></td>&amp; $x^$ {{7*7}} 数据"


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium")
    if not program and not os.environ.get("CI"):
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--host-resolver-rules=MAP * ~NOTFOUND"])


@pytest.fixture
def shown(fm, browser):
    """Writes the report of some runs, and opens it. Anything that it fetches or complains of fails the test."""
    page = browser.new_page(offline=True, viewport={"width": 1150, "height": 800})
    trouble = []
    page.on("request", lambda request: request.url.endswith("/page.html") or trouble.append(request.url))
    page.on("console", lambda message: trouble.append(message.text))

    def show(*runs):
        outcome = fm("report", *runs, "--output=page.html")
        assert outcome.status == 0, outcome.err
        page.goto(Path("page.html").absolute().as_uri())
        return page

    yield show
    page.close()
    assert not trouble


def box(page, selector):
    return page.evaluate("selector => document.querySelector(selector).getBoundingClientRect().toJSON()", selector)


def step_at(page, selector, first, last):
    """Where an element stands on the loss's curve, which spans those steps."""
    curve, mark = box(page, "#loss-0-curve path"), box(page, selector)
    return first + (mark["x"] + mark["width"] / 2 - curve["x"]) / curve["width"] * (last - first)


@given(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=300), st.integers(1, 20))
def test_thinning_keeps_the_highest_and_the_lowest_of_every_neighbourhood(values, buckets):
    thin = Series(np.arange(len(values), dtype=float), np.array(values)).extremes(buckets)
    assert len(thin.values) <= 2 * buckets + 2
    assert [values[int(step)] for step in thin.steps] == thin.values.tolist()
    for step, value in enumerate(values):
        near = thin.values[abs(thin.steps - step) <= math.ceil(len(values) / buckets)]
        assert near.min() <= value <= near.max()


@pytest.mark.slow
@pytest.mark.xdist_group("browser")
def test_a_real_run_has_its_curves_and_each_mark_at_its_step(shown):
    sources = [
        {"task_name": name, "path": str(write(f"{seed}.txt", "\n".join(sentences(300, seed)))), "abs_weight": weight}
        for seed, (name, weight) in enumerate([("web", 1), (HOSTILE, {"0": 1, "25": 3})])
    ]
    flags = {"dataset_config": write("mix.json", sources), "eval_share": 0.05, "eval_iters": 10, "save_iters": 40}
    train(train_iters=10, lr=3e-3, **flags)
    poisoned(trainer(train_iters=40, lr=3e-3, eval_rows=1, **flags), in_step(30)).train()
    recorded_plan()
    page = shown("run")

    assert page.locator("figcaption").all_inner_texts() == [
        *["Loss", "Evaluation loss", "Learning rate", "Gradient norm", "Throughput, in tokens a second"],
        *[f"Evaluation loss: {HOSTILE}", "Evaluation loss: web"],
    ]
    marks = {"restarts path": 10, "spikes use": 31, "best use": best_step(paths().checkpoints), "checkpoints use": 40}
    assert {mark: round(step_at(page, f"#loss-0-{mark}", 1, 40)) for mark in marks} == marks
    assert page.locator(".sources td:first-child").all_inner_texts() == ["web", HOSTILE]
    assert "The mixture changed: web 25%" in page.inner_text(".events")
    assert "step 20\tThe evaluation data has changed" in page.inner_text(".events")
    assert page.get_attribute("#eval_loss-0-curve path", "d").count("M") == 2
    assert "Spike: the loss went from" in page.inner_text(".events")


@pytest.mark.slow
@pytest.mark.xdist_group("browser")
def test_one_spike_among_many_steps_is_drawn_at_its_place_and_undone_steps_are_not(shown):
    dice = random.Random(0)
    lines = [step_line(step, 9.0 if step == 12_345 else 2 + dice.random() / 10) for step in range(1, 50_001)]
    logged_run([*lines[:30_000], step_line(30_001, 25.0), step_line(30_002, math.nan), *lines[29_000:]])
    page = shown("run")
    points = np.array(page.get_attribute("#loss-0-curve path", "d").replace("M", "").replace("L", "").split(), float)
    x, y = points.reshape(-1, 2).T
    assert len(x) < 2000
    assert 1 + (x[y.argmin()] - x[0]) / (x[-1] - x[0]) * 49_999 == pytest.approx(12_345, abs=1)
    assert page.locator("#loss-0-not-finite").count() == 0


@pytest.mark.slow
@pytest.mark.xdist_group("browser")
def test_several_runs_show_what_differs_and_users_text_stays_text(shown):
    name = "<b onmouseover=x>a&b"
    logged_run([step_line(step, 1 / step) for step in range(1, 9)], name, lr="0.5", data=HOSTILE)
    logged_run([step_line(1, 1e308), step_line(2, math.inf), eval_line(2, 3.0)], "other", setup=["export A=hunter2"])
    own = logged_run([{"step": 1, "time": 1, "attempt": 1, HOSTILE: 5}], "own", extra_args=["--api_key=hunter2"])
    Started(job="2", host="h", nnodes=1).append_to(own.events)
    Ended(outcome=RunState.FAILED, diagnosis=Diagnosis(FailureKind.EXCEPTION, HOSTILE)).append_to(own.events)
    recorded_plan(model_unique="unstarted")
    page = shown(name, "other", "own", "unstarted")

    rows = [row.split("\t") for row in page.locator("#differences tr").all_inner_texts()]
    assert rows[0][1:] == [name, "other", "own", "unstarted"]
    first = {row[0]: row[1] for row in rows[1:]}
    assert (first["data"], first["lr"], "seed" in first) == (HOSTILE, "0.5", False)
    assert (page.locator("img, b, script").count(), "hunter2" in page.content()) == (0, False)
    assert HOSTILE in page.locator("figcaption").all_inner_texts()
    assert HOSTILE in page.inner_text(".events")
    assert page.locator("#loss-1-not-finite use").count() == 2
    page.set_viewport_size({"width": 380, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_a_run_of_the_first_release_has_a_report_and_no_other_file_is_overwritten(fm):
    shutil.copytree(FIXTURES / "format-1", ".", dirs_exist_ok=True)
    assert fm("report", "old").status == fm("report", "old").status == 0
    assert 'id="loss-0-curve"' in Path("report.html").read_text()
    assert "http" not in Path("report.html").read_text().replace("http-equiv", "")
    before = paths("old").metrics.read_bytes()
    for output in (paths("old").metrics, "data", "missing/page.html", "s3://bucket/page.html"):
        assert fm("report", "old", f"--output={output}").status == 2
    assert paths("old").metrics.read_bytes() == before
