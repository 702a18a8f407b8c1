import json
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM

from launcher.errors import InputError
from tests.pretrain.helpers import export
from tests.pretrain.lora.helpers import LORA, assert_final_is_base_with_adapter, logits, save_base
from tests.pretrain.model.comparison import assert_same_tensors, plain_model, tensors_in
from tests.support.training import paths, train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_each_merged_tensor_is_the_sum_in_float64():
    save_base()
    train(**LORA, lora_layer="layers.1.self_attn.q_proj,down_proj")
    adapter, expected = tensors_in(export(format="peft")), tensors_in("base")
    layers = ["model.layers.1.self_attn.q_proj", *(f"model.layers.{number}.mlp.down_proj" for number in range(4))]
    assert len(adapter) == 2 * len(layers)
    for layer in layers:
        down, up = (adapter[f"base_model.model.{layer}.lora_{side}.weight"].double() for side in "AB")
        assert up.any()
        expected[f"{layer}.weight"] = (expected[f"{layer}.weight"].double() + 7 / 3 * up @ down).float()
    torch.testing.assert_close(tensors_in(paths().final), expected, atol=1e-6, rtol=0)
    assert_same_tensors(paths().final, export())
    assert_final_is_base_with_adapter()


@pytest.mark.parametrize(("tied", "layers"), [(True, "all,lm_head"), (False, "all,embed_tokens")])
def test_an_embedding_that_is_trained_is_in_both_exports(tied, layers):
    save_base(tie_word_embeddings=tied)
    train(**LORA, lora_layer=layers)
    assert_final_is_base_with_adapter()
    final, base = plain_model(paths().final), plain_model("base")
    assert not torch.equal(final.model.embed_tokens.weight, base.model.embed_tokens.weight)
    assert torch.equal(final.lm_head.weight, (final.model.embed_tokens if tied else base.lm_head).weight)


@pytest.mark.parametrize("model_type", ["mixtral", "falcon", "zamba2"])
def test_other_layouts_of_weights(model_type):
    save_base(model_type)
    train(**LORA, train_iters=3, batch_size=1)
    assert_final_is_base_with_adapter()
    assert tensors_in(paths().final).keys() == tensors_in("base").keys()
    assert_same_tensors(paths().final, export())


def test_a_base_that_transformers_cannot_open_goes_along():
    train("first", train_iters=1)
    train("run", {}, **LORA | {"pretrained_model": paths("first").checkpoints / "1"})
    adapted = AutoPeftModelForCausalLM.from_pretrained(export(format="peft"))
    torch.testing.assert_close(logits(adapted), logits(plain_model(paths().final)), atol=1e-4, rtol=0)


def test_new_weights_are_kept_in_the_checkpoint(fm):
    unbroken = train(lora_r=2, save_iters=3)
    assert train("resumed", lora_r=2, seed=1234, resume=paths().checkpoints / "3") == unbroken[3:]
    assert_final_is_base_with_adapter(base=export(format="peft") / "base")


def test_the_adapter_names_its_base_and_needs_it_to_be_merged():
    save_base()
    train(**LORA)
    config = json.loads((export(format="peft") / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"].endswith("/base")
    assert len(config["target_modules"]) == 7
    shutil.rmtree("base")
    with pytest.raises(InputError, match="which is gone"):
        export()


def test_a_run_of_all_weights_has_no_adapter():
    train(train_iters=1)
    with pytest.raises(InputError, match="has no adapter"):
        export(format="peft")


@pytest.mark.filterwarnings("error:Found missing adapter keys")
def test_peft_adapts_no_stacked_expert_where_only_the_shared_one_was_trained():
    save_base("qwen2_moe")
    train(**LORA, train_iters=2, batch_size=1)
    folder = export(format="peft")
    adapted = AutoPeftModelForCausalLM.from_pretrained(folder)
    assert sum("lora_" in name for name, _ in adapted.named_parameters()) == len(tensors_in(folder))
    assert_final_is_base_with_adapter()
