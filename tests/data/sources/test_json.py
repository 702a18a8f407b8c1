import pytest

from launcher.errors import InputError
from tests.support.data import documents, prepared, summary
from tests.support.files import write, write_lines


def test_a_json_array_is_read_across_its_buffers():
    records = [{"text": f"{n} " + "x\\" * (n % 700), "n": 1.5} for n in range(1500)]
    assert summary(write("a.json", records)).hash == summary(write_lines("a.jsonl", records)).hash


def test_what_strict_json_forbids_is_read():
    write("a.json", '[{"text": "a\tb", "score": NaN},\n{"text": "c"},]')
    assert sorted(documents("a.json")) == ["<s>[a\\tb</s>]", "<s>[c</s>]"]


def test_an_error_before_a_quote_is_not_taken_for_a_string_that_the_buffer_cut(monkeypatch):
    monkeypatch.setattr("launcher.data.sources.json.MAX_RECORD_CHARS", 100)
    write("a.json", '[\n{"text": "a" "more": 1},\n' + '{"text": "b"},\n' * 100 + "]")
    with pytest.raises(InputError, match=r"a\.json:2: not JSON"):
        prepared("a.json")
