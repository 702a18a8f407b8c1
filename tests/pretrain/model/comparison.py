"""A run's first step and its export, beside what plain transformers makes of the same folder."""

from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM

from tests.pretrain.helpers import first_batch
from tests.support import reference
from tests.support.training import losses, trainer


def plain_model(folder, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager")


def first_step(folder, run="run", **flags):
    """Its learning rate is 0, so the weights are still the folder's. The gradients stay in the model, unclipped."""
    flags = {"train_iters": 1, "batch_size": 2, "use_checkpoint": 1, "clip_grad": 0} | flags
    started = trainer(run, pretrained_model=folder, **flags)
    started.train()
    return started


def plain_first_loss(model, run):
    """With each document alone."""
    return reference.loss_by_document(first_batch(run), lambda ids: model(ids[None], use_cache=False).logits[0])


def gradients(model):
    def whole(parameter):
        if parameter.grad is None:
            return torch.zeros(parameter.shape)
        return parameter.grad.full_tensor() if isinstance(parameter.grad, DTensor) else parameter.grad

    return {name: whole(parameter) for name, parameter in model.named_parameters()}


def assert_same_loss_and_gradient(run, plain, name="run"):
    for key, parameter in run.model.hf_model.named_parameters():
        # from_pretrained forgets that a class has frozen its table of sines.
        if "embed_positions" in key and not parameter.requires_grad:
            plain.get_parameter(key).requires_grad_(False)
    loss = plain_first_loss(plain.train(), run)
    loss.backward()
    assert losses(name)[0] == pytest.approx(loss.item(), abs=1e-4)
    ours, theirs = gradients(run.model.hf_model), gradients(plain)
    assert ours.keys() == theirs.keys()
    norm = torch.nn.utils.get_total_norm(theirs.values()).item()
    assert losses(name, "grad_norm")[0] == pytest.approx(norm, rel=1e-3)
    for key, gradient in theirs.items():
        assert (ours[key] - gradient).norm() <= 2e-3 * gradient.norm() + 1e-5 * norm, key


def assert_opens_as_in_transformers(folder, **flags):
    run = first_step(folder, **flags)
    assert_same_loss_and_gradient(run, plain_model(folder))
    return run


def tensors_in(folder):
    files = sorted(Path(folder).glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in safetensors.torch.load_file(file).items()}


def assert_same_tensors(folder, other):
    """Their names, types and every bit."""
    ours, theirs = tensors_in(folder), tensors_in(other)
    assert {name: tensor.dtype for name, tensor in ours.items()} == {name: one.dtype for name, one in theirs.items()}
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
