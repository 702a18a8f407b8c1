import pytest
import torch

from launcher.pretrain.model.loss import (
    LMHead,
    LossKernels,
    chunked_cross_entropy,
    fusable_losses_and_grads,
    losses_and_grads,
)


@pytest.mark.parametrize(
    "kernels",
    [
        LossKernels(4),
        LossKernels(4, library="onednn"),
        LossKernels(4, staggers_logits=True),
        LossKernels(99, pads_vocabulary=True),
    ],
    ids=str,
)
@pytest.mark.parametrize("softcap", [None, 3.0])
def test_the_chunked_loss_has_autograds_gradients(softcap, kernels):
    torch.manual_seed(0)
    hidden = torch.randn(10, 6, requires_grad=True)
    weight = torch.randn(20, 6, requires_grad=True)
    targets = torch.arange(10)
    head = LMHead(0.5, softcap)
    plain = torch.nn.functional.cross_entropy(head.logits(hidden, weight), targets, reduction="sum")
    ours = chunked_cross_entropy(hidden, weight, targets, head, kernels)[0]
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(3 * loss, (hidden, weight)) for loss in (ours, plain)))
    logits = (hidden @ weight.T).detach()
    torch.testing.assert_close(
        fusable_losses_and_grads(logits, targets, softcap, 17), losses_and_grads(logits, targets, softcap, 17)
    )


def test_a_hopeless_target_has_its_exact_loss():
    logits = torch.tensor([[500.0, 0.0, -500.0]])
    token_losses, grads = losses_and_grads(logits, torch.tensor([2]), None, 3)
    assert (token_losses.tolist(), grads.tolist()) == ([1000.0], [[1.0, 0.0, -1.0]])
