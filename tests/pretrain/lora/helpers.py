"""Tiny bases, and peft's own view of an adapter."""

from pathlib import Path

import torch
from peft import PeftModel, get_peft_model

from launcher.data.tokenizers.base import ByteTokenizer
from tests.pretrain.helpers import export
from tests.pretrain.model.comparison import plain_model
from tests.support.tiny_models import tiny_model
from tests.support.training import paths

LORA = {"pretrained_model": "base", "lora_r": 3, "lora_alpha": 7}
IDS = torch.arange(3, 30)[None]


def save_base(model_type="llama", folder="base", **changes):
    tiny_model(model_type, **changes).save_pretrained(folder)
    ByteTokenizer().save(Path(folder))


def save_random_adapter(config):
    """Of the folder `base`, as `adapter`. Returns peft's model."""
    adapted = get_peft_model(plain_model("base"), config)
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.add_(0.2 * torch.randn_like(parameter))
    adapted.save_pretrained("adapter")
    return adapted


def logits(model):
    return model.eval()(IDS).logits


def assert_final_is_base_with_adapter(run="run", base="base"):
    adapted = PeftModel.from_pretrained(plain_model(base), export(run, "peft"))
    final = logits(plain_model(paths(run).final))
    torch.testing.assert_close(final, logits(adapted), atol=2e-4, rtol=1e-4)
    assert (final - logits(plain_model(base))).abs().max() > 0.01
