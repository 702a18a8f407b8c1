"""Preparing conversations. Run as a script, it is the peer: TRL's SFTTrainer."""

import functools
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
# A turn is a question and its answer.
FEW_TURNS, MANY_TURNS = 10, 500
# So few that a file is prepared by one process, whose CPU time is then all of it.
LONG_CHATS = 12
# So many that the smaller file too is shared among processes.
CHATS_FOR_MEMORY = 4000


def write_chats(path, text, turn_counts):
    draw = random.Random(0)

    def message(role, longest):
        start = draw.randrange(len(text) - longest)
        return {"role": role, "content": f"({text[start : start + draw.randrange(20, longest)]})"}

    with open(path, "w") as file:
        for count in turn_counts:
            messages = [one for _ in range(count) for one in (message("user", 300), message("assistant", 1200))]
            file.write(json.dumps({"messages": messages}) + "\n")


def template(name):
    return resources.files("trl") / f"chat_templates/{name}.jinja"


def write_tokenizer(text):
    """With Qwen2.5's template in TRL's version, whose tags tell TRL where the answers are."""
    from transformers import PreTrainedTokenizerFast

    from benchmarks.data import train_tokenizer

    train_tokenizer(text)
    tokenizer = PreTrainedTokenizerFast(tokenizer_file="tokenizer.json", pad_token="</s>")
    tokenizer.add_special_tokens({"eos_token": MARKS[1], "extra_special_tokens": MARKS[:1]})
    tokenizer.chat_template = template("qwen2_5_training").read_text()
    tokenizer.save_pretrained("chat-tokenizer")


def run(options):
    from benchmarks import harness
    from benchmarks.harness import in_turn, report

    text = harness.standard_library_text(4_000_000)
    write_tokenizer(text)
    write_chats("mixed.jsonl", text, [1 + number % 4 for number in range(CHATS)])

    def prepare(corpus):
        shutil.rmtree("data", ignore_errors=True)
        flags = ["--config=8b", "--tokenizer_path=chat-tokenizer", f"--data={corpus}", f"--max_length={MAX_LENGTH}"]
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
    )
    unit = "million tokens/s"
    report("The whole of `prepare`, against SFTTrainer's preparation", runs["ours"], runs["default"], unit, at_least=1)
    report("The same, with a process per core for SFTTrainer", runs["ours"], runs["parallel"], unit, at_least=1)


def time_by_turns(options):
    """CPU time of the preparation alone, since starting the command takes longer than some of these files."""
    from benchmarks import harness
    from benchmarks.harness import in_turn, report, spread
    from launcher.config.job import JobPaths, TrainJob
    from launcher.data.config import DataConfig
    from launcher.data.prepare import prepare_data
    from launcher.data.tokenizers.base import load_tokenizer

    text = harness.standard_library_text(4_000_000)
    write_tokenizer(text)
    write_chats("few.jsonl", text, [FEW_TURNS] * 10 * LONG_CHATS)
    write_chats("many.jsonl", text, [MANY_TURNS] * LONG_CHATS)

    def prepare(corpus, tokenizer, max_length):
        """Seconds, and the tokens in the rows."""
        shutil.rmtree("cache", ignore_errors=True)
        job = TrainJob.from_values({"data": corpus, "max_length": max_length}, JobPaths(cache_dir="cache"))
        began = time.process_time()
        data = prepare_data(DataConfig.of(job), tokenizer)
        return time.process_time() - began, data.train.streams[0].rows.tokens

    def rounds(name, max_length):
        tokenizer = load_tokenizer("chat-tokenizer", chat_template=str(template(name)))
        sides = {side: functools.partial(prepare, f"{side}.jsonl", tokenizer, max_length) for side in ("few", "many")}
        sides["few"]()  # It compiles and probes the template.
        return in_turn(options.repeats, **sides)

    # The last number is the share of the rate to reach. Where a row holds little of 500 turns, reading them costs most.
    for name, max_length, target in (
        ("qwen2_5", 2**18, 0.9),
        ("qwen2_5", MAX_LENGTH, None),
        ("qwen3", 4 * MAX_LENGTH, 0.9),
        ("qwen3", MAX_LENGTH, None),
    ):
        runs = rounds(name, max_length)
        many, few = ([tokens / seconds / 1e6 for seconds, tokens in runs[side]] for side in ("many", "few"))
        title = f"{name} in rows of {max_length:,}: {MANY_TURNS} turns, against {FEW_TURNS}"
        if target:
            report(title, many, few, "million trained tokens per CPU second", at_least=target)
        else:
            print(f"{title}: {spread([one / other for one, other in zip(many, few, strict=True)], 3)}")
        each = [1000 * seconds / LONG_CHATS for seconds, _ in runs["many"]]
        print(f"  {spread(each, 0)} ms for a long one, and {runs['many'][0][1] // LONG_CHATS:,} tokens are trained")


def peak_memory(options):
    """With the tokenizer as a file: transformers' own would load torch, beside which any growth looks small."""
    from benchmarks import harness
    from benchmarks.harness import in_turn, report

    text = harness.standard_library_text(4_000_000)
    write_tokenizer(text)
    shutil.copy("chat-tokenizer/tokenizer.json", "alone.json")
    for side, count in ("small", CHATS_FOR_MEMORY), ("large", 4 * CHATS_FOR_MEMORY):
        write_chats(f"{side}.jsonl", text, [1 + number % 4 if number % 1000 else MANY_TURNS for number in range(count)])

    def peak(corpus):
        shutil.rmtree("data", ignore_errors=True)
        flags = ["--config=8b", "--tokenizer_path=alone.json", f"--data={corpus}", f"--max_length={MAX_LENGTH}"]
        command = [*harness.MEASURED, *harness.FMLAUNCH, "prepare", *flags, f"--chat_template={template('qwen3')}"]
        return harness.peak_bytes(harness.run(command)) / 2**20

    runs = in_turn(options.repeats, small=lambda: peak("small.jsonl"), large=lambda: peak("large.jsonl"))
    report("Peak memory of a process, at four times the chats", runs["large"], runs["small"], "MiB", at_most=1.2)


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
