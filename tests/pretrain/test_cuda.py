import json
import os
import subprocess
import sys

import pytest
import torch
from torch.distributed.fsdp import FSDPModule

from launcher.hardware.gpus import _read_machine, apply_mask, detect_gpus
from launcher.pretrain.model.attention import Documents, varlen_attention
from launcher.pretrain.trainer import Trainer
from tests.pretrain.helpers import torchrun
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


@pytest.mark.parametrize("window", [None, 7])
def test_the_flash_kernel_agrees_with_sdpa(window):
    bounds = torch.tensor([0, 5, 6, 70, 134, 150], dtype=torch.int32)
    query, key, value = (
        torch.randn(1, heads, 150, 32, device="cuda").bfloat16().requires_grad_() for heads in (4, 2, 2)
    )
    results = []
    for flash_bounds in (bounds.cuda(), None):
        documents = Documents(bounds, flash_bounds, 64)
        output, _ = varlen_attention(None, query, key, value, documents=documents, sliding_window=window)
        results.append([output, *torch.autograd.grad(output.square().sum(), (query, key, value))])
    torch.testing.assert_close(*results, atol=0.15, rtol=0.05)


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"flash": "none"},
        {"precision": "fp16"},
        {"offload": True, "async_save": True, "save_iters": 2},
        {"compile": True, "use_checkpoint": 1},
    ],
    ids=str,
)
def test_gpu_settings_keep_the_losses_of_fp32(flags):
    common = {"model": WIDE, "lr": 2e-3, "grad_accum": 2, "eval_share": 0.1, "inspect_iters": 3}
    assert train("other", **common, **flags) == pytest.approx(train(**common, precision="fp32"), abs=0.02)


def test_the_gpu_computes_what_the_cpu_does(monkeypatch):
    train("first", train_iters=1)
    on_gpu = train("gpu", pretrained_model=paths("first").final, precision="fp32")
    fmlaunch(*as_args(small_flags("cpu", pretrained_model=paths("first").final, device="cpu")))
    assert on_gpu == pytest.approx(losses("cpu"), abs=1e-4)


@pytest.mark.parametrize("extra", [{"async_save": True}, {"offload": True}], ids=str)
def test_a_deterministic_resume_is_exact(extra):
    flags = {"model": WIDE | {"dropout_p": 0.1}, "deterministic": True, "save_iters": 3, "max_length": 512} | extra
    assert train(**flags)[3:] == train("resumed", **flags, resume=paths().checkpoints / "3")


@pytest.mark.skipif(not hasattr(FSDPModule, "reset_iter_state"), reason="this torch cannot reset FSDP")
def test_a_real_out_of_memory_is_skipped():
    run, calls = trainer(model=WIDE), iter(range(100))
    block = run.model.hf_model.model.layers[1].mlp
    block.register_forward_pre_hook(lambda *_: None if next(calls) != 2 else torch.empty(2**45, device="cuda"))
    run.train()
    assert losses(key="skipped") == [0, 0, 1, 1, 1, 1]


def test_a_step_waits_for_the_gpu_only_at_its_end(monkeypatch):
    def forbidding_waits(*args):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return real(*args)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    real = Trainer.forward_backward_optimize
    monkeypatch.setattr(Trainer, "forward_backward_optimize", forbidding_waits)
    assert len(train(model=WIDE, grad_accum=2, use_checkpoint=1)) == 6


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
