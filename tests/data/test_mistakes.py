import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.support.chats import answer, user
from tests.support.files import write, write_lines
from tests.support.training import as_args, small_flags, trainer

LONG_CHATS = [{"messages": [user("q"), answer("a" * (100 + n))]} for n in range(60)]


def warnings_of(fm, *command, **flags):
    outcome = fm(*command, *as_args(small_flags(**flags)))
    assert outcome.status == 0, outcome.err
    return [line for line in outcome.err.splitlines() if line.startswith("warning")]


def test_sound_data_gets_no_warning(fm):
    assert warnings_of(fm, "prepare") == []


def test_most_records_cut_with_the_length_that_holds_them(fm):
    data = write_lines("chats.jsonl", LONG_CHATS)
    (warning,) = warnings_of(fm, "prepare", data=data)
    assert "60 of 60 records are cut" in warning
    assert "--max_length 179 " in warning
    notes = {
        length: fm("prepare", *as_args(small_flags(data=data, max_length=length)), "--json").json["sources"][0]["notes"]
        for length in (178, 179)
    }
    assert notes == {178: {"cut to one row": 1}, 179: {}}


def test_long_texts_are_split_and_lose_nothing(fm):
    assert warnings_of(fm, "prepare", data=write("a.txt", "long " * 100)) == []


def test_json_lines_that_are_named_as_text(fm):
    prepared = fm("prepare", *as_args(small_flags(data=write_lines("a.txt", [{"input": "q", "output": "a"}]))))
    assert "a.txt looks like JSON Lines" in prepared.out + prepared.err
    prepared = fm("prepare", *as_args(small_flags(data=write("b.txt", "{a set} of words"))))
    assert "JSON" not in prepared.out + prepared.err


def test_hardly_any_token_bears_loss(fm):
    data = write_lines("a.jsonl", [{"input": "q" * 199, "output": str(n)} for n in range(9)])
    (warning,) = warnings_of(fm, "prepare", data=data, max_length=256)
    assert "only 1.0% of the tokens bear loss" in warning


@pytest.mark.parametrize(("text", "expected"), [("a b a b", 0), ("a 学 a b", 1)])
def test_text_that_the_tokenizer_cannot_spell(fm, text, expected):
    words = Tokenizer(models.WordLevel({"<unk>": 0, "</s>": 1, "a": 2, "b": 3}, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, unk_token="<unk>", eos_token="</s>").save_pretrained("words")
    warnings = warnings_of(fm, "prepare", data=write("a.txt", text), tokenizer_path="words")
    assert sum("25.0% of the tokens are the tokenizer's unknown one" in one for one in warnings) == expected
    assert len(warnings) == expected


@pytest.mark.parametrize(
    ("command", "flags", "steps"),
    [
        ("--dry-run", {"train_iters": None, "warmup_iters": None}, 10),
        ("prepare", {"train_iters": 5, "warmup_iters": 5}, 5),
        ("prepare", {"epochs": 1, "train_iters": None, "batch_size": 1000, "warmup_iters": 3}, 1),
        ("--dry-run", {"warmup_iters": 0.5}, None),
        ("--dry-run", {"warmup_iters": 20, "stop_when_end": False}, None),
    ],
)
def test_a_run_that_is_all_warm_up(fm, command, flags, steps):
    said = [line for line in warnings_of(fm, command, **flags) if "warm-up" in line]
    assert [f"All {steps} steps are warm-up" in line for line in said] == [True] * bool(steps)


def test_the_trainer_says_so_before_its_first_step(capfd):
    trainer(data=write_lines("chats.jsonl", LONG_CHATS))
    assert "--max_length 179 " in capfd.readouterr().err
