import json
from pathlib import Path

import pytest

from launcher.data.report import losses_in_brief
from launcher.errors import InputError
from tests.support.data import documents, prepared, texts
from tests.support.files import write

LEGACY = {
    "cp1252": "Größe und Maß für Bäume, die über Straßen wachsen",
    "gb18030": "今天天气很好，我们一起去公园散步吧",
    "cp949": "오늘은 날씨가 좋아서 공원에 갑니다",
    "cp932": "今日は天気がいいので、公園を散歩します",
    "euc_jis_2004": "今日は天気がいいので、公園を散歩します",
    "big5hkscs": "今天天氣很好，我們一起去公園散步吧",
}
RUSSIAN = "обучение на данных"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"])
def test_unicode_is_read_in_silence_wherever_the_sample_ends(encoding, monkeypatch):
    line = "plain words, größe, 数据 😀"
    for sample_bytes in range(200, 240, 4):
        monkeypatch.setattr("launcher.data.sources.readers.SAMPLE_BYTES", sample_bytes)
        data = prepared(write(f"{sample_bytes}.txt", (f"{line}\r\n" * 9).encode(encoding)), packing=False)
        assert (texts(data.train), data.notes) == ([f"<s>[{line}</s>]"] * 9, [])


@pytest.mark.parametrize("encoding", LEGACY)
def test_a_legacy_encoding_is_read_in_parts_with_one_warning_that_outlasts_the_tokenising(encoding, monkeypatch):
    monkeypatch.setattr("launcher.data.sources.parts.SMALLEST_PART", 100)
    text = "title\n" + "".join(f"{LEGACY[encoding]} {n}\n" for n in range(12))
    first = prepared(write("a.txt", text.encode(encoding)))
    assert len(list(Path("cache").rglob("*.shard"))) > 2
    assert texts(first.train) == documents(write("b.txt", text))
    (warning,) = first.notes
    assert all(words in warning for words in ("a.txt", encoding, "line 2", LEGACY[encoding], "--data_encoding"))
    assert losses_in_brief(prepared("a.txt")) == [warning]
    assert prepared("a.txt", max_length=64, eval_share=0.5).notes == [warning]
    assert prepared("b.txt", eval_data="a.txt").notes == [warning]
    assert prepared("a.txt", data_encoding=encoding).notes == []


def test_an_encoding_that_is_not_detected_is_never_misread_silently(fm):
    flags = ["prepare", "--config=tiny", "--data", write("a.txt", RUSSIAN.encode("cp1251"))]
    assert "--data_encoding" in fm(*flags).out
    assert "--data_encoding" in fm(*flags, "--json").json["notes"][0]
    named = fm(*flags, "--data_encoding=cp1251", "--json").json
    assert (named["first_row"], named["notes"]) == (f"<s>⟦{RUSSIAN}</s>⟧", [])


def test_one_bad_byte_in_utf_8_gets_a_warning_and_spoils_one_record_once_the_encoding_is_named():
    write("a.jsonl", '{"text": "äöü"}\n'.encode() + b'{"text": "caf\xe9"}\n')
    (warning,) = prepared("a.jsonl").notes
    assert all(words in warning for words in ("cp1252", "Ã¤Ã¶Ã¼", "--data_encoding"))
    with pytest.raises(InputError, match=r"a\.jsonl:2: text is not valid"):
        prepared("a.jsonl", data_encoding="utf-8")
    assert documents("a.jsonl", data_encoding="utf-8", max_bad_records=1) == ["<s>[äöü</s>]"]


def test_a_coloured_log_is_text():
    assert documents(write("a.txt", "\x1b[31mred\x1b[0m")) == ["<s>[\x1b[31mred\x1b[0m</s>]"]


def test_what_looks_binary_is_refused_until_its_encoding_is_named():
    write("a.txt", "\x01\x02größe\x03".encode("cp1252"))
    with pytest.raises(InputError, match=r"(?s)a\.txt is not a text file.*--data_encoding"):
        prepared("a.txt")
    assert documents("a.txt", data_encoding="cp1252") == ["<s>[\x01\x02größe\x03</s>]"]


@pytest.mark.parametrize("name", ["klingon", "base64"])
def test_a_name_that_is_no_encoding(name):
    with pytest.raises(InputError, match=f"data_encoding cannot be '{name}'"):
        prepared(write("a.txt", "text"), data_encoding=name)


@pytest.mark.parametrize("start", ["# -*- coding: cp1252 -*-", "one page\fand the next", "plain words"])
def test_what_follows_a_sample_of_ascii_is_read_as_utf_8(start, monkeypatch):
    monkeypatch.setattr("launcher.data.sources.readers.SAMPLE_BYTES", 200)
    text = f"{start}\n" + "more plain words\n" * 20 + "größe\n"
    data = prepared(write("a.txt", text), packing=False)
    assert ("<s>[größe</s>]" in texts(data.train), data.notes) == (True, [])


# What the detector is shown ends at each byte of a character in turn.
@pytest.mark.parametrize("shift", ["", "é", "éé"])
def test_late_damage_in_utf_8_spoils_only_its_own_record(shift):
    good = [shift + LEGACY["gb18030"]] + [f"{LEGACY['gb18030']} {n}" for n in range(40)]
    lines = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in good)
    write("a.jsonl", lines.encode() + b'{"text": "\xff"}\n')
    with pytest.raises(InputError, match=r"a\.jsonl:42: text is not valid"):
        prepared("a.jsonl")
    assert sorted(documents("a.jsonl", max_bad_records=1, max_length=4096)) == sorted(
        f"<s>[{text}</s>]" for text in good
    )


def test_the_warnings_about_many_files_are_cut_short():
    for number in range(13):
        write(f"set/{number}.txt", LEGACY["cp1252"].encode("cp1252"))
    notes = prepared("set").notes
    assert (len(notes), notes[-1]) == (11, "3 more files are not read as UTF-8; see --data_encoding.")


@pytest.mark.parametrize(("encoding", "like"), [("iso2022_jp", "cp932"), ("iso2022_kr", "cp949")])
def test_an_encoding_of_seven_bits_is_not_taken_for_ascii(encoding, like):
    text = f"title\n{LEGACY[like]}\n{LEGACY[like]} 2\n"
    data = prepared(write("a.txt", text.encode(encoding)))
    assert texts(data.train) == documents(write("b.txt", text))
    assert [encoding in note and LEGACY[like] in note for note in data.notes] == [True]


def labelled(*labels, rows=30):
    lines = (f'{n},{labels[n % len(labels)]},"The film was long, and I left early."\n' for n in range(rows))
    return "id,label,text\n" + "".join(lines)


@pytest.mark.parametrize("rows", [1, 600])
@pytest.mark.parametrize(
    ("encoding", "labels"),
    [
        *(("gbk", [word]) for word in ("你好", "是", "请回答", "翻译")),
        ("gbk", ["正面", "负面"]),
        ("gb18030", ["数据😀"]),
        ("euc_jp", ["こんにちは"]),
        *(("cp1252", [word]) for word in ("café", "€5", "©", "“yes”", "µm", "AÇÃO")),
    ],
)
def test_a_few_words_that_are_repeated_amid_english_are_read_rightly(encoding, labels, rows):
    text = labelled(*labels, rows=rows)
    assert documents(write("a.txt", text.encode(encoding))) == documents(write("b.txt", text))


@pytest.mark.parametrize(("encoding", "word"), [("gbk", "娱乐"), ("cp949", "뉴스")])
def test_a_word_that_is_one_in_gbk_and_another_in_korean_is_not_guessed_at(encoding, word):
    write("a.txt", labelled(word).encode(encoding))
    with pytest.raises(InputError, match=r"(?s)a\.txt .* line 2 .* in cp949, .* in gbk.*--data_encoding") as refusal:
        prepared("a.txt")
    assert word in refusal.value.message
    assert documents("a.txt", data_encoding=encoding) == documents(write("b.txt", labelled(word)))


def test_a_pdf_is_refused_although_only_words_are_shown_to_the_detector():
    with pytest.raises(InputError, match="application/pdf"):
        prepared(write("a.txt", b"%PDF-1.4\n%\xe2\xe3\xcf\xd3\n1 0 obj\n"))
