"""Preparing conversations. Run as a script, it is the peer: TRL's SFTTrainer."""

import json
import os
import random
import shutil
import sys
import time
from importlib import resources
from pathlib import Path

CHATS = 20_000
MAX_LENGTH = 4096
MARKS = ["<|im_start|>", "<|im_end|>"]
# A turn is a question and its answer. The files of both lengths have as many turns, and so as many tokens.
TURNS, FEW_TURNS, MANY_TURNS = 50_000, 10, 500


def write_chats(path, text, turn_counts):
    draw = random.Random(0)

    def message(role, longest):
        start = draw.randrange(len(text) - longest)
        return {"role": role, "content": f"({text[start : start + draw.randrange(20, longest)]})"}

    with open(path, "w") as file:
        for count in turn_counts:
            messages = [one for _ in range(count) for one in (message("user", 300), message("assistant", 1200))]
            file.write(json.dumps({"messages": messages}) + "\n")


def write_tokenizer(text):
    """With Qwen2.5's template in TRL's version, whose tags tell TRL where the answers are."""
    from transformers import PreTrainedTokenizerFast

    from benchmarks.data import train_tokenizer

    train_tokenizer(text)
    tokenizer = PreTrainedTokenizerFast(tokenizer_file="tokenizer.json", pad_token="</s>")
    tokenizer.add_special_tokens({"eos_token": MARKS[1], "extra_special_tokens": MARKS[:1]})
    tokenizer.chat_template = (resources.files("trl") / "chat_templates/qwen2_5_training.jinja").read_text()
    tokenizer.save_pretrained("chat-tokenizer")


def run(options):
    from benchmarks import harness
    from benchmarks.harness import in_turn, report

    text = harness.standard_library_text(4_000_000)
    write_tokenizer(text)
    write_chats("mixed.jsonl", text, [1 + number % 4 for number in range(CHATS)])
    for turns in (FEW_TURNS, MANY_TURNS):
        write_chats(f"{turns}.jsonl", text, [turns] * (TURNS // turns))

    def prepare(corpus, max_length=MAX_LENGTH):
        shutil.rmtree("data", ignore_errors=True)
        flags = ["--config=8b", "--tokenizer_path=chat-tokenizer", f"--data={corpus}", f"--max_length={max_length}"]
        done = harness.run([*harness.FMLAUNCH, "prepare", "--json", *flags])
        return json.loads(done.out)["sources"][0]["tokens"] / done.seconds / 1e6

    def peer(processes):
        command = [sys.executable, "-m", "benchmarks.chats", processes]
        return json.loads(harness.run(command, {"PYTHONPATH": str(harness.HERE.parent)}).out.splitlines()[-1])

    runs = in_turn(
        options.repeats,
        ours=lambda: prepare("mixed.jsonl"),
        default=lambda: peer(0),
        parallel=lambda: peer(len(os.sched_getaffinity(0))),
        few=lambda: prepare(f"{FEW_TURNS}.jsonl", 2**18),
        many=lambda: prepare(f"{MANY_TURNS}.jsonl", 2**18),
    )
    unit = "million tokens/s"
    report("The whole of `prepare`, against SFTTrainer's preparation", runs["ours"], runs["default"], unit, at_least=1)
    report("The same, with a process per core for SFTTrainer", runs["ours"], runs["parallel"], unit, at_least=1)
    report(f"Chats of {MANY_TURNS} turns, against {FEW_TURNS}", runs["many"], runs["few"], unit, at_least=0.9)


def prepared_by_trl(processes):
    """Millions of tokens a second: loading, templating, tokenising and packing. Its imports are not counted."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    import datasets
    import pyarrow.compute
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
    from trl import SFTConfig, SFTTrainer

    shutil.rmtree("arrow", ignore_errors=True)
    tokenizer = AutoTokenizer.from_pretrained("chat-tokenizer")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes))
    settings = SFTConfig(
        str(Path("trl").absolute()),
        use_cpu=True,
        bf16=False,
        packing=True,
        assistant_only_loss=True,
        max_length=MAX_LENGTH,
        dataset_num_proc=processes or None,
    )
    began = time.perf_counter()
    records = datasets.Dataset.from_json("mixed.jsonl", cache_dir="arrow")
    rows = SFTTrainer(model, settings, train_dataset=records, processing_class=tokenizer).train_dataset
    seconds = time.perf_counter() - began
    return len(pyarrow.compute.list_flatten(rows.data["input_ids"])) / seconds / 1e6


if __name__ == "__main__":
    print(json.dumps(prepared_by_trl(int(sys.argv[1]))))
