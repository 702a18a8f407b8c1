import re

import pytest
from transformers import AutoModelForCausalLM

from tests.pretrain.ranks import on_ranks, output_of, train_on_ranks
from tests.support.training import paths, trainer


def test_the_table_has_the_figures_of_a_weight_and_its_gradient(capfd):
    run = trainer(inspect_iters=6, save=False)
    run.train()
    said = capfd.readouterr().err
    assert set(re.findall(r"(?m)^inspect (\d+)", said)) == {"0", "6"}
    figures = re.search(r"inspect 6 +lm_head.weight +259x32 +(.*)", said)[1].split()
    weight = run.model.hf_model.lm_head.weight
    expected = [weight.max(), weight.min(), weight.std(), weight.mean(), weight.grad.std()]
    assert list(map(float, figures[:5])) == pytest.approx([value.item() for value in expected], rel=2e-3)


@on_ranks
def test_on_several_ranks_it_is_of_whole_parameters():
    train_on_ranks(2, "run", train_iters=2, inspect_iters=2)
    figures = re.search(r"inspect 2 +model.embed_tokens.weight +259x32 +(.*)", output_of(0))[1].split()
    weight = AutoModelForCausalLM.from_pretrained(paths().final).model.embed_tokens.weight
    expected = [weight.max(), weight.min(), weight.std()]
    assert list(map(float, figures[:3])) == pytest.approx([value.item() for value in expected], rel=2e-3)
    assert "inspect" not in output_of(1)


def test_unless_it_is_asked_for_the_table_only_goes_to_a_file(capfd):
    trainer(inspect_iters=None, save=False).train()
    assert "inspect" not in capfd.readouterr().err
    assert "inspect 0  lm_head.weight" in (paths().logs / "inspect.txt").read_text()
