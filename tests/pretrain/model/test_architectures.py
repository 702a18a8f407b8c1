"""Every causal architecture of transformers, made tiny, beside transformers itself and the manual's list.

`make test` runs a sample, and `make test-models` all; with LoRA, `make test-lora-models` does.
"""

import copy
import math
import re

import pytest
import torch
from transformers import AutoModelForCausalLM

from launcher.config.model import ModelSpec
from launcher.config.positions import positions_of
from launcher.errors import InputError
from launcher.pretrain.model.positions import extend_positions
from launcher.pretrain.model.traits import Isolation
from tests.pretrain.helpers import export, first_batch
from tests.pretrain.model.comparison import (
    assert_same_loss_and_gradient,
    assert_same_tensors,
    first_step,
    plain_first_loss,
    plain_model,
    tensors_in,
)
from tests.support.files import ROOT
from tests.support.tiny_models import ARCHITECTURES, POSITIONS, tiny_config, tiny_model
from tests.support.training import losses, paths, trainer

SAMPLE = ["deepseek_v3", "gemma3n_text", "gemma4_text", "gpt_neox", "nemotron", "xlm-roberta", "zamba2", "prophetnet"]
LORA_SAMPLE = ["deepseek_v4", "git", "gpt_neox", "mamba2"]
MANUAL = ROOT / "docs/models.md"
ONLY_IN_FP32 = "Only with `--precision fp32`"


def rows_of_the_manual():
    """For each result, its rows: the architectures, and what else the row says."""
    rows = re.findall(r"(?m)^\| (Packed|Right|Refused) \| (.*?) \| (.*?) ?\|$", MANUAL.read_text())
    return [(result, re.findall(r"`(.*?)`", names), remark) for result, names, remark in rows]


LISTED = {name: (result, remark) for result, names, remark in rows_of_the_manual() for name in names}


def having(*results, sample=SAMPLE, others=pytest.mark.models):
    """An architecture that the manual lacks is expected to be packed."""
    names = [name for name in ARCHITECTURES if LISTED.get(name, ("Packed", ""))[0] in results]
    return [pytest.param(name, marks=() if name in sample else others) for name in names]


def test_the_manual_lists_each_architecture_once():
    assert sorted(name for _, names, _ in rows_of_the_manual() for name in names) == ARCHITECTURES


def assert_exported_as_transformers_saves(folder, plain):
    """The names, shapes and types of a model of this class; and, once it is opened again, every number."""
    plain._weight_conversions = None  # Or it would keep the prefix that its weights had within a larger model.
    plain.save_pretrained("saved")
    ours, theirs = ({name: (one.shape, one.dtype) for name, one in tensors_in(at).items()} for at in (folder, "saved"))
    assert ours == theirs
    reopened, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(reopened.state_dict(), plain.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("name", having("Packed", "Right"))
def test_loss_gradient_and_export_are_those_of_transformers(name):
    result, remark = LISTED.get(name, ("Packed", ""))
    tiny_model(name).to(torch.bfloat16).save_pretrained("model")  # As most are published.

    run, plain = first_step("model"), plain_model("model")
    assert_same_loss_and_gradient(run, plain)
    assert_exported_as_transformers_saves(paths().final, plain)
    isolation = run.objective.traits.isolation
    assert result == ("Right" if isolation is Isolation.UNPACKED else "Packed")

    if remark.startswith(ONLY_IN_FP32):
        with pytest.raises(InputError, match="--precision fp32"):
            first_step("model", "half", precision="bf16")
        return
    half = first_step("model", "half", precision="bf16")  # Under FSDP, as on a GPU.
    assert half.objective.traits.isolation is isolation
    assert losses("half")[0] == pytest.approx(losses()[0], abs=0.03)
    assert_exported_as_transformers_saves(paths("half").final, plain_model("model", torch.bfloat16))
    assert_same_tensors(export("half"), paths("half").final)
    assert "float32" not in re.findall(r'"dtype": "(.*)"', (paths("half").final / "config.json").read_text())


@pytest.mark.parametrize("name", having("Packed", "Right"))
def test_new_weights_are_drawn_as_in_transformers_and_take_a_finite_step(name):
    """They have zeros that drawn ones lack, such as the padding token's embedding."""
    config = tiny_config(name)
    config.is_encoder_decoder = False  # As in the folder of a BART's decoder alone.
    config.save_pretrained("config")
    run = trainer(model_config="config/config.json", train_iters=1, batch_size=2, save=False)
    run.train()
    assert 0 < losses(key="grad_norm")[0] < math.inf
    plain = type(run.model.hf_model)._from_config(copy.deepcopy(run.model.hf_model.config), attn_implementation="eager")
    ours = run.model.hf_model.state_dict()
    for key, theirs in plain.state_dict().items():
        if theirs.is_floating_point() and theirs.numel() >= 500:  # Enough for its spread to be known.
            assert ours[key].std().item() == pytest.approx(theirs.std().item(), rel=0.3), key
    plain.load_state_dict(ours)
    assert losses()[0] == pytest.approx(plain_first_loss(plain, run).item(), abs=1e-4)


@pytest.mark.parametrize("name", having("Packed", "Right"))
@torch.no_grad()
def test_its_positions_are_a_table_or_can_be_extended(name):
    config = tiny_config(name)
    spec = ModelSpec(name, config.to_dict())
    model = AutoModelForCausalLM.from_config(copy.deepcopy(config)).eval()
    positions = positions_of(spec)
    count = positions.count if positions else POSITIONS
    ids = torch.randint(3, 250, (1, count + 8))
    logits = model(ids[:, :count], use_cache=False).logits
    if positions and positions.is_table:
        with pytest.raises((IndexError, RuntimeError, ValueError)):
            model(ids[:, : count + 1], use_cache=False)
        return
    extend_positions(spec, config, count + 8, trust_remote_code=False)
    longer = AutoModelForCausalLM.from_config(config).eval()
    longer.load_state_dict(model.state_dict())
    torch.testing.assert_close(longer(ids[:, :count], use_cache=False).logits, logits)
    assert longer(ids, use_cache=False).logits.isfinite().all()


@pytest.mark.parametrize("name", having("Refused"))
def test_the_others_are_refused_in_the_manuals_words(name):
    tiny_model(name).save_pretrained("model")
    (words,) = re.findall('"(.*?)"', LISTED[name][1])
    with pytest.raises(InputError, match=re.escape(words)):
        first_step("model")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", having("Packed", "Right", sample=LORA_SAMPLE, others=pytest.mark.lora_models))
def test_a_lora_of_it_learns_and_is_exported_as_it_was_trained(name):
    tiny_model(name).save_pretrained("model")
    run = first_step("model", lora_r=2, train_iters=2, warmup_iters=0, lr_scheduler="constant")
    assert losses()[0] == pytest.approx(plain_first_loss(plain_model("model"), run).item(), abs=1e-4)
    with torch.no_grad():
        trained = run.objective(run.objective.collator.collate(first_batch(run)))[1].mean().item()
        assert trained == pytest.approx(plain_first_loss(plain_model(paths().final), run).item(), abs=2e-4)
    assert trained < losses()[0]
