import csv
import gzip
import io
import json

import pyarrow
import pyarrow.parquet
import pytest

from launcher.data.sources.parts import FileFormat
from launcher.data.sources.readers import FORMATS
from launcher.errors import InputError
from tests.support.data import RECORDS, as_csv, as_json_lines, documents, prepared, summary
from tests.support.files import write


def parquet():
    sink = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), sink, row_group_size=7)
    return sink.getvalue()


def arrow(new_writer):
    sink = io.BytesIO()
    content = pyarrow.Table.from_pylist(RECORDS)
    with new_writer(sink, content.schema) as writer:
        writer.write_table(content, max_chunksize=7)
    return sink.getvalue()


SAME_RECORDS = {
    "a.jsonl.gz": gzip.compress(as_json_lines().encode()),
    "gaps.jsonl": "\n \n" + as_json_lines().replace("}\n", "}\r\n\r\n").rstrip(),
    "old-mac.jsonl": as_json_lines().replace("\n", "\r"),
    "wide.jsonl": as_json_lines().encode("utf-16"),
    "western.jsonl": as_json_lines().encode("cp1252"),
    "marked.jsonl": as_json_lines().encode("utf-8-sig"),
    "lines.json": as_json_lines(),
    "array.json": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"data": RECORDS}),
    "no-ending": as_json_lines(RECORDS[::-1]),
    "a.csv": as_csv(),
    "a.tsv.gz": gzip.compress(as_csv(delimiter="\t").encode("utf-16")),
    "excel.csv": ("sep=;\nMy data, 2026;\n;\n" + as_csv(delimiter=";") + ";\n").replace("\n", "\r\n").encode("cp1252"),
    "headings.csv": as_csv(delimiter="|", quoting=csv.QUOTE_ALL).replace('"input"', '" Input"'),
    "a.parquet": parquet(),
    "file.arrow": arrow(pyarrow.ipc.new_file),
    "stream.arrow": arrow(pyarrow.ipc.new_stream),
    "joined.json": "".join(json.dumps(record, indent=1) for record in RECORDS),
    "array.jsonl": json.dumps(RECORDS),
    "parquet.bin": parquet(),
    "a.parquet.gz": gzip.compress(parquet()),
}


@pytest.mark.parametrize("name", SAME_RECORDS)
def test_the_same_records_give_the_same_rows_in_any_container(name):
    expected = documents(write("plain.jsonl", as_json_lines()))
    assert '<s>für 7, à é;[Größe "7"\\n|\\tand so on</s>]' in expected
    assert documents(write(name, SAME_RECORDS[name])) == expected


def test_every_format_has_a_reader():
    assert set(FORMATS) == set(FileFormat)


def test_units_of_text():
    write("a.txt", "one\ntwo\n\nthree\n")
    assert sorted(documents("a.txt")) == ["<s>[one</s>]", "<s>[three</s>]", "<s>[two</s>]"]
    assert sorted(documents("a.txt", text_unit="paragraph")) == ["<s>[one\\ntwo</s>]", "<s>[three</s>]"]
    assert documents("a.txt", text_unit="file") == ["<s>[one\\ntwo\\n\\nthree\\n</s>]"]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b"\n', r"a\.jsonl:3: not JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": "\\ud800"}\n', r"a\.jsonl:2"),
        ("a.jsonl", '{"text": "a"}\n{"text": ["b"]}\n', r"a\.jsonl:2: text holds"),
        ("a.jsonl", '{"text": "a"}\n{"messages": [{"role": "bot"}]}\n', r"a\.jsonl:2: unknown role"),
        ("a.csv", 'input,output\nq,"a\nb"\nq,a,b\n', r"a\.csv:4: 3 cells under 2 columns"),
        ("a.csv", 'input,output\nq,a\nq,"a"b\n', r"a\.csv:3: not CSV"),
    ],
)
def test_a_broken_record_is_located_and_may_be_skipped(name, content, words):
    write(name, content)
    with pytest.raises(InputError, match=words):
        prepared(name)
    skipping = summary(name, max_bad_records=1)
    assert (skipping.records, skipping.broken) == (1, 1)
    with pytest.raises(InputError, match=words):
        prepared(name)


@pytest.mark.parametrize(
    ("name", "content", "settings", "words"),
    [
        ("a.csv", "Title\nde;en\nx;y\n", {"tgt_txt": "fr"}, r"no column 'fr'; the columns are \['de', 'en'\]"),
        ("a.jsonl", '{"body": "x"}', {}, r"the columns are \['body'\]"),
        ("a.csv", "input,target\nq,a\n", {}, r"the columns are \['input', 'target'\]"),
        ("a.csv", "Question,Output\nq,a\n", {}, "question would be left out"),
        ("a.jsonl", '{"instruction": "i", "context": "c", "output": "a"}', {}, "context would be left out"),
        ("a.csv", 'input,output\nq,a\nq,"a\nq,a\n', {"max_bad_records": 9}, r"a\.csv:3: a quote runs on"),
        ("a.jsonl.xz", b"\xfd7zXZ\0\0\x04\xe6\xd6", {}, "cut short"),
        ("a.csv", "text,text\na,b\n", {}, r"a\.csv:1: two columns are named 'text'"),
        ("a.json", '{"data": [{"text": "a"}],\n"more": 1}', {}, r'a\.json:2: more follows "data"'),
        ("a.jsonl", "", {}, "it is empty"),
        ("a.csv", "text\n", {}, "it is empty"),
        ("a.jsonl", '{"output": ""}', {}, "1 dropped: no text to learn"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"', {}, r"a\.json:3: not JSON"),
        ("a.txt.gz", gzip.compress(b"text", mtime=0)[:-6], {}, "cut short"),
        ("a.parquet", "text", {}, "damaged"),
        ("a.xlsx", b"PK\3\4\x14\0", {"data_encoding": "utf-8"}, "not a text file"),
        ("a.xlsx", b"PK\3\4\x14\0", {}, "not a text file"),
    ],
)
def test_a_source_that_cannot_be_used_says_why(name, content, settings, words):
    with pytest.raises(InputError, match=words):
        prepared(write(name, content), **settings)


@pytest.mark.parametrize(("name", "opening"), [("a.txt", "a\n"), ("a.json", '[\n"'), ("a.csv", 'text\n"')])
def test_one_records_size_is_limited(name, opening):
    with pytest.raises(InputError, match=r":2: a record is over the limit of 16,777,216"):
        prepared(write(name, opening + "x" * (2**24 + 10)))
