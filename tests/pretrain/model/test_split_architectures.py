"""Every architecture with each of tp_size, cp_size and ep_size: it has one rank's loss and gradient, or is refused.

`make test` runs a sample, and `make test-split-models` all.
"""

import re

import pytest

from launcher.config.trainer_args import parse_trainer_args
from launcher.errors import InputError
from launcher.pretrain.build import build_trainer
from tests.pretrain.model.comparison import first_step, gradients
from tests.pretrain.model.test_architectures import MANUAL, having
from tests.pretrain.ranks import call_on_ranks, on_ranks
from tests.support.tiny_models import tiny_model
from tests.support.training import entry_args, losses

SIZES = ("tp_size", "cp_size", "ep_size")
FLAGS = {"train_iters": 1, "batch_size": 2, "global_batch_size": 4, "use_checkpoint": 1, "clip_grad": 0, "save": False}
TAKEN = {
    size: re.findall("`(.*?)`", names)
    for size, names in re.findall(r"(?m)^\| With `(.._size)` \| (.*) \|$", MANUAL.read_text())
}


def gradients_or_refusal(args):
    try:
        run = build_trainer(parse_trainer_args(args))
    except InputError as error:
        return error.message
    run.train()
    return {name: grad.numpy() for name, grad in gradients(run.model.hf_model).items()}


@on_ranks
@pytest.mark.parametrize("name", having("Packed", "Right", sample=["apertus"], others=pytest.mark.split_models))
def test_it_is_split_rightly_or_refused(name):
    tiny_model(name).save_pretrained("model")
    alone, taken = None, []
    for size in SIZES:
        try:
            args = entry_args(size, pretrained_model="model", **FLAGS, n_gpus=2, **{size: 2})
        except InputError as error:
            split = error.message
        else:
            split = call_on_ranks(2, gradients_or_refusal, args)[0]
        if isinstance(split, str):
            assert size in split
            continue
        taken.append(size)
        alone = alone or gradients(first_step("model", "one", **FLAGS).model.hf_model)
        assert losses(size) == pytest.approx(losses("one"), abs=1e-4), size
        (norm,) = losses("one", "grad_norm")
        assert losses(size, "grad_norm") == pytest.approx([norm], rel=1e-3), size
        for key, gradient in alone.items():
            assert (gradient.new_tensor(split[key]) - gradient).norm() <= 2e-3 * gradient.norm() + 1e-5 * norm, (
                size,
                key,
            )
    assert taken == [size for size in SIZES if name in TAKEN[size]]
