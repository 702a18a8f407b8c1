"""A model's folder, as other tools leave it, opens as in transformers or is refused with the reason."""

import json
import os
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from transformers import AutoModel, AutoModelForCausalLM, Trainer, TrainingArguments

from launcher.data.tokenizers.base import ByteTokenizer
from launcher.errors import InputError
from tests.pretrain.helpers import export
from tests.pretrain.model.comparison import (
    assert_opens_as_in_transformers,
    assert_same_loss_and_gradient,
    assert_same_tensors,
    first_step,
    plain_model,
    tensors_in,
)
from tests.support.files import write
from tests.support.tiny_models import tiny_model
from tests.support.training import as_args, paths, small_flags, train, trainer

WEIGHTS = Path("model/model.safetensors")


def save(model_type="llama", folder="model", **changes):
    model = tiny_model(model_type, **changes)
    model.save_pretrained(folder)
    return model


def replace_tensors(tensors):
    safetensors.torch.save_file(tensors, "new.safetensors", metadata={"format": "pt"})
    os.replace("new.safetensors", WEIGHTS)


def change_config(folder="model", **changes):
    path = Path(folder, "config.json")
    write(path, json.loads(path.read_text()) | changes)


def test_a_trainers_checkpoint_is_not_taken_for_fm9gs(dry):
    rows = [{"input_ids": [1, 5, 6, 7], "labels": [1, 5, 6, 7]}] * 2
    options = TrainingArguments("trained", max_steps=1, save_steps=1, report_to=[], use_cpu=True, learning_rate=0.1)
    Trainer(tiny_model("llama"), options, train_dataset=rows).train()
    ByteTokenizer().save(Path("trained/checkpoint-1"))
    assert Path("trained/checkpoint-1/optimizer.pt").exists()
    assert_opens_as_in_transformers("trained/checkpoint-1", tokenizer_path=None)
    assert any("such as trained/checkpoint-1" in text for text in dry("--pretrained_model=trained")["warnings"])


def in_shards(model):
    WEIGHTS.unlink()
    model.save_pretrained("model", max_shard_size="40KB")


def pickled(model):
    WEIGHTS.unlink()
    torch.save(model.state_dict(), "model/pytorch_model.bin")


def beside_older_shards(_):
    tiny_model("llama", seed=1).save_pretrained("older", max_shard_size="40KB")
    shutil.copytree("older", "model", dirs_exist_ok=True)


def beside_other_weights(_):
    other = tiny_model("llama", seed=1).state_dict()
    torch.save(other, "model/pytorch_model.bin")
    torch.save(other, "model/ema.pt")
    safetensors.torch.save_file(other, "model/consolidated.safetensors")


def named_in_the_config(_):
    WEIGHTS.rename("model/best.safetensors")
    safetensors.torch.save_file(tiny_model("llama", seed=1).state_dict(), WEIGHTS, metadata={"format": "pt"})
    change_config(transformers_weights="best.safetensors")


def with_obsolete_buffers(model):
    replace_tensors(model.state_dict() | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)})


def with_a_key_that_fm9g_has_too(_):
    change_config(dim_head=8)


def in_half_precision(model):
    model.half().save_pretrained("model")


def as_links(_):
    Path("blobs").mkdir()
    for file in list(Path("model").iterdir()):
        file.rename(f"blobs/{file.stem}")
        file.symlink_to(f"../blobs/{file.stem}")


@pytest.mark.parametrize(
    "leave",
    [
        in_shards,
        pickled,
        beside_older_shards,
        beside_other_weights,
        named_in_the_config,
        with_obsolete_buffers,
        with_a_key_that_fm9g_has_too,
        in_half_precision,
        as_links,
    ],
)
def test_the_weights_are_those_that_transformers_takes(leave):
    leave(save())
    run = assert_opens_as_in_transformers("model")
    torch.testing.assert_close(plain_model(paths().final).state_dict(), run.model.hf_model.state_dict())


def test_a_config_that_asks_for_tuples():
    model = save()
    change_config(return_dict=False, output_hidden_states=True)
    assert_same_loss_and_gradient(first_step("model"), model)


def test_a_tied_model_that_was_saved_without_its_head_class():
    save(tie_word_embeddings=True)
    AutoModel.from_pretrained("model").save_pretrained("body")
    assert_opens_as_in_transformers("body")


def test_a_tied_model_whose_file_has_only_the_head():
    tensors = save(tie_word_embeddings=True).state_dict()
    del tensors["model.embed_tokens.weight"]
    replace_tensors(tensors)
    assert_opens_as_in_transformers("model")


def test_a_head_that_differs_from_its_tied_embedding_stays_its_own_through_a_resume(capfd):
    save(tie_word_embeddings=False)
    change_config(tie_word_embeddings=True)
    assert_opens_as_in_transformers("model")
    assert "so they are untied" in capfd.readouterr().err
    assert_same_tensors(paths().final, "model")
    assert not json.loads((paths().final / "config.json").read_text())["tie_word_embeddings"]
    flags = {"pretrained_model": "model", "batch_size": 2, "clip_grad": 0, "train_iters": 3, "lr_scheduler": "constant"}
    assert train(**flags) == pytest.approx(train("unbroken", **flags), abs=1e-6)


def test_experts_open_under_their_names_in_memory_as_the_first_release_exported_them():
    model = save("mixtral", folder="original")
    model.save_pretrained("model", save_original_format=False)
    assert tensors_in("model").keys() != tensors_in("original").keys()
    assert_opens_as_in_transformers("model")
    assert_same_tensors(paths().final, "original")


def test_more_than_ten_experts_keep_their_order_in_an_export_of_several_files(monkeypatch):
    monkeypatch.setattr("launcher.pretrain.checkpoint.export_files.MAX_FILE_PARAMETERS", 10_000)
    save("qwen3_moe", num_experts=12)
    assert_opens_as_in_transformers("model")
    for folder in (paths().final, export()):
        assert_same_tensors(folder, "model")
        index = json.loads((folder / "model.safetensors.index.json").read_text())
        assert index["weight_map"].keys() == tensors_in("model").keys()


def test_another_config_is_taken_only_when_it_is_named_and_then_with_a_warning(dry):
    save()
    shutil.copytree("model", "other")
    change_config("other", rms_norm_eps=0.5)
    flags = as_args(small_flags(pretrained_model="model", model_config="other/config.json"))
    assert any("rms_norm_eps 1e-06 -> 0.5" in text for text in dry(*flags)["warnings"])
    assert_same_loss_and_gradient(first_step("model", model_config="other/config.json"), plain_model("other"))


def test_a_pt_file_beside_a_config_is_not_given_the_default_one_without_a_word(dry):
    torch.save(save().state_dict(), "model/model.pt")
    WEIGHTS.unlink()
    assert any("pass --model_config model" in text for text in dry("--pretrained_model=model")["warnings"])


def without_config(_):
    Path("model/config.json").unlink()


def without_weights(_):
    WEIGHTS.unlink()


def as_a_variant(_):
    WEIGHTS.rename("model/model.fp16.safetensors")


def as_a_pointer(_):
    write(WEIGHTS, "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")


def as_a_broken_link(model):
    as_links(model)
    shutil.rmtree("blobs")


def without_a_shard(model):
    in_shards(model)
    next(Path("model").glob("model-00002-*")).unlink()


def as_gguf(_):
    WEIGHTS.rename("model/model-q4.gguf")


def quantised(_):
    change_config(quantization_config={"quant_method": "gptq", "bits": 4})


@pytest.mark.parametrize(
    ("leave", "words"),
    [
        (without_config, "--model_config"),
        (without_weights, "has no weights"),
        (as_a_variant, "model.fp16.safetensors"),
        (as_a_pointer, "git lfs pull"),
        (as_a_broken_link, "cp -rL"),
        (without_a_shard, "model-00002-"),
        (as_gguf, "GGUF"),
        (quantised, "is quantised"),
    ],
)
def test_a_folder_that_cannot_be_trained_is_refused_before_the_launch(fm, leave, words):
    leave(save())
    outcome = fm(*as_args(small_flags(pretrained_model="model")))
    assert (outcome.status, words in outcome.err) == (2, True), outcome.err
    assert not paths().logs.exists()


def test_one_file_of_a_model_is_not_given_the_default_config(fm):
    save()
    outcome = fm(*as_args(small_flags(pretrained_model=WEIGHTS)))
    assert (outcome.status, "Name its folder, model" in outcome.err) == (2, True)


def cut_short(_):
    write(WEIGHTS, WEIGHTS.read_bytes()[:-100])


def without_its_head(_):
    AutoModel.from_pretrained("model").save_pretrained("model")


def with_fewer_layers_in_the_config(_):
    change_config(num_hidden_layers=3)


def in_eight_bits(model):
    replace_tensors({name: tensor.to(torch.float8_e4m3fn) for name, tensor in model.state_dict().items()})


def under_the_names_of_a_compiled_model(model):
    replace_tensors({f"_orig_mod.{name}": tensor for name, tensor in model.state_dict().items()})


@pytest.mark.parametrize(
    ("leave", "words"),
    [
        (cut_short, "cut short"),
        (without_its_head, "saved without its output head"),
        (with_fewer_layers_in_the_config, r"has an extra model\.layers\.3"),
        (in_eight_bits, "is quantised"),
        (under_the_names_of_a_compiled_model, "has an extra _orig_mod"),
    ],
)
def test_weights_that_transformers_would_drop_or_draw_anew_are_refused(leave, words):
    leave(save())
    with pytest.raises(InputError, match=words):
        trainer(pretrained_model="model")


@pytest.mark.slow
@pytest.mark.hub
def test_distilgpt2_opens_with_its_old_buffers_and_gets_its_own_length(hub_model):
    name = hub_model("distilbert/distilgpt2", ("*.json", "*.txt", "model.safetensors"))
    write("text.txt", "The quick brown fox jumps over the lazy dog.")
    run = trainer(pretrained_model=name, data="text.txt", tokenizer_path=None, max_length=None, save=False)
    assert run.objective.collator.max_length == 1024
    theirs = AutoModelForCausalLM.from_pretrained(name)
    torch.testing.assert_close(run.model.hf_model.state_dict(), theirs.state_dict(), atol=0, rtol=0)
