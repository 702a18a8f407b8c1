"""transformers' Trainer as its users run it. Takes its settings as JSON, and prints its figures as JSON."""

import json
import sys
import time

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments


class Rows(torch.utils.data.Dataset):
    """Rows of token ids, with -1 as padding."""

    def __init__(self, path):
        self.rows = torch.from_numpy(np.load(path))
        self.is_padded = bool((self.rows < 0).any())

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index]
        item = {"input_ids": row.clamp(min=0), "labels": row.masked_fill(row < 0, -100)}
        if self.is_padded:
            item["attention_mask"] = (row >= 0).long()
        return item


class Clock(TrainerCallback):
    def __init__(self, exact_at):
        """After the steps in `exact_at` it waits for the GPU."""
        self.exact_at = exact_at
        self.times = []

    def on_step_end(self, args, state, control, **_):
        if torch.cuda.is_available() and state.global_step in self.exact_at:
            torch.cuda.synchronize()
        self.times.append(time.time())


def main(model, rows, arguments, held_out=None, warm_up=5):
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        network = AutoModelForCausalLM.from_config(AutoConfig.for_model(**model))
    clock = Clock(exact_at={warm_up, arguments["max_steps"]})
    data = Rows(rows)
    training = TrainingArguments("trainer-output", save_strategy="no", report_to=[], **arguments)
    trainer = Trainer(network, training, train_dataset=data, callbacks=[clock])
    trainer.train()
    tokens = (data.rows >= 0).sum(1).float().mean().item() * training.train_batch_size
    figures = {
        "tokens_per_s": tokens * (len(clock.times) - warm_up) / (clock.times[-1] - clock.times[warm_up - 1]),
        "gpu_bytes": torch.cuda.max_memory_allocated() if torch.cuda.is_available() else None,
        "parameters": network.num_parameters(),
    }
    if held_out:
        figures["eval_loss"] = trainer.evaluate(Rows(held_out))["eval_loss"]
    print("\n" + json.dumps(figures | {"time": time.time()}))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
