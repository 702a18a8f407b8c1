"""Folders as `datasets` and the hub's client write them. What `datasets` reads from each is the right value."""

import hashlib
import os
import shutil
from pathlib import Path

import pytest
from huggingface_hub import DatasetCard, DatasetCardData, scan_cache_dir, snapshot_download

from launcher.errors import InputError
from tests.support.files import write, write_lines
from tests.support.sources import found, notes, texts_in

datasets = pytest.importorskip("datasets")


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "built")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


def records(word, count=6):
    return [{"text": f"{word} {n}"} for n in range(count)]


def table(word, count=6):
    return datasets.Dataset.from_list(records(word, count))


def leave_cached_results(dataset):
    dataset.map(lambda record: {"text": record["text"].upper()})
    dataset.filter(lambda record: "1" in record["text"])
    dataset.shuffle(seed=1)


@pytest.mark.parametrize("path", ["saved", "saved/", "saved/*.arrow", "saved/*", "**/*.arrow", "."])
def test_a_saved_dataset_is_read_without_its_earlier_save_and_its_cached_results(path):
    table("old").save_to_disk("saved", num_shards=3)
    table("new").save_to_disk("saved", num_shards=2)
    leave_cached_results(datasets.load_from_disk("saved"))
    files = found(path)
    assert texts_in(files.train) == sorted(datasets.load_from_disk("saved")["text"])
    others = {path.name for path in Path("saved").glob("*.arrow")} - {Path(file).name for file in files.train}
    assert len(others) == 6
    assert all(name in notes(path) for name in others)


def test_a_glob_may_ask_for_a_cached_result():
    table("a").save_to_disk("saved")
    mapped = datasets.load_from_disk("saved").map(lambda record: {"text": record["text"].upper()})
    assert texts_in(found("saved/cache-*.arrow").train) == sorted(mapped["text"])


def test_a_saved_dataset_that_lacks_a_shard_says_so():
    table("a").save_to_disk("saved", num_shards=2)
    os.remove("saved/data-00001-of-00002.arrow")
    assert "Missing, though state.json lists them: saved/data-00001-of-00002.arrow" in notes("saved")


@pytest.mark.parametrize(
    ("splits", "train", "evaluation"),
    [
        (["train", "test", "unsupervised"], ["train"], ["test"]),
        (["train", "validation", "test"], ["train"], ["validation"]),
        (["train", "train_small", "eval"], ["train"], ["eval"]),
        (["train_sft", "test_sft"], ["train_sft"], ["test_sft"]),
        (["de", "en"], ["de", "en"], []),
    ],
)
def test_saved_splits(splits, train, evaluation):
    datasets.DatasetDict({split: table(split) for split in splits}).save_to_disk("saved")
    saved, files = datasets.load_from_disk("saved"), found("saved")
    assert texts_in(files.train) == sorted(text for split in train for text in saved[split]["text"])
    assert texts_in(files.evaluation) == sorted(text for split in evaluation for text in saved[split]["text"])
    assert [split for split in splits if f"saved/{split}/" not in notes("saved")] == train


def test_two_splits_for_training_get_a_warning():
    datasets.DatasetDict(train_sft=table("a"), train_gen=table("a")).save_to_disk("saved")
    assert "may hold the same records: train_sft, train_gen" in notes("saved")


def test_the_cache_of_load_dataset():
    files = {split: str(write_lines(f"{split}.jsonl", records(split))) for split in ("train", "test", "extra")}
    loaded = datasets.load_dataset("json", data_files=files)
    leave_cached_results(loaded["train"])
    loaded["train"].map(lambda record: record, new_fingerprint="mine")
    assert texts_in(found("built").train) == sorted(loaded["train"]["text"])
    assert texts_in(found("built").evaluation) == sorted(loaded["test"]["text"])
    assert all(name in notes("built") for name in ("json-extra.arrow", "cache-mine.arrow"))

    build = Path(loaded["train"].cache_files[0]["filename"]).parent
    shutil.copytree(build, build.with_name("0" * 40))
    with pytest.raises(InputError, match="2 builds of one dataset"):
        found("built")


def card(configs):
    DatasetCard(f"---\n{DatasetCardData(license='mit', configs=configs).to_yaml()}\n---\n# A card").save(
        "repo/README.md"
    )


def test_a_card_chooses_the_default_config_and_its_splits():
    for name in ("full/a", "full/b", "full/held", "sample/a", "stray"):
        write_lines(f"repo/{name}.jsonl", records(name))
    full = [{"split": "train", "path": "full/?.jsonl"}, {"split": "validation", "path": ["full/held.*"]}]
    card(
        [
            {"config_name": "sample", "data_files": "sample/*"},
            {"config_name": "full", "data_files": full, "default": True},
        ]
    )
    loaded, files = datasets.load_dataset("./repo"), found("repo")
    assert texts_in(files.train) == sorted(loaded["train"]["text"])
    assert texts_in(files.evaluation) == sorted(loaded["validation"]["text"])
    assert "lists for the dataset): repo/sample/, repo/stray.jsonl." in notes("repo")
    assert found("repo/sample").train == found("repo/s*/*.jsonl").train == ["repo/sample/a.jsonl"]


def test_several_configs_with_no_default_are_all_read_with_a_warning():
    for name in ("de", "en"):
        write_lines(f"repo/{name}/a.jsonl", records(name))
    card([{"config_name": name, "data_dir": name} for name in ("de", "en", "fr")])
    assert found("repo").train == ["repo/de/a.jsonl", "repo/en/a.jsonl"]
    assert "may hold the same records: de, en." in notes("repo")


@pytest.mark.parametrize("text", ["# No header", "---\nlicense: mit\n---\n", "---\nconfigs:\n- de\n- en\n---\n"])
def test_a_card_that_lists_no_files_changes_nothing(text):
    write("repo/README.md", text)
    assert (found(write("repo/a.txt", "a").parent).train, notes("repo")) == (["repo/a.txt"], "")


def test_a_broken_card_is_located():
    write("repo/README.md", "---\nlicense: mit\nconfigs:\n- config_name: a\n  data_files: *.txt\n---\n")
    with pytest.raises(InputError, match=r"(?s)repo/README.md:5: not YAML.*by a glob"):
        found("repo")


def hub_cache(*revisions):
    """The last revision is main. A file that two of them share is one blob."""
    repository = Path("hub/datasets--owner--name")
    for number, files in enumerate(revisions):
        commit = f"{9 - number}" * 40
        for name, text in files.items():
            blob = write(repository / "blobs" / hashlib.sha256(text.encode()).hexdigest(), text)
            link = repository / "snapshots" / commit / name
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(os.path.relpath(blob, link.parent))
        write(repository / "refs/main", commit)
    assert not scan_cache_dir("hub").warnings
    return repository


@pytest.mark.parametrize("under", ["", "/snapshots", "/snapshots/*", "/snapshots/*/data/*.txt", "/**/*.txt", "/**"])
def test_the_hubs_cache_gives_its_main_revision(under):
    repository = hub_cache({"data/a.txt": "a", "data/b.txt": "old"}, {"data/a.txt": "a", "data/b.txt": "new"})
    main = snapshot_download("owner/name", repo_type="dataset", cache_dir="hub", local_files_only=True)
    assert texts_in(found(f"{repository}{under}").train) == texts_in(Path(main).rglob("*.txt")) == ["a", "new"]
    assert f"(a revision other than main): {repository}/snapshots/{'9' * 40}/" in notes(f"{repository}{under}")


def test_a_hubs_cache_with_no_main_revision_or_with_a_download_under_way():
    repository = hub_cache({"a.txt": "old"}, {"a.txt": "new"})
    write(repository / "blobs/abc.incomplete", "ne")
    assert f"may be missing): {repository}/blobs/abc.incomplete" in notes(repository)
    (repository / "refs/main").unlink()
    with pytest.raises(InputError, match="2 revisions"):
        found(repository)
    assert texts_in(found(repository / "snapshots" / ("9" * 40)).train) == ["old"]


@pytest.mark.parametrize("mark", ["_delta_log/0.json", ".hoodie/hoodie.properties", "metadata/v1.metadata.json"])
def test_a_table_with_versions_is_read_only_by_a_glob(mark):
    write(f"table/{mark}", "{}")
    table("a").to_parquet("table/part-0.parquet")
    with pytest.raises(InputError, match=r"(?s)earlier versions.*'table/\*\*/\*.parquet'"):
        found("table")
    assert found("table/**/*.parquet").train == ["table/part-0.parquet"]


@pytest.mark.parametrize(
    "names",
    [
        ["train.txt", "test.txt"],
        ["training_set.txt", "eval.txt"],
        ["my_train_0.txt", "my_train_1.txt", "my_dev.txt"],
        ["train/a.txt", "train/b/c.txt", "val/a.txt", "testing/a.txt"],
        ["data/train-00000-of-00002.txt", "data/train-00001-of-00002.txt", "data/validation-00000-of-00001.txt"],
        ["latest.txt", "contest.txt", "strain.txt"],
    ],
)
def test_splits_by_name_are_those_of_datasets(names):
    for name in names:
        write(f"repo/{name}", name)
    loaded, files = datasets.load_dataset("./repo"), found("repo")
    held_out = loaded.get("validation") or loaded.get("test") or {"text": []}
    assert texts_in(files.train) == sorted(loaded["train"]["text"])
    assert texts_in(files.evaluation) == sorted(held_out["text"])
