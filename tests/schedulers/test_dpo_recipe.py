"""The manual's recipe for TRL's DPO, on two nodes of a real Slurm."""

import shlex
import shutil

import pytest
from safetensors.torch import load_file

from launcher import api
from tests.support.clusters import end_of, launch, on, status
from tests.support.files import ROOT, pairs, write_lines
from tests.support.manual import recipe, write_base_model
from tests.support.processes import processes_of, wait_for


@pytest.mark.schedulers
@pytest.mark.timeout(600)
@on("slurm")
def test_killed_and_preempted_it_resumes_to_the_unbroken_runs_end(fm, cluster):
    write_base_model()
    shutil.copy(ROOT / "docs/examples/dpo.py", ".")
    records = [{"prompt": one["input"], "chosen": one["output"], "rejected": " no"} for one in pairs(64)]
    write_lines("preferences.jsonl", records)
    _, *words = shlex.split(recipe("dpo.py").replace("\\\n", ""))
    job = fm("--json", *words).json["job_id"]

    def reaches(step):
        wait_for(lambda: (now := status(fm, "dpo"))["step"] >= step or now["state"] == "failed", 200, gap=0.2)

    reaches(21)
    processes_of("dpo", rank=1)[0].kill()
    wait_for(lambda: status(fm, "dpo")["restarts"], gap=0.2)
    reaches(status(fm, "dpo")["attempts"][0]["step"] + 1)
    cluster.bed.call("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")
    end = end_of(fm, "dpo", 300)
    assert [(attempt["outcome"], attempt["next"]) for attempt in end["attempts"]] == [
        ("failed", "restart"),
        ("stopped", "requeue"),
        ("finished", None),
    ]
    assert (end["step"], end["job"]["job"]) == (end["total"], job)
    assert end["metrics"]["rewards/margins"] > 0

    launch(fm, *(word if word != "dpo" else "unbroken" for word in words))
    assert end_of(fm, "unbroken", 300)["state"] == "finished"
    broken, unbroken = ([line["loss"] for line in api.Run(name).metrics()] for name in ("dpo", "unbroken"))
    assert broken == unbroken
    weights = [load_file(f"data/checkpoints/{name}/final/model.safetensors") for name in ("dpo", "unbroken")]
    assert all(tensor.equal(weights[1][name]) for name, tensor in weights[0].items())
