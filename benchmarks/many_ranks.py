"""One rank of a large job, with a fake process group for the others: its saves, its steps, and its weights."""

import functools
import json
import multiprocessing
import os
import pickle
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import HERE, spread

SHARDS = (64, 256, 2048)
MODEL = HERE.parent / "model_configs/8b.json"
MB = 10**6
SIZES = {"vocab_size": 2000, "hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8}
LAYERS, RANKS, REAL_RANKS = 4, 64, 8


def in_new_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def verdict(is_met):
    return "met" if is_met else "MISSED"


def run(options):
    steps = {}
    for shards in SHARDS:
        seconds, index, held = in_new_process(_save_and_resume, shards, options.repeats)
        print(f"{shards:,} shards")
        print(f"  Planning a save takes {spread(seconds, 2)} s; under 10, {verdict(max(seconds) < 10)}")
        print(f"  Of its index's {index / MB:.1f} MB, a resume holds {held / MB:.1f}; {verdict(held < 200 * MB)}")
        peak, carried = steps[shards] = in_new_process(_step, shards)
        print(f"  In a step a rank holds {peak / MB:,.0f} MB at most; its collectives move {carried / MB:,.0f} MB")
    peak, carried = (most / least for most, least in zip(steps[SHARDS[-1]], steps[SHARDS[0]], strict=True))
    print(f"With {SHARDS[-1] // SHARDS[0]} times the ranks: {peak:.2f} times the first, {carried:.2f} times the second")


def _join(ranks):
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    os.environ["WORLD_SIZE"] = str(ranks)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)


def _save_and_resume(shards, repeats):
    """All that rank 0 does in a save but write its tensors; the index's bytes; and Python's peak while it resumes."""
    from types import SimpleNamespace
    from unittest.mock import patch

    import torch
    from torch.distributed.checkpoint import FileSystemWriter
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, zeros

    from launcher.config.model import load_model_spec
    from launcher.config.parallel import ParallelDims
    from launcher.pretrain.checkpoint.load import load_checkpoint
    from launcher.pretrain.checkpoint.shard_files import WrittenShards, index_files, write_shards
    from launcher.pretrain.checkpoint.shard_index import PLACE_COLUMNS
    from launcher.pretrain.distributed.context import DistributedContext
    from launcher.pretrain.model.build import build_meta_model, load_config

    _join(shards)
    spec, mesh = load_model_spec(str(MODEL)), init_device_mesh("cpu", (shards,))
    model = build_meta_model(spec, load_config(spec, 4096, False), 0, False)
    weights = {
        name: zeros(one.shape, device_mesh=mesh, placements=[Shard(0)]) for name, one in model.named_parameters()
    }
    moments = {f"{kind}.{name}": one for kind in ("exp_avg", "exp_avg_sq") for name, one in weights.items()}
    tensors = {f"weight.{name}": one for name, one in weights.items()} | moments
    context, folder = DistributedContext(torch.device("cpu"), ParallelDims(dp_shard=shards)), Path(f"save-{shards}")

    def as_sent_by(rank, own):
        boxes = own.boxes.copy()
        for row, tensor in zip(boxes, tensors.values(), strict=True):
            rows = row[PLACE_COLUMNS + tensor.ndim]
            size = max(0, min(rows, len(tensor) - rank * rows))
            row[[0, 2, PLACE_COLUMNS, PLACE_COLUMNS + tensor.ndim]] = rank, row[2] * bool(size), rank * rows, size
        return pickle.dumps(WrittenShards(own.files, boxes))

    def timed(write_data, *args):
        began = time.perf_counter()
        result = write_data(*args)
        seconds[-1] -= time.perf_counter() - began
        return result

    seconds, sent, write_data = [], None, FileSystemWriter.write_data
    for _ in range(repeats):
        seconds.append(-time.perf_counter())
        with patch.object(
            FileSystemWriter, "write_data", functools.partialmethod(lambda *args: timed(write_data, *args))
        ):
            own = write_shards(tensors, folder, context)
        seconds[-1] += time.perf_counter()
        sent = sent or [as_sent_by(rank, own) for rank in range(shards)]
        began = time.perf_counter()
        files = index_files(tensors, list(map(pickle.loads, sent)))
        seconds[-1] += time.perf_counter() - began
    for name, content in files.items():
        (folder / name).write_bytes(content)

    checkpoint = SimpleNamespace(path=folder, manifest=SimpleNamespace(files=dict.fromkeys(files)))
    tracemalloc.start()
    load_checkpoint(checkpoint, weights, moments, strict=True)
    return seconds, sum(map(len, files.values())), tracemalloc.get_traced_memory()[1]


def _step(shards):
    """On tensors without values: their peak, and the bytes of all that the collectives read and write."""
    from tests.pretrain.speed.test_counts import Operators
    from tests.support.memory import tracked_peak, trainer_and_batches

    settings = {"model_config": str(MODEL), "precision": "bf16", "batch_size": 1, "max_length": 4096}
    with trainer_and_batches(shards, True, settings, memory_gib=0) as (trainer, batches):
        peak = tracked_peak(trainer, batches)
        with Operators() as operators:
            trainer.forward_backward_optimize(batches, lr=1e-3)
    return peak, sum(size for name, size in operators.bytes.items() if "gather_" in name or "reduce" in name)


def weights(_options):
    """A Mixtral, whose files have a matrix for each expert, and whose tensors in memory are stacks of them."""
    peaks, sizes = [], []
    for layers in (LAYERS, 10 * LAYERS):
        sizes.append(in_new_process(_save_model, "mixtral", layers))
        peaks.append(in_new_process(_load_and_export, layers))
        read, exported = (f"{peak / MB:,.0f} MB" for peak in peaks[-1])
        print(f"{layers} layers, {sizes[-1] / MB:,.0f} MB of files: a peak of {read} once read, {exported} exported")
    # A rank's own weights and Adam's moments are in fp32, and the files in bf16.
    grown, own = (peaks[1][1] - peaks[0][1]) / (sizes[1] - sizes[0]), 6 / RANKS
    print(f"One rank of {RANKS} grows by {grown:.2f} of what the files grow by, of which {own:.2f} is its own state")


def launched_weights(_options):
    """The largest process of real commands on the CPU, with their allocator's settings and their checks."""
    Path("text.txt").write_text("some text")
    flags = {"data": "text.txt", "tokenizer_path": "bytes", "max_length": 32, "batch_size": 1, "train_iters": 1}
    flags |= {"device": "cpu", "n_gpus": REAL_RANKS, "use_checkpoint": 1}
    peaks = []
    for layers in (LAYERS, 10 * LAYERS):
        size, base = in_new_process(_save_llama_and_dora, layers), f"llama-{layers}"
        export = ["export", base, "--format=fm9g", f"--output={base}-fm9g"]
        commands = {
            "a launch": harness.launch(harness.MEASURED, **flags, pretrained_model=base, model_unique=base)[0],
            "a launch from a DoRA": harness.launch(harness.MEASURED, **flags, pretrained_model=f"{base}-dora")[0],
            "an export for FM9G": harness.run([*harness.MEASURED, *harness.FMLAUNCH, *export]),
        }
        peaks.append({"the model in fp32": size} | {name: harness.peak_bytes(done) for name, done in commands.items()})
    for name in peaks[0]:
        print(f"{name}: {peaks[0][name] / MB:,.0f} MB at {LAYERS} layers, {peaks[1][name] / MB:,.0f} at {10 * LAYERS}")
    print(f"A rank's own weights, gradients and moments take {4 / REAL_RANKS:.2f} of the model in fp32")


def _save_llama_and_dora(layers):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    _save_model("llama", layers)
    model = AutoModelForCausalLM.from_pretrained(f"llama-{layers}")
    size = 4 * model.num_parameters()
    adapted = get_peft_model(model, LoraConfig(use_dora=True, target_modules="all-linear"))
    adapted.save_pretrained(f"llama-{layers}-dora")
    return size


def _save_model(model_type, layers):
    """Returns the size of its files."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    folder = Path(f"{model_type}-{layers}")
    config = AutoConfig.for_model(model_type, **SIZES, num_hidden_layers=layers)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def _load_and_export(layers):
    """The peak of resident memory after each, files that are mapped included. This rank writes the whole export."""
    from launcher.config.job import TrainJob
    from launcher.pretrain.build import build_trainer
    from launcher.pretrain.checkpoint.export import export_live_model
    from launcher.runs.manifest import ExportMark
    from tests.support.memory import without_what_needs_values

    def peak():
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])

    folder = f"mixtral-{layers}"
    Path("text.txt").write_text("some text")
    settings = {"model_config": folder, "pretrained_model": folder, "data": "text.txt", "tokenizer_path": "bytes"}
    _join(RANKS)
    with without_what_needs_values(memory_gib=0):
        model = build_trainer(TrainJob.from_values(settings | {"save": False, "matmul_library": "torch"})).model
        once_read = peak()
        files = {
            "config.json": json.dumps(
                model.hf_model.config.to_dict() | {"architectures": ["MixtralForCausalLM"]}, default=str
            ).encode()
        }
        export_live_model(
            model,
            hf_files=files,
            target=Path(f"{folder}-export"),
            precision="bf16",
            mark=ExportMark(step=0, sequence=1),
        )
    return once_read, peak()
