"""The trainer takes this path only on AMD's CPUs; here it is taken on any."""

import copy

import pytest
import torch

from launcher.pretrain.model import onednn
from tests.support.training import losses, trainer

pytestmark = pytest.mark.skipif(not onednn.has_onednn(), reason="this torch has no oneDNN")


@pytest.mark.parametrize(("inputs", "outputs", "bias"), [(8, 24, True), (24, 8, False)])
def test_a_layer_has_the_output_and_gradients_of_torchs(inputs, outputs, bias, monkeypatch):
    monkeypatch.setattr(onednn, "prefers_onednn", lambda: True)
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


def test_training_gives_the_same_losses_with_either_library(monkeypatch):
    for name, preferred in (("onednn", True), ("usual", False)):
        monkeypatch.setattr(onednn, "prefers_onednn", lambda preferred=preferred: preferred)
        run = trainer(name, model={"qkv_bias": True}, save=False)
        assert isinstance(run.model.hf_model.model.layers[0].mlp.up_proj, onednn.OneDnnLinear) == preferred
        run.train()
    for key in ("loss", "grad_norm"):
        assert losses("onednn", key) == pytest.approx(losses("usual", key), abs=1e-4)
