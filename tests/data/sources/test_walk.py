"""Each file of a source is read once, or named as left out."""

import glob
import gzip
import os
import random
import shutil
import subprocess
from pathlib import Path

import pyarrow.dataset
import pytest

from launcher.data.sources.left_out import Reason
from launcher.errors import InputError
from tests.support.data import prepared
from tests.support.files import write, write_lines
from tests.support.sources import found, notes, texts_in


def folder_of(*names):
    """Each file holds its own name."""
    for name in names:
        write(f"set/{name}", name)
    return "set"


def test_a_git_repository_that_went_through_macos_and_windows():
    folder_of("a.txt", "README.md", ".DS_Store", "._a.txt", "__MACOSX/._a.txt", "Thumbs.db", "a.txt:Zone.Identifier")
    for words in (["init"], ["add", "."], ["-c", "user.name=a", "-c", "user.email=a@b", "commit", "-m", "Add"]):
        subprocess.run(["git", "-C", "set", *words], check=True, capture_output=True)
    for path in ("set", "set/*", "set/**", "set/**/*"):
        assert (found(path).train, notes(path)) == (["set/a.txt"], "")


def test_sparks_output():
    table = pyarrow.table({"text": ["a", "b", "c"], "split": ["train", "train", "test"]})
    pyarrow.dataset.write_dataset(table, "set", format="parquet", partitioning=["split"], partitioning_flavor="hive")
    folder_of("_SUCCESS", "._SUCCESS.crc", "_committed_123", "split=train/.part-0.parquet.crc", "_temporary/0/a.json")
    assert (texts_in(found("set").train), texts_in(found("set").evaluation)) == (["a", "b"], ["c"])
    assert notes("set").endswith("(unfinished, so some of the data may be missing): set/_temporary/.")


def test_hadoops_parts_need_no_ending():
    folder_of("part-00000", "part-r-00001", "_SUCCESS")
    write("set/part-00002.gz", gzip.compress(b'{"text": "packed"}'))
    write("set/part-00003", "")
    assert texts_in(found("set").train) == ["packed", "part-00000", "part-r-00001"]
    assert notes("set") == "set: Empty: set/part-00003."


@pytest.mark.parametrize(
    "name",
    [
        ".b.txt",
        "__old/",
        ".ipynb_checkpoints/",
        "b.txt.bak",
        "b.txt~",
        "b.txt.part",
        "LICENSE.txt",
        "meta.json",
        "b.md",
    ],
)
def test_what_could_hold_records_is_named(name):
    folder_of("a.txt", f"{name}c.txt" if name.endswith("/") else name)
    assert found("set").train == ["set/a.txt"]
    assert notes("set").endswith(f"): set/{name}.")


def test_files_beside_an_indexed_folders_data_are_named():
    folder_of("data.jsonl", "meta.json", "index", "more.jsonl", "sub/a.txt")
    assert found("set").train == ["set/data.jsonl"]
    assert notes("set").endswith("data.jsonl alone): set/more.jsonl, set/sub/.")
    assert found("set/*.jsonl").train == ["set/data.jsonl", "set/more.jsonl"]


def test_our_own_output_is_no_data():
    write("data/a.txt", "a")
    write_lines("data/checkpoints/logs/run/metrics.jsonl", [{"step": 1}])
    prepared("data", cache="data/cache")
    assert prepared("data", cache="data/cache").notes == [
        "data: Left out (written by fmlaunch): data/cache/, data/checkpoints/."
    ]


def test_a_glob_reads_other_endings_only_if_it_names_them_or_matches_no_data():
    folder_of("a.txt", "a.py", "code/__init__.py", "code/b.py", "code/README.md")
    assert found("set/*").train == ["set/a.txt"]
    assert "set/a.py" in notes("set/*")
    assert found("set/code/*").train == ["set/code/__init__.py", "set/code/b.py"]
    assert found("set/**/*.py").train == sorted(glob.glob("set/**/*.py", recursive=True))
    assert found("set/**/*.md").train == ["set/code/README.md"]


@pytest.mark.parametrize("path", ["set", "set/**/*.txt", "set/**", "set/*"])
def test_links_and_loops_of_links(path):
    folder_of("a.txt", "v2/b.txt")
    write("elsewhere/c.txt", "c.txt")
    links = {"z.txt": "a.txt", "latest": "v2", "far": "../elsewhere", "here": ".", "v2/up": "..", "top": "/", "x": "x"}
    for name, target in links.items():
        os.symlink(target, f"set/{name}")
    os.link("set/a.txt", "set/hard.txt")
    assert texts_in(found(path).train) == ["a.txt", "c.txt", "v2/b.txt"]
    assert all(name in notes(path) for name in ("set/z.txt", "set/hard.txt"))


def test_a_broken_link_to_data_is_refused():
    os.symlink("../.git/annex/objects/b", Path(folder_of("a.txt"), "b.txt"))
    with pytest.raises(InputError, match=r"set/b\.txt is a broken link, to \.\./\.git/annex"):
        found("set")


def test_a_pipe_is_never_opened(fm):
    os.mkfifo(Path(folder_of("a.txt"), "b.txt"))
    assert notes("set").endswith("a pipe or a device): set/b.txt.")
    for path in ("set/b.txt", "set/b*", "/dev/zero"):
        outcome = fm("prepare", "--config=tiny", "--data", path)
        assert (outcome.status, "a pipe or a device" in outcome.err) == (2, True)


def test_a_download_in_place_is_refused():
    with pytest.raises(InputError, match=r"a\.txt is still being downloaded"):
        found(folder_of("a.txt", "a.txt.aria2"))


@pytest.mark.parametrize(
    "name", ["a.txt.gz", "a copy.txt", "a - Copy (2).txt", "a (1).txt", "a_old.txt", "a(1).txt.gz"]
)
def test_a_copy_is_known_by_its_name_and_its_start(name):
    pack = gzip.compress if name.endswith(".gz") else bytes
    folder_of("a.txt")
    write(f"set/{name}", pack(b"a.txt"))
    assert found("set").train == ["set/a.txt"]
    assert notes("set").endswith(f"with the same start): set/{name}.")
    write(f"set/{name}", pack(b"other"))
    assert texts_in(found("set").train) == ["a.txt", "other"]
    assert "may hold the same records" in notes("set")


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["a.csv", "a.parquet"], "'set/a.csv' and 'set/a.parquet' are both read"),
        (["json/a.json", "parquet/a.parquet"], "may hold the same records"),
        (["a.txt", "a-00000-of-00001.txt"], "may hold the same records"),
        (["a-00000-of-00003.txt", "a-00002-of-00003.txt"], "Only 2 of the 3 shards of 'set/a'"),
        (["corpus.txt", "test.txt"], "named like evaluation data: set/test.txt."),
        (["a (1).txt", "a (2).txt", "b/a.csv", "c/a.txt"], ""),
    ],
)
def test_files_that_are_all_read_though_their_names_suggest_a_slip(names, words):
    assert found(folder_of(*names)).train == sorted(f"set/{name}" for name in names)
    assert words in notes("set")
    assert bool(notes("set")) == bool(words)


@pytest.mark.parametrize(
    ("train", "evaluation", "words"),
    [
        (["dev_train.txt"], ["dev_test.txt"], ""),
        (["train_test_split/train.txt"], ["train_test_split/test.txt"], ""),
        (["dev_tools/train.txt", "poems/train.txt"], ["poems/test.txt"], ""),
        (["train/unit_test.txt"], ["test/a.txt"], ""),
        (["myTrainData.txt"], ["testset.txt"], ""),
        (["more.txt", "train.txt"], ["val.txt"], "named for no split: set/more.txt."),
        (["train_val.txt"], ["test.txt"], "taken as the first: set/train_val.txt."),
    ],
)
def test_splits_in_names(train, evaluation, words):
    files = found(folder_of(*train, *evaluation))
    assert (files.train, files.evaluation) == ([f"set/{one}" for one in train], [f"set/{one}" for one in evaluation])
    assert [words in doubt for doubt in files.doubts] == [True] * bool(words)


def test_a_glob_has_no_splits_but_says_so():
    folder_of("a.train.txt", "a.test.txt", "b.test.txt")
    assert len(found("set/*.txt").train) == 3
    assert "named like evaluation data: set/a.test.txt, set/b.test.txt." in notes("set/*.txt")
    assert notes("set/*.test.txt") == ""


def test_notes_are_of_bounded_length_and_hold_no_escape_codes():
    folder_of("a.txt", "\x1b[2J.png", *(f"{n}.png" for n in range(30)))
    assert notes("set").isprintable()
    assert notes("set").endswith(" and 21 more.")


def grow_tree(dice):
    """Folders, files and links, with names that mean something to the walk."""
    folders, files = [Path("set")], [write("set/first.txt", "first")]
    for number in range(25):
        place, roll = dice.choice(folders), dice.random()
        if roll < 0.25:
            path = place / dice.choice(["a", "a-b", "b", "train", "test", "val", ".hidden", "_temporary", "x.old"])
            path.mkdir(exist_ok=True)
            folders.append(path)
        elif roll < 0.75:
            stem, ending = (
                dice.choice(["f", "train", "test", "."]),
                dice.choice([".txt", ".TXT", ".csv", ".md", ".tmp"]),
            )
            files.append(write(place / f"{stem}{number}{ending}", str(number)))
        else:
            target = dice.choice(folders + files)
            (place / f"link{number}{target.suffix}").symlink_to(os.path.relpath(target, place))
    return files


@pytest.mark.parametrize("path", ["set", "set/", "./set/../set"])
def test_every_file_of_any_tree_is_read_once_or_named(path):
    for seed in range(40):
        shutil.rmtree("set", ignore_errors=True)
        files = grow_tree(random.Random(seed))
        result = found(path)
        read = [Path(file).resolve() for file in result.train + result.evaluation]
        named = {Path(one).resolve() for one, why in result.left_out.items() if why is not Reason.LOOP}
        assert Reason.BOOKKEEPING not in result.left_out.values()
        assert len(read) == len(set(read)), seed
        for file in map(Path.resolve, files):
            assert file in read or named & {file, *file.parents}, (seed, file)


@pytest.mark.parametrize("pattern", ["set/**/*.txt", "set/*/*.csv", "set/[af]*/**/f?*.txt", "*/**/**/*.md"])
def test_a_glob_matches_what_pythons_does(pattern):
    for seed in range(25):
        shutil.rmtree("set", ignore_errors=True)
        grow_tree(random.Random(seed))
        for link in [path for path in Path("set").rglob("link*") if path.is_symlink()]:
            link.unlink()
        expected = sorted(set(glob.glob(pattern, recursive=True)))
        if expected:
            result = found(pattern)
            assert sorted([*result.train, *result.left_out]) == expected
            assert result.train == sorted(result.train)
        else:
            with pytest.raises(InputError, match="does not exist"):
                found(pattern)
