"""Small trainings in this process, with the arguments that a launch would pass."""

import contextlib
import io
import json
import os

from launcher.cli.main import invoke
from launcher.config.trainer_args import parse_trainer_args
from launcher.errors import EXIT_BAD_INPUT, InputError
from launcher.runs.metrics import EvalMetrics, kept_steps, read_metrics
from launcher.runs.paths import RunPaths
from tests.support.files import pairs, write, write_lines

MODEL = {
    "vocab_size": 259,
    "dim_model": 32,
    "dim_ff": 48,
    "dim_head": 8,
    "num_heads": 4,
    "num_kv_heads": 2,
    "num_layers": 2,
    "init_std": 0.1,
}
FLAGS = {
    "tokenizer_path": "bytes",
    "max_length": 64,
    "batch_size": 4,
    "train_iters": 6,
    "lr": 1e-2,
    "warmup_iters": 2,
    "inspect_iters": 0,
    "use_checkpoint": 0,
    "compile": 0,
}


def small_flags(run="run", model=None, **flags):
    """Writes the model config and the data that the flags name, unless the caller names its own.

    `model` is a whole Hugging Face config, or changes to MODEL. A flag of None is left out.
    """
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
    """From a dry run. What that prints is held back, so that a test hears only the trainer."""
    args = [*as_args(small_flags(run, model, **flags)), "--dry-run", "--json"]
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        status = invoke(args)
    if status == EXIT_BAD_INPUT:
        raise InputError(err.getvalue())
    assert status == 0, err.getvalue()
    return json.loads(out.getvalue())["entry_args"]


def trainer(run="run", model=None, **flags):
    from launcher.pretrain.build import build_trainer  # Many who use this module need no torch.

    # A trainer that never trains leaves TensorBoard's thread behind, to write when the test's folder has been left.
    tensorboard = ["--tensorboard", os.path.abspath(paths(run).tensorboard)]
    return build_trainer(parse_trainer_args([*entry_args(run, model, **flags), *tensorboard]))


def train(run="run", model=None, **flags):
    trainer(run, model, **flags).train()
    return losses(run)


def paths(run="run"):
    return RunPaths("data", run)


def losses(run="run", key="loss"):
    """One figure of each step that holds."""
    return [getattr(line, key) for line in kept_steps(paths(run))]


def evaluations(run="run"):
    return {line.step: line.eval_loss for line in read_metrics(paths(run)) if isinstance(line, EvalMetrics)}
