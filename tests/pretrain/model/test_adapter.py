"""An adapter's folder starts a run with the loss that peft gives."""

import copy
import gc
import importlib.util
import json
import shutil
import weakref
from pathlib import Path

import pytest
import safetensors.torch
import torch
from peft import IA3Config, LoraConfig, PeftModel, PromptTuningConfig, get_peft_config, get_peft_model
from transformers import AutoModelForSeq2SeqLM

from launcher.errors import InputError
from launcher.pretrain.model import adapter
from launcher.pretrain.model.adapter import KINDS_BY_BLOCK, merge_adapter
from launcher.pretrain.model.tensor_files import LazyTensor
from tests.pretrain.lora.helpers import save_base, save_random_adapter
from tests.pretrain.model.comparison import assert_same_loss_and_gradient, first_step, plain_first_loss, plain_model
from tests.support.files import write
from tests.support.pairs import save_encoder_decoder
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


KINDS = [
    *({"peft_type": kind} for kind in KINDS_BY_BLOCK if kind != "ADALORA"),
    {"peft_type": "ADALORA", "total_step": 9},
    {"use_dora": True},
    {"modules_to_save": ["down_proj", "input_layernorm"]},
    {"modules_to_save": ["layers.1"], "layers_to_transform": [0]},
    {"rank_pattern": {"q_proj": 3}, "alpha_pattern": {"v_proj": 3}},
    {"target_parameters": ["mlp.up_proj.weight"]},
]
KINDS_THAT_NEED_THE_BASE = [{"init_lora_weights": "pissa"}, {"init_lora_weights": "olora"}, {"peft_type": "FROD"}]


@pytest.mark.parametrize("kind", KINDS + KINDS_THAT_NEED_THE_BASE, ids=str)
def test_each_kind_gives_the_weights_of_pefts_own_merge(kind, capfd):
    layers = {} if kind.get("peft_type") in ("IA3", "LN_TUNING") else {"target_modules": ["q_proj", "v_proj"]}
    save_adapter(get_peft_config({"peft_type": "LORA"} | layers | kind))
    expected = PeftModel.from_pretrained(plain_model("base"), "adapter").merge_and_unload().state_dict()
    base = plain_model("base")
    ours = trainer(pretrained_model="adapter").model.hf_model.state_dict()
    torch.testing.assert_close(ours, {name: expected[name] for name in base.state_dict()})
    assert any(not torch.equal(ours[name], tensor) for name, tensor in base.state_dict().items())
    assert ("holds the whole model" in capfd.readouterr().err) == (kind in KINDS_THAT_NEED_THE_BASE)


def test_an_adapter_in_bf16_with_a_tied_head_of_its_own_is_merged():
    ends = {"modules_to_save": ["embed_tokens", "lm_head"], "ensure_weight_tying": True}
    save_adapter(LoraConfig(**LORA, **ends, use_dora=True), tie_word_embeddings=True)
    tensors = safetensors.torch.load_file(ADAPTER_FILE)
    safetensors.torch.save_file({name: tensor.bfloat16() for name, tensor in tensors.items()}, ADAPTER_FILE)
    run = first_step("adapter")
    expected = plain_first_loss(PeftModel.from_pretrained(plain_model("base"), "adapter"), run).item()
    assert losses()[0] == pytest.approx(expected, abs=1e-4)


def test_a_dora_is_merged_with_two_blocks_in_memory_at_most(monkeypatch):
    save_adapter(LoraConfig(**LORA, use_dora=True), num_hidden_layers=8)
    alive, counts, filled_block = weakref.WeakSet(), [], adapter._Merge._filled_block

    def counted(merge, name):
        assert all(one.untyped_storage().nbytes() == 4 for one in merge.placeholders)
        assert len(merge.placeholders) == 8 * 7
        block = filled_block(merge, name)
        alive.add(block.mlp.up_proj.weight.untyped_storage())
        counts.append(len(alive))
        return block

    monkeypatch.setattr(adapter._Merge, "_filled_block", counted)
    gc.disable()  # It would hide a block that only a cycle keeps.
    try:
        trainer(pretrained_model="adapter")
    finally:
        gc.enable()
    assert len(counts) == 3 * 8  # The trial with the adapter, the trial of the merge, and the reading.
    assert max(counts) <= 2


def test_a_dora_of_an_encoder_decoder_is_merged():
    save_encoder_decoder()
    base = AutoModelForSeq2SeqLM.from_pretrained("base")
    adapted = get_peft_model(
        copy.deepcopy(base), LoraConfig(use_dora=True, init_lora_weights=False, target_modules=["q"])
    )
    adapted.save_pretrained("adapter")
    weights = {name: LazyTensor.of(tensor) for name, tensor in base.state_dict().items()}
    ours = {name: tensor.read() for name, tensor in merge_adapter("adapter", weights, base, strict=True).items()}
    torch.testing.assert_close(ours, adapted.merge_and_unload().state_dict())


def test_a_dora_that_lacks_a_magnitude_is_refused_even_if_not_strict():
    save_adapter(LoraConfig(**LORA, use_dora=True))
    tensors = safetensors.torch.load_file(ADAPTER_FILE)
    del tensors[next(name for name in tensors if "magnitude" in name)]
    safetensors.torch.save_file(tensors, ADAPTER_FILE)
    with pytest.raises(InputError, match=r"not finite|NaNs"):
        trainer(pretrained_model="adapter", strict_state_dict=0)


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


def test_an_adapter_that_repeats_blocks_is_refused():
    save_adapter(LoraConfig(**LORA, layer_replication=[[0, 2], [1, 2]]))
    with pytest.raises(InputError, match="other blocks than its base"):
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
