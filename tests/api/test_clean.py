import os
import shutil
import subprocess
from pathlib import Path

import pytest

from launcher.runs.checkpoints import list_checkpoints
from launcher.runs.events import Ended, RunState
from launcher.runs.lease import node_lease
from launcher.runs.record import RunRecord
from tests.support.data import prepared
from tests.support.files import FIXTURES, write
from tests.support.logs import recorded_plan
from tests.support.scripts import script
from tests.support.training import as_args, paths, small_flags, train

FLAGS = {"save_iters": 1, "lr_scheduler": "constant"}


def tree(root="."):
    return {str(Path(folder, name)) for folder, folders, files in os.walk(root) for name in (*folders, *files)}


def steps(run="run"):
    return sorted(checkpoint.step for checkpoint in list_checkpoints(paths(run).checkpoints))


def trained(run="run", **flags):
    train(run, **FLAGS | flags)
    recorded_plan(**small_flags(run, **FLAGS | flags))
    Ended(outcome=RunState.FINISHED).append_to(paths(run).events)


def cleaned(fm, *flags):
    """What has gone, which has to be exactly what was listed beforehand."""
    before, listed = tree(), fm("clean", *flags, "--json").json["removable"]
    assert tree() == before
    assert fm("clean", *flags, "--yes", "--json").json["removable"] == listed
    names = [os.path.normpath(item["path"]) for item in listed]
    assert before - tree() == {path for path in before if any(map(Path(path).is_relative_to, names))}
    return names


def test_only_leftovers_and_unused_tokens_go_and_the_run_goes_on_with_its_cache(fm):
    trained(train_iters=2)
    trained(train_iters=3)
    needed = tree("data/cache")
    prepared(write("other.txt", "never trained on"), cache="data/cache")
    unused = {path for path in tree("data/cache") - needed if os.path.isfile(path)}
    write(paths().checkpoints / ".unfinished-4-0123abcd" / "__0_0.distcp", "x" * 10**5)
    write("data/cache/compile/kernel.so", "x")
    for mine in (
        "cache/notes.txt",
        "cache/v1/rows/notes.json",
        "snapshots/mine.zip",
        "checkpoints/run/7.replaced-1/a.pt",
    ):
        write(f"data/{mine}", "mine")

    leftovers = {f"data/checkpoints/run/{name}" for name in (".unfinished-4-0123abcd", "final.replaced-1")}
    assert set(cleaned(fm)) == {*leftovers, *unused, "data/cache/compile"}
    assert (steps(), "Nothing can go. With --keep 1" in fm("clean").out) == ([1, 2, 3], True)
    cache = {path: os.stat(path).st_mtime_ns for path in tree("data/cache")}
    assert train(**FLAGS) == train("unbroken", **FLAGS)
    assert {path: os.stat(path).st_mtime_ns for path in tree("data/cache")} == cache


def test_the_sizes_are_those_of_du(fm):
    trained(train_iters=2)
    (run, _) = fm("clean", "--json").json["usage"]
    du = subprocess.check_output(["du", "-scB1", paths().checkpoints, paths().logs, paths().tensorboard], text=True)
    assert run["bytes"] == int(du.splitlines()[-1].split()[0])


def test_with_keep_older_checkpoints_go_but_for_those_that_anything_needs(fm):
    trained(train_iters=9, keep_every=7, eval_share=0.1, eval_iters=8, eval_rows=1, lr=0)
    folder = paths().checkpoints
    trained("adapter", pretrained_model=folder / "1", lora_r=2, train_iters=1)
    recorded_plan(model_unique="own", extra_args=[f"--init={folder}/2/config.json"])
    write(folder / "3" / "my-notes.txt", "written by a script")
    (folder / "favourite").symlink_to("4")
    (folder.parent / "good").symlink_to("run/5")
    assert cleaned(fm, "adapter", "--keep=1") == []
    paths("adapter").record.unlink()  # Now its checkpoint alone says what its base is.
    assert cleaned(fm, "run", "--keep=1") == [f"{folder}/6"]
    assert steps() == [1, 2, 3, 4, 5, 7, 8, 9]
    assert "3 stays: fmlaunch did not write its my-notes.txt" in fm("clean", "--keep=1").out


def test_a_final_model_that_was_replaced_stays_for_the_adapter_that_was_trained_on_it(fm):
    trained(train_iters=1)
    trained("adapter", pretrained_model=paths().final, lora_r=2, train_iters=1)
    trained(train_iters=2)
    assert cleaned(fm) == []
    assert "run adapter may have begun from it" in fm("clean").out


def test_nothing_goes_that_a_running_or_a_queued_job_may_need(fm, queue):
    trained(train_iters=3)
    prepared(write("other.txt", "for the queued job"), cache="data/cache")
    lease = node_lease(paths().control, 0)
    lease.acquire()
    write(paths().checkpoints / ".unfinished-4-0123abcd" / "__0_0.distcp", "being written")
    assert cleaned(fm, "--keep=1") == []
    lease.release()

    flags = small_flags("waits", data="other.txt", resume_ckpt=paths().checkpoints / "1")
    assert fm(*queue, *as_args(flags), "--skip_checks").status == 0
    assert [os.path.basename(path) for path in cleaned(fm, "--keep=1")] == [".unfinished-4-0123abcd", "2"]
    assert "run waits is queued" in fm("clean").out

    trained(train_iters=5)
    assert fm(*queue, *script("", "averages"), "--", paths().checkpoints).status == 0
    assert cleaned(fm, "--keep=1") == []


def test_a_snapshot_goes_only_with_the_last_run_that_had_it(fm, queue):
    for run, body in (("kept", "a = 1"), ("gone", "a = 2")):
        assert fm(*queue, *script(body, run)).status == 0
    write(paths("kept").checkpoints / "100" / "model.pt", "written by the script")
    assert cleaned(fm, "--keep=1") == []
    code = RunRecord.read(paths("gone").record).code.digest
    shutil.rmtree(paths("gone").logs)
    assert cleaned(fm) == [f"data/snapshots/{code}.json", f"data/snapshots/{code}.zip"]


@pytest.mark.parametrize("linked", ["checkpoints", "checkpoints/run", "checkpoints/run/1", "cache", "cache/v1/tokens"])
def test_nothing_is_removed_through_a_link(fm, linked):
    trained(train_iters=2)
    prepared(write("other.txt", "never trained on"), cache="data/cache")
    write("data/cache/compile/kernel.so", "x")
    Path("data/cache/compile/link").symlink_to(Path("elsewhere").absolute())
    Path("data", linked).rename("elsewhere")
    Path("data", linked).symlink_to(Path("elsewhere").absolute())
    before = tree("elsewhere")
    assert cleaned(fm, "--keep=1")
    assert tree("elsewhere") >= before
    assert "behind a link" in fm("clean", "--keep=1").out


def test_the_cache_of_a_run_of_the_first_release_stays(fm):
    shutil.copytree(FIXTURES / "format-1" / "chats", ".", dirs_exist_ok=True)
    assert cleaned(fm, "--keep=1") == []
    assert "is of version 0.1.0" in fm("clean").out
