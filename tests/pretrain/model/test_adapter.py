"""An adapter's folder starts a run with the loss that peft gives."""

import importlib.util
import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from peft import IA3Config, LoraConfig, PeftModel, PromptTuningConfig

from launcher.errors import InputError
from tests.pretrain.lora.helpers import save_base, save_random_adapter
from tests.pretrain.model.comparison import assert_same_loss_and_gradient, first_step, plain_first_loss, plain_model
from tests.support.files import write
from tests.support.tiny_models import tiny_config, tiny_model
from tests.support.training import as_args, losses, paths, small_flags, train, trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LORA = {"r": 2, "lora_alpha": 4, "target_modules": ["q_proj", "v_proj"]}
ADAPTER_FILE = "adapter/adapter_model.safetensors"


def save_adapter(config, model_type="llama", **changes):
    """Returns peft's model. The tokenizer stands only in the base's folder."""
    save_base(model_type, **changes)
    return save_random_adapter(config)


def test_a_lora_is_merged_and_the_run_resumes_without_it():
    adapted = save_adapter(LoraConfig(**LORA))
    run = first_step("adapter", tokenizer_path=None)
    assert losses()[0] == pytest.approx(plain_first_loss(plain_model("adapter"), run).item(), abs=1e-4)
    assert losses()[0] != pytest.approx(plain_first_loss(plain_model("base"), run).item(), abs=1e-3)
    merged = adapted.merge_and_unload().requires_grad_()
    assert_same_loss_and_gradient(run, merged)
    torch.testing.assert_close(plain_model(paths().final).state_dict(), merged.state_dict())
    Path(ADAPTER_FILE).unlink()
    assert len(train(pretrained_model="adapter", tokenizer_path=None, batch_size=2, train_iters=2)) == 2


@pytest.mark.parametrize(
    ("config", "model_type", "changes"),
    [
        (LoraConfig(**LORA, use_dora=True, use_rslora=True), "llama", {}),
        (LoraConfig(**LORA, modules_to_save=["lm_head"]), "llama", {"tie_word_embeddings": True}),
        (LoraConfig(r=2, target_modules=["embed_tokens", "q_proj"]), "llama", {}),
        (LoraConfig(**LORA, trainable_token_indices=[35, 104]), "llama", {"tie_word_embeddings": True}),
        (LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True), "gpt2", {}),
        (LoraConfig(r=2, target_modules="all-linear"), "qwen3_moe", {}),
        (IA3Config(), "llama", {}),
    ],
    ids=["dora", "own head", "embedding", "some tokens", "gpt2", "experts", "ia3"],
)
def test_other_kinds_of_adapter(config, model_type, changes):
    save_adapter(config, model_type, **changes)
    run = first_step("adapter")
    expected = plain_first_loss(PeftModel.from_pretrained(plain_model("base"), "adapter"), run).item()
    assert losses()[0] == pytest.approx(expected, abs=1e-4)
    assert plain_first_loss(plain_model(paths().final), run).item() == pytest.approx(expected, abs=1e-4)


def test_an_adapter_beside_a_whole_model_is_applied_as_transformers_applies_it():
    save_adapter(LoraConfig(**LORA))
    tiny_model("llama", seed=1).save_pretrained("adapter")
    run = first_step("adapter")
    assert losses()[0] == pytest.approx(plain_first_loss(plain_model("adapter"), run).item(), abs=1e-4)


def test_the_config_is_the_bases_even_where_the_adapter_has_one():
    adapted = save_adapter(LoraConfig(**LORA))
    tiny_config("llama", rms_norm_eps=0.5).save_pretrained("adapter")
    run = first_step("adapter")
    assert losses()[0] == pytest.approx(plain_first_loss(adapted, run).item(), abs=1e-4)


def test_an_adapter_whose_tensors_have_no_place_is_refused():
    save_adapter(LoraConfig(**LORA))
    safetensors.torch.save_file({"lora_A.weight": torch.zeros(2, 32)}, ADAPTER_FILE)
    with pytest.raises(InputError, match=r"The adapter adapter lacks .* and has an extra"):
        trainer(pretrained_model="adapter")


def test_a_learned_prompt_is_refused():
    save_adapter(PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(InputError, match="cannot be merged"):
        trainer(pretrained_model="adapter")


def test_a_base_that_is_elsewhere_is_refused_before_the_launch(fm):
    save_adapter(LoraConfig(**LORA))
    config = Path("adapter/adapter_config.json")
    write(config, json.loads(config.read_text()) | {"base_model_name_or_path": "/models/base"})
    shutil.rmtree("base")
    outcome = fm(*as_args(small_flags(pretrained_model="adapter")))
    assert outcome.status == 2
    assert outcome.err.count("adapter of /models/base, which is no folder here") == 1, outcome.err


def test_without_peft_the_extra_is_named_before_the_launch(fm, monkeypatch):
    save_adapter(LoraConfig(**LORA))
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: name != "peft" and find_spec(name, *rest))
    outcome = fm(*as_args(small_flags(pretrained_model="adapter")))
    assert (outcome.status, "the lora extra" in outcome.err) == (2, True)
