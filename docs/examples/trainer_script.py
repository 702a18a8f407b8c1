"""A transformers Trainer script that fmlaunch can watch, stop and restart."""

import argparse
import os
from pathlib import Path

from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

from launcher.callback import supervise

parser = argparse.ArgumentParser()
parser.add_argument("--model", required=True)
parser.add_argument("--text", type=Path, required=True)
parser.add_argument("--steps", type=int, required=True)
args = parser.parse_args()

output = os.environ["FMLAUNCH_CHECKPOINT_DIR"]
tokenizer = AutoTokenizer.from_pretrained(args.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
lines = [line for line in args.text.read_text().splitlines() if line]
trainer = Trainer(
    AutoModelForCausalLM.from_pretrained(args.model),
    TrainingArguments(output, max_steps=args.steps, save_total_limit=2, use_cpu=os.environ["FMLAUNCH_DEVICE"] == "cpu"),
    DataCollatorForLanguageModeling(tokenizer, mlm=False),
    [tokenizer(line, truncation=True, max_length=512) for line in lines],
)
supervise(trainer).train()
