import pytest

from launcher.errors import InputError
from tests.support.data import documents, prepared, summary
from tests.support.files import write, write_lines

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
    assert summary(entries=entries).notes == {"dropped: skipped by the transform": 100}
    assert documents(entries=entries, cache="another") == first
    assert not set(documents(entries=entries, seed=1)) & set(first)
    write("configs/t.py", TRANSFORM.replace('["n"] % 10', '["n"] / (data["n"] - 4)'))
    with pytest.raises(InputError, match=r"a\.jsonl:5: the transform failed: ZeroDivisionError.*t\.py:3"):
        prepared(entries=entries)


def test_what_a_transform_prints_stays_out_of_the_result(fm):
    write("t.py", "def transform(data, *_):\n    print('looking')\n    return data")
    write("mix.json", [{"path": str(write("a.txt", "a")), "transforms": "t.py"}])
    assert fm("prepare", "--config=tiny", "--dataset_config=mix.json", "--json").json["first_row"] == "<s>⟦a</s>⟧"
