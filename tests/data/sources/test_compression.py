import bz2
import gzip
import lzma
import shutil
import subprocess
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from launcher.errors import InputError
from tests.support.data import (
    RECORDS,
    as_csv,
    as_json_lines,
    documents,
    prepared,
)
from tests.support.files import sentences, write, write_lines

COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda raw: pyarrow.compress(raw, "zstd", asbytes=True),
}
each_compression = pytest.mark.parametrize("ending", COMPRESSORS)


@each_compression
def test_compressed_files_are_found_in_a_folder_and_give_the_same_rows(ending):
    compress = COMPRESSORS[ending]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS[30:]), "c.parquet", row_group_size=3)
    # Two streams in one file, as cat makes them.
    write(
        f"set/a.jsonl.{ending}",
        b"".join(compress(as_json_lines(half).encode()) for half in (RECORDS[:9], RECORDS[9:20])),
    )
    write(f"set/B.CSV.{ending.upper()}", compress(as_csv(RECORDS[20:30]).encode("utf-16")))
    write(f"set/c.parquet.{ending}", compress(Path("c.parquet").read_bytes()))
    assert documents("set") == documents(write_lines("plain.jsonl", RECORDS))


@each_compression
def test_the_content_decides_and_not_the_name(ending):
    assert documents(write("a.txt", COMPRESSORS[ending](b"packed"))) == ["<s>[packed</s>]"]
    assert documents(write(f"b.txt.{ending}", "BZh9 is plain")) == ["<s>[BZh9 is plain</s>]"]


@each_compression
@pytest.mark.parametrize("sample_bytes", [100, 2**20], ids=["after the sample", "within the sample"])
def test_a_file_that_is_cut_short_is_refused(ending, sample_bytes, monkeypatch):
    monkeypatch.setattr("launcher.data.sources.readers.SAMPLE_BYTES", sample_bytes)
    write(f"a.txt.{ending}", COMPRESSORS[ending]("\n".join(sentences(500)).encode())[:-5])
    with pytest.raises(InputError, match=rf"(?s)Cannot read a\.txt\.{ending}: .*cut short"):
        prepared(f"a.txt.{ending}", max_bad_records=9)


def test_zstd_may_begin_with_a_frame_that_holds_no_data():
    skippable = b"\x50\x2a\x4d\x18\4\0\0\0size"
    assert documents(write("a.txt.zst", skippable + COMPRESSORS["zst"](b"packed"))) == ["<s>[packed</s>]"]


def test_xz_may_have_padding_between_its_streams_but_no_damage():
    first, second = (COMPRESSORS["xz"](text) for text in (b"one\n", b"two\n"))
    padded = write("a.txt.xz", first + bytes(2**17) + second + bytes(4))
    assert sorted(documents(padded)) == ["<s>[one</s>]", "<s>[two</s>]"]
    with pytest.raises(InputError, match="Cannot read b"):
        prepared(write("b.txt.xz", first + b"?" + second[1:]))


def test_gzip_may_end_in_padding():
    assert documents(write("a.txt.gz", gzip.compress(b"packed") + bytes(512))) == ["<s>[packed</s>]"]


@pytest.mark.skipif(not shutil.which("zstd"), reason="there is no zstd program")
def test_zstd_with_a_window_beyond_the_librarys_has_a_way_out():
    write("a.txt.zst", subprocess.check_output(["zstd", "--long=31"], input=b"packed"))
    with pytest.raises(InputError, match="Pack it anew") as refusal:
        prepared("a.txt.zst")
    subprocess.run(refusal.value.hint.partition(": ")[2].replace("FILE", "a.txt.zst"), shell=True, check=True)
    assert documents("NEW.zst") == ["<s>[packed</s>]"]
