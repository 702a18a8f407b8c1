import json
import os
from pathlib import Path

import pytest

from launcher import formats
from launcher.errors import InputError
from launcher.formats import Format
from launcher.storage import RecordFile, RecordLine, append_line, read_json, read_lines
from tests.support.files import ROOT, write

FIRST, SECOND = Format("note", 1), Format("note", 2)


class Note(RecordFile):
    FORMAT = SECOND

    text: str


class NoteLine(RecordLine):
    FORMAT = SECOND

    a: int


def test_a_torn_line_loses_only_itself():
    path = write("lines", '{"a": 1}\n{"a": ')
    append_line(path, b'{"a": 3}\n')
    assert list(read_lines(path, FIRST)) == [{"a": 1}, {"a": 3}]


def test_a_later_format_is_not_misread():
    with pytest.raises(InputError, match="Upgrade"):
        read_json(write("a.json", {"format": 2}), FIRST)
    lines = write("lines", '{"a": 1}\n')
    NoteLine(a=2).append_to(lines)
    assert list(read_lines(lines, SECOND)) == [{"a": 1}, {"a": 2}]
    with pytest.raises(InputError, match="Upgrade"):
        list(read_lines(lines, FIRST))


def test_a_record_has_its_own_version_and_keeps_a_path_that_is_not_utf8():
    note = Note(text=os.fsdecode(b"gr\xf6\xdfe"))
    note.write(Path("note.json"))
    assert json.loads(Path("note.json").read_text())["format"] == 2
    assert Note.read(Path("note.json")) == note


@pytest.mark.parametrize("content", ["", "[]", '{"text": 1}', '{"other": "a"}'])
def test_a_damaged_record_reads_as_none(content):
    assert Note.read(write("note.json", content)) is None


def test_every_version_of_a_format_has_its_fixtures():
    newest = max(value.version for value in vars(formats).values() if isinstance(value, Format))
    assert all((ROOT / f"tests/fixtures/format-{version}").is_dir() for version in range(1, newest + 1))
