import json
import os
import random
import shutil
from pathlib import Path

import pytest

from tests.support.faults import failing, flip_bit
from tests.support.files import FIXTURES
from tests.support.processes import fmlaunch
from tests.support.training import as_args, paths, small_flags


def damage_found(fm, run="run"):
    outcome = fm("verify", run, "--json")
    damage = json.loads(outcome.out)["damage"]
    assert outcome.status == (1 if damage else 0)
    return [one["path"] for one in damage]


@pytest.mark.slow
def test_any_bit_of_any_file_that_decides_a_result_is_noticed(fm, quick_starts):
    fmlaunch(*as_args(small_flags(save_iters=3, eval_share=0.1)))
    assert "no damage" in fm("verify", "run").out
    files = [path for folder in (paths().checkpoints, Path("data/cache/v1")) for path in folder.rglob("*")]
    files = sorted(path for path in files if path.is_file())
    assert len(files) > 20
    dice = random.Random(0)
    for path in files:
        content = path.read_bytes()
        # A change to JSON's white space decides nothing.
        places = [at for at in dice.sample(range(len(content)), 12) if not content[at : at + 1].isspace()]
        for at in [*places[:3], len(content) - 2]:
            flip_bit(path, at, dice.randrange(5))
            assert set(damage_found(fm)) == {str(path)}, at
            path.write_bytes(content)

    (paths().checkpoints / "6").rename("gone")
    assert damage_found(fm) == [str(paths().checkpoints)]
    Path("gone").rename(paths().checkpoints / "6")
    paths().record.write_text(paths().record.read_text().replace("0.01", "0.03"))
    assert damage_found(fm) == [str(paths().record)]


def test_what_cannot_be_read_is_not_called_damaged(fm):
    shutil.copytree(FIXTURES / "format-1", ".", dirs_exist_ok=True)
    with failing(lambda _, __, path: path.endswith(".distcp")):
        outcome = fm("verify", "old")
    assert outcome.status == 1
    assert "It may be whole" in outcome.out
    assert "Damaged" not in outcome.out


def test_a_run_of_the_first_release_is_checked_as_far_as_it_can_be(fm):
    shutil.copytree(FIXTURES / "format-1", ".", dirs_exist_ok=True)
    outcome = fm("verify", "old")
    assert (outcome.status, "Not checked: The token cache" in outcome.out) == (0, True)
    shard = paths("old").checkpoints / "2/__0_0.distcp"
    flip_bit(shard)
    assert damage_found(fm, "old") == [os.fspath(shard)]
