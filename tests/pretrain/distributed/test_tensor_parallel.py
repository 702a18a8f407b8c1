import collections

import pytest
import torch

from launcher.config.trainer_args import parse_trainer_args
from launcher.pretrain.build import build_trainer
from launcher.pretrain.distributed.shards import count_copies, local_shard
from launcher.pretrain.model.structure import blocks_of
from tests.pretrain.helpers import LLAMA
from tests.pretrain.ranks import call_on_ranks, on_ranks
from tests.support.training import entry_args

pytestmark = on_ranks

QWEN = {"model_type": "qwen3", **LLAMA, "vocab_size": 261}
SPLIT = {"tp_size": 2, "n_gpus": 2, "save": False}


def collectives_of_a_step(args):
    run = build_trainer(parse_trainer_args(args))
    batches = run.dataloader.read_step(0)
    with torch.profiler.profile() as profile:
        run.forward_backward_optimize(batches, lr=0)
    return collections.Counter(event.name for event in profile.events() if event.name.startswith("gloo:"))


@pytest.mark.parametrize(
    ("flags", "per_block"), [({}, 4), pytest.param({"use_checkpoint": 1}, 5, marks=pytest.mark.slow)], ids=str
)
def test_a_block_makes_four_all_reduces(flags, per_block):
    args = entry_args(model=QWEN | {"num_hidden_layers": 3}, **SPLIT | flags)
    # The embedding's output and the head's input; the replicated gradients; and the step's counts and totals.
    assert call_on_ranks(2, collectives_of_a_step, args)[0] == {
        "gloo:all_reduce": 3 * per_block + 2 + 1 + 2,
        "gloo:all_gather": 1,
    }


def train_with_noisy_kernels(args):
    """Returns the weights that both ranks hold, and the shapes of the others' shards."""
    run = build_trainer(parse_trainer_args(args))
    model, context = run.model.hf_model, run.model.context

    def round_otherwise(_module, _args, output):
        if output.requires_grad:
            output.register_hook(lambda grad: grad * (1 + 1e-3 * context.rank))

    for block in blocks_of(model).values():
        block.input_layernorm.register_forward_hook(round_otherwise)
    run.train()
    shards = {
        name: (count_copies(one, context.dims), local_shard(one).detach()) for name, one in model.named_parameters()
    }
    replicated = {name: shard.numpy() for name, (copies, shard) in shards.items() if copies == 2}
    return replicated, {name: tuple(shard.shape) for name, (copies, shard) in shards.items() if copies == 1}


@pytest.mark.parametrize("flags", [{}, pytest.param({"lora_r": 2}, marks=pytest.mark.slow)], ids=str)
def test_embedding_and_head_are_split_and_what_is_not_stays_equal(flags):
    (first, shapes), (second, other_shapes) = call_on_ranks(
        2, train_with_noisy_kernels, entry_args(model=QWEN, **SPLIT | flags)
    )
    assert all("norm" in name or "lora_" in name for name in first)
    assert any("q_norm" in name for name in first)
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        assert (shapes[name], other_shapes[name]) == ((131, 32), (130, 32))


def graphs_of_the_blocks(args):
    run = build_trainer(parse_trainer_args(args))
    graphs = []

    def count(graph, _inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    for block in blocks_of(run.model.hf_model).values():
        block.forward = torch.compile(block.forward, backend=count, fullgraph=True)
    run.forward_backward_optimize(run.dataloader.read_step(0), lr=0)
    return len(graphs)


@pytest.mark.slow
def test_qwen3s_blocks_are_one_graph():
    assert call_on_ranks(2, graphs_of_the_blocks, entry_args(model=QWEN, **SPLIT)) == [1, 1]
