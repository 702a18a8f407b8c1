import pytest
from transformers import AutoModelForCausalLM

from launcher.pretrain.model.float8 import TrainingFloat8Linear
from tests.pretrain.helpers import plain_loss, stop_after
from tests.pretrain.ranks import on_ranks, train_on_ranks
from tests.support.training import evaluations, losses, paths, train, trainer

FLAGS = {"precision": "bf16", "lr": 2e-3, "model": {"tie_lm_head": True}}


@pytest.mark.slow
def test_the_curve_stays_within_a_hundredth_of_bf16s():
    run = trainer(**FLAGS, float8=True, train_iters=40)
    model = run.model.hf_model
    assert isinstance(model.model.layers[1].mlp.down_proj, TrainingFloat8Linear)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    run.train()
    in_bf16 = train("bf16", **FLAGS, train_iters=40)
    assert in_bf16[-1] < 0.7 * in_bf16[0]
    assert losses() == pytest.approx(in_bf16, rel=0.01)
    assert losses() != in_bf16


def test_a_resume_is_exact(monkeypatch):
    stop_after(3, monkeypatch, **FLAGS, float8=True)
    assert train(**FLAGS, float8=True) == train("unbroken", **FLAGS, float8=True)


def test_an_evaluation_scores_the_model_that_is_exported():
    run = trainer(float8=True, eval_share=0.05, batch_size=16)
    run.train()
    held_out = run.evaluator.held_out
    expected = plain_loss(AutoModelForCausalLM.from_pretrained(paths().final), held_out.batch(0, held_out.length))
    assert evaluations()[6] == pytest.approx(expected.item(), abs=1e-4)


@pytest.mark.slow
@on_ranks
def test_sharded_ranks_give_one_ranks_curve():
    sharded = train_on_ranks(2, "sharded", **FLAGS, float8=True)
    assert sharded == pytest.approx(train(**FLAGS, float8=True, grad_accum=2), abs=2e-3)
