import io
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from launcher.data.tokenizers.base import load_tokenizer, vocab_tokenizer
from launcher.data.tokenizers.locate import choose_tokenizer, read_vocab, tokenizer_size
from launcher.errors import InputError
from tests.support.data import documents, one_epoch, prepared
from tests.support.files import fm9g_vocab, sentences, write, write_lines

TEXTS = [*sentences(30, seed=9), " two  spaces ", "line\nbreak\t😀", "unseen: ЖЖ"]
MESSAGES = [
    {"role": role, "content": text}
    for role, text in zip(["user", "assistant"] * 2, ["q?", "a.", "r?", "b."], strict=True)
]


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


def sentencepiece_model(**options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences(300)),
        model_writer=model,
        vocab_size=310,
        hard_vocab_limit=False,
        byte_fallback=True,
        minloglevel=2,
        **options,
    )
    return write("tokenizer.model", model.getvalue())


def tokenizer_json():
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(sentences(300), vocab_size=300, special_tokens=["<|endoftext|>"], show_progress=False)
    backend.enable_truncation(3)
    backend.save("tokenizer.json")
    return "tokenizer.json"


def folder(template=None):
    Path("folder").mkdir()
    load_tokenizer("bytes").save(Path("folder"))
    if template:
        write("folder/chat_template.jinja", template)
    return "folder"


AS_FM9G = {"add_dummy_prefix": False, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
KINDS = {
    "bytes": lambda: "bytes",
    "vocab.txt": lambda: write("vocab.txt", fm9g_vocab("ra", "rank", " the", "数据", "s", "  ")),
    "bpe": lambda: sentencepiece_model(model_type="bpe", user_defined_symbols=["\n"], **AS_FM9G),
    "bpe with a prefix": lambda: sentencepiece_model(model_type="bpe"),
    "unigram": lambda: sentencepiece_model(model_type="unigram"),
    "tokenizer.json": tokenizer_json,
    "folder": folder,
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_saved_so_that_autotokenizer_gives_the_same_ids(kind):
    name = str(KINDS[kind]())
    tokenizer = load_tokenizer(name)
    Path("saved").mkdir()
    tokenizer.save(Path("saved"))
    opened = AutoTokenizer.from_pretrained("saved")
    ours = [list(ids) for ids in tokenizer.encode(TEXTS)]
    assert opened(TEXTS).input_ids == [[tokenizer.bos] * (tokenizer.bos is not None) + ids for ids in ours]
    assert opened.decode(ours[0]) == tokenizer.decode(ours[0]) == TEXTS[0]
    assert (opened.eos_token_id, len(opened)) == (tokenizer.eos, tokenizer.size)
    assert tokenizer_size(name) == tokenizer.size
    assert prepared(write_lines("a.jsonl", TEXTS), tokenizer).train.streams[0].rows.summary["records"] == len(TEXTS)


def test_of_two_tokenizers_the_one_with_the_models_size_is_taken():
    default = "./tokenizer/tokenizer.model"
    with pytest.raises(InputError, match="--tokenizer_path"):
        choose_tokenizer(default, 260)
    write("tokenizer/vocab.txt", fm9g_vocab("ab"))
    assert choose_tokenizer(default, 1000) == "./tokenizer/vocab.txt"
    with pytest.raises(InputError, match=r"typo\.model does not exist"):
        choose_tokenizer("typo.model", 1000)
    size = tokenizer_size(str(sentencepiece_model().rename(default)))
    assert (choose_tokenizer(default, 260), choose_tokenizer(default, size)) == ("./tokenizer/vocab.txt", default)
    with pytest.raises(InputError, match="but the model has 1000"):
        choose_tokenizer(default, 1000)


def test_a_tokenizer_larger_than_the_model_is_refused_before_the_launch(fm):
    outcome = fm("--config=tiny", "--tokenizer_path", write("vocab.txt", fm9g_vocab("ab")))
    assert outcome.status == 2
    assert "has 260 ids, but the model's vocab_size is 259" in outcome.err
    assert not Path("data").exists()


@pytest.mark.parametrize("name", ["vocab.txt", "tokenizer.model", "tokenizer.json"])
def test_a_file_that_is_no_tokenizer(name):
    with pytest.raises(InputError, match=name):
        choose_tokenizer(str(write(name, "[PAD]\n")), 1000)


def test_a_template_that_rewrites_earlier_turns():
    turn = "{{ m.role[0] }}:{{ '(think)' if m.role == 'assistant' and loop.last }}{{ m.content }}</s>|"
    tokenizer = load_tokenizer(
        folder("{% for m in messages %}" + turn + "{% endfor %}{{ 'a:' if add_generation_prompt }}")
    )
    assert documents(write_lines("a.jsonl", [{"messages": MESSAGES}]), tokenizer) == [
        "u:q?</s>|a:[a.</s>|]u:r?</s>|a:[(think)b.</s>|]"
    ]


@pytest.mark.hub
def test_a_real_chat_template_gives_its_own_ids_with_loss_on_the_answers(hub_model):
    tokenizer = load_tokenizer(hub_model("HuggingFaceTB/SmolLM2-135M-Instruct", ["config.json", "tokenizer*.json"]))
    rows = one_epoch(prepared(write_lines("a.jsonl", [{"messages": MESSAGES}]), tokenizer).train)
    assert rows.inputs.tolist() == tokenizer.wrapped.apply_chat_template(MESSAGES, return_dict=False)[:-1]
    assert tokenizer.decode(rows.targets[rows.targets >= 0].tolist()) == "a.<|im_end|>b.<|im_end|>"
