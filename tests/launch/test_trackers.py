import pytest

from launcher.config.secrets import without_secrets
from tests.support.files import write

KEY = "0123456789abcdef0123456789abcdef01234567"
ON_A_CLUSTER = {
    "slurm": ["--container=--container-image=x.sqsh"],
    "pbs": [],
    "lsf": [],
    "sge": [],
    "kubernetes": ["--image=i", "--volume=v"],
}


@pytest.mark.parametrize("scheduler", ON_A_CLUSTER)
def test_no_key_reaches_a_jobs_script(fm, monkeypatch, scheduler):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:{KEY}@127.0.0.1:9")
    flags = [
        "--config=tiny",
        "--device=cpu",
        "--report_to=wandb,mlflow",
        f"--scheduler={scheduler}",
        *ON_A_CLUSTER[scheduler],
    ]
    outcome = fm(*flags, "--dry-run", "--json")
    assert KEY not in outcome.out + outcome.err
    how_it_gets_there = {"slurm": "MLFLOW_TRACKING_URI,WANDB_API_KEY", "kubernetes": "secretRef"}
    assert how_it_gets_there.get(scheduler, "") in outcome.json["script"]


@pytest.mark.parametrize(
    ("flag", "is_refused"),
    [
        (f"--setup=export WANDB_API_KEY={KEY}", True),
        ("--setup=export WANDB_API_KEY=${WANDB_API_KEY:-cafe}", True),
        ("--setup=export WANDB_API_KEY=${MINE:-}", False),
        (f"--setup=wandb login --relogin {KEY}", True),
        ("--pod_env=MLFLOW_TRACKING_URI=https://me:hunter2@127.0.0.1", True),
        ('--setup=export WANDB_API_KEY="$(cat ~/key)"', False),
        ("--setup=export MLFLOW_TRACKING_URI=http://127.0.0.1:5000", False),
    ],
)
def test_a_key_that_would_be_stored_is_refused(fm, flag, is_refused):
    outcome = fm("--config=tiny", "--report_to=wandb", flag, "--dry-run")
    assert (outcome.status == 2, "holds a tracker's key" in outcome.err) == (is_refused, is_refused)
    assert (
        "holds a tracker's key" in "".join(fm("--config=tiny", flag, "--dry-run", "--json").json["warnings"])
    ) == is_refused


def test_a_missing_client_stops_a_flag_but_not_a_config_that_another_trainer_also_reads(fm, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    outcome = fm("--config=tiny", "--report_to=mlflow")
    assert (outcome.status, "pip install mlflow-skinny" in outcome.err) == (2, True)
    for value, said in (("wandb", "needs its client"), ("swanlab", "It is ignored"), ("none", "")):
        write("old.yaml", f"pretrain: {{model_config: tiny, dataset_config: tiny, report_to: {value}}}")
        warnings = fm("--config=old.yaml", "--dry-run", "--json").json["warnings"]
        assert said in "".join(warnings)
        assert not any("would stop" in warning for warning in warnings)


def test_what_is_shared_of_a_scripts_arguments_has_no_key():
    words = [
        "--hub-token",
        "a",
        "--api_key=b",
        "--max_tokens",
        "5",
        "--tokenizer",
        "t",
        "s3://me:c@host/x",
        "--use_token",
    ]
    assert without_secrets([*words, "--lr"]) == [
        *["--hub-token", "***", "--api_key=***", "--max_tokens", "5", "--tokenizer", "t", "s3://host/x"],
        *["--use_token", "--lr"],
    ]
