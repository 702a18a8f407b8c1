"""Working folders that a release has filled. tests/fixtures/make-lab made them."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.support.files import FIXTURES, read_lines

MADE_IN = "/srv/lab"
SOURCES_MODIFIED = 1_700_000_000


def enter_lab(name):
    """Makes the working folder a copy of that one, as if it had been made here."""
    shutil.copytree(FIXTURES / name, ".", dirs_exist_ok=True)
    for folder in ("data/checkpoints/logs", "expected"):
        for path in Path(folder).rglob("*.*"):
            path.write_text(path.read_text().replace(MADE_IN, os.getcwd()))


def as_where_it_was_made(monkeypatch, *sources):
    """A file's key in the cache holds its real path and its time, neither of which a checkout keeps."""
    resolve, here = Path.resolve, os.getcwd()
    monkeypatch.setattr(Path, "resolve", lambda path, **kw: Path(str(resolve(path, **kw)).replace(here, MADE_IN)))
    for source in sources:
        os.utime(source, (SOURCES_MODIFIED, SOURCES_MODIFIED))


def expected(name):
    return json.loads(Path("expected", name).read_text())


def expected_losses(name):
    return [line["loss"] for line in read_lines(f"expected/{name}.jsonl") if "loss" in line]


def cache_files():
    return {path: path.stat().st_mtime_ns for path in Path("data/cache").rglob("*") if path.is_file()}


def contains(found, wanted):
    """Later releases may add keys to their JSON output, but change none."""
    if isinstance(wanted, dict):
        return all(key in found and contains(found[key], value) for key, value in wanted.items())
    if isinstance(wanted, list):
        return len(found) == len(wanted) and all(map(contains, found, wanted))
    return found == (pytest.approx(wanted) if isinstance(wanted, float) else wanted)
