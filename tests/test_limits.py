"""Input beyond a stated limit is refused by a process that could neither hold it nor read it to its end."""

import gzip
import resource
import subprocess
from pathlib import Path

import pytest

from tests.support.processes import FMLAUNCH

MEMORY_BYTES, CPU_S = 2**30, 15
BLOCK_BYTES, BLOCKS = 2**22, 4096
"""16 GiB in all."""
RECORD, BLANK = "over the limit of 16,777,216 characters", "white space goes on"


def refusal(*args):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_S, CPU_S))

    done = subprocess.run([*FMLAUNCH, *args], preexec_fn=cap, capture_output=True, text=True, timeout=200)
    assert (done.returncode, "Traceback" in done.stderr) == (2, False), done.stderr[-2000:]
    return done.stderr


@pytest.fixture(autouse=True)
def few_threads(monkeypatch):
    """Each reserves addresses, so the cap would otherwise depend on the machine's cores."""
    for name in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MALLOC_ARENA_MAX"):
        monkeypatch.setenv(name, "1")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "start", "repeated", "flags", "words"),
    [
        pytest.param("txt", "", "word ", [], RECORD, id="a line"),
        pytest.param("txt", "", "a line of words\n" * 64, ["--text_unit=paragraph"], RECORD, id="a paragraph"),
        pytest.param("txt", "", "a line of words\n" * 64, ["--text_unit=file"], RECORD, id="a file"),
        pytest.param("jsonl", '{"text": "', "word ", [], RECORD, id="a line of JSON"),
        pytest.param("json", '[{"text": "', "word ", [], RECORD, id="a string"),
        pytest.param("json", '[{"text": [', '"a word", ', [], RECORD, id="a list"),
        pytest.param("csv", 'id,text\n1,"', "a line of words\n", [], RECORD, id="an open quote"),
        pytest.param("csv", "id,text\n", '"a cell of\ntwo lines",', [], RECORD, id="a row of many cells"),
        pytest.param("jsonl", '{"text": "a"}\n', "\n", [], BLANK, id="blank lines"),
        pytest.param("json", '[{"text": "a"},', " ", [], BLANK, id="spaces"),
    ],
)
def test_data(ending, start, repeated, flags, words):
    block = gzip.compress((repeated * (BLOCK_BYTES // len(repeated))).encode())
    file = Path(f"large.{ending}.gz")
    file.write_bytes(gzip.compress(start.encode()) + block * BLOCKS)
    message = refusal("prepare", "--config=tiny", f"--data={file}", *flags)
    assert (f"{file}:" in message, words in message) == (True, True), message
    file.unlink()


@pytest.mark.parametrize(
    "flags", [["--config=./large.json"], ["--config=tiny", "--scheduler=ssh", "--hosts=./large.json"]]
)
def test_a_config_or_a_hostfile(flags):
    with open("large.json", "wb") as sparse:
        sparse.truncate(BLOCK_BYTES * BLOCKS)
    assert "over 10 MB" in refusal(*flags, "--dry-run")


@pytest.mark.parametrize("hosts", ["g[1-999999999999]", "r[1-9999]n[1-9999]g[1-9999]", "./hostfile"])
def test_a_list_of_hosts(hosts):
    Path("hostfile").write_text("".join(f"r{rack}n[1-99999]\n" for rack in range(100_000)))
    assert "over 100,000 hosts" in refusal("--config=tiny", "--scheduler=ssh", f"--hosts={hosts}", "--dry-run")
