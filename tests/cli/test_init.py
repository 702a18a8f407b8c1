import json
from pathlib import Path

import pytest

from tests.support.files import write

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


@pytest.mark.parametrize("flags", [["--pretrained_model=org/model"], ["--entry=own.py", "--pass_settings=0"]])
def test_init_does_not_bring_8b_upon_another_model(fm, dry, flags):
    before = dry(*flags)["settings"]
    fm("init")
    after = dry(*flags)["settings"]
    assert [after[key] for key in ("n_gpus", "lr", "max_length")] == [
        before[key] for key in ("n_gpus", "lr", "max_length")
    ]
