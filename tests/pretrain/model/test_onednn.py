import copy

import pytest
import torch

from launcher.pretrain.model import onednn
from tests.support.training import losses, trainer

pytestmark = pytest.mark.skipif(not onednn.has_onednn(), reason="this torch has no oneDNN")


@pytest.mark.parametrize(("inputs", "outputs", "bias"), [(8, 24, True), (24, 8, False)])
def test_a_layer_has_the_output_and_gradients_of_torchs(inputs, outputs, bias):
    torch.manual_seed(0)
    plain = torch.nn.Linear(inputs, outputs, bias)
    ours = copy.deepcopy(plain)
    onednn.apply_onednn(ours)
    assert isinstance(ours, onednn.OneDnnLinear)
    hidden = torch.randn(2, 5, inputs, requires_grad=True)
    results = []
    for layer in (ours, plain):
        output = layer(hidden)
        results.append([output, *torch.autograd.grad(output.square().sum(), [hidden, *layer.parameters()])])
    torch.testing.assert_close(*results)


def test_training_gives_the_same_losses_with_either_library():
    for library in ("onednn", "torch"):
        run = trainer(library, model={"qkv_bias": True}, save=False, matmul_library=library)
        assert isinstance(run.model.hf_model.model.layers[0].mlp.up_proj, onednn.OneDnnLinear) == (library == "onednn")
        run.train()
    for key in ("loss", "grad_norm"):
        assert losses("onednn", key) == pytest.approx(losses("torch", key), abs=1e-4)
