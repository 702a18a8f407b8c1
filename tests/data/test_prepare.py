import os

import pytest

from launcher.errors import InputError
from tests.support.data import RECORDS, documents, prepared, texts
from tests.support.files import write, write_lines


def test_evaluation_is_eval_data_else_validation_else_test_else_a_share():
    for name in ("train", "test", "validation", "other"):
        write(f"{'set' if name != 'other' else '.'}/{name}.txt", name)
    assert texts(prepared("set", eval_data="other.txt").evaluation) == ["<s>[other</s>]"]
    assert texts(prepared("set", eval_share=0.5).evaluation) == ["<s>[validation</s>]"]
    os.remove("set/validation.txt")
    assert texts(prepared("set").evaluation) == ["<s>[test</s>]"]
    assert documents("set") == ["<s>[train</s>]"]
    assert prepared(write_lines("a.jsonl", RECORDS)).evaluation is None
    data = prepared("a.jsonl", eval_share=0.25)
    assert sorted(texts(data.train) + texts(data.evaluation)) == sorted(documents("a.jsonl"))
    assert 3 < len(texts(data.evaluation)) < 20
    assert texts(prepared("a.jsonl", eval_share=0.25, seed=1).evaluation) == texts(data.evaluation)


def test_a_source_too_small_to_share_is_named_and_the_others_are_evaluated():
    data = prepared(f"{write_lines('a.jsonl', RECORDS)},{write('b.txt', 'alone')}", eval_share=0.1)
    assert data.notes == ["b.txt: eval_share holds out none of its records."]
    assert data.evaluation.tasks == ["a.jsonl"]
    with pytest.raises(InputError, match="holds out no record"):
        prepared("b.txt", eval_share=0.1)


def test_a_file_in_two_sources_or_also_in_the_evaluation_data_is_named():
    write("set/a.txt", "one"), write("set/b.txt", "two"), write("c.txt", "three")
    assert prepared("set,c.txt", eval_data=str(write("d.txt", "four"))).notes == []
    assert prepared("set,./set/a.txt", eval_data="set/b.txt").notes == [
        "./set/a.txt: Read twice, as part of set: ./set/a.txt.",
        "b: Evaluated on, but also trained on, as part of set: set/b.txt.",
    ]
