"""Encoder-decoders against transformers' own loss, and one rank against several."""

import itertools
import json

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, PeftModel, get_peft_model

from launcher.errors import InputError
from launcher.pretrain.model.encoder_decoder import PACKABLE
from launcher.pretrain.model.pairs import pairs_of, share_rows
from launcher.pretrain.model.traits import Isolation
from tests.pretrain.helpers import export, first_batch, stop_after
from tests.pretrain.model.comparison import assert_same_tensors, gradients, tensors_in
from tests.pretrain.ranks import on_ranks, train_on_ranks
from tests.support.files import write, write_lines
from tests.support.pairs import FLAGS, PAIRS, plain_encoder_decoder, plain_pair_loss, save_encoder_decoder, write_pairs
from tests.support.training import as_args, evaluations, losses, paths, small_flags, train, trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ONE_STEP = FLAGS | {"train_iters": 1, "batch_size": len(PAIRS), "max_length": 128, "use_checkpoint": 1, "clip_grad": 0}
"""On all pairs, at a learning rate of 0."""
SAMPLE = ("t5", "bart")
UNPACKABLE = ("longt5", "blenderbot", "blenderbot-small", "led", "pegasus_x")


def assert_same_step(run, plain):
    for key, parameter in run.model.hf_model.named_parameters():
        plain.get_parameter(key).requires_grad_(parameter.requires_grad or "embed_positions" not in key)
    loss = plain_pair_loss(plain.train(), PAIRS)
    loss.backward()
    assert losses()[0] == pytest.approx(loss.item(), abs=1e-4)
    torch.testing.assert_close(gradients(run.model.hf_model), gradients(plain), atol=2e-5, rtol=2e-3)


@pytest.mark.parametrize(
    "model_type",
    [pytest.param(one, marks=[] if one in SAMPLE else pytest.mark.models) for one in PACKABLE + UNPACKABLE],
)
def test_loss_gradient_and_export_are_those_of_transformers(model_type):
    save_encoder_decoder(model_type, **{"attention_window": 8} if model_type == "led" else {})
    run = trainer(**ONE_STEP, matmul_library="onednn")
    run.train()
    assert_same_step(run, plain_encoder_decoder("base"))
    assert_same_tensors(paths().final, "base")
    rows = len(run.objective.collator.collate(first_batch(run)).input_ids)
    assert (run.objective.traits.isolation is Isolation.MASKS, rows < len(PAIRS)) == (model_type in PACKABLE,) * 2


def test_without_packing_each_pair_has_a_row():
    save_encoder_decoder()
    run = trainer(**ONE_STEP, packing=False)
    run.train()
    assert len(run.objective.collator.collate(first_batch(run)).input_ids) == len(PAIRS)
    assert_same_step(run, plain_encoder_decoder("base"))


@pytest.mark.parametrize(
    ("model_type", "stores"),
    [*itertools.product(["t5", "mt5", "bart"], ["one", "two"]), ("t5", "two, by the encoder's name")],
)
def test_the_embedding_and_the_head_are_the_files_own(model_type, stores):
    """As published files have them: transformers 5 would write neither an untied T5 nor its flag."""
    save_encoder_decoder(model_type)
    tensors, prefix = tensors_in("base"), "model." * (model_type == "bart")
    tensors.pop("lm_head.weight", None)
    embedding = head = tensors[f"{prefix}shared.weight"]
    if stores != "one":
        head = tensors["lm_head.weight"] = torch.randn_like(embedding)
    # An untied BART ties nothing, and so needs all three.
    if "encoder" in stores or (stores, model_type) == ("two", "bart"):
        tensors |= {f"{prefix}{stack}.embed_tokens.weight": embedding.clone() for stack in ("encoder", "decoder")}
    if "encoder" in stores:
        del tensors[f"{prefix}shared.weight"]
    safetensors.torch.save_file(tensors, "base/model.safetensors", metadata={"format": "pt"})
    with open("base/config.json") as file:
        config = {key: value for key, value in json.load(file).items() if key != "scale_decoder_outputs"}
    write("base/config.json", config | {"tie_word_embeddings": stores == "one"})

    run = trainer(**ONE_STEP)
    run.train()
    exported = plain_encoder_decoder(paths().final)
    for model in (run.model.hf_model, exported):
        assert torch.equal(model.get_encoder().embed_tokens.weight, embedding)
        assert torch.equal(model.get_decoder().embed_tokens.weight, embedding)
        assert torch.equal(model.lm_head.weight, head)
        assert (model.lm_head.weight is model.get_encoder().embed_tokens.weight) == (stores == "one")
    assert losses()[0] == pytest.approx(plain_pair_loss(exported, PAIRS).item(), abs=1e-4)
    if model_type == "t5":  # The first T5 scales what its head gets, and the untied ones do not.
        assert exported.config.scale_decoder_outputs == (stores == "one")
    assert_same_tensors(paths().final, export())


@pytest.mark.slow
@on_ranks
@pytest.mark.parametrize(("model_type", "flags"), [("t5", {}), ("bart", {"lora_r": 2})])
def test_sharded_ranks_train_as_one_does(model_type, flags):
    """The last step has one pair, and so a rank with none."""
    save_encoder_decoder(model_type)
    write_pairs([*PAIRS, ("last", "one")])
    flags = FLAGS | flags | {"global_batch_size": 6, "epochs": 1, "train_iters": None}
    flags |= {"clip_grad": 0.1, "eval_data": "pairs.jsonl"}
    train("one", **flags, batch_size=6)
    train_on_ranks(2, "run", **flags, batch_size=3, use_checkpoint=1)
    for key in ("loss", "grad_norm"):
        assert losses("run", key) == pytest.approx(losses("one", key), rel=1e-4)
    assert evaluations("run") == pytest.approx(evaluations("one"), abs=1e-4)
    assert_same_tensors(paths().final, export())


def test_each_block_of_both_stacks_is_recomputed():
    save_encoder_decoder()
    run = trainer(**ONE_STEP, matmul_library="torch", save=False)
    model, calls = run.model.hf_model, []
    blocks = [*model.encoder.block, *model.decoder.block]
    for block in blocks:
        block.layer[0].register_forward_pre_hook(lambda *_, block=block: calls.append(block))
    run.objective(run.objective.collator.collate(first_batch(run)))[0].backward()
    assert [calls.count(block) for block in blocks] == [2] * 4


@pytest.mark.slow
def test_a_resume_is_exact_with_dropout_and_refuses_another_target_length(fm, monkeypatch):
    save_encoder_decoder(dropout_rate=0.2)
    flags = FLAGS | {"max_target_length": 16}
    unbroken = train("unbroken", **flags)
    stop_after(3, monkeypatch, **flags)
    refused = fm(*as_args(small_flags(**flags | {"max_target_length": 8})))
    assert (refused.status, "max_target_length 16 -> 8" in refused.err) == (2, True), refused.err
    assert train(**flags) == unbroken
    assert_same_tensors(paths().final, paths("unbroken").final)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", SAMPLE)
def test_a_lora_takes_the_steps_of_peft_which_opens_it(model_type):
    save_encoder_decoder(model_type)
    flags = {"train_iters": 3, "lr_scheduler": "constant", "warmup_iters": 0, "lora_r": 3, "lora_alpha": 7}
    run = trainer(**ONE_STEP | flags)
    peer = get_peft_model(plain_encoder_decoder("base"), LoraConfig(r=3, lora_alpha=7, target_modules="all-linear"))
    drawn = {name: one for name, one in run.model.hf_model.state_dict().items() if ".lora_" in name}
    assert drawn.keys() == {name for name in peer.base_model.model.state_dict() if ".lora_" in name}
    peer.base_model.model.load_state_dict(drawn, strict=False)
    optimizer = torch.optim.AdamW(peer.parameters(), lr=1e-2, betas=(0.9, 0.95), weight_decay=0.1)
    expected = []
    for _ in range(3):
        expected.append(plain_pair_loss(peer, PAIRS))
        expected[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    run.train()
    assert losses() == pytest.approx([loss.item() for loss in expected], abs=2e-4)
    opened = PeftModel.from_pretrained(plain_encoder_decoder("base"), export(format="peft"))
    for model in (opened, plain_encoder_decoder(paths().final)):
        assert plain_pair_loss(model, PAIRS).item() == pytest.approx(plain_pair_loss(peer, PAIRS).item(), abs=1e-3)


def test_each_side_is_cut_at_its_own_length_and_that_is_said(capfd):
    save_encoder_decoder()
    write_pairs([("s" * 50, "t" * 30), ("s" * 50, "t"), ("s", "t" * 30), ("s" * 40, "t" * 20), ("s", "t")])
    run = trainer(**FLAGS, max_length=20, max_target_length=10, batch_size=5)
    lengths = sorted((len(pair.source), len(pair.target)) for pair in pairs_of(first_batch(run)))
    assert lengths == [(2, 3), (2, 10), (20, 3), (20, 10), (20, 10)]
    said = capfd.readouterr().err
    assert "3 of 5 pairs are trained with the source cut to max_length" in said
    assert "3 of 5 pairs are trained with the target cut to max_target_length" in said


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"tp_size": 2, "n_gpus": 2}, "cannot split an encoder-decoder"),
        ({"compile": 1}, "batches of one shape"),
        ({"stage": "pt"}, "which an encoder only reads"),
        ({"max_target_length": 200}, "more than the model's 128 positions"),
    ],
)
def test_what_cannot_work_is_refused_before_the_launch(fm, flags, message):
    save_encoder_decoder("bart")
    args = [f"--{key}={value}" for key, value in (FLAGS | {"max_length": 64} | flags).items() if value]
    refused = fm(*args, "--device=cpu")
    assert (refused.status, message in refused.err) == (2, True), refused.err
    assert not paths().checkpoints.parent.exists()


def test_plain_text_is_no_pair():
    save_encoder_decoder()
    with pytest.raises(InputError, match="needs a source and a target"):
        trainer(pretrained_model="base", data=write_lines("text.jsonl", [{"text": "one side"}]))


@given(st.lists(st.tuples(st.integers(1, 40), st.integers(1, 20)), min_size=1, max_size=24), st.integers(8, 1024))
def test_shared_rows_hold_each_pair_once_within_both_lengths(lengths, width):
    lengths = np.array(lengths)
    rows = share_rows(lengths, (40, 20), width)
    assert sorted(index for row in rows for index in row) == list(range(len(lengths)))
    assert all((lengths[row].sum(0) <= (40, 20)).all() for row in rows)


@pytest.mark.parametrize("model_type", SAMPLE)
def test_plan_counts_both_stacks_and_heeds_the_targets_length(fm, model_type):
    save_encoder_decoder(model_type)
    flags = [
        "plan",
        "--pretrained_model=base",
        "--max_length=128",
        "--batch_size=512",
        "--gpu=H100",
        "--n_gpus=1",
        "--json",
    ]
    long, short = (fm(*flags, "--use_checkpoint=0", f"--max_target_length={length}").json for length in (128, 8))
    assert long["parameters"] == plain_encoder_decoder("base").num_parameters()
    assert (long["fits"], short["memory_gib"]["total"] < long["memory_gib"]["total"]) == (True, True)
