import gc
import itertools
import json
import os
import subprocess
import sys

import pytest
import torch
from torch._dynamo.utils import counters
from torch.distributed.fsdp import FSDPModule

from launcher.hardware.gpus import _read_machine, apply_mask, detect_gpus
from launcher.pretrain.model.attention import AttentionKernels, Documents, varlen_attention
from launcher.pretrain.model.loss import LMHead, LossKernels, chunked_cross_entropy
from launcher.pretrain.speed import twins
from launcher.pretrain.speed.choosing import SpeedChooser
from launcher.pretrain.trainer import Trainer
from tests.pretrain.helpers import LLAMA, torchrun
from tests.support.files import read_lines
from tests.support.processes import fmlaunch
from tests.support.training import as_args, entry_args, losses, paths, small_flags, train, trainer

pytestmark = pytest.mark.cuda
COUNT_DEVICES = """
import ctypes
cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
cuda.cuInit(0)
cuda.cuDeviceGetCount(ctypes.byref(count))
print(count.value)
"""
WIDE = {"dim_model": 128, "dim_head": 32, "dim_ff": 256, "init_std": 0.03}
LARGE = WIDE | {"dim_model": 512, "dim_ff": 2048}
"""Its MLP's matrices are large enough for the compiled optimizer."""


@pytest.fixture(autouse=True)
def usual_kernels():
    yield
    torch.use_deterministic_algorithms(False)


def test_nvml_sees_what_cuda_sees():
    found = detect_gpus(os.environ).gpus
    assert len(found) == torch.cuda.device_count()
    for index, gpu in enumerate(found):
        properties = torch.cuda.get_device_properties(index)
        assert (gpu.name, gpu.uuid) == (properties.name, f"GPU-{properties.uuid}")
        assert gpu.memory_gib == pytest.approx(properties.total_memory / 2**30, rel=0.02)


def test_masks_are_read_as_the_cuda_runtime_reads_them():
    uuid = detect_gpus(os.environ).gpus[0].uuid
    for mask in [
        "0",
        "0,",
        " 0",
        "0x",
        "0,0",
        "99",
        "0,99",
        "99,0",
        "0,-1",
        "x",
        uuid,
        uuid[:9],
        f"{uuid},99",
        f"{uuid},{uuid}",
    ]:
        by_cuda = subprocess.check_output(
            [sys.executable, "-c", COUNT_DEVICES], env=os.environ | {"CUDA_VISIBLE_DEVICES": mask}, timeout=60
        )
        assert len(apply_mask(_read_machine(), mask)[0]) == int(by_cuda), mask


@pytest.fixture(autouse=True)
def no_fast_path_is_given_up(monkeypatch):
    """Plain code in its place would give the right losses too."""
    warnings = []
    monkeypatch.setattr(twins.logger, "warning", warnings.append)
    torch.compiler.reset()
    yield
    assert not warnings


def attention_inputs(lengths, head_dim=32):
    torch.manual_seed(0)
    bounds = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    shapes = [(1, sum(lengths), heads, head_dim) for heads in (4, 2, 2)]
    return bounds, [torch.randn(shape, device="cuda").bfloat16().transpose(1, 2).requires_grad_() for shape in shapes]


def attention_by_mask(bounds, query, key, value, window=None, softcap=None, kept=1):
    """In float64, from the formula. `kept` multiplies the probabilities."""
    positions = torch.arange(bounds[-1], device="cuda")
    document = torch.bucketize(positions, bounds.cuda(), right=True)
    distance = positions[:, None] - positions
    sees = (document[:, None] == document) & (distance >= 0) & (distance < (window or len(positions)))
    key, value = (tensor.double().repeat_interleave(2, 1) for tensor in (key, value))
    scores = query.double() @ key.mT / query.shape[-1] ** 0.5
    scores = torch.tanh(scores / softcap) * softcap if softcap else scores
    return ((scores.masked_fill(~sees, -torch.inf).softmax(-1) * kept) @ value).transpose(1, 2)


def assert_same_passes(output, expected, inputs):
    weights = torch.randn_like(expected)
    ours, theirs = ([one, *torch.autograd.grad((one * weights).sum(), inputs)] for one in (output, expected))
    for one, other in zip(ours, theirs, strict=True):
        assert (one.double() - other.double()).norm() < 0.01 * other.double().norm()


@pytest.mark.parametrize(
    ("kernels", "lengths", "window", "softcap"),
    [
        (AttentionKernels(flash=True), [5, 1, 300, 64, 14], None, None),
        (AttentionKernels(flash=True), [5, 1, 300, 64, 14], 7, None),
        (AttentionKernels(full_rows=True), [300, 300], None, None),
        (AttentionKernels(flash=True), [5, 1, 300, 64, 14], None, 2.0),
        (AttentionKernels(flash=True), [5, 1, 300, 300, 14], 150, 2.0),
    ],
    ids=str,
)
def test_each_attention_kernel_follows_the_formula_in_one_graph(kernels, lengths, window, softcap):
    bounds, inputs = attention_inputs(lengths)
    documents = Documents(bounds, bounds.cuda(), 300, kernels)
    attend = torch.compile(varlen_attention, fullgraph=True)
    output, _ = attend(None, *inputs, documents=documents, sliding_window=window, softcap=softcap)
    assert_same_passes(output, attention_by_mask(bounds, *inputs, window, softcap), inputs)


def test_the_flash_kernel_drops_its_share_and_differentiates_what_it_kept():
    bounds, (query, key, value) = attention_inputs([40, 24], head_dim=64)
    documents = Documents(bounds, bounds.cuda(), 64, AttentionKernels(flash=True))

    def attend(value):
        torch.manual_seed(1)
        return varlen_attention(None, query, key, value, documents=documents, dropout=0.25)[0]

    # With these values, the output is the probabilities themselves.
    identity = torch.eye(64, device="cuda").bfloat16().expand_as(value).contiguous()
    is_kept = attend(identity).transpose(1, 2) > 0
    assert is_kept.sum() / (attention_by_mask(bounds, query, key, identity) > 0).sum() == pytest.approx(0.75, abs=0.03)
    expected = attention_by_mask(bounds, query, key, value, kept=is_kept / 0.75)
    assert_same_passes(attend(value), expected, [query, key, value])


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("softcap", [None, 3.0])
def test_the_loss_of_an_odd_vocabulary_is_torchs(compiled, softcap):
    torch.manual_seed(0)
    hidden, weight = (torch.randn(rows, 64, device="cuda").div(2).bfloat16().requires_grad_() for rows in (700, 5003))
    targets = torch.randint(5003, (700,), device="cuda")
    head, kernels = (
        LMHead(softcap=softcap),
        LossKernels(256, compiled=compiled, pads_vocabulary=True, sums_in_product=True),
    )
    expected = torch.nn.functional.cross_entropy(head.logits(hidden.float(), weight.float()), targets, reduction="sum")
    assert_same_passes(chunked_cross_entropy(hidden, weight, targets, head, kernels)[0], expected, [hidden, weight])


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"flash": "none"},
        {"precision": "fp16"},
        {"offload": True, "async_save": True, "save_iters": 2},
        {"compile": True, "use_checkpoint": 1},
        {"compile": True, "precision": "fp16"},
        {"async_save": True, "save_iters": 2, "use_checkpoint": "selective"},
    ],
    ids=str,
)
def test_gpu_settings_keep_the_losses_of_fp32(flags):
    common = {"model": WIDE, "lr": 2e-3, "grad_accum": 2, "eval_share": 0.1, "inspect_iters": 3}
    assert train("other", **common, **flags) == pytest.approx(train(**common, precision="fp32"), abs=0.02)


def test_with_too_little_memory_for_working_copies_the_losses_are_the_same(monkeypatch):
    flags = {"model": WIDE, "lr": 2e-3, "grad_accum": 2, "deterministic": True}
    with_copies = train(**flags)
    monkeypatch.setattr(SpeedChooser, "_own_memory", lambda _: 0)
    run = trainer("sharded", **flags)
    assert isinstance(run.model.root, FSDPModule)
    run.train()
    assert losses("sharded") == pytest.approx(with_copies, abs=1e-3)


@pytest.mark.parametrize("grad_accum", [1, 2])
def test_the_compiled_optimizer_keeps_the_losses_and_resumes_exactly(grad_accum):
    flags = {"model": LARGE, "lr": 2e-4, "grad_accum": grad_accum, "save_iters": 3, "deterministic": True}
    run = trainer("compiled", **flags, compile=True)
    assert run.optimizer.working_copies
    run.train()
    assert losses("compiled") == pytest.approx(train(**flags, compile=False), abs=0.02)
    assert train("resumed", **flags, compile=True, resume=paths("compiled").checkpoints / "3") == losses("compiled")[3:]


@pytest.mark.parametrize(
    "model",
    [
        WIDE | {"dropout_p": 0.1},
        LLAMA | {"model_type": "gemma2", "head_dim": 32, "sliding_window": 16, "initializer_range": 0.05},
        LLAMA | {"model_type": "qwen3", "head_dim": 32, "initializer_range": 0.05},
    ],
    ids=["dropout", "soft cap", "qwen3"],
)
def test_a_block_compiles_whole(model):
    counters.clear()
    compiled = train("compiled", model, lr=2e-3, compile=True)
    assert not counters["graph_break"]
    assert compiled == pytest.approx(train(model=model, lr=2e-3, compile=False), abs=0.02)


def test_code_for_any_length_keeps_the_losses():
    flags = {"model": WIDE, "lr": 2e-3, "packing": False, "max_length": 256, "batch_size": 16}
    run = trainer("compiled", **flags, compile=True)
    assert run.speed.choices.compile
    assert not run.objective.collator.fixed_rows
    run.train()
    assert losses("compiled") == pytest.approx(train(**flags, compile=False), abs=0.02)


@pytest.mark.parametrize("flags", [{"compile": True}, {"offload": True}], ids=str)
def test_muon_keeps_the_losses_of_fp32(flags):
    common = {"model": WIDE, "lr": 2e-3, "optimizer": "muon"}
    assert train("other", **common, **flags) == pytest.approx(train(**common, precision="fp32"), abs=0.02)


def test_float8_follows_bf16():
    pytest.importorskip("torchao")
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no float8")
    flags = {"model": WIDE, "lr": 1e-3, "train_iters": 30, "eval_share": 0.1}
    in_float8, in_bf16 = train("float8", **flags, float8=True, compile=None), train(**flags, compile=True)
    assert in_float8 == pytest.approx(in_bf16, rel=0.01)
    assert in_float8 != in_bf16


def test_when_memory_really_runs_out_blocks_are_recomputed():
    flags = {
        "model": WIDE | {"num_layers": 16},
        "batch_size": 64,
        "max_length": 256,
        "use_checkpoint": "auto",
        "lr": 2e-3,
    }
    torch.cuda.reset_peak_memory_stats()
    expected = train(**flags)
    peak = torch.cuda.max_memory_allocated()
    run = trainer("short", **flags)
    gc.collect()
    torch.cuda.empty_cache()
    held = torch.cuda.memory_allocated()
    torch.cuda.set_per_process_memory_fraction((held + peak) / 2 / torch.cuda.get_device_properties().total_memory)
    try:
        run.train()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert run.speed.choices.recomputed_blocks
    assert losses("short") == pytest.approx(expected, abs=0.01)


def test_the_gpu_computes_what_the_cpu_does(monkeypatch):
    train("first", train_iters=1)
    on_gpu = train("gpu", pretrained_model=paths("first").final, precision="fp32")
    fmlaunch(*as_args(small_flags("cpu", pretrained_model=paths("first").final, device="cpu")))
    assert on_gpu == pytest.approx(losses("cpu"), abs=1e-4)


@pytest.mark.parametrize("extra", [{"async_save": True}, {"offload": True}], ids=str)
def test_a_deterministic_resume_is_exact(extra):
    flags = {"model": WIDE | {"dropout_p": 0.1}, "deterministic": True, "save_iters": 3, "max_length": 512} | extra
    assert train(**flags)[3:] == train("resumed", **flags, resume=paths().checkpoints / "3")


def test_a_real_out_of_memory_is_skipped():
    run, calls = trainer(model=WIDE), iter(range(100))
    block = run.model.hf_model.model.layers[1].mlp
    block.register_forward_pre_hook(lambda *_: None if next(calls) != 2 else torch.empty(2**45, device="cuda"))
    run.train()
    assert losses(key="skipped") == [0, 0, 1, 1, 1, 1]


@pytest.mark.parametrize("compile", [False, True])
def test_a_step_waits_for_the_gpu_only_at_its_end(monkeypatch, compile):
    def forbidding_waits(*args):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return real(*args)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    real = Trainer.forward_backward_optimize
    monkeypatch.setattr(Trainer, "forward_backward_optimize", forbidding_waits)
    assert len(train(model=LARGE, grad_accum=2, use_checkpoint=1, compile=compile)) == 6


def test_a_launch_finds_the_gpu_and_logs_its_memory():
    done = fmlaunch("--config=tiny", "--model_unique=run", "--n_gpus=1", "--train_iters=200")
    assert torch.cuda.get_device_name() in done.stderr
    assert losses()[-1] < 0.45 * losses()[0]
    assert next(event for event in read_lines(paths().trainer_events) if event["event"] == "memory")["estimate"]
    assert json.loads(fmlaunch("generate", "run", "--prompt", "def ", "--json").stdout)["text"]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_give_the_losses_of_one():
    common = {"precision": "fp32", "global_batch_size": 8}
    torchrun(2, entry_args("sharded", **common, n_gpus=2))
    torchrun(2, entry_args("split", **common, n_gpus=2, tp_size=2))
    for run in ("sharded", "split"):
        assert losses(run) == pytest.approx(train(**common), abs=1e-4)
