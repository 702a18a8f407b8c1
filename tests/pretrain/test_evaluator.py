import pytest

from tests.pretrain.helpers import plain_loss
from tests.support.training import evaluations, trainer


@pytest.mark.slow
def test_evaluations_come_when_due_and_at_the_end_with_the_models_own_loss():
    run = trainer(eval_share=0.2, eval_iters=4, save=False)
    run.train()
    expected = plain_loss(run.model.hf_model, run.evaluator.held_out.batch(0, 1000))
    assert list(evaluations()) == [4, 6]
    assert evaluations()[6] == pytest.approx(expected.item(), abs=1e-5)
