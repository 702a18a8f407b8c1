"""What a LoRA starts from, and what is refused."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig
from transformers import AutoTokenizer

from launcher.errors import InputError
from tests.pretrain.helpers import export, first_batch
from tests.pretrain.lora.helpers import LORA, save_base, save_random_adapter
from tests.pretrain.model.comparison import plain_first_loss, plain_model
from tests.support import reference
from tests.support.files import write, write_lines
from tests.support.training import MODEL, as_args, losses, paths, small_flags, train, trainer
from tests.support.trying import recorded_run

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def save_peft_adapter(**options):
    return save_random_adapter(LoraConfig(**{"r": 3, "target_modules": ["v_proj"]} | options))


def first_loss(run="run", **flags):
    started = trainer(run, **flags, train_iters=1, save=False)
    started.train()
    return started, pytest.approx(losses(run)[0], abs=1e-4)


@pytest.mark.parametrize("options", [{"lora_alpha": 5}, {"use_rslora": True, "modules_to_save": ["lm_head"]}])
def test_an_adapter_of_peft_is_trained_further(options):
    save_base()
    adapted = save_peft_adapter(**options)
    run, loss = first_loss(pretrained_model="adapter", lora_r=3)
    assert loss == plain_first_loss(adapted, run).item()
    assert len(run.optimizer.parameters) == sum(one.requires_grad for one in adapted.parameters())


@pytest.mark.slow
def test_our_export_and_our_checkpoint_are_starting_points_with_lora_and_without():
    save_base(tie_word_embeddings=True)
    train("first", **LORA, lora_layer="q_proj,up_proj,embedding")
    final = plain_model(paths("first").final)
    for number, source in enumerate([export("first", "peft"), paths("first").checkpoints / "6"]):
        for lora_r in (3, None):
            run, loss = first_loss(f"run-{number}-{lora_r}", pretrained_model=source, lora_r=lora_r)
            assert loss == plain_first_loss(final, run).item()
            assert any(".lora_" in name for name in run.optimizer.parameters) == bool(lora_r)


def test_fm9g_s_section_and_stored_adapter_work_as_they_stand():
    config = MODEL | {"scale": True, "dim_model_base": 16, "scale_depth": 1.4, "qkv_bias": True}
    weights, adapter = reference.random_weights(config), {}
    torch.save(weights, "base.pt")
    for name in [name.removesuffix(".weight") for name in weights if name.endswith(("project_q.weight", "w_0.weight"))]:
        width_out, width_in = weights[f"{name}.weight"].shape
        down, up = 0.1 * torch.randn(4, width_in), 0.1 * torch.randn(width_out, 4)
        adapter |= {f"{name}.lora.lora_A": down, f"{name}.lora.lora_B": up}
        weights[f"{name}.weight"] = weights[f"{name}.weight"] + 6 / 4 * up @ down
    torch.save(adapter, "lora.pt")
    finetune = {"lora_layer": '["project_q","w_0"]', "lora_r": 4, "lora_alpha": 6, "lora_dropout": 0.0}
    write("train_configs/tuned.json", {"pretrain": {"lr": 0.005}, "finetune": finetune})

    run, loss = first_loss(model=config, config="tuned", pretrained_model="base.pt", resume_ckpt="lora.pt")
    assert (
        loss == reference.loss_by_document(first_batch(run), lambda ids: reference.logits(config, weights, ids)).item()
    )
    assert [group.lr_multiplier for group in run.optimizer._groups] == [1]
    with pytest.raises(InputError, match=r"--pretrained_model BASE --resume_ckpt lora\.pt"):
        trainer("alone", config, config="tuned", pretrained_model="lora.pt")


def test_fm9g_s_dropout_comes_before_the_adapter_too():
    run = trainer(model={"dropout_p": 0.5}, lora_r=2)
    layer = run.model.hf_model.model.layers[0].mlp.down_proj
    seen = []
    for part in (layer.base_layer, layer.lora_A.default):
        part.register_forward_hook(lambda _module, args, _output: seen.append(args[0]))
    layer(torch.ones(1, 48))
    assert torch.equal(*seen)
    assert set(seen[0].flatten().tolist()) == {0, 2}


@pytest.mark.slow
def test_a_changed_base_is_noticed_and_a_moved_one_is_taken():
    save_base()
    unbroken = train(**LORA, save_iters=3)
    adapter = export(format="peft")
    plain_model("base").save_pretrained("moved", max_shard_size="20KB")
    save_base(seed=1)
    for flags in ({**LORA, "train_iters": 8}, {"run": "new", "pretrained_model": adapter}):
        with pytest.raises(InputError, match="is an adapter for another base"):
            trainer(**flags)
    flags = LORA | {"pretrained_model": "moved", "resume": paths().checkpoints / "3"}
    assert train("resumed", **flags) == unbroken[3:]


@pytest.mark.parametrize(
    ("options", "flags", "message"),
    [
        ({}, {"lora_r": 4}, "has rank 3"),
        ({"lora_alpha": 5}, {"lora_alpha": 6}, "--lora_alpha 5"),
        ({}, {"lora_layer": "all"}, "adapts other layers"),
        ({"use_dora": True}, {}, "has use_dora"),
        ({"target_modules": ["v_proj", "lm_head"]}, {}, "also trains lm_head"),
        ({}, {"pretrained_model": "other", "resume_ckpt": "adapter"}, "for another base"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(options, flags, message):
    save_base()
    save_base(folder="other", seed=1)
    save_peft_adapter(**options)
    with pytest.raises(InputError, match=message):
        trainer(**{"pretrained_model": "adapter", "lora_r": 3} | flags)


@pytest.mark.slow
def test_an_adapter_of_other_sizes_is_refused_before_the_launch(fm):
    save_base()
    save_peft_adapter()
    save_base(hidden_size=64)
    refused = fm(*as_args(small_flags(pretrained_model="adapter", lora_r=3)))
    assert (refused.status, "is an adapter for another base: its model.layers.0" in refused.err) == (2, True)
    assert not paths().checkpoints.parent.exists()


def test_a_run_cannot_change_between_lora_and_all_weights():
    save_base()
    train(**LORA, train_iters=1)
    with pytest.raises(InputError, match="a LoRA of rank 3, and lora_r is not set"):
        trainer(pretrained_model="base")
    train("whole", train_iters=1)
    with pytest.raises(InputError, match="training all weights, and lora_r is 2"):
        trainer("whole", lora_r=2)
    with pytest.raises(InputError, match="among this run's own checkpoints"):
        trainer("whole", lora_r=2, resume_ckpt=1)


def test_a_layer_that_the_model_never_calls_is_named():
    save_base("mamba")
    with pytest.raises(InputError, match="never calls dt_proj"):
        trainer(**LORA, lora_layer="in_proj,dt_proj")


@pytest.mark.parametrize(("layers", "warns"), [(None, True), ("all,embedding,head", False)])
def test_new_tokens_are_said_to_need_the_embedding(layers, warns, capfd):
    train("first", train_iters=20)
    model, tokenizer = plain_model(paths("first").final), AutoTokenizer.from_pretrained(paths("first").final)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<tool>"]})
    model.resize_token_embeddings(len(tokenizer))
    shutil.copytree(paths("first").final, "base", ignore=shutil.ignore_patterns("fmlaunch.json"))
    model.save_pretrained("base")
    tokenizer.save_pretrained("base")
    config = json.loads(open("base/config.json").read())  # noqa: SIM115
    write("base/config.json", {key: value for key, value in config.items() if key != "fm9g"})
    data = write_lines("tools.jsonl", [{"input": f"{n} a", "output": "the <tool> loss"} for n in range(20)])
    capfd.readouterr()
    trainer(**LORA, lora_layer=layers, data=data, tokenizer_path=None)
    assert ("seem new to the base: <tool>" in capfd.readouterr().err) == warns


def test_verify_says_that_the_base_is_not_checked_or_is_gone(fm):
    save_base()
    recorded_run(**LORA, train_iters=1)
    assert "base, the adapter's base" in fm("verify", "run").out
    shutil.move("base", "moved")
    outcome = fm("verify", "run")
    assert (outcome.status, "is gone, and was the adapter's base" in outcome.out) == (1, True)
