import os
import shutil

import pytest

from tests.support.files import write

READY = ["--config=8b", "--tokenizer_path=bytes", "--dataset_config=tiny", "--save=0"]


def test_all_problems_of_8b_on_a_laptop_come_at_once(fm, monkeypatch):
    monkeypatch.setattr("launcher.launch.checks.usable_memory", lambda: 16 * 2**30)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, 2**30))
    outcome = fm("--config=8b", "--tp_size=3", "--resume_ckpt=500")
    assert outcome.status == 2
    expected = [
        "--tokenizer_path",
        "--data FILE",
        "does not divide the 8 processes",
        "num_attention_heads",
        "500 does not exist",
    ]
    assert all(words in outcome.err for words in expected), outcome.err
    said = fm("--config=8b").err
    assert all(words in said for words in ("--scheduler", "--dry-run", "A checkpoint takes 98.0 GiB"))
    assert not os.listdir()


def test_state_that_cannot_fit_blocks_and_an_estimate_only_warns(fm, dry, gpus):
    outcome = fm(*READY, "--n_gpus=1", "--offload=0")
    assert outcome.status == 1
    assert "Weights and optimizer alone take 130.6 GiB" in outcome.err
    assert any(
        "may not fit" in text and "--" in text
        for text in dry(*READY, "--batch_size=8", "--use_checkpoint=0")["warnings"]
    )
    assert not any("fit" in text for text in dry(*READY)["warnings"])


@pytest.mark.parametrize(("used", "status"), [(80, 1), (30, 0)])
def test_a_gpu_that_others_hold(fm, gpus, monkeypatch, used, status):
    monkeypatch.setattr("launcher.api.launching.run_in_foreground", lambda plan: 0)
    gpus(used_gib=used)
    outcome = fm("--config=tiny")
    assert (outcome.status, "GPU 0 is in use" in outcome.err) == (status, True)
    assert fm("--config=tiny", "--skip_checks").status == 0


def test_a_work_folder_that_cannot_be_made(fm):
    assert "not a folder that you can write to" in fm("--config=tiny", "--work_dir", write("file", "") / "data").err
