"""torchtitan 0.2 on one GPU, compiled and with no recomputation. Takes and prints JSON, as peer_trainer.py does."""

import dataclasses
import itertools
import json
import os
import socket
import sys
import time

import numpy as np
import torch
from torchtitan.config import ConfigManager
from torchtitan.models import llama3
from torchtitan.protocols.train_spec import register_train_spec
from torchtitan.train import Trainer


def register(model, rows, batch_size):
    """Its own Llama in our sizes, on the same rows of tokens."""
    sizes = llama3.TransformerModelArgs(
        dim=model["hidden_size"],
        n_layers=model["num_hidden_layers"],
        n_heads=model["num_attention_heads"],
        n_kv_heads=model["num_key_value_heads"],
        vocab_size=model["vocab_size"],
        multiple_of=model["intermediate_size"],  # It rounds 8/3 of the width up to this.
    )
    batches = [({"input": batch}, batch.roll(-1, 1)) for batch in torch.from_numpy(np.load(rows)).split(batch_size)]
    spec = dataclasses.replace(
        llama3.get_train_spec(),
        model_args={"benchmark": sizes},
        build_tokenizer_fn=None,
        build_dataloader_fn=lambda **_: itertools.cycle(batches),
    )
    register_train_spec("benchmark", spec)
    return batches[0][1].shape[1]


def main(model, rows, batch_size, steps, warm_up=5):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    length = register(model, rows, batch_size)
    flags = f"""--model.name benchmark --model.flavor benchmark --model.hf_assets_path . --job.dump_folder titan-output
        --training.local_batch_size {batch_size} --training.seq_len {length} --training.steps {steps}
        --lr_scheduler.warmup_steps 2 --optimizer.lr 5e-5 --activation_checkpoint.mode none --compile.enable"""
    trainer = Trainer(ConfigManager().parse_args(flags.split()))
    train_step, times = trainer.train_step, {}

    def timed_step(batches):
        train_step(batches)
        if trainer.step in (warm_up, steps):
            torch.cuda.synchronize()
            times[trainer.step] = time.time()

    trainer.train_step = timed_step
    trainer.train()
    figures = {
        "tokens_per_s": batch_size * length * (steps - warm_up) / (times[steps] - times[warm_up]),
        "parameters": sum(parameter.numel() for parameter in trainer.model_parts[0].parameters()),
    }
    trainer.close()
    torch.distributed.destroy_process_group()
    print("\n" + json.dumps(figures))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
