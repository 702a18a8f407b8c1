import os
import pty
import subprocess
from pathlib import Path

import pytest

from launcher.cli.main import COMMANDS
from launcher.config.settings import SPECS
from tests.support.files import write
from tests.support.processes import FMLAUNCH, fmlaunch
from tests.support.training import as_args, losses, paths, small_flags

pytestmark = pytest.mark.usefixtures("quick_starts")


def test_help_has_every_setting_and_command(fm):
    shown = fm("--help").out
    assert all(f"--{key} " in shown for key in SPECS)
    assert "Saving and resuming:" in shown
    assert all(fm(name, "--help").status == 0 for name in COMMANDS)
    assert "Did you mean status" in fm("statsu").err


def test_a_launch_shows_what_differs_and_on_request_everything(fm):
    shown = " ".join(fm("--lr=2e-5", "--max_length=4096", "--dry-run").err.split())
    assert "lr 2e-05 cli" in shown
    assert "train_iters 20000 file: " in shown
    assert "max_length" not in shown
    assert "drop_rate 0.5 default" in " ".join(fm("--dry-run", "--all-settings").err.split())


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("--batch_s", {"--batch_size"}),
        ("--config ", {"tiny", "8b", "8b-512k", "2.4b", "30b-a3b", "mine"}),
        ("plan --flash n", {"none"}),
        ("sta", {"status"}),
    ],
)
def test_completion(typed, expected):
    write("train_configs/mine.json", {})
    env = {
        "_FMLAUNCH_COMPLETE": "bash_complete",
        "COMP_WORDS": f"fmlaunch {typed}",
        "COMP_CWORD": str(len(typed.split(" "))),
    }
    assert {line.partition(",")[2] for line in fmlaunch(env=os.environ | env).stdout.splitlines()} == expected


def test_a_run_on_a_terminal_then_status_resume_and_export(fm):
    ours, theirs = pty.openpty()
    flags = as_args(small_flags(train_iters=60, save_iters=30))
    launch = subprocess.Popen([*FMLAUNCH, *flags], stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"})
    os.close(theirs)
    screen = b""
    with pytest.raises(OSError, match="Input/output"), open(ours, "rb", 0) as terminal:
        while True:
            screen += terminal.read(4096)
    assert launch.wait(60) == 0
    assert "━" in screen.decode()
    assert b"grad_norm" not in screen
    assert screen.decode().splitlines()[-5].split() == ["model", str(paths().final)]

    assert fm("status").out.splitlines()[1].split()[:4] == ["run", "finished", "60/60", f"{losses()[-1]:.4f}"]
    assert all(words in fm("status", "last").out for words in ("60, 30", "steps 1 to 60", "Goodput", "batch_size"))
    assert "already finished" in fm(*flags).err

    Path("elsewhere").mkdir()
    os.chdir("elsewhere")
    exported = fm("export", "run", "--work_dir=../data", "--output=model").out.strip()
    assert (exported, os.listdir()) == (os.path.abspath("model"), ["model"])
    assert fm("eval", "run", "--work_dir=../data", "--eval_data=../pairs.jsonl", "--samples=0", "--json").json["loss"]
    again = fm("resume", "run", "--work_dir=../data", "--train_iters=70", "--n_gpus=2", "--dry-run")
    assert all(words in again.err for words in ("Resuming from step 60", "train_iters 60 -> 70", "processes 1 -> 2"))
    assert "batch_size 2 derived" in " ".join(again.err.split())
    assert "steps 30, 60" in fm("export", "run", "--step=5").err
    assert Path(fm("export", "run", "--step=30").out.strip(), "model.safetensors").is_file()


def test_bad_data_is_bad_input_and_is_not_retried(fm):
    outcome = fm(*as_args(small_flags(data=write("a.jsonl", '{"text": "a"}\n{\n'))))
    assert outcome.status == 2
    assert "a.jsonl:2: not JSON" in outcome.err
    assert "Traceback" not in outcome.err
    assert fm("status", "run", "--json").json["restarts"] == 0


@pytest.mark.parametrize("refuses", ["launcher", "workers"])
def test_a_refused_relaunch_leaves_the_run_as_it_was(fm, refuses):
    assert fm(*as_args(small_flags(train_iters=2))).status == 0
    record = paths().record.read_text()
    flags = small_flags(train_iters=3, data=write("other.txt", "other text"), skip_checks=refuses == "workers")
    refused = fm(*as_args(flags))
    assert (refused.status, paths().record.read_text()) == (2, record)
    assert "The data has changed" in refused.err
    assert ("keeps the settings" in refused.err) == (refuses == "workers")
    assert "already finished" in fm("resume", "run").err
    assert fm("status", "run", "--json").json["state"] == "finished"


@pytest.mark.parametrize(
    ("flag", "words"), [("--time=24:00", "for hours write 24:00:00"), ("--n_gpus=64", "GPUs of one node")]
)
def test_a_likely_slip_is_pointed_out(dry, flag, words):
    assert words in " ".join(dry("--scheduler=slurm", flag)["warnings"])
    assert words not in " ".join(dry("--scheduler=slurm", "--time=24:00:00", "--nnodes=8")["warnings"])
