import os
import pickle
import re
from pathlib import Path

import pytest

from launcher.data.cache import build
from launcher.data.tokenizers.base import ByteTokenizer, load_tokenizer
from launcher.errors import InputError
from tests.support.data import documents, prepared, texts
from tests.support.faults import flip_bit
from tests.support.files import fm9g_vocab, sentences, write, write_lines


class Counting(ByteTokenizer):
    def __init__(self, fails_after=None):
        super().__init__()
        self.texts = 0
        self.fails_after = fails_after

    def encode(self, texts):
        if self.fails_after and self.texts >= self.fails_after:
            raise KeyboardInterrupt
        self.texts += sum(text[:1].isdigit() for text in texts)  # The tokenizer is also tried on other texts.
        return super().encode(texts)


def work_for(data, **settings):
    tokenizer = Counting()
    prepared(data, tokenizer, **settings)
    return tokenizer.texts


def test_only_what_is_missing_is_tokenised():
    write("set/a.txt", "\n".join(sentences(10)))
    assert work_for("set") == 10
    assert work_for("set", max_length=32, seed=3, packing=False) == 0
    write("set/b.txt", "1 more")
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
    monkeypatch.setattr(build, "BATCH_CHARS", 1)
    monkeypatch.setattr(build, "SHARD_RECORDS", 10)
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


@pytest.mark.parametrize(("pattern", "kind"), [("*.shard", "token shard"), ("*.json", "row index")])
def test_what_a_later_fmlaunch_wrote_is_refused_and_not_overwritten(pattern, kind):
    prepared(write("a.txt", "text"))
    (path,) = Path("cache").rglob(pattern)
    later = path.read_bytes().replace(b'"format": 2', b'"format": 9')
    later = re.sub(rb'(?<="checksum": ")\w{8}', b"00000000", later)  # With the old one, it would be a flipped bit.
    path.write_bytes(later)
    with pytest.raises(InputError, match=f"has format 9; this fmlaunch reads 2 of a {kind}"):
        # Other rows, for which the shard has to be opened; then the same rows.
        prepared("a.txt", seed=1)
        prepared("a.txt")
    assert path.read_bytes() == later


def test_rows_can_be_sent_to_another_process():
    mixture = prepared(write("a.txt", "\n".join(sentences(50)))).train
    expected = texts(mixture)
    assert texts(pickle.loads(pickle.dumps(mixture))) == expected


def test_a_repair_that_was_cut_short_is_completed_by_the_next_start():
    for name in "abc":
        write(f"set/{name}.txt", "\n".join(f"{name} {sentence}" for sentence in sentences(400)))
    whole = texts(prepared("set").train)
    first, *others = sorted(Path().rglob("*.shard"))
    first.unlink()
    for shard in others:
        flip_bit(shard, at=100)
    assert texts(prepared("set").train) == whole
