import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.pretrain.helpers import (
    export,
    first_batch,
)
from tests.support import reference
from tests.support.files import write
from tests.support.training import MODEL, losses, paths, train, trainer

MUP = {"scale": True, "scale_emb": 12, "scale_depth": 1.4, "dim_model_base": 8, "tie_lm_head": True}


FM9G = {
    "plain": {"scale_emb": 12},
    "mup": MUP,
    "depth alone": {"scale_depth": 1.4, "base": 1e6, "eps": 1e-3},
    "biased": {"qkv_bias": True, "activate_fn": "gelu", "num_heads": 6, "num_kv_heads": 3},
}


@pytest.mark.parametrize("variant", FM9G)
def test_fm9g_maths_from_an_old_file_to_both_exports(variant):
    config = MODEL | FM9G[variant]
    weights = reference.random_weights(config)
    torch.save(weights, "old.pt")
    run = trainer(model=config, pretrained_model="old.pt", train_iters=3)
    expected = reference.loss_by_document(first_batch(run), lambda ids: reference.logits(config, weights, ids))
    run.train()
    assert losses()[0] == pytest.approx(expected.item(), abs=1e-5)

    old_form = torch.load(export(format="fm9g") / "fm9g_live_checkpoint-3.pt", weights_only=True)
    assert old_form.keys() == weights.keys()
    assert not any(torch.equal(old_form[name], weights[name]) for name in weights if "project_k.bias" not in name)
    ids = torch.arange(3, 30)
    for folder in (paths().final, export()):
        logits = AutoModelForCausalLM.from_pretrained(folder)(ids[None]).logits[0]
        torch.testing.assert_close(logits, reference.logits(config, old_form, ids), atol=1e-4, rtol=0)
        assert AutoTokenizer.from_pretrained(folder)("aß").input_ids == [1, 100, 198, 162]


def test_mup_initialisation_and_rates():
    run = trainer(
        model=MUP | {"dim_model": 128, "dim_ff": 256, "qkv_bias": True}, train_iters=1, warmup_iters=0, weight_decay=0
    )
    before = {name: parameter.detach().clone() for name, parameter in run.model.hf_model.named_parameters()}
    assert before["model.embed_tokens.weight"].std() == pytest.approx(0.1, rel=0.03)
    assert before["model.layers.1.mlp.up_proj.weight"].std() == pytest.approx(0.1 / math.sqrt(16), rel=0.03)
    assert before["model.layers.1.self_attn.q_proj.bias"].std() == pytest.approx(0.025, rel=0.4)
    assert (before["model.norm.weight"] == 1).all()
    run.train()
    # Adam's first step moves a weight by its rate.
    for name, parameter in run.model.hf_model.named_parameters():
        rate = 1e-2 / 16 if "proj.weight" in name else 1e-2
        if "o_proj.bias" in name:
            rate = 0
        assert (parameter - before[name]).abs().max().item() == pytest.approx(rate, rel=0.02), name


def test_an_old_checkpoint_folder_gives_weights_and_step(capfd):
    folder = write("data/checkpoints/run/500/fm9g_live_checkpoint-500.log_ckpt", {"iteration": 500}).parent
    write(folder / "fm9g_live_checkpoint-500.rank-0.opt", "")
    torch.save(reference.random_weights(MODEL), folder / "fm9g_live_checkpoint-500.pt")
    train(resume_ckpt=500, only_load_model=0, load_grad=True, train_iters=502)
    assert losses(key="step") == [501, 502]
    assert "optimizer shards and data state cannot be used" in capfd.readouterr().err
    assert train("anew", resume_ckpt=folder, train_iters=1) == losses()[:1]
