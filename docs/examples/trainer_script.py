"""A transformers Trainer script that fmlaunch can watch, stop and restart."""

import argparse
import os
from pathlib import Path

from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from transformers.trainer_utils import get_last_checkpoint

from launcher import progress


class Supervised(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if progress.should_stop():
            control.should_save = control.should_training_stop = True
        progress.report(state.global_step, "saving" if control.should_save else "training", total=state.max_steps)


parser = argparse.ArgumentParser()
parser.add_argument("--model", required=True)
parser.add_argument("--text", type=Path, required=True)
parser.add_argument("--steps", type=int, required=True)
args = parser.parse_args()

output = os.environ["FMLAUNCH_CHECKPOINT_DIR"]
os.makedirs(output, exist_ok=True)
tokenizer = AutoTokenizer.from_pretrained(args.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
lines = [line for line in args.text.read_text().splitlines() if line]
trainer = Trainer(
    AutoModelForCausalLM.from_pretrained(args.model),
    TrainingArguments(output, max_steps=args.steps, save_total_limit=2, use_cpu=os.environ["FMLAUNCH_DEVICE"] == "cpu"),
    DataCollatorForLanguageModeling(tokenizer, mlm=False),
    [tokenizer(line, truncation=True, max_length=512) for line in lines],
    callbacks=[Supervised()],
)
trainer.train(resume_from_checkpoint=get_last_checkpoint(output))
