import os

import pytest

from launcher.errors import InputError
from launcher.runs.ids import find_run
from launcher.runs.paths import RunPaths
from tests.support.files import write


def test_an_id_may_be_a_unique_prefix_or_last():
    for age, name in enumerate(["ab", "abc", "x1", "x2"]):
        os.utime(write(RunPaths("data", name).record, {}), (0, 1000 - age))
    assert [find_run("data", name).run_id for name in ("ab", "abc", "x2", "last")] == ["ab", "abc", "x2", "ab"]
    with pytest.raises(InputError, match="matches 2 runs"):
        find_run("data", "x")
