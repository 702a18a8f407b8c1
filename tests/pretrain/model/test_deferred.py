"""Reading a shard of a converted checkpoint, against converting it whole."""

import math

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from launcher.pretrain import starting_weights
from launcher.pretrain.model.conversion import as_in_memory
from launcher.pretrain.model.deferred import Deferred, lazy_of
from launcher.pretrain.model.tensor_files import LazyTensor
from tests.pretrain.model.comparison import tensors_in
from tests.pretrain.ranks import on_ranks, train_as_rank, train_on_ranks
from tests.support.tiny_models import tiny_model
from tests.support.training import paths

STEPS = [
    lambda one, dim: torch.cat([one, one.chunk(2, dim)[-1]], dim),
    lambda one, dim: torch.stack([one, one * 2], dim),
    lambda one, dim: one.transpose(dim, -1).contiguous(),
    lambda one, dim: one.split([1, one.shape[dim] - 1], dim)[one.shape[dim] > 1],
    lambda one, dim: one.flip(dim),
    lambda one, _: one.clone().detach(),
]


@given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(-2, 1)), max_size=4), st.data())
def test_any_box_is_that_of_the_whole_result(steps, data):
    whole = torch.arange(30.0).view(5, 6)
    deferred = Deferred(LazyTensor.of(whole))
    for step, dim in steps:
        whole, deferred = step(whole, dim), step(deferred, dim)
    starts = [data.draw(st.integers(0, size - 1)) for size in whole.shape]
    region = tuple(
        slice(start, data.draw(st.integers(start + 1, size))) for start, size in zip(starts, whole.shape, strict=True)
    )
    assert torch.equal(lazy_of(deferred).read_part(region), whole[region])


@pytest.mark.parametrize("dim", [0, 1, 2])
@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe"])
def test_a_quarter_of_the_experts_takes_a_quarter_of_their_files(model_type, dim):
    model = tiny_model(model_type, num_hidden_layers=1, num_local_experts=4)
    model.save_pretrained("model")
    numbers_read = []

    def counting(tensor):
        def read(region):
            numbers_read.append(tensor[region].numel())
            return tensor[region]

        return LazyTensor(tensor.to("meta"), read)

    stored = safetensors.torch.load_file("model/model.safetensors")
    name = "model.layers.0.mlp.experts.gate_up_proj"
    assert name not in stored
    whole = model.get_parameter(name)
    region = tuple(
        slice(size // 4, size // 2) if one == dim else slice(0, size) for one, size in enumerate(whole.shape)
    )
    weights = as_in_memory({key: counting(tensor) for key, tensor in stored.items()}, model, "model")
    assert torch.equal(weights[name].read_part(region), whole[region])
    assert sum(numbers_read) == math.prod(whole.shape) / 4


def train_without_merging_a_whole_model(args):
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(starting_weights, "merge_adapter")
        train_as_rank(args)


@pytest.mark.slow
@on_ranks
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("model_type", "flags"), [("llama", {"tp_size": 2}), ("gpt2", {})], ids=str)
def test_a_plain_lora_is_merged_shard_by_shard_as_peft_merges_it(model_type, flags):
    tiny_model(model_type).save_pretrained("base")
    config = LoraConfig(r=2, lora_alpha=5, target_modules="all-linear", init_lora_weights=False)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained("base"), config)
    adapted.save_pretrained("adapter")
    adapted.merge_and_unload().save_pretrained("merged")
    train_on_ranks(
        2, "run", worker=train_without_merging_a_whole_model, pretrained_model="adapter", train_iters=1, **flags
    )
    torch.testing.assert_close(tensors_in(paths().final), tensors_in("merged"))
