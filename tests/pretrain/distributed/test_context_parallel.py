"""Rows whose tokens are split among ranks, against plain transformers with each document alone."""

import numpy as np
import pytest
import torch

from launcher.config.trainer_args import parse_trainer_args
from launcher.data.sampling.mixture import Batch
from launcher.errors import InputError
from launcher.pretrain.build import build_trainer
from tests.pretrain.model.comparison import plain_model
from tests.pretrain.ranks import call_on_ranks, on_ranks, train_on_ranks
from tests.support.files import write_lines
from tests.support.tiny_models import tiny_model
from tests.support.training import entry_args, losses, paths, train

pytestmark = on_ranks

BASE = {"pretrained_model": "base", "save": False}


def losses_by_target(args, rows):
    objective = build_trainer(parse_trainer_args(args)).objective
    with torch.no_grad():
        return [objective(objective.collator.collate(Batch.of([(0, row)]))).by_target.numpy() for row in rows]


@pytest.mark.parametrize(
    ("ranks", "model_type"), [(2, "llama"), pytest.param(4, "gemma2", marks=pytest.mark.slow)], ids=str
)
def test_each_token_has_the_loss_that_it_has_in_its_document_alone(ranks, model_type):
    tiny_model(model_type).save_pretrained("base")
    dice = np.random.default_rng(0)
    # Bounds on a rank's edge, beside it and within it; a document over all ranks; and ranks with only padding.
    lengths = [(32, 32), (16, 15, 2, 31), (5, 50, 9), (64,), (3,)]
    rows = [[dice.integers(3, 250, length + 1, np.uint32) for length in row] for row in lengths]
    by_rank = call_on_ranks(ranks, losses_by_target, entry_args(**BASE, cp_size=ranks, n_gpus=ranks), rows)
    plain = plain_model("base")
    for row, *parts in zip(rows, *by_rank, strict=True):
        documents = [torch.from_numpy(one.astype(np.int64)) for one in row]
        alone = [
            torch.nn.functional.cross_entropy(plain(ids[None, :-1]).logits[0], ids[1:], reduction="none")
            for ids in documents
        ]
        torch.testing.assert_close(torch.from_numpy(np.concatenate(parts)), torch.cat(alone), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_rank_that_has_only_the_prompt_gives_its_gradient():
    write_lines("long.jsonl", [{"input": "question " * 5, "output": "answer"}])
    flags = {"data": "long.jsonl", "batch_size": 1, "packing": False, "train_iters": 3, "save": False}
    train("one", **flags)
    train_on_ranks(2, "run", **flags, cp_size=2)
    for key in ("loss", "grad_norm", "tokens"):
        assert losses("run", key) == pytest.approx(losses("one", key), rel=1e-5)


@pytest.mark.slow
def test_a_resume_is_exact_with_dropout_and_goes_on_in_one_process():
    flags = {"model": {"dropout_p": 0.1}, "save_iters": 3, "global_batch_size": 4}
    unbroken = train_on_ranks(2, "run", **flags, cp_size=2)
    resumed = flags | {"resume": paths().checkpoints / "3", "save": False}
    assert train_on_ranks(2, "resumed", **resumed, cp_size=2) == unbroken[3:]
    assert train("one", **resumed) == pytest.approx(unbroken[3:], abs=0.1)
    assert losses("one", "tokens") == losses("run", "tokens")[3:]


def train_compiled(args):
    run = build_trainer(parse_trainer_args(args))
    assert run.speed.choices.compile
    run.train()


@pytest.mark.slow
def test_compiled_blocks_with_split_rows_and_layers_give_one_ranks_losses():
    tiny_model("qwen3", num_hidden_layers=2).save_pretrained("base")
    flags = BASE | {"train_iters": 3, "max_length": 63, "batch_size": 3}
    train("one", **flags)
    train_on_ranks(4, "run", worker=train_compiled, **flags, cp_size=2, tp_size=2, compile=1, use_checkpoint=1)
    for key in ("loss", "grad_norm"):
        assert losses("run", key) == pytest.approx(losses("one", key), rel=1e-4)


def refusal_of_a_model_that_shifts_its_tokens(args):
    """Such a layer keeps documents apart by their positions, and so passes every other trial."""
    from transformers.models.llama.modeling_llama import LlamaAttention

    forward = LlamaAttention.forward

    def shifting(layer, hidden_states, **named):
        output, weights = forward(layer, hidden_states, **named)
        return output + hidden_states.roll(1, 1) * (named["position_ids"] > 0).unsqueeze(2), weights

    with pytest.MonkeyPatch.context() as patch, pytest.raises(InputError) as refused:
        patch.setattr(LlamaAttention, "forward", shifting)
        build_trainer(parse_trainer_args(args))
    return refused.value.message


@pytest.mark.slow
def test_a_model_that_mixes_tokens_outside_attention_is_refused():
    for message in call_on_ranks(2, refusal_of_a_model_that_shifts_its_tokens, entry_args(cp_size=2, n_gpus=2)):
        assert "mix tokens in a way that cannot be split" in message
