"""What a GPU's step has to do, counted on tensors that have no values."""

import collections
import shutil
from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from launcher.pretrain.model.attention import VARLEN_ATTENTION, AttentionKernels, Documents, set_attention
from launcher.pretrain.model.blocks import compiled
from launcher.pretrain.model.loss import LMHead, LossKernels, chunked_cross_entropy
from launcher.sizing.shape import Shape
from tests.pretrain.helpers import LLAMA
from tests.pretrain.ranks import call_on_ranks, on_ranks
from tests.support.files import write
from tests.support.memory import trainer_and_batches

# The benchmark's model, with a quarter of its blocks.
MODEL = {
    "vocab_size": 128256,
    "dim_model": 2048,
    "dim_ff": 8192,
    "dim_head": 128,
    "num_layers": 4,
    "num_heads": 16,
    "num_kv_heads": 8,
}
SHAPE = Shape(
    128256, width=2048, ffn=8192, layers=4, heads=16, kv_heads=8, head_dim=128, tied=False, block_vectors=4096
)
TOKENS = 64
"""So few that what is copied is nearly all weights and gradients."""


class Operators(TorchDispatchMode):
    """Keeps the tensors' shapes and bytes of each call, by the operator's name."""

    def __init__(self):
        super().__init__()
        self.shapes = collections.defaultdict(list)
        self.bytes = collections.Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        tensors = {
            id(one): one for one in tree_leaves((args, kwargs, result)) if isinstance(one, torch.Tensor)
        }.values()
        name = operator.overloadpacket.__name__
        self.shapes[name].append([one.shape for one in tensors])
        self.bytes[name] += sum(one.numel() * one.element_size() for one in tensors)
        return result


def _counted_step(ranks, memory_gib, settings):
    usual = {
        "model_config": str(write("model.json", MODEL)),
        "precision": "bf16",
        "batch_size": 1,
        "max_length": TOKENS,
    }
    with trainer_and_batches(ranks, True, usual | settings, memory_gib) as (trainer, batches):
        trainer.forward_backward_optimize(batches, lr=1e-3)
        with Operators() as operators:
            trainer.forward_backward_optimize(batches, lr=1e-3)
    products = [shapes for name in ("mm", "addmm") for shapes in operators.shapes[name]]
    return {
        "flops": sum(2 * left[0] * left[1] * right[1] for left, right, _ in products),
        "copied": sum(size for name, size in operators.bytes.items() if "copy" in name or "cat" in name),
        "gathers": sum(len(calls) for name, calls in operators.shapes.items() if "allgather" in name),
    }


def counted_step(ranks=1, memory_gib=999, **settings):
    shutil.rmtree("data", ignore_errors=True)  # Or it would inherit the choices of the last.
    return call_on_ranks(1, _counted_step, ranks, memory_gib, {"use_checkpoint": "auto"} | settings)[0]


@pytest.mark.slow
@on_ranks
def test_one_gpu_multiplies_nothing_twice_and_casts_each_weight_once_each_way():
    roomy, tight = counted_step(), counted_step(memory_gib=0)
    assert roomy["flops"] == 6 * TOKENS * (SHAPE.layers * SHAPE.block_matrices + SHAPE.embedding)
    assert tight["flops"] > roomy["flops"]
    # Each cast moves 6 bytes a parameter, and the loss makes the head's gradient in fp32.
    assert roomy["copied"] == pytest.approx(12 * SHAPE.parameters + 6 * SHAPE.embedding, rel=0.05)
    assert tight["copied"] > 1.5 * roomy["copied"]


@pytest.mark.slow
@on_ranks
def test_with_memory_to_spare_each_weight_is_gathered_once_a_step():
    # Besides the blocks: the embedding, the head and the last norm.
    assert counted_step(8, grad_accum=3)["gathers"] == SHAPE.layers + 3
    assert counted_step(8, 0, grad_accum=3)["gathers"] >= 3 * 2 * SHAPE.layers


def test_the_loss_of_an_odd_vocabulary_multiplies_aligned_matrices_and_adds_in_the_product():
    hidden, weight = (
        torch.empty(rows, 2304, dtype=torch.bfloat16, device="meta").requires_grad_() for rows in (8192, 122753)
    )
    targets = torch.empty(8192, dtype=torch.int64, device="meta")
    kernels = LossKernels(2048, pads_vocabulary=True, sums_in_product=True)
    with Operators() as operators:
        chunked_cross_entropy(hidden, weight, targets, LMHead(), kernels)[0].backward()
    products = [shapes for name in ("mm", "addmm") for shapes in operators.shapes[name]]
    assert len(products) == 3 * 4
    assert all(size % 64 == 0 for shapes in products for shape in shapes for size in shape)
    assert "add_" not in operators.shapes
    assert weight.grad.shape == weight.shape


@pytest.mark.parametrize(
    ("config", "full_rows", "kernel"),
    [
        ({"model_type": "llama"}, True, "scaled_dot_product_attention"),
        ({"model_type": "llama"}, False, "_flash_attention_forward"),
        ({"model_type": "llama", "attention_dropout": 0.1}, True, "_flash_attention_forward"),
        ({"model_type": "qwen3"}, False, "_flash_attention_forward"),
        ({"model_type": "gemma2", "sliding_window": 16}, True, "flex_attention"),
    ],
    ids=str,
)
@pytest.mark.parametrize("any_length", [False, True])
def test_a_block_is_one_graph_with_the_kernel_that_suits_it(config, full_rows, kernel, any_length):
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**LLAMA | config), dtype=torch.bfloat16)
    set_attention(model, VARLEN_ATTENTION)
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph.code)
        raise Traced

    bounds = torch.tensor([0, 128, 256], dtype=torch.int32)
    documents = Documents(bounds, bounds.clone(), 128, AttentionKernels(flash=True, full_rows=full_rows))
    block = model.model.layers[0]
    torch.compiler.reset()
    real = torch.compile
    with patch(
        "torch.compile", lambda code, dynamic, **_: real(code, backend=backend, fullgraph=True, dynamic=dynamic)
    ):
        block.forward = compiled(block.forward, any_length)
    # FlexAttention refuses to differentiate on a CPU.
    with pytest.raises(Exception, match="Traced"), torch.no_grad():
        model(torch.zeros(1, 256, dtype=torch.int64), documents=documents, use_cache=False)
    assert kernel in graphs[0]


class Traced(Exception):
    """The graph is known; only a GPU could run it."""
