import gzip
import io
import pickle
import random
import shutil
import sqlite3
import sys
from pathlib import Path

import numpy
import pytest
import safetensors.numpy

from launcher.errors import InputError
from tests.support.data import prepared
from tests.support.files import sentences, write
from tests.support.sources import texts_in

TEXT = "\n".join(sentences(200))


def token_ids(vocabulary, dtype, count):
    """A few ids are common and most are rare, as in a text."""
    odds = 1 / numpy.arange(3, vocabulary + 3)
    return numpy.random.default_rng(vocabulary).choice(vocabulary, count, p=odds / odds.sum()).astype(dtype)


@pytest.mark.parametrize(
    ("name", "data_encoding"),
    [("train.bin", ""), ("train.bin.gz", "utf-16-le"), ("tokens", ""), ("tokens", "cp1252"), ("ids.txt", "")],
)
def test_token_ids_are_never_taken_for_text(name, data_encoding):
    widths = [(65, "u1"), (65, "<u2"), (8000, "<u2"), (50257, "<u2"), (50257, ">u2"), (128256, "<u4"), (32000, "<i8")]
    for vocabulary, dtype in widths:
        for count in (300, 20_000):
            raw = token_ids(vocabulary, dtype, count).tobytes()
            write(name, gzip.compress(raw) if name.endswith(".gz") else raw)
            with pytest.raises(InputError, match="is not a text file"):
                texts_in([name], data_encoding=data_encoding)


def test_ids_under_an_ending_of_no_known_format_are_refused_before_the_launch(fm):
    numpy.array(list(TEXT.encode()), numpy.uint16).tofile("train.dat")
    outcome = fm("--config=tiny", "--data=train.dat")
    assert (outcome.status, "--token_dtype" in outcome.err, Path("data").exists()) == (2, True, False)


def saved_array():
    sink = io.BytesIO()
    numpy.save(sink, token_ids(32000, "<u2", 500))
    return sink.getvalue()


def archive(format):
    write("packed/a.txt", "plain words\n" * 9000)
    return Path(shutil.make_archive("archive", format, "packed")).read_bytes()


def database():
    connection = sqlite3.connect("a.db")
    connection.execute(f"create table a as select '{TEXT}' as text")
    connection.close()
    return Path("a.db").read_bytes()


BINARY = {
    "NumPy": saved_array,
    "safetensors": lambda: safetensors.numpy.save({"ids": token_ids(32000, "<i4", 500)}),
    "pickle": lambda: pickle.dumps(TEXT),
    "zip": lambda: archive("zip"),
    "tar": lambda: archive("tar"),
    "tar.gz": lambda: archive("gztar"),
    "SQLite": database,
    "PDF": lambda: b"%PDF-1.4\n1 0 obj\n<< /Type /Catalog >>\nendobj\n",
    "program": lambda: Path(sys.executable).read_bytes()[:9000],
    "noise": lambda: random.Random(0).randbytes(9000),
}


@pytest.mark.parametrize("kind", BINARY)
@pytest.mark.parametrize("data_encoding", ["", "utf-8"])
def test_other_formats_are_refused(kind, data_encoding):
    with pytest.raises(InputError, match="corpus is not a text file"):
        texts_in([write("corpus", BINARY[kind]())], data_encoding=data_encoding)


@pytest.mark.parametrize("name", ["wiki.train.tokens", "wiki.train.raw", "corpus.dat", "corpus"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_text_is_read_under_any_name(name, encoding):
    assert texts_in([write(name, TEXT.encode(encoding))]) == sorted(TEXT.splitlines())


def test_text_may_separate_its_fields_with_a_control_character():
    lines = [f"{n}\x01word\x01more" for n in range(9)]
    assert texts_in([write("000000_0", "\n".join(lines))]) == lines


def test_a_stray_nul_does_not_make_a_text_binary():
    assert texts_in([write("a.txt", "a\0b\n" + TEXT)]) == sorted(["a\0b", *TEXT.splitlines()])
    with pytest.raises(InputError, match="is not a text file"):
        texts_in([write("a.txt", TEXT.encode("utf-16-le"))], data_encoding="utf-8")


@pytest.mark.parametrize("name", ["a.txt", "a.parquet", "a.jsonl.gz"])
def test_a_git_lfs_pointer_is_refused(name, dry):
    write(f"set/{name}", f"version https://git-lfs.github.com/spec/v1\noid sha256:{'4d' * 32}\nsize 12345\n")
    with pytest.raises(InputError, match="git lfs pull"):
        texts_in([f"set/{name}"])
    assert any("LFS pointer" in warning for warning in dry("--config=tiny", "--data=set")["warnings"])


def test_utf16_that_was_appended_to_a_text_is_refused_at_its_line():
    with pytest.raises(InputError, match=r"a\.txt.*4.*it is UTF-16"):
        prepared(write("a.txt", b"a line of the first program\r\n" * 3 + "of the second\r\n".encode("utf-16-le")))
