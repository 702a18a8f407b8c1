import os
import shutil
from pathlib import Path

import pytest

from launcher.data.cache import build as tokenise
from launcher.data.tokenizers.base import ByteTokenizer, load_tokenizer
from launcher.errors import InputError
from tests.support.data import documents, prepared
from tests.support.files import fm9g_vocab, sentences, write, write_lines
from tests.support.processes import fmlaunch, started, wait_for


class Counting(ByteTokenizer):
    def __init__(self, fails_after=None):
        self.texts, self.fails_after = 0, fails_after

    def encode(self, texts):
        if self.fails_after and self.texts >= self.fails_after:
            raise KeyboardInterrupt
        self.texts += len(texts)
        return super().encode(texts)


def work_for(data, **settings):
    prepared(data, tokenizer := Counting(), **settings)
    return tokenizer.texts


def test_only_what_is_missing_is_tokenised():
    write("set/a.txt", "\n".join(sentences(10)))
    assert work_for("set") == 10
    assert work_for("set", max_length=32, seed=3, packing=False) == 0
    write("set/b.txt", "one more")
    assert work_for("set") == 1
    assert work_for("set", stage="pt") == 11


def test_a_change_is_noticed_even_with_the_same_size_and_time():
    before = write("a.txt", "abc").stat()
    assert documents("a.txt") == ["<s>[abc</s>]"]
    os.utime(write("a.txt", "abd"), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert documents("a.txt") == ["<s>[abd</s>]"]
    sizes = [
        len(prepared("a.txt", load_tokenizer(str(write("vocab.txt", fm9g_vocab(word))))).train.batch(0, 1).inputs)
        for word in ("ab", "abd")
    ]
    assert sizes == [3, 2]


def test_an_interrupted_preparation_goes_on_from_its_last_whole_shard(monkeypatch):
    monkeypatch.setattr(tokenise, "BATCH_CHARS", 1)
    monkeypatch.setattr(tokenise, "SHARD_RECORDS", 10)
    write("a.json", sentences(100))
    with pytest.raises(KeyboardInterrupt):
        prepared("a.json", Counting(fails_after=35))
    assert work_for("a.json") == 70
    assert documents("a.json") == documents(write("b.txt", "\n".join(sentences(100))))


@pytest.mark.parametrize("pattern", ["*.shard", "*.pieces", "*.json"])
def test_a_damaged_cache_is_rebuilt(pattern):
    expected = documents(write("a.txt", "\n".join(sentences(50))))
    os.truncate(next(Path("cache").rglob(pattern)), 20)
    assert documents("a.txt") == expected


def test_an_error_in_a_later_part_has_its_line_in_the_whole_file(monkeypatch):
    monkeypatch.setattr("launcher.data.sources.parts.SMALLEST_PART", 100)
    write_lines("a.jsonl", [{"text": text} if n != 76 else {} for n, text in enumerate(sentences(100))])
    with pytest.raises(InputError, match=r"a\.jsonl:77: "):
        prepared("a.jsonl")
    assert len(list(Path("cache").rglob("*.shard"))) > 10


def test_a_killed_preparation_and_two_at_once_leave_the_cache_of_a_calm_one():
    write("source/a.txt", "\n".join(f"{n} " + "word " * 40 for n in range(70_000)))
    flags = ["prepare", "--config=tiny", "--data=source", "--json"]

    def content():
        files = (path for path in Path("data").rglob("*") if path.is_file())
        return {path: path.read_bytes() for path in files}

    fmlaunch(*flags)
    calm = content()
    shutil.rmtree("data")
    with started(*flags):
        wait_for(lambda: any(Path("data").rglob("*.shard")))
    with started(*flags) as one, started(*flags) as other:
        assert (one.wait(), other.wait()) == (0, 0), Path("fmlaunch.log").read_text()
    assert {path: raw for path, raw in content().items() if ".lock" not in str(path)} == calm
    assert os.listdir("source") == ["a.txt"]
