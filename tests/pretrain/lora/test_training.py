"""LoRA against peft under a plain loop, and one rank against several."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from launcher.pretrain.checkpoint.load import lazy_weights
from launcher.pretrain.model.structure import stored_tensors
from launcher.runs.checkpoints import list_checkpoints
from tests.pretrain.helpers import LLAMA, export, plain_loss, stop_after
from tests.pretrain.lora.helpers import LORA, assert_final_is_base_with_adapter, save_base
from tests.pretrain.model.comparison import assert_same_tensors, plain_model, tensors_in
from tests.pretrain.ranks import on_ranks, train_on_ranks
from tests.support.training import evaluations, losses, paths, train, trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize(
    ("model_type", "flags"),
    [
        ("llama", {"matmul_library": "onednn"}),
        ("gpt2", {"use_checkpoint": 1}),
        ("qwen3", {"lora_layer": "v_proj,head"}),
    ],
)
def test_the_curve_is_that_of_peft_under_a_plain_loop(model_type, flags):
    save_base(model_type)
    run = trainer(**LORA, **flags, lr_scheduler="constant", warmup_iters=0, clip_grad=0.1)
    chosen = {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]} if "lora_layer" in flags else {}
    peer = get_peft_model(
        plain_model("base"), LoraConfig(r=3, lora_alpha=7, **{"target_modules": "all-linear"} | chosen)
    )
    drawn = {name: one for name, one in run.model.hf_model.state_dict().items() if ".lora_" in name}
    assert drawn.keys() == {name for name in peer.base_model.model.state_dict() if ".lora_" in name}
    peer.base_model.model.load_state_dict(drawn, strict=False)
    trained = [one for one in peer.parameters() if one.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-2, betas=(0.9, 0.95), weight_decay=0.1)
    expected, norms = [], []
    for step in range(6):
        loss = plain_loss(peer.base_model.model, run.dataloader.mixture.batch(4 * step, 4))
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(trained, 0.1).item())
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    run.train()
    assert losses() == pytest.approx(expected, abs=2e-4)
    assert losses(key="grad_norm") == pytest.approx(norms, rel=2e-3)
    assert_final_is_base_with_adapter()


SHARED = LORA | {"global_batch_size": 8, "clip_grad": 0.1, "eval_share": 0.1}


@pytest.mark.slow
@on_ranks
@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (2, {"batch_size": 2, "use_checkpoint": 1}),
        (2, {"tp_size": 2, "lora_layer": "all,embedding,head"}),
        (4, {"tp_size": 2, "use_checkpoint": 1, "async_save": True, "save_iters": 3}),
    ],
    ids=["sharded and accumulated", "split", "sharded and split"],
)
def test_every_layout_trains_the_adapter_of_one_process(ranks, flags):
    save_base("qwen3")
    train("one", **SHARED, batch_size=8, lora_layer=flags.get("lora_layer"))
    train_on_ranks(ranks, "run", **SHARED | flags)
    for key in ("loss", "grad_norm"):
        assert losses("run", key) == pytest.approx(losses("one", key), abs=1e-4)
    assert evaluations("run") == pytest.approx(evaluations("one"), abs=1e-4)
    torch.testing.assert_close(tensors_in(export("run", "peft")), tensors_in(export("one", "peft")), atol=1e-3, rtol=0)
    assert_final_is_base_with_adapter()


@pytest.mark.slow
@on_ranks
def test_sharded_bf16_stays_close():
    save_base()
    sharded = train_on_ranks(2, "run", **SHARED, batch_size=2, precision="bf16")
    assert sharded == pytest.approx(train("one", **SHARED, batch_size=8, save=False), abs=0.05)


@pytest.mark.slow
def test_a_resume_is_exact_with_dropout_and_the_checkpoint_holds_the_adapter_alone(monkeypatch, capfd):
    save_base()
    flags = LORA | {"lora_dropout": 0.3, "use_checkpoint": "auto"}
    unbroken = train("unbroken", **flags)
    stop_after(3, monkeypatch, **flags)
    capfd.readouterr()
    assert train(**flags) == unbroken
    assert "as when the run began" in capfd.readouterr().err
    assert_same_tensors(paths().final, paths("unbroken").final)
    assert unbroken != pytest.approx(train("without", **LORA, save=False), abs=1e-4)
    for checkpoint in list_checkpoints(paths().checkpoints):
        assert all(".lora_" in name for name in lazy_weights(checkpoint))


def test_frozen_weights_are_held_once_in_the_compute_precision_with_no_gradient():
    save_base()
    run = trainer(**LORA, precision="bf16")
    run.train()
    base = tensors_in("base")
    frozen = {name: one for name, one in stored_tensors(run.model.hf_model).items() if name in base}
    torch.testing.assert_close(frozen, {name: one.bfloat16() for name, one in base.items()}, atol=0, rtol=0)
    with_gradient = {name for name, one in run.model.hf_model.named_parameters() if one.grad is not None}
    assert with_gradient == run.optimizer.parameters.keys()
    assert all(".lora_" in name for name in with_gradient)
    assert run.model.working_copies._copies.keys() == set(run.optimizer.parameters.values())
    assert_same_tensors(paths().final, export())


def test_float8_leaves_the_base_frozen():
    save_base(hidden_size=32, intermediate_size=64)
    run = trainer(**LORA | {"lora_r": 16}, float8=True, train_iters=3)
    run.train()
    base = tensors_in("base")
    torch.testing.assert_close({name: stored_tensors(run.model.hf_model)[name] for name in base}, base, atol=0, rtol=0)
    plain = train("plain", **LORA | {"lora_r": 16}, train_iters=3, save=False)
    assert losses() == pytest.approx(plain, rel=0.03)
    assert losses() != plain


@pytest.mark.slow
def test_compiled_blocks_give_the_same_curve():
    save_base()
    run = trainer(**LORA, compile=1, use_checkpoint=1, lora_dropout=0.0, save=False)
    assert run.speed.choices.compile
    run.train()
    assert losses() == pytest.approx(train("plain", **LORA, save=False), abs=1e-4)


def test_plan_counts_what_peft_trains_and_needs_less(fm):
    config = AutoConfig.for_model("llama", **LLAMA | {"hidden_size": 2048, "intermediate_size": 8192})
    config.save_pretrained("model")
    with torch.device("meta"):
        peer = get_peft_model(AutoModelForCausalLM.from_config(config), LoraConfig(r=8, target_modules="all-linear"))
    flags = ["plan", "--model_config=model/config.json", "--max_length=64", "--gpu=H100", "--n_gpus=1", "--json"]
    whole, adapter = fm(*flags).json, fm(*flags, "--lora_r=8").json
    assert adapter["trained_parameters"] == peer.get_nb_trainable_parameters()[0]
    assert adapter["memory_gib"]["total"] < whole["memory_gib"]["total"]
