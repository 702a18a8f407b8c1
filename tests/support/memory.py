"""The trainer's peak memory on fake tensors, as one rank of a job of any size.

python -m tests.support.memory CASES.json
"""

import gc
import json
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.distributed._tools.mem_tracker import MemTracker
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from launcher.config.job import TrainJob
from launcher.config.model import load_model_spec
from launcher.config.parallel import ParallelDims, batch_layout
from launcher.data.sampling.mixture import Batch
from launcher.pretrain import update
from launcher.pretrain.distributed.context import World
from launcher.pretrain.distributed.parallelize import materialise, speed_up
from launcher.pretrain.model import build as architecture
from launcher.pretrain.model import loss
from launcher.pretrain.model import onednn as products
from launcher.pretrain.network import Isolation, Network
from launcher.pretrain.optim.adamw import Optimizer, local
from launcher.sizing.memory import Workload, estimate_memory
from launcher.sizing.shape import shape_of


class StorageTracker(MemTracker):
    """torch's tracker of live storages, without its bookkeeping by module, which allows only one forward pass."""

    def _pre_fw_hook(self, *_):
        pass

    _post_fw_hook = _pre_bw_hook = _post_bw_hook = _pre_fw_hook


def measure(ranks, precision, fake=True, **settings):
    job = TrainJob.from_values(settings)
    dims = ParallelDims.of(job.parallel, ranks)
    spec, layout = load_model_spec(job.model.config_path), batch_layout(job.batch, dims)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    sizes = (job.parallel.replicas, layout.dp // job.parallel.replicas, job.parallel.tp_size)
    mesh = init_device_mesh("cpu", sizes, mesh_dim_names=("replicate", "shard", "tp"))
    world = World(torch.device("cpu"), 0, ranks, 0, job.parallel.tp_size, job.parallel.replicas, mesh)
    model = architecture.build_skeleton(spec, architecture.load_config(spec, job), job)
    network = Network(model, world, job.batch.max_length)
    network.isolate(Isolation.OURS)
    network.head = loss.Head.of(model.config)
    rows = Batch.of([(0, [np.ones(job.batch.max_length + 1, np.uint32)])] * job.batch.batch_size)
    batches = [network.prepare(rows) for _ in range(layout.grad_accum)]

    with FakeTensorMode(allow_non_fake_inputs=True) if fake else torch.enable_grad() as mode:
        if fake:
            for module in model.modules():
                for name, vector in module.named_parameters(recurse=False):
                    if not vector.is_meta:
                        setattr(module, name, torch.nn.Parameter(mode.from_tensor(vector.data), vector.requires_grad))
        materialise(network, spec.fm9g, {}, 0, precision, offload=False)
        speed_up(network, precision, job.parallel.use_checkpoint, None)
        optimizer, tracker = Optimizer(model, spec.fm9g, job, world), StorageTracker()
        with torch.no_grad():
            tracker.track_external(*map(local, [*model.parameters(), *optimizer.state().values()]))
        with tracker:
            update._update(network, optimizer, batches, update._Totals(network, 1), 0, 1e-3, 1.0)
    dist.destroy_process_group()
    peak = tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]
    return peak, estimate_memory(
        Workload(shape_of(spec.config), dims, layout, job.batch.max_length, job.parallel, precision, False, on_gpu=fake)
    ).tensors


def on_real_tensors(method):
    """A mesh works out its ranks with tensors, which have to hold values."""

    def call(*args, **kwargs):
        with unset_fake_temporarily():
            return method(*args, **kwargs)

    return call


if __name__ == "__main__":
    gc.freeze()
    DeviceMesh.__init__ = on_real_tensors(DeviceMesh.__init__)
    products.prefers_onednn = lambda: False
    chunk_tokens = loss.loss_chunk_tokens
    for case in json.loads(Path(sys.argv[1]).read_text()):
        # Fake tensors stand for a GPU's.
        loss.loss_chunk_tokens = lambda vocabulary, _, case=case: chunk_tokens(vocabulary, case.get("fake", True))
        print(json.dumps(measure(**case)), flush=True)
