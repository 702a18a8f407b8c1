import itertools
import subprocess
import sys

import pytest

from tests.support.data import RECORDS, as_csv, as_json_lines, documents, prepared, summary, texts
from tests.support.files import write, write_lines


def test_folders_globs_and_file_names_do_not_matter():
    write("pieces/z/1.csv", as_csv(RECORDS[:10]))
    write("pieces/a.jsonl", as_json_lines(RECORDS[10:]))
    write("pieces/README.md", "not data")
    assert documents("pieces") == documents("pieces/**/[1a].*") == documents(write("plain.jsonl", as_json_lines()))


@pytest.mark.parametrize("first_offset", [[0], [], None])
def test_an_indexed_folder_loses_no_record_in_either_dialect(first_offset):
    ends = itertools.accumulate(map(len, write("indexed/data.jsonl", as_json_lines()).read_bytes().splitlines(True)))
    write("indexed/meta.json", {"nlines": 40})
    if first_offset is not None:
        write("indexed/index", "".join(f"{offset}\n" for offset in [*first_offset, *ends]))
    assert summary("indexed").records == 40


def test_files_that_are_not_read_are_named():
    write("set/a.txt", "a")
    write("set/b.jsonl.zip", "b")
    assert prepared("set").notes == ["set: Left out (no data format has such an ending): set/b.jsonl.zip."]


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


def test_what_a_dry_run_imports_of_the_data_loads_no_array_library():
    code = "import sys, launcher.data.sources.files, launcher.data.tokenizers.locate; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60, check=True)
    assert not {"numpy", "pyarrow", "torch", "tokenizers"} & set(done.stdout.split())
