import os

import pytest

from tests.support.files import FIXTURES, read_lines, write


@pytest.mark.parametrize("case", read_lines(FIXTURES / "wrapper-cases.jsonl"), ids=lambda case: len(case["flags"]))
def test_another_entry_point_gets_the_arguments_that_the_wrapper_gave(case, dry):
    write("train_configs/8b.json", {"pretrain": case["file"]})
    ours = dry(*case["flags"], "--entry=pretrain_dragonfly.py")["entry_args"]
    theirs = [word.replace("{cwd}", os.getcwd()) for word in case["arguments"]]
    # A fraction may be spelled another way.
    assert [float(a) if a != b and not b.isdigit() else a for a, b in zip(ours, theirs, strict=True)] == [
        float(b) if a != b else b for a, b in zip(ours, theirs, strict=True)
    ]


def test_the_bundled_entry_point_gets_the_same_flags_and_new_ones_after_them(dry):
    old, new = (dry("--offload", "--grad_accum=2", *more)["entry_args"] for more in (["--entry=x.py"], []))
    old, new = ([word for word in words if word.startswith("--")] for words in (old, new))
    assert new == [*old, "--grad_accum", "--replicas", "--compile", "--cache_dir"]
