"""The peak memory of the real trainer's step, as one rank of a job of any size.

The other ranks are a fake process group. With fake tensors, which stand for a GPU's, the model can be of any size.
"""

import contextlib
import dataclasses
import os
import sys
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.distributed._tools.mem_tracker import MemTracker
from torch.distributed.device_mesh import DeviceMesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from launcher.config.job import TrainJob
from launcher.pretrain import build
from launcher.pretrain.distributed import context, expert_parallel
from launcher.pretrain.distributed.shards import local_shard
from launcher.pretrain.metrics import mfu
from launcher.pretrain.model import loss
from launcher.pretrain.model.recipe import ModelRecipe
from launcher.pretrain.model.routing import Routing
from launcher.pretrain.model.traits import Isolation, ModelTraits
from launcher.pretrain.speed import choosing, kernels
from launcher.sizing.memory import estimate_memory
from tests.support.files import write, write_lines


class StorageTracker(MemTracker):
    """torch's tracker of live storages, without its bookkeeping by module, which allows only one forward pass."""

    def _pre_fw_hook(self, *_):
        pass

    _post_fw_hook = _pre_bw_hook = _post_bw_hook = _pre_fw_hook


def tracked_peak(trainer, batches):
    tracker = StorageTracker()
    with torch.no_grad():
        state = [*trainer.model.hf_model.parameters(), *trainer.optimizer.state_dict().values()]
        copies = trainer.model.working_copies
        state += map(copies.of, trainer.optimizer.parameters.values()) if copies else []
        tracker.track_external(*map(local_shard, state))
    with tracker:
        trainer.forward_backward_optimize(batches, lr=1e-3)
    return tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]


def tracked_and_estimated_bytes(ranks, fake, settings, memory_gib):
    with trainer_and_batches(ranks, fake, settings, memory_gib) as (trainer, batches):
        tracked = tracked_peak(trainer, batches)
    workload = dataclasses.replace(trainer.metrics.memory.workload, on_gpu=fake)
    return tracked, estimate_memory(workload).tensors


@contextlib.contextmanager
def trainer_and_batches(ranks, fake, settings, memory_gib):
    """Enter it in a process that has no process group. `memory_gib` is what the choices for speed may plan with."""
    # With its opening and end tokens, this document fills a row.
    data = {"data": str(write("one-row.txt", "x" * (settings["max_length"] - 1))), "tokenizer_path": "bytes"}
    target_length = settings.get("max_target_length", 0)
    if target_length:
        pair = {"input": "x" * settings["max_length"], "output": "x" * target_length}
        data["data"] = str(write_lines("one-pair.jsonl", [pair]))
    # Only another thread is outside the fake mode, and so reads rows with values.
    usual = {"save": False, "dataloader_num_workers": 1, "matmul_library": "torch"}
    if fake:
        usual["loss_chunk"] = 2048  # As on a GPU.
    job = TrainJob.from_values(usual | settings | data)
    os.environ["WORLD_SIZE"] = str(ranks)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)

    mode = FakeTensorMode(allow_non_fake_inputs=True) if fake else contextlib.nullcontext()
    with without_what_needs_values(memory_gib), mode:
        trainer = build.build_trainer(job)
        with contextlib.closing(trainer.dataloader.steps(trainer.state)) as steps:
            batches = next(steps)
        assert batches[0].tokens == settings["batch_size"] * (settings["max_length"] + target_length)
        yield trainer, batches
    dist.destroy_process_group()


def _on_real_tensors(function):
    """A mesh works out its ranks with tensors, which have to hold values."""

    def call(*args, **kwargs):
        with unset_fake_temporarily():
            return function(*args, **kwargs)

    return call


@contextlib.contextmanager
def without_what_needs_values(memory_gib):
    """Neither fake tensors nor fake collectives give any."""

    def traits(model, *_, **__):
        if model.hf_model.config.is_encoder_decoder:
            own_attention = model.hf_model.config._attn_implementation
            return ModelTraits(Isolation.MASKS, loss.LMHead.of(model.hf_model.config), own_attention)
        config = model.hf_model.config
        return ModelTraits(Isolation.VARLEN, loss.LMHead.of(config), own_attention="sdpa", routing=Routing.of(config))

    def even_loads(_leaving, arriving):
        rows = len(sys._getframe(1).f_locals["choices"])
        return [[rows // len(arriving)] * len(arriving)] * 2

    with (
        patch.object(context, "init_device_mesh", _on_real_tensors(context.init_device_mesh)),
        patch.object(context, "_new_cp_group", _on_real_tensors(context._new_cp_group)),
        patch.object(DeviceMesh, "__init__", _on_real_tensors(DeviceMesh.__init__)),
        patch.object(build, "probe", traits),
        patch.object(build, "try_lora", lambda *_: None),
        patch.object(torch.nn.Module, "to", lambda module, *_, **__: module),  # peft's, which fake tensors refuse.
        patch.object(context, "new_control_group", lambda _: None),
        patch.object(context.DistributedContext, "all_gather", lambda _, value, group=None: [value]),
        patch.object(expert_parallel, "_rows_by_rank", even_loads),
        patch.object(context.DistributedContext, "gather", lambda _, value, group=None: [value]),
        patch.object(ModelRecipe, "init_weights", lambda *_: None),
        patch.object(mfu, "peak_flops", lambda *_: 1.0),
        patch.object(kernels, "problem_of", lambda *_: None),
        patch.object(choosing.SpeedChooser, "_own_memory", lambda _: memory_gib * 2**30),
    ):
        yield
