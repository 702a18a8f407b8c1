"""What several of the trainer's test files need."""

import itertools
import os
import subprocess
from pathlib import Path

from launcher import progress
from launcher.launch.command import BUNDLED_ENTRY, own_program
from launcher.pretrain.model.attention import set_attention
from launcher.pretrain.tools import main as tools
from launcher.runs.checkpoints import list_checkpoints
from launcher.runs.tool_calls import ExportRequest
from tests.support import reference
from tests.support.training import paths, trainer

SMALL = {
    "vocab_size": 300,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
}
"""Sizes that most Hugging Face configs take."""
LLAMA = SMALL | {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0}


def first_batch(run):
    return run.dataloader.mixture.batch(0, run.length.rows_per_step)


def plain_loss(model, batch):
    """The batch's mean loss by transformers' own code, with each document alone."""
    set_attention(model, "eager")
    return reference.loss_by_document(batch, lambda ids: model(ids[None]).logits[0])


def export(run="run", format="hf", step=None):
    output = f"{run}-{format}-{step}"
    request = ExportRequest(
        checkpoints=str(paths(run).checkpoints), step=step, entry_args=[], format=format, output=output
    )
    return Path(tools.export(request).path)


def spoil(run, calls, effect):
    """Applies `effect` to the model's last hidden state in the given forward passes, counted from 1."""
    count = itertools.count(1)
    last_norm = run.model.hf_model.model.norm
    last_norm.register_forward_hook(lambda _module, _args, output: effect(output) if next(count) in calls else output)


def stop_after(step, monkeypatch, **flags):
    run = trainer(**flags)
    with monkeypatch.context() as patch:
        patch.setattr(progress, "stop_requested", lambda: run.state.step + 1 == step)
        run.train()


def steps_kept(run="run"):
    """Of its checkpoints, the latest first."""
    return [checkpoint.step for checkpoint in list_checkpoints(paths(run).checkpoints)]


def torchrun(ranks, args):
    """The entry point under a real torchrun, with no supervisor. Returns all that the ranks printed."""
    options = ["--standalone", "--local_addr=127.0.0.1", f"--nproc_per_node={ranks}"]
    command = [*own_program("torchrun", "torch.distributed.run"), *options, BUNDLED_ENTRY, *args]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr[-6000:]
    return done.stderr
