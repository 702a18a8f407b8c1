"""Small trainings, in this process or several to one torchrun, with the arguments that a launch would pass."""

import json
import os
import subprocess
import sys
from pathlib import Path

from launcher import api
from launcher.config.trainer_args import parse_trainer_args
from launcher.launch.command import own_program
from launcher.runs.metrics import kept_steps
from launcher.runs.paths import RunPaths
from tests.support.files import ROOT, pairs, read_lines, write, write_lines

MODEL = {"vocab_size": 259, "dim_model": 32, "dim_ff": 48, "dim_head": 8, "num_heads": 4, "num_kv_heads": 2} | {
    "num_layers": 2,
    "init_std": 0.1,
}
FLAGS = {"tokenizer_path": "bytes", "max_length": 64, "batch_size": 4, "train_iters": 6, "lr": 1e-2} | {
    "warmup_iters": 2,
    "inspect_iters": 0,
    "use_checkpoint": 0,
}


def small_flags(run="run", model=None, **flags):
    """Writes the model config and the data that the flags name, unless the caller names its own."""
    flags = FLAGS | {"model_unique": run} | flags
    if model is not None or not {"model_config", "pretrained_model"} & flags.keys():
        config = model if model and "model_type" in model else MODEL | (model or {})
        flags["model_config"] = str(write(f"{run}-model.json", config))
    if not {"data", "dataset_config"} & flags.keys():
        flags["data"] = "pairs.jsonl"
        if not os.path.exists("pairs.jsonl"):
            write_lines("pairs.jsonl", pairs(200))
    return {key: str(value) for key, value in flags.items() if value is not None}


def as_args(flags):
    return [f"--{key}={value}" for key, value in flags.items()]


def entry_args(run="run", model=None, **flags):
    return api.dry_run(**small_flags(run, model, **flags)).entry_args


def trainer(run="run", model=None, **flags):
    from launcher.pretrain.build import set_up

    return set_up(parse_trainer_args(entry_args(run, model, **flags)))


def train(run="run", model=None, **flags):
    trainer(run, model, **flags).run()
    return losses(run)


def paths(run="run"):
    return RunPaths("data", run)


def losses(run="run", key="loss"):
    return [getattr(line, key) for line in kept_steps(paths(run))]


def evaluations(run="run"):
    return {line["step"]: line["eval_loss"] for line in read_lines(paths(run).metrics) if "eval_loss" in line}


def train_on_ranks(ranks, *jobs):
    """Each job is the result of `entry_args`. They share one start-up, which is most of the cost."""
    torchrun = [*own_program("torchrun", "torch.distributed.run"), "--standalone", "--local_addr=127.0.0.1"]
    command = [*torchrun, f"--nproc_per_node={ranks}", "-m", "tests.support.training", write("jobs.json", jobs)]
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]), "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr[-6000:]
    return done.stderr


def _delay_shards():
    import time

    from torch.distributed.checkpoint import FileSystemWriter

    write_data = FileSystemWriter.write_data

    def late(self, plan, planner):
        if "late" in str(self.path) and os.environ["RANK"] == "1":
            time.sleep(2)
            assert not self.path.with_name(self.path.name.rpartition("-")[2]).exists()
        return write_data(self, plan, planner)

    FileSystemWriter.write_data = late


if __name__ == "__main__":
    from launcher.pretrain.build import run

    _delay_shards()
    for args in json.loads(Path(sys.argv[1]).read_text()):
        run(parse_trainer_args(args))
    os._exit(0)
