from pathlib import Path

import pytest

from launcher.data.tokenizers.locate import choose_tokenizer, tokenizer_size
from launcher.errors import InputError
from tests.support.data import sentencepiece_model
from tests.support.files import fm9g_vocab, write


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
