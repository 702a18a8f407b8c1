"""The bundled trainer against transformers' Trainer: the same model, text, batch and precision."""

import importlib.util
import json
import os
import random
import statistics
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks import harness
from benchmarks.harness import in_turn, launch, peer, report, steady_rate
from launcher.hardware.gpu_specs import recognise_gpu
from launcher.launch.command import KEEP_FREED_MEMORY
from launcher.sizing.shape import shape_of


@dataclass(frozen=True)
class Workload:
    model: dict
    batch_size: int
    length: int
    precision: str
    steps: int = 25

    def write_documents(self, lengths):
        """The same documents as text for fmlaunch, and as rows of the same byte tokens for Trainer."""
        text = harness.standard_library_text(sum(lengths)).replace("\n", " ")
        ends = np.cumsum(lengths)
        documents = ["x" + text[end - length : end - 2] for length, end in zip(lengths, ends, strict=True)]
        Path("documents.txt").write_text("\n".join(documents))
        rows = np.full((len(documents), self.length), -1)
        for row, document in zip(rows, documents, strict=True):
            row[: len(document) + 1] = [1, *(byte + 3 for byte in document.encode())]
        np.save("rows.npy", rows)

    def write_full_rows(self):
        self.write_documents([self.length] * self.batch_size * self.steps)

    def flags(self, **flags):
        """All else is at its default."""
        usual = {
            "model_config": harness.write_json("model.json", self.model),
            "data": "documents.txt",
            "tokenizer_path": "bytes",
            "batch_size": self.batch_size,
            "max_length": self.length,
            "precision": self.precision,
            "save": False,
        }
        return usual | flags

    def ours(self, **flags):
        return launch(**self.flags(train_iters=self.steps) | flags)

    def our_rate(self, **flags):
        return steady_rate(harness.launch_and_stop(self.steps, **self.flags(**flags)))

    def titan_rate(self, env):
        sizes = {"model": self.model, "batch_size": self.batch_size, "steps": self.steps}
        figures = peer(env, script="peer_titan.py", rows="rows.npy", **sizes)[1]
        assert figures["parameters"] == shape_of(self.model).parameters
        return figures["tokens_per_s"]

    def trainer(self, env=None, prefix=(), **arguments):
        usual = {
            "max_steps": self.steps,
            "per_device_train_batch_size": self.batch_size,
            "bf16": self.precision == "bf16",
        }
        return peer(env, prefix, model=self.model, rows="rows.npy", arguments=usual | arguments)


def llama(*, width, layers, heads, kv_heads, ffn, vocabulary):
    return {
        "model_type": "llama",
        "vocab_size": vocabulary,
        "max_position_embeddings": 4096,
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": ffn,
    }


def workload():
    # The CPU's model would leave a GPU waiting for Python, and so measure nothing of interest.
    if harness.gpu_name():
        model = llama(width=2048, layers=16, heads=16, kv_heads=8, ffn=8192, vocabulary=128256)
        return Workload(model, batch_size=4, length=2048, precision="bf16", steps=45)
    model = llama(width=256, layers=4, heads=4, kv_heads=4, ffn=704, vocabulary=16384)
    return Workload(model, batch_size=4, length=512, precision="fp32")


def our_variables():
    """The allocator's settings that fmlaunch gives its own ranks."""
    return {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"} if harness.gpu_name() else KEEP_FREED_MEMORY


def throughput(options):
    work, on_gpu = workload(), bool(harness.gpu_name())
    work.write_full_rows()
    env = our_variables()
    # By name, how to measure each and the lead that is wanted over it.
    peers = {
        "Trainer": (lambda: work.trainer()[1]["tokens_per_s"], 1 if on_gpu else 1.6),
        "Trainer compiled, with our variables": (
            lambda: work.trainer(env, torch_compile=True)[1]["tokens_per_s"],
            1.1 if on_gpu else 1.25,
        ),
    }
    gpu_peers = {
        "liger_kernel": ("Trainer with Liger", lambda: work.trainer(env, use_liger_kernel=True)[1]["tokens_per_s"]),
        "torchtitan": ("torchtitan compiled", lambda: work.titan_rate(env)),
    }
    for package, (name, measure) in gpu_peers.items():
        if on_gpu and importlib.util.find_spec(package):
            peers[f"{name}, with our variables"] = measure, 1
        elif on_gpu:
            print(f"{name}: left out, since {package} is not installed")
    rates = in_turn(
        options.repeats,
        ours=work.our_rate,
        **{name: measure for name, (measure, _) in peers.items()},
        matmul=lambda: json.loads(harness.run([sys.executable, harness.HERE / "matmul.py"], env).out),
    )
    for name, (_, lead) in peers.items():
        report(f"Full rows, against {name}", rates["ours"], rates[name], "tokens/s", at_least=lead)
    flops = [rate * shape_of(work.model).flops_per_token(work.length) / 1e9 for rate in rates["ours"]]
    for library in rates["matmul"][0]:
        peaks = [one[library] for one in rates["matmul"]]
        report(f"Share of the matrix-product rate of {library}", flops, peaks, "GFLOP/s", at_least=0.8)
    card = recognise_gpu(harness.gpu_name() or "")
    if card and card.tflops:
        report("MFU", flops, [1000 * card.tflops] * len(flops), "GFLOP/s", at_least=0.43)


def uncompiled(options):
    work = workload()
    work.write_full_rows()
    rates = in_turn(
        options.repeats, ours=lambda: steady_rate(work.ours()[1]), plain=lambda: work.trainer()[1]["tokens_per_s"]
    )
    report("A run too short to compile, against Trainer", *rates.values(), "tokens/s", at_least=1)


def float8(options):
    work = workload()
    work.write_full_rows()
    rates = in_turn(options.repeats, float8=lambda: work.our_rate(float8=True), usual=work.our_rate)
    report(f"float8, against {work.precision}", *rates.values(), "tokens/s", at_least=1)


def profile(_options):
    work = workload()
    work.write_full_rows()
    flags = work.flags(model_unique="profile", n_gpus=1, train_iters=harness.LONG_RUN_STEPS)
    plan = json.loads(harness.run([*harness.FMLAUNCH, *harness.flag_words(flags), "--dry-run", "--json"]).out)
    env = our_variables() | {
        "TORCHINDUCTOR_CACHE_DIR": os.environ.get("TORCHINDUCTOR_CACHE_DIR", os.path.abspath("compile"))
    }
    print(harness.run([sys.executable, harness.HERE / "step_profile.py", *plan["entry_args"]], env).out, end="")


def mixed_lengths(options):
    work = workload()
    dice = random.Random(0)
    lengths = [min(work.length, 8 + int(dice.expovariate(4 / (work.length - 24)))) for _ in range(4000)]
    work.write_documents(lengths)
    rates = in_turn(
        options.repeats,
        ours=work.our_rate,
        padded=lambda: work.trainer()[1]["tokens_per_s"],
    )
    title = f"Documents of mean {statistics.mean(lengths):.0f}, against Trainer padding to {work.length}"
    report(title, rates["ours"], rates["padded"], "real tokens/s", at_least=5)


def peak_memory(options):
    work = replace(workload(), steps=6)
    work = replace(work, model=work.model | {"vocab_size": 119696})
    work.write_full_rows()

    def ours():
        done, steps = work.ours(prefix=harness.MEASURED)
        return steps[-1]["memory_gib"] if harness.gpu_name() else harness.peak_bytes(done) / 2**30

    def theirs():
        done, figures = work.trainer(prefix=harness.MEASURED)
        return (figures["gpu_bytes"] or harness.peak_bytes(done)) / 2**30

    peaks = in_turn(options.repeats, ours=ours, theirs=theirs)
    report("Peak memory at a vocabulary of 119,696, against Trainer", *peaks.values(), "GiB", at_most=0.5)


def save_stall(options):
    work = replace(workload(), steps=20)
    if harness.gpu_name():
        work = replace(work, model=work.model | {"num_hidden_layers": 2, "vocab_size": 16384}, steps=400)
    work.write_full_rows()

    def stall(in_background):
        run_id = harness.new_run_id()
        work.ours(
            model_unique=run_id, save=True, save_iters=work.steps // 4, save_total_limit=1, async_save=in_background
        )
        saves = [line for line in harness.log_lines(run_id, "trainer.jsonl") if line["event"] == "saved"]
        return statistics.median(line["seconds"] for line in saves if line["step"] < work.steps)

    stalls = in_turn(options.repeats, background=lambda: stall(True), waiting=lambda: stall(False))
    report("Stall for a save, async_save against a synchronous one", *stalls.values(), "s", at_most=0.2)
