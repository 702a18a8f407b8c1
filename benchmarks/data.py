"""Preparing and reading data. Run as a script, it is one of the peers."""

import importlib.util
import json
import os
import shutil
import sys
import time

from tokenizers import Tokenizer, models, pre_tokenizers, trainers

CORPUS_BYTES = 100_000_000
DOCUMENT_CHARS = 2000


def write_corpus(path, size):
    """About `size` bytes of distinct documents of varied lengths. Returns the text that they are cut from."""
    from benchmarks import harness

    text = harness.standard_library_text(4_000_000)
    with open(path, "w") as file:
        for number in range(size // DOCUMENT_CHARS):
            start = number * 1237 % (len(text) - 2 * DOCUMENT_CHARS)
            length = 100 + number * 7 % (2 * DOCUMENT_CHARS - 200)
            file.write(json.dumps({"text": f"{number} {text[start : start + length]}"}) + "\n")
    return text


def train_tokenizer(text):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.train_from_iterator(
        [text], trainers.BpeTrainer(vocab_size=16384, special_tokens=["<s>", "</s>"], show_progress=False)
    )
    tokenizer.save("tokenizer.json")


def run(options):
    from benchmarks import harness
    from benchmarks.harness import in_turn, report, spread

    train_tokenizer(write_corpus("large.jsonl", CORPUS_BYTES))
    write_corpus("small.jsonl", CORPUS_BYTES // 10)

    def prepare(corpus):
        shutil.rmtree("data", ignore_errors=True)
        flags = ["--config=8b", "--tokenizer_path=tokenizer.json", f"--data={corpus}", "--max_length=2048"]
        return harness.run([*harness.MEASURED, *harness.FMLAUNCH, "prepare", *flags])

    def peer(name):
        return json.loads(
            harness.run([sys.executable, "-m", "benchmarks.data", name], {"PYTHONPATH": str(harness.HERE.parent)}).out
        )

    sides = {
        "small": lambda: prepare("small.jsonl"),
        "large": lambda: prepare("large.jsonl"),
        "bare": lambda: peer("bare"),
    }
    if importlib.util.find_spec("datasets"):
        sides["mapped"] = lambda: peer("mapped")
    runs = in_turn(options.repeats, **sides)
    rates = {
        name: [CORPUS_BYTES / 1e6 / seconds for seconds in runs[name]] for name in ("bare", "mapped") if name in runs
    }
    rates["large"] = [CORPUS_BYTES / 1e6 / one.seconds for one in runs["large"]]
    report("The whole of `prepare`, against the bare tokenizer", rates["large"], rates["bare"], "MB/s", at_least=0.8)
    if "mapped" in rates:
        report("The same, against datasets.map", rates["large"], rates["mapped"], "MB/s", at_least=1)
    peaks = ([harness.peak_bytes(one) / 2**20 for one in runs[name]] for name in ("large", "small"))
    report("Peak memory of a process, at ten times the corpus", *peaks, "MiB", at_most=1.2)
    reads = [peer("read") for _ in range(options.repeats)]
    print(f"With a warm cache, row 0: {spread([one['first'] for one in reads], 3)} s, loading the tokenizer included")
    print(f"Row 100,000,000: {spread([one['far'] * 1000 for one in reads])} ms more")
    print(f"One loader: {spread([one['rate'] / 1e6 for one in reads], 1)} million tokens/s; the target is 5")


def bare():
    """The library alone, on all cores, with the texts in memory beforehand and the ids never fetched."""
    tokenizer = Tokenizer.from_file("tokenizer.json")
    with open("large.jsonl") as file:
        texts = [json.loads(line)["text"] for line in file]
    began = time.perf_counter()
    for start in range(0, len(texts), 1000):
        tokenizer.encode_batch_fast(texts[start : start + 1000], add_special_tokens=False)
    return time.perf_counter() - began


def mapped():
    """Loading and mapping, with a process per core. Its imports are not counted."""
    os.environ.update(HF_HUB_OFFLINE="1", TOKENIZERS_PARALLELISM="false")
    import datasets

    shutil.rmtree("arrow", ignore_errors=True)
    began = time.perf_counter()
    tokenizer = Tokenizer.from_file("tokenizer.json")

    def encode(batch):
        return {"input_ids": [one.ids for one in tokenizer.encode_batch_fast(batch["text"], add_special_tokens=False)]}

    records = datasets.Dataset.from_json("large.jsonl", cache_dir="arrow")
    records.map(encode, batched=True, remove_columns=["text"], num_proc=len(os.sched_getaffinity(0)))
    return time.perf_counter() - began


def read():
    """Seconds to the first row of a built cache and then to a far one, and the tokens per second after that."""
    from launcher.config.job import JobPaths, TrainJob
    from launcher.data.config import DataConfig
    from launcher.data.prepare import prepare_data
    from launcher.data.tokenizers.base import load_tokenizer

    began = time.perf_counter()
    job = TrainJob.from_values({"data": "large.jsonl", "max_length": 2048}, JobPaths(cache_dir="data/cache"))
    rows = prepare_data(DataConfig.of(job), load_tokenizer("tokenizer.json")).train
    rows.batch(0, 1)
    after_first = time.perf_counter()
    rows.batch(100_000_000, 1)
    after_far = time.perf_counter()
    tokens = sum(len(rows.batch(start, 4).inputs) for start in range(0, 20_000, 4))
    rate = tokens / (time.perf_counter() - after_far)
    return {"first": after_first - began, "far": after_far - after_first, "rate": rate}


if __name__ == "__main__":
    print(json.dumps({"bare": bare, "mapped": mapped, "read": read}[sys.argv[1]]()))
