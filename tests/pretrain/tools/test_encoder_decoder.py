"""`generate`, `eval` and `chat` on an encoder-decoder, against plain transformers."""

import pytest
import torch
from transformers import AutoTokenizer, MBart50Tokenizer, MBartTokenizer

from tests.support.pairs import FLAGS, PAIRS, plain_encoder_decoder, plain_pair_loss, save_encoder_decoder, write_pairs
from tests.support.training import paths
from tests.support.trying import model_folder, recorded_run

COLUMNS = ["--eval_data=pairs.jsonl", "--src_txt=from", "--tgt_txt=to"]


def plain_answer(folder, source, max_new_tokens):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = plain_encoder_decoder(folder).generate(
        torch.tensor([tokenizer.encode(source)]), max_new_tokens=max_new_tokens
    )
    return tokenizer.decode(ids[0, 1:], skip_special_tokens=True)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["t5", "bart"])
def test_long_targets_that_are_learnt_by_heart_score_full_marks_beside_the_base(fm, model_type):
    """They are longer than the 20 tokens at which transformers stops by default."""
    save_encoder_decoder(model_type)
    pairs = [
        ("a", "one two three four five six seven"),
        ("a much longer source", "black jump fox quartz vow dig sphynx"),
    ]
    write_pairs(pairs)
    recorded_run(**FLAGS, eval_data="pairs.jsonl", batch_size=2, train_iters=150, lr=1e-2, weight_decay=0)
    tuned, base = fm("eval", "run", "./base", "--json").json["models"]
    assert (tuned["samples"], tuned["rouge_l"], round(tuned["bleu"])) == (2, 100, 100)
    assert base["rouge_l"] < 10
    assert base["loss"] == pytest.approx(plain_pair_loss(plain_encoder_decoder("base"), pairs).item(), abs=1e-4)
    for source, target in pairs:
        text = fm("generate", "run", f"--prompt={source}", "--max_new_tokens=60").out.removesuffix("\n")
        assert text == target == plain_answer(paths().final, source, 60)


def test_a_folder_is_scored_with_no_run(fm):
    save_encoder_decoder()
    scored = fm("eval", "./base", *COLUMNS, "--max_length=128", "--samples=0", "--json").json
    assert scored["loss"] == pytest.approx(plain_pair_loss(plain_encoder_decoder("base"), PAIRS).item(), abs=1e-4)


def test_it_has_no_turns_and_shares_no_table_with_a_causal_model(fm):
    save_encoder_decoder()
    for args, message in [
        (["generate", "./base", "--prompt=a", "--chat"], "has no turns"),
        (["eval", "./base", model_folder("./causal"), *COLUMNS], "only one is an encoder-decoder"),
    ]:
        refused = fm(*args)
        assert (refused.status, message in refused.err) == (2, True), refused.err


@pytest.mark.parametrize(
    ("tokenizer_class", "start"), [(MBartTokenizer, ["ro_RO"]), (MBart50Tokenizer, ["</s>", "ro_RO"])]
)
def test_generation_starts_in_the_targets_language_as_training_does(fm, tokenizer_class, start):
    save_encoder_decoder("mbart", decoder_start_token_id=None, pad_token_id=1, bos_token_id=0)
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", *"abcdefghijklmnopqrstuvwxyz"]
    tokenizer = tokenizer_class(vocab=[(piece, -1.0) for piece in pieces], src_lang="en_XX", tgt_lang="ro_RO")
    tokenizer.save_pretrained("base")
    write_pairs([("one", "unu"), ("two", "doi")])
    recorded_run(**FLAGS, batch_size=2, train_iters=1)
    source = tokenizer("one", return_tensors="pt")["input_ids"]
    ids = plain_encoder_decoder(paths().final).generate(source, max_new_tokens=8)[0].tolist()
    assert tokenizer.convert_ids_to_tokens(ids[: len(start)]) == start
    for model in ("run", "./base"):  # The one step had a learning rate of 0.
        answer = fm("generate", model, "--prompt=one", "--max_new_tokens=8", "--temperature=0", "--json").json["text"]
        assert answer == tokenizer.decode([id for id in ids[1:] if id not in tokenizer(text_target="")["input_ids"]])
