import json
import os
import pty
import subprocess
from pathlib import Path

import pytest

from launcher.cli.main import COMMANDS
from launcher.config.settings import SPECS
from tests.support.files import write
from tests.support.processes import FMLAUNCH, fmlaunch, started, wait_for
from tests.support.training import as_args, losses, paths, small_flags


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
        ("--config ", {"tiny", "8b", "2.4b", "mine"}),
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
    assert launch.wait() == 0
    assert "━" in screen.decode()
    assert b"grad_norm" not in screen
    assert screen.decode().splitlines()[-5].split() == ["model", str(paths().final)]

    assert fm("status").out.splitlines()[1].split()[:4] == ["run", "finished", "60/60", f"{losses()[-1]:.4f}"]
    assert all(words in fm("status", "last").out for words in ("60, 30", "steps 1 to 60", "Goodput", "batch_size"))
    assert "already finished" in fm(*flags).err

    Path("elsewhere").mkdir()
    os.chdir("elsewhere")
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


def test_a_refused_relaunch_leaves_the_run_as_it_was(fm, dry):
    assert fm(*as_args(small_flags(train_iters=2))).status == 0
    record = paths().record.read_text()
    refused = fm(*as_args(small_flags(train_iters=3, data=write("other.txt", "other text"))))
    assert (refused.status, paths().record.read_text()) == (2, record)
    assert "keeps the settings" in refused.err
    assert "already finished" in fm("resume", "run").err
    assert fm("status", "run", "--json").json["state"] == "finished"


@pytest.mark.parametrize("flags", [["--pretrained_model=org/model"], ["--entry=own.py", "--pass_settings=0"]])
def test_init_does_not_bring_8b_upon_another_model(fm, dry, flags):
    before = dry(*flags)["settings"]
    fm("init")
    after = dry(*flags)["settings"]
    assert [after[key] for key in ("n_gpus", "lr", "max_length")] == [
        before[key] for key in ("n_gpus", "lr", "max_length")
    ]


@pytest.mark.parametrize(
    ("flag", "words"), [("--time=24:00", "for hours write 24:00:00"), ("--n_gpus=64", "GPUs of one node")]
)
def test_a_likely_slip_is_pointed_out(dry, flag, words):
    assert words in " ".join(dry("--scheduler=slurm", flag)["warnings"])
    assert words not in " ".join(dry("--scheduler=slurm", "--time=24:00:00", "--nnodes=8")["warnings"])


@pytest.mark.slow
def test_the_drill_recovers_from_each_fault_bit_for_bit(fm):
    report = fm("drill", "--hang_timeout=4", "--json").json
    assert [(one["fault"], one["same_losses"]) for one in report["faults"] if one["recovery_s"]] == [
        (kind, True) for kind in ("killed rank", "kill during a save", "frozen rank", "preemption")
    ]
    assert (report["faults"][-1]["repeated"], report["largest_difference"]) == (0, 0)


FIT = """
import os, sys, time
from launcher import progress
lr = float(sys.argv[sys.argv.index("--lr") + 1])
open(f"gpus-{lr}", "a").write(os.environ["CUDA_VISIBLE_DEVICES"] + "\\n")
progress.report(1, loss=abs(lr - 2))
sys.exit(lr == 5 and not os.path.exists("mended"))
"""


def test_a_local_sweep_uses_disjoint_gpus_ranks_its_runs_and_goes_on(fm, gpus, nvml_library, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(nvml_library.parent))
    gpus("2,5")
    flags = ["sweep", "--config=tiny", "--entry", write("fit.py", FIT), "--n_gpus=1", "--lr=5,2"]
    outcome = fm(*flags)
    assert outcome.status == 1
    assert [line.split()[:2] for line in outcome.out.splitlines()] == [
        ["lr", "state"],
        ["2", "finished"],
        ["5", "failed"],
    ]
    assert [Path(f"gpus-{lr}").read_text()[:8] for lr in (5.0, 2.0)] == ["GPU-0002", "GPU-0005"]
    write("mended", "")
    runs = fm(*flags, "--json").json
    assert [len(Path(f"gpus-{lr}").read_text().split()) for lr in (5.0, 2.0)] == [2, 1]
    record = json.loads(paths(runs[0]["run_id"]).record.read_text())
    assert record["paths"]["tensorboard"].endswith(f"/{runs[0]['run_id'].removesuffix('-lr_2')}/{runs[0]['run_id']}")


def test_stopping_a_sweep_keeps_its_waiting_runs_from_starting(fm):
    script = "import time\nfrom launcher import progress\nprogress.report(1)\nopen('began', 'a').write('.')\n"
    script += "while not progress.should_stop():\n    time.sleep(0.05)\n"
    with started(
        "sweep", "--entry", write("wait.py", script), "--n_gpus=1", "--model_unique=grid", "--lr=1,2"
    ) as sweep:
        wait_for(Path("began").exists)
        assert fm("stop", "grid", "--json").json == [{"run_id": "grid-lr_1", "state": "stopped"}]
        assert sweep.wait(30) == 75
    assert Path("began").read_text() == "."


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--lr=1,x"], "lr cannot be 'x'"),
        (["--lr=1,2", "--tp_size=1,3"], "tp_size=3"),
        (["--seed=1,2,3,4,5,6", "--lr=1,2,3,4,5,6"], "--max_runs 36"),
        (["--lr=1"], "needs a list"),
    ],
)
def test_a_sweep_checks_every_combination_before_it_starts_any(fm, flags, words):
    outcome = fm("sweep", "--config=tiny", *flags)
    assert (outcome.status, os.listdir()) == (2, [])
    assert words in outcome.err


WRAPPER = """\
touch ran
export NCCL_DEBUG=INFO
args["model_unique"]="ours"
args["resume_ckpt"]="500"
args["lr"]="0.00001"
args["batch_size"]=4 # more
args["tokenizer_path"]="./my tokenizer/t.model" #  /elsewhere
args["exp_group"]="$USER/"
args["async_save"]="True"
args["wandb"]="x"
GPUS_PER_NODE=$(nvidia-smi | wc -l)
GPUS_PER_NODE=8
NNODES=4
RANK=2
MASTER_ENDPOINT=head7
#MASTER_PORT=1
"""


def test_init_takes_a_teams_edits_and_overwrites_nothing(fm, dry):
    write("train_configs/tiny.json", "{}")
    report = fm("init", "--from", write("mine.sh", WRAPPER), "--json").json
    assert json.loads(Path("train_configs/defaults.json").read_text()) == {
        "pretrain": {"batch_size": 4, "tokenizer_path": "./my tokenizer/t.model", "async_save": True},
        "launch": {"nnodes": 4, "master_addr": "head7"},
    }
    assert [text.split(":")[1] for text in report["left"]] == ["2", "3", "4", "8", "10", "14"]
    assert (report["kept"], Path("train_configs/tiny.json").read_text()) == (["train_configs/tiny.json"], "{}")
    assert not Path("ran").exists()
    assert dry()["entry_args"][1] == "model_configs/8b.json"
    assert fm("init", "--from", write("mine.sh", 'args["lr"]=1')).status == 2
