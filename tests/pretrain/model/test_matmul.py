import copy

import pytest
import torch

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


@pytest.mark.parametrize(("inputs", "outputs", "bias"), [(8, 24, True), (24, 8, False)])
def test_a_layer_has_the_output_and_gradients_of_torchs(inputs, outputs, bias, library):
    torch.manual_seed(0)
    plain = torch.nn.Linear(inputs, outputs, bias)
    ours = copy.deepcopy(plain)
    apply_library(library, ours)
    assert ours.library == library
    hidden = torch.randn(2, 5, inputs, requires_grad=True)
    results = []
    for layer in (ours, plain):
        output = layer(hidden).mul_(2)
        results.append([output, *torch.autograd.grad(output.square().sum(), [hidden, *layer.parameters()])])
    torch.testing.assert_close(*results)


def test_training_gives_the_losses_of_torchs_library(library):
    flags = {"model": {"qkv_bias": True}, "save": False, "loss_chunk": 50}
    run = trainer(library, **flags, matmul_library=library)
    assert run.model.hf_model.model.layers[0].mlp.up_proj.library == run.objective.loss_kernels.library == library
    run.train()
    train(**flags, matmul_library="torch")
    for key in ("loss", "grad_norm"):
        assert losses(library, key) == pytest.approx(losses(key=key), abs=1e-4)
