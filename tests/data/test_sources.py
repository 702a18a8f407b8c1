import csv
import gzip
import io
import itertools
import json
import os

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.errors import InputError
from tests.support.data import documents, prepared, summary, texts
from tests.support.files import write, write_lines

RECORDS = [{"input": f"für {n}, à é;", "output": f'Größe "{n}"\n|\tand so on'} for n in range(40)]


def table(records=RECORDS, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(
        [list(records[0]), *(one.values() for one in records)]
    )
    return text.getvalue()


def lines(records=RECORDS):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def parquet():
    sink = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), sink, row_group_size=7)
    return sink.getvalue()


SAME_RECORDS = {
    "a.jsonl.gz": gzip.compress(lines().encode()),
    "gaps.jsonl": "\n \n" + lines().replace("}\n", "}\r\n\r\n").rstrip(),
    "old-mac.jsonl": lines().replace("\n", "\r"),
    "wide.jsonl": lines().encode("utf-16"),
    "western.jsonl": lines().encode("cp1252"),
    "marked.jsonl": lines().encode("utf-8-sig"),
    "lines.json": lines(),
    "array.json": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"data": RECORDS}),
    "no-ending": lines(RECORDS[::-1]),
    "a.csv": table(),
    "a.tsv.gz": gzip.compress(table(delimiter="\t").encode("utf-16")),
    "excel.csv": ("sep=;\nMy data, 2026;\n;\n" + table(delimiter=";") + ";\n").replace("\n", "\r\n").encode("cp1252"),
    "headings.csv": table(delimiter="|", quoting=csv.QUOTE_ALL).replace('"input"', '" Input"'),
    "a.parquet": parquet(),
    "a.parquet.gz": gzip.compress(parquet()),
}


@pytest.mark.parametrize("name", SAME_RECORDS)
def test_the_same_records_give_the_same_rows_in_any_container(name):
    expected = documents(write("plain.jsonl", lines()))
    assert '<s>für 7, à é;[Größe "7"\\n|\\tand so on</s>]' in expected
    assert documents(write(name, SAME_RECORDS[name])) == expected


def test_folders_globs_and_file_names_do_not_matter():
    write("pieces/z/1.csv", table(RECORDS[:10]))
    write("pieces/a.jsonl", lines(RECORDS[10:]))
    write("pieces/README.md", "not data")
    assert documents("pieces") == documents("pieces/**/[1a].*") == documents(write("plain.jsonl", lines()))


@pytest.mark.parametrize("first_offset", [[0], [], None])
def test_an_indexed_folder_loses_no_record_in_either_dialect(first_offset):
    ends = itertools.accumulate(map(len, write("indexed/data.jsonl", lines()).read_bytes().splitlines(True)))
    write("indexed/meta.json", {"nlines": 40})
    if first_offset is not None:
        write("indexed/index", "".join(f"{offset}\n" for offset in [*first_offset, *ends]))
    assert summary("indexed")["records"] == 40


@given(
    st.lists(
        st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"), min_size=1), min_size=1, max_size=5
    ),
    st.sampled_from(",;\t|"),
)
def test_csv_and_json_agree_on_any_text(answers, delimiter):
    records = [{"input": f"a prompt in plain words {n}", "output": text} for n, text in enumerate(answers)]
    as_table = documents(write("a.csv", table(records, delimiter=delimiter)), data_encoding="utf-8")
    assert as_table == documents(write("a.json", records))


def test_a_json_array_is_read_across_its_buffers():
    records = [{"text": f"{n} " + "x\\" * (n % 700), "n": 1.5} for n in range(1500)]
    assert summary(write("a.json", records))["hash"] == summary(write_lines("a.jsonl", records))["hash"]


def test_files_that_are_not_read_are_named():
    write("set/a.txt", "a")
    write("set/b.jsonl.zst", "b")
    assert prepared("set").notes == ["set: 1 files of other kinds are not read, such as set/b.jsonl.zst."]


def test_tsv_without_quoting():
    assert documents(write("a.tsv", 'input\toutput\n"Hi" he said\t"No"\n')) == ['<s>"Hi" he said["No"</s>]']


def test_what_a_transform_prints_stays_out_of_the_result(fm):
    write("t.py", "def transform(data, *_):\n    print('looking')\n    return data")
    write("mix.json", [{"path": str(write("a.txt", "a")), "transforms": "t.py"}])
    assert fm("prepare", "--config=tiny", "--dataset_config=mix.json", "--json").json["first_row"] == "<s>⟦a</s>⟧"


def test_units_of_text():
    write("a.txt", "one\ntwo\n\nthree\n")
    assert sorted(documents("a.txt")) == ["<s>[one</s>]", "<s>[three</s>]", "<s>[two</s>]"]
    assert sorted(documents("a.txt", text_unit="paragraph")) == ["<s>[one\\ntwo</s>]", "<s>[three</s>]"]
    assert documents("a.txt", text_unit="file") == ["<s>[one\\ntwo\\n\\nthree\\n</s>]"]


CHAT = "<s>S\\nHuman: q\\nAssistant:[a</s>]\\nHuman: r\\nAssistant:[b</s>]"
TURNS = list(zip(["system", "user", "assistant", "user", "assistant", "user"], "Sqarbx", strict=True))


@pytest.mark.parametrize(
    ("record", "settings", "expected"),
    [
        ({"text": "a"}, {}, "<s>[a</s>]"),
        ({"input": None, "output": "a"}, {}, "<s>[a</s>]"),
        ({"input": "q", "output": 42}, {}, "<s>q[42</s>]"),
        ({"input": "q", "output": "a"}, {"stage": "pt"}, "<s>[qa</s>]"),
        ({"de": "q", "en": "a", "text": "x"}, {"src_txt": "de", "tgt_txt": "en"}, "<s>q[a</s>]"),
        ({"de": "q", "output": "a"}, {"src_txt": "de"}, "<s>q[a</s>]"),
        ({"de": "q"}, {"src_txt": "de"}, "<s>[q</s>]"),
        ({"instruction": "i", "input": "q", "output": "a"}, {}, "<s>Human: i\\nq\\nAssistant:[a</s>]"),
        ({"instruction": "r", "output": "b", "system": "S", "history": [["q", "a"]]}, {}, CHAT),
        ({"messages": [{"role": role, "content": text} for role, text in TURNS]}, {}, CHAT),
        (
            {
                "system": "S",
                "conversations": [{"from": {"user": "human"}.get(r, "gpt"), "value": t} for r, t in TURNS[1:]],
            },
            {},
            CHAT,
        ),
    ],
)
def test_shapes_of_records(record, settings, expected):
    assert documents(write_lines("a.jsonl", [record]), **settings) == [expected]


def test_llama_factory_names():
    write("data/chat.json", [{"talk": [{"who": "me", "said": "q"}, {"who": "it", "said": "a"}]}])
    write("data/wiki.txt", "\n".join(map(str, range(30))))
    tags = {"role_tag": "who", "content_tag": "said", "user_tag": "me", "assistant_tag": "it"}
    chat = {"file_name": "chat.json", "formatting": "sharegpt", "columns": {"messages": "talk"}, "tags": tags}
    write(
        "data/dataset_info.json",
        {"chat": chat, "wiki": {"file_name": "wiki.txt", "columns": {"prompt": "text"}, "num_samples": 7}},
    )
    assert documents("chat") == ["<s>Human: q\\nAssistant:[a</s>]"]
    assert documents("chat", stage="pt") == ["<s>[Human: q\\nAssistant:a</s>]"]
    assert [stream.rows.summary["records"] for stream in prepared("chat,wiki").train.streams] == [1, 7]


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


def test_a_hugging_face_dataset(monkeypatch, tmp_path):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hub")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    write_lines("repo/train.jsonl", RECORDS)
    write_lines("repo/test.jsonl", RECORDS[:3])
    datasets.load_dataset("./repo").save_to_disk("saved")
    for name in ("hf:./repo", "saved"):
        data = prepared(name)
        assert texts(data.train) == documents("repo/train.jsonl")
        assert len(texts(data.evaluation)) == 3


TRANSFORM = """
def transform(data, num_sample, r):
    if data["n"] % 10 == 0:
        return None
    return {"input": f"{num_sample}:", "output": str(r.random())}
"""


def test_transforms_get_a_seeded_generator_and_a_number_of_shots():
    write("configs/t.py", TRANSFORM)
    entries = [
        {
            "path": str(write_lines("a.jsonl", [{"n": n} for n in range(1000)])),
            "transforms": "t.py",
            "incontext_weight": [1, 0, 3],
        }
    ]
    first = documents(entries=entries)
    assert len(set(first)) == 900
    assert sum(text.startswith("<s>2:") for text in first) == pytest.approx(675, abs=50)
    assert not any(text.startswith("<s>1:") for text in first)
    assert summary(entries=entries)["notes"] == {"dropped: skipped by the transform": 100}
    assert documents(entries=entries, cache="another") == first
    assert not set(documents(entries=entries, seed=1)) & set(first)
    write("configs/t.py", TRANSFORM.replace('["n"] % 10', '["n"] / (data["n"] - 4)'))
    with pytest.raises(InputError, match=r"a\.jsonl:5: the transform failed: ZeroDivisionError.*t\.py:3"):
        prepared(entries=entries)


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
    assert [summary(name, max_bad_records=1)[key] for key in ("records", "broken")] == [1, 1]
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
        ("a.jsonl.xz", b"\xfd7zXZ\0\0\x04\xe6\xd6", {}, "not a text file"),
        ("a.jsonl", "", {}, "it is empty"),
        ("a.csv", "text\n", {}, "it is empty"),
        ("a.jsonl", '{"output": ""}', {}, "1 dropped: no text to learn"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"', {}, r"a\.json:3: not JSON"),
        ("a.txt.gz", gzip.compress(b"text", mtime=0)[:-6], {}, "cut short"),
        ("a.parquet", "text", {}, "damaged"),
        ("a.xlsx", b"PK\3\4", {}, "not a text file"),
    ],
)
def test_a_source_that_cannot_be_used_says_why(name, content, settings, words):
    with pytest.raises(InputError, match=words):
        prepared(write(name, content), **settings)


@pytest.mark.parametrize(("name", "opening"), [("a.txt", "a\n"), ("a.json", '[\n"'), ("a.csv", 'text\n"')])
def test_one_records_size_is_limited(name, opening):
    with pytest.raises(InputError, match=r":2: a record is over the limit of 16,777,216"):
        prepared(write(name, opening + "x" * (2**24 + 10)))


def test_a_file_that_is_not_read_as_unicode_gets_a_warning(capfd):
    documents(write("a.txt", "обучение на данных".encode("cp1251")))
    assert "--data_encoding" in capfd.readouterr().err
