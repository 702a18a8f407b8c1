"""TRL's DPO, which fmlaunch can watch, stop and restart."""

import argparse
import os

from datasets import Dataset
from trl import DPOConfig, DPOTrainer

from launcher.callback import supervise

parser = argparse.ArgumentParser()
parser.add_argument("--model", required=True)
parser.add_argument("--preferences", required=True, help="JSON Lines with prompt, chosen and rejected.")
parser.add_argument("--steps", type=int, required=True)
args = parser.parse_args()

output = os.environ["FMLAUNCH_CHECKPOINT_DIR"]
on_cpu = os.environ["FMLAUNCH_DEVICE"] == "cpu"
config = DPOConfig(
    output,
    max_steps=args.steps,
    learning_rate=1e-4,
    per_device_train_batch_size=2,
    logging_steps=1,
    save_steps=20,
    save_total_limit=2,
    use_cpu=on_cpu,
    bf16=not on_cpu,
)
trainer = DPOTrainer(args.model, args=config, train_dataset=Dataset.from_json(args.preferences))
supervise(trainer).train()
trainer.save_model(os.path.join(output, "final"))
