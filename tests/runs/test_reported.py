import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from launcher import api
from launcher.runs.reported import steps_that_hold
from tests.support.files import write
from tests.support.scripts import script

pytestmark = pytest.mark.usefixtures("quick_starts")

REPORTS = """
import numpy, torch
progress.report(phase="starting", size=5)
for step in range(4 if life else 1, 9 if life else 7):
    progress.report(step, total=8, loss=torch.tensor(9.0 - step + rank, requires_grad=True), note="text")
    progress.report(step, **{"eval/accuracy": numpy.float32(life + step / 8), "time": 2, "format": 7})
    progress.report(rare=float("nan"), shape=torch.zeros(2))
if not life:
    sys.exit(1)
"""


@pytest.mark.slow
def test_every_number_that_rank_0_reports_is_a_metric_across_a_restart(fm):
    outcome = fm(*script(REPORTS), "--max_restarts=1")
    assert outcome.status == 0, outcome.err
    accuracies = [step / 8 + (step >= 4) for step in range(1, 9)]
    _, *lines = api.Run("run").metrics()
    assert [(line["step"], line["loss"], line["eval/accuracy"]) for line in lines] == [
        (step, 9 - step, accuracy) for step, accuracy in enumerate(accuracies, 1)
    ]
    status = fm("status", "run", "--json").json
    assert status["metrics"] == {"size": 5, "loss": 1, "eval/accuracy": 2, "time_": 2, "format_": 7, "rare": None}
    assert all(words in fm("status", "run").out for words in ("steps 1 to 8", "eval/accuracy  2", "0.125 to 2"))
    board = EventAccumulator("data/tensorboard/run").Reload()
    assert [event.value for event in board.Scalars("eval/accuracy")] == accuracies


def test_a_step_that_goes_back_within_one_attempt_voids_nothing():
    lines = [{"step": step, "time": 0, "attempt": 1, "x": step} for step in (1, 2, 1, 2)]
    assert [one.step for one in steps_that_hold([*lines, {"step": 0, "x": "the script's own line"}])] == [1, 2, 1, 2]


@pytest.mark.slow
def test_a_sweep_is_ranked_by_any_of_them(fm):
    lr = "float(sys.argv[sys.argv.index('--lr') + 1])"
    write(
        "fit.py",
        f"import sys\nfrom launcher import progress\nlr = {lr}\n"
        + "progress.report(1, loss=lr, eval_loss=-lr, score=lr % 3)",
    )
    assert fm("sweep", "--config=tiny", "--entry=fit.py", "--model_unique=grid", "--lr=1,2,3").status == 0

    def order(*flags):
        return [run["settings"]["lr"] for run in fm("status", "grid", "--json", *flags).json]

    assert (order(), order("--rank_by=loss"), order("--rank_by=score", "--highest")) == (
        [3, 2, 1],
        [1, 2, 3],
        [2, 1, 3],
    )
    assert "score" in fm("status", "grid").out.splitlines()[0]
    assert "They have: eval_loss, loss, score" in fm("status", "grid", "--rank_by=scor").err
    assert fm("status", "grid-lr_1", "--rank_by=score").status == 2


def test_a_step_that_is_made_again_loses_its_old_numbers_but_one_that_is_only_evaluated_does_not():
    def after(**numbers):
        first = {"step": 1, "time": 0, "attempt": 1, "loss": 1, "old": 1}
        return steps_that_hold([first, {"step": 1, "time": 0, "attempt": 2, **numbers}])[0].numbers

    assert (after(loss=2), after(score=2)) == ({"loss": 2}, {"loss": 1, "old": 1, "score": 2})


@pytest.mark.slow
def test_a_number_from_long_before_a_restart_still_ranks(fm):
    body = "best = '1' in os.environ['FMLAUNCH_RUN_ID']\nif not life:\n    progress.report(1, score=9 * best)\n"
    body += "    sys.exit(1)\nfor step in range(2, 6000):\n    progress.report(step, loss=1)"
    assert fm("sweep", *script(body), "--max_restarts=2,1").status == 0
    assert [run["metrics"]["score"] for run in fm("status", "run", "--rank_by=score", "--highest", "--json").json] == [
        9,
        0,
    ]
