from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from launcher.data.tokenizers.encode import NO_LOSS
from launcher.errors import InputError
from tests.pretrain.helpers import plain_loss
from tests.support import reference
from tests.support.files import sentences, write
from tests.support.training import MODEL, evaluations, losses, trainer


def test_strict_state_dict(capfd):
    weights = reference.random_weights(MODEL)
    weights["surplus.weight"] = weights.pop("lm_head.weight")
    torch.save(weights, "old.pt")
    with pytest.raises(InputError, match=r"lacks lm_head\.weight and has an extra surplus"):
        trainer(model={}, pretrained_model="old.pt")
    model = trainer(model={}, pretrained_model="old.pt", strict_state_dict=0).model.hf_model
    assert torch.equal(model.model.embed_tokens.weight, weights["input_embedding.weight"])
    assert model.lm_head.weight.std().item() == pytest.approx(0.1, rel=0.05)
    with pytest.raises(InputError, match="does not fit"):
        trainer(model={"dim_ff": 64}, pretrained_model="old.pt", strict_state_dict=0)


def test_a_pickle_that_would_run_code_is_not_loaded():
    class Trap:
        def __reduce__(self):
            return Path.touch, (Path("sprung"),)

    torch.save({"a": Trap()}, "old.pt")
    with pytest.raises(InputError, match="not a plain file of tensors"):
        trainer(model={}, pretrained_model="old.pt")
    assert not Path("sprung").exists()


@pytest.mark.slow
@pytest.mark.hub
def test_smollm2_has_transformers_own_loss_and_learns(hub_model):
    name = hub_model("HuggingFaceTB/SmolLM2-135M")
    write("train.txt", "\n".join(sentences(100, longest=6)))
    write("held.txt", "\n".join(sentences(4, seed=5, longest=6)))
    data = {"data": "train.txt", "eval_data": "held.txt", "tokenizer_path": None, "max_length": 32}
    run = trainer(pretrained_model=name, batch_size=1, train_iters=2, warmup_iters=0, lr=3e-4, save=False, **data)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    records = [torch.tensor((tokens & ~NO_LOSS).tolist())[None] for tokens in run.dataloader.mixture.documents(0)]
    assert len(records) > 2
    with torch.no_grad():
        # transformers shifts the labels itself, and averages over each record's targets.
        total = sum(model(ids, labels=ids).loss * (ids.numel() - 1) for ids in records)
        before = plain_loss(model, run.evaluator.held_out.batch(0, 100))
    run.train()
    assert losses()[0] == pytest.approx(total.item() / sum(ids.numel() - 1 for ids in records), abs=1e-3)
    assert evaluations()[2] < before.item() - 0.3
