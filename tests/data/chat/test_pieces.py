"""Pieces against the tokenizer's own ids for the whole text."""

import functools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from launcher.data.chat.end_marks import EndMark
from launcher.data.chat.pieces import PieceEncoder
from tests.support.chats import ours

MARK = "<end>"
KINDS = ["plain", "lstrip", "rstrip", "single_word", "normalized", "metaspace", "within another"]


@functools.cache
def tokenizer_of(kind):
    words = [*"▁ ab<end>\n", "▁a", "ab"]
    core = Tokenizer(models.BPE({word: id for id, word in enumerate(words)}, [("▁", "a"), ("a", "b")]))
    if kind == "normalized":  # As Llama 2's, which knows the mark only after a space.
        core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    if kind == "metaspace":
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    options = {name: kind == name for name in ("lstrip", "rstrip", "single_word", "normalized")}
    core.add_special_tokens(["<eos>", AddedToken(MARK, **options), *[f"a{MARK}b"] * (kind == "within another")])
    return ours(PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>")), core.token_to_id(MARK)


@pytest.mark.parametrize("kind", KINDS)
@given(st.lists(st.lists(st.sampled_from([MARK, MARK, "a", "b", " ", "\n"]), max_size=9).map("".join), max_size=6))
def test_the_ids_are_those_of_the_whole_text(kind, texts):
    tokenizer, id = tokenizer_of(kind)
    encoder = PieceEncoder(tokenizer)
    for batch in (texts[:3], texts[2:]):
        assert encoder.encode([(text, EndMark(id, MARK)) for text in batch]) == list(tokenizer.encode(batch))


def test_what_examples_share_is_encoded_once_and_forgotten_when_they_have_passed(monkeypatch):
    tokenizer, id = tokenizer_of("plain")
    encoder, encode, seen = PieceEncoder(tokenizer), tokenizer.encode, []
    monkeypatch.setattr(tokenizer, "encode", lambda texts: seen.extend(texts) or encode(texts))
    for text in (f"a{MARK}", f"a{MARK}b{MARK}", f"a{MARK}b{MARK}ab", "b", f"a{MARK}"):
        encoder.encode([(text, EndMark(id, MARK))])
    assert seen == [f"a{MARK}", MARK, f"{MARK}b{MARK}", f"{MARK}ab", "b", f"a{MARK}", MARK]
