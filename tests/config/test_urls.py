import os
from pathlib import Path

import pytest

from launcher import api
from launcher.config.settings import SPECS
from launcher.config.urls import LOCAL_PATH_KEYS
from tests.support.files import write


@pytest.mark.parametrize("key", ["config", *(key for key in LOCAL_PATH_KEYS if key in SPECS)])
def test_a_url_is_no_path(fm, key):
    outcome = fm("--config=tiny", f"--{key}=s3://bucket/runs", "--skip_checks")
    assert (outcome.status, os.listdir()) == (2, [])
    assert f"{key} cannot be 's3://bucket/runs'" in outcome.err


@pytest.mark.parametrize(
    ("words", "way_out"),
    [
        (["sweep", "--lr=1,2", "--work_dir=gs://b"], "all nodes have mounted"),
        (["status", "--work_dir=s3://b"], "all nodes have mounted"),
        (["export", "run", "--output=s3://b"], "copy the results"),
        (["prepare", "--data=a.txt,https://huggingface.co/datasets/a/b"], "hf:OWNER/NAME"),
        (["prepare", "--config=tiny", "--dataset_config=mix.json"], "mix.json:2"),
        (["--pretrained_model=hf://a/b"], "write OWNER/NAME"),
        (["--data=file:///a.txt"], "Leave out the file://"),
        (["--config=x.json"], "x.json:3"),
    ],
)
def test_every_command_says_the_way_out(fm, words, way_out):
    write("mix.json", [{"path": "hdfs://a"}])
    write("x.json", {"launch": {"work_dir": "S3://b"}})
    outcome = fm(*words)
    assert (outcome.status, "not a URL" in outcome.err, way_out in outcome.err) == (2, True, True), outcome.err


def test_pathlib_does_not_hide_a_url():
    with pytest.raises(api.InputError, match="not a URL"):
        api.dry_run(config="tiny", work_dir=Path("s3://bucket/runs"))


def test_what_only_looks_like_one_is_taken(dry, fm):
    write("x.json", {"launch": {"work_dir": "s3://b"}})
    assert dry("--config=x.json", "--work_dir=./s3:/b")["paths"]["logs"].startswith(os.path.abspath("s3:/b"))
    assert "hf://datasets/a/b" in dry("--config=tiny", "--data=hf://datasets/a/b")["entry_args"]
    assert "s3://b/t" in dry("--entry=x.py", "--tokenizer_path=s3://b/t")["entry_args"]
    os.makedirs("s3:/b")
    assert fm("status", "--work_dir=s3://b", "--json").json == []
