from pathlib import Path

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from launcher.data.tokenizers.base import load_tokenizer, vocab_tokenizer
from launcher.data.tokenizers.locate import read_vocab, tokenizer_size
from tests.support.data import prepared, sentencepiece_model, tokenizer_folder
from tests.support.files import fm9g_vocab, sentences, write, write_lines

TEXTS = [*sentences(30, seed=9), " two  spaces ", "line\nbreak\t😀", "unseen: ЖЖ"]


def longest_match(text, tokens):
    ids = []
    while text:
        word = max((word for word in tokens[259:] if text.startswith(word)), key=len, default=None)
        ids += [tokens.index(word)] if word else [3 + byte for byte in text[0].encode()]
        text = text[len(word or "x") :]
    return ids


@given(
    st.lists(st.text("ab </s>数\n", min_size=1, max_size=4).filter(lambda w: w not in ("<s>", "</s>")), unique=True),
    st.text("ab </s>数\n😀"),
)
def test_vocab_txt_is_a_greedy_longest_match_in_which_special_tokens_are_text(words, text):
    tokens = read_vocab(write("vocab.txt", fm9g_vocab(*words).replace("\n", "\r\n\n", 3)))
    tokenizer, text = vocab_tokenizer(tokens, "vocab.txt"), text + "</s><0x41>"
    assert tokenizer.encode([text])[0] == longest_match(text, tokens)
    assert tokenizer.decode(tokenizer.encode([text])[0]) == text


def tokenizer_json():
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(sentences(300), vocab_size=300, special_tokens=["<|endoftext|>"], show_progress=False)
    backend.enable_truncation(3)
    backend.save("tokenizer.json")
    return "tokenizer.json"


AS_FM9G = {"add_dummy_prefix": False, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
KINDS = {
    "bytes": lambda: "bytes",
    "vocab.txt": lambda: write("vocab.txt", fm9g_vocab("ra", "rank", " the", "数据", "s", "  ")),
    "bpe": lambda: sentencepiece_model(model_type="bpe", user_defined_symbols=["\n"], **AS_FM9G),
    "bpe with a prefix": lambda: sentencepiece_model(model_type="bpe"),
    "unigram": lambda: sentencepiece_model(model_type="unigram"),
    "tokenizer.json": tokenizer_json,
    "folder": tokenizer_folder,
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_saved_so_that_autotokenizer_gives_the_same_ids(kind):
    name = str(KINDS[kind]())
    tokenizer = load_tokenizer(name)
    Path("saved").mkdir()
    tokenizer.save(Path("saved"))
    opened = AutoTokenizer.from_pretrained("saved")
    ours = [list(ids) for ids in tokenizer.encode(TEXTS)]
    opening = [] if kind == "tokenizer.json" else [tokenizer.bos]
    assert opened(TEXTS).input_ids == [opening + ids for ids in ours]
    assert opened.decode(ours[0]) == tokenizer.decode(ours[0]) == TEXTS[0]
    assert (opened.eos_token_id, len(opened)) == (tokenizer.eos, tokenizer.size)
    assert tokenizer_size(name) == tokenizer.size
    assert prepared(write_lines("a.jsonl", TEXTS), tokenizer).train.streams[0].rows.summary.records == len(TEXTS)
