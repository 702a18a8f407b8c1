import copy

import pytest
import torch
from transformers.pytorch_utils import Conv1D

from launcher.pretrain.model import native, onednn
from launcher.pretrain.model.matmul import apply_library
from tests.support.training import losses, train, trainer

pytestmark = pytest.mark.parametrize(
    "library",
    [
        pytest.param("onednn", marks=pytest.mark.skipif(not onednn.has_onednn(), reason="this torch has no oneDNN")),
        pytest.param("native", marks=pytest.mark.skipif(not native.suits_processor(), reason="needs AVX2")),
    ],
)


@pytest.mark.parametrize(
    ("inputs", "kind", "arguments"),
    [(8, torch.nn.Linear, (8, 24)), (24, torch.nn.Linear, (24, 8, False)), (8, Conv1D, (24, 8))],
)
def test_a_layer_has_the_output_and_gradients_of_torchs(inputs, kind, arguments, library):
    torch.manual_seed(0)
    plain = kind(*arguments)
    ours = copy.deepcopy(plain)
    apply_library(library, ours)
    assert ours.library == library
    hidden = torch.randn(2, 5, inputs, requires_grad=True)
    results = []
    for layer in (ours, plain):
        output = layer(hidden).mul_(2)
        results.append([output, *torch.autograd.grad(output.square().sum(), [hidden, *layer.parameters()])])
    torch.testing.assert_close(*results)


GPT2 = {"model_type": "gpt2", "vocab_size": 259, "n_embd": 32, "n_layer": 2, "n_head": 2}


@pytest.mark.parametrize(
    ("flags", "layer"),
    [
        ({"model": {"qkv_bias": True}}, "model.layers.0.mlp.up_proj"),
        ({"model": GPT2}, "transformer.h.0.mlp.c_fc"),
        pytest.param({"model": GPT2, "compile": 1}, "transformer.h.0.mlp.c_fc", marks=pytest.mark.slow),
    ],
    ids=["Llama", "GPT-2", "GPT-2 compiled"],
)
def test_training_gives_the_losses_of_torchs_library(flags, layer, library):
    flags = flags | {"save": False, "loss_chunk": 50}
    run = trainer(library, **flags, matmul_library=library)
    assert run.model.hf_model.get_submodule(layer).library == run.objective.loss_kernels.library == library
    assert run.speed.choices.compile == ("compile" in flags)
    run.train()
    train(**flags | {"compile": 0}, matmul_library="torch")
    for key in ("loss", "grad_norm"):
        assert losses(library, key) == pytest.approx(losses(key=key), abs=1e-4)
