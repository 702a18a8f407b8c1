import pytest

from launcher.config.job import JobPaths, TrainJob
from launcher.data.cache.audit import Audit, PlainRecords, plain_records
from launcher.data.config import DataConfig
from launcher.data.tokenizers.base import load_tokenizer
from launcher.data.wanted import wanted_rows
from tests.support.chats import exchanges, hf_tokenizer, ours
from tests.support.data import sentencepiece_model
from tests.support.files import FIXTURES, write, write_lines

TOKENIZERS = {
    "bos": lambda: ours(hf_tokenizer()),
    "no bos": lambda: ours(hf_tokenizer(adds_bos=False)),
    "sentencepiece": lambda: load_tokenizer(str(sentencepiece_model())),
}
PAIR = {"input": "q", "output": "a"}


@pytest.mark.parametrize(
    ("tokenizer", "record", "expected"),
    [
        ("bos", PAIR, PlainRecords(usable=2, broken=0)),
        ("bos", {"text": ""}, PlainRecords(usable=1, broken=0)),
        ("bos", PAIR | {"images": ["a.png"]}, PlainRecords(usable=1, broken=1)),
        ("bos", PAIR | {"weight": 0}, None),
        ("bos", {"text": "<bos>a"}, None),
        ("bos", {"text": "a<eos>"}, None),
        ("bos", {"messages": exchanges(1)}, None),
        ("no bos", {"text": "a"}, None),
        ("sentencepiece", {"text": "a"}, PlainRecords(usable=2, broken=0)),
        ("sentencepiece", PAIR, None),
    ],
)
def test_which_records_a_correction_touches(tokenizer, record, expected):
    tokenizer = TOKENIZERS[tokenizer]()
    job = TrainJob.from_values({"data": str(write_lines("a.jsonl", [{"text": "a"}, record]))}, JobPaths())
    (task,) = wanted_rows(DataConfig.of(job), tokenizer, print).training[0].request.tasks
    assert plain_records(task, tokenizer, lambda: None) == expected


def test_an_audit_is_read_in_each_version_and_not_with_another_verdict():
    assert Audit.read(write("1.audit", {"format": 1, "rules": 2, "is_unchanged": False})).is_unchanged is False
    stored = FIXTURES / "format-2/shards.audit"
    assert Audit.read(stored).is_unchanged is False
    assert Audit.read(write("2.audit", stored.read_text().replace("false", "true"))) is None
