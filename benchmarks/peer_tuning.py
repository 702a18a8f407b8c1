"""TRL's SFTTrainer with peft, or Seq2SeqTrainer. Takes its settings as JSON, and prints its figures as JSON."""

import json
import sys
from pathlib import Path

import datasets
import torch
import transformers
from peer_trainer import Clock

ON_GPU = torch.cuda.is_available()


def lora_trainer(model, records, usual, chat_template, max_length, lora_r, recomputes):
    import peft
    import trl

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = Path(chat_template).read_text()
    arguments = trl.SFTConfig(
        **usual, max_length=max_length, packing=True, assistant_only_loss=True, gradient_checkpointing=recomputes
    )
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="bfloat16" if ON_GPU else "float32")
    adapter = peft.LoraConfig(r=lora_r, lora_alpha=2 * lora_r, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = trl.SFTTrainer(network, arguments, train_dataset=records, processing_class=tokenizer, peft_config=adapter)
    return trainer, lambda batch: batch["input_ids"].numel()  # Its packed rows have no padding.


def pairs_trainer(model, records, usual, max_length, max_target_length):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    network = transformers.AutoModelForSeq2SeqLM.from_pretrained(model)

    def encode(batch):
        labels = tokenizer(text_target=batch["output"], truncation=True, max_length=max_target_length)["input_ids"]
        return {**tokenizer(batch["input"], truncation=True, max_length=max_length), "labels": labels}

    trainer = transformers.Seq2SeqTrainer(
        network,
        transformers.Seq2SeqTrainingArguments(**usual),
        data_collator=transformers.DataCollatorForSeq2Seq(tokenizer, network),
        train_dataset=records.map(encode, batched=True, remove_columns=records.column_names),
    )
    return trainer, lambda batch: batch["attention_mask"].sum() + (batch["labels"] >= 0).sum()


def main(task, model, data, steps, batch_size, warm_up, **settings):
    usual = {
        "output_dir": "trainer-output",
        "max_steps": steps,
        "per_device_train_batch_size": batch_size,
        "bf16": ON_GPU,
        "use_cpu": not ON_GPU,
        "save_strategy": "no",
        "report_to": [],
    }
    records = datasets.Dataset.from_list([json.loads(line) for line in Path(data).read_text().splitlines()])
    trainer, real_tokens = {"lora": lora_trainer, "pairs": pairs_trainer}[task](model, records, usual, **settings)
    clock, tokens, training_step = Clock(exact_at={warm_up, steps}), [], trainer.training_step

    def counted_step(network, batch, *others):
        tokens.append(real_tokens(batch))
        return training_step(network, batch, *others)

    trainer.training_step = counted_step
    trainer.add_callback(clock)
    trainer.train()
    figures = {
        "tokens_per_s": int(sum(tokens[warm_up:])) / (clock.times[-1] - clock.times[warm_up - 1]),
        "gpu_bytes": torch.cuda.max_memory_allocated() if ON_GPU else None,
    }
    print("\n" + json.dumps(figures))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
