"""Which split a file belongs to, by the words of its path."""

import functools
import os
import re
from collections.abc import Mapping, Sequence
from typing import Literal

from launcher.data.sources.left_out import some_of

Split = Literal["train", "validation", "test", "unused"]

# The words of the datasets library. To it `eval` is a test split; but beside one, it is what a run evaluates on.
SPLIT_WORDS: dict[str, Split] = {
    "train": "train",
    "training": "train",
    "validation": "validation",
    "valid": "validation",
    "val": "validation",
    "dev": "validation",
    "eval": "validation",
    "evaluation": "validation",
    "test": "test",
    "testing": "test",
}
# As a word of its own, also in trainData and TestSet; or run together, as in trainset.
SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(SPLIT_WORDS)})(?:set|data)?(?![a-z])")
CAMEL_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")
# Such as train, split=train and train-00000-of-00002.parquet, in which no other word could be the point.
ONLY_A_SPLIT = re.compile(rf"(\w+=)?({'|'.join(SPLIT_WORDS)})([-_]?(set|data))?([-_]?\d+(-of-\d+)?)?(\..*)?", re.I)


def assign_splits(files: Sequence[str], declared: Mapping[str, Split]) -> tuple[dict[str, Split], list[str]]:
    """The split of each file of a folder, and doubts about that. Names count only where something is named train."""
    named = _named_splits(files) | {file: [declared[file]] for file in files if file in declared}
    splits = {file: words[0] if words else "train" for file, words in named.items()}
    if not any(words[:1] == ["train"] for words in named.values()):
        return dict.fromkeys(files, "train"), doubts_about_names(files)
    unclear = [file for file, words in named.items() if "train" in words and len(set(words)) > 1]
    doubts = [f"Named for several splits, and taken as the first: {some_of(unclear)}."] if unclear else []
    unnamed = [file for file, words in named.items() if not words]
    if unnamed and any(split != "train" for split in splits.values()):
        doubts.append(f"Trained on, though named for no split: {some_of(unnamed)}.")
    return splits, doubts


def doubts_about_names(files: Sequence[str]) -> list[str]:
    """For files that are all trained on."""
    named = {file: words[0] if words else "train" for file, words in _named_splits(files).items()}
    if len(set(named.values())) < 2:  # The user chose them so.
        return []
    held_out = [file for file, split in named.items() if split != "train"]
    return [f"Trained on, though named like evaluation data: {some_of(held_out)}."]


def declared_splits(names: Sequence[str]) -> dict[str, Split | None]:
    """What to do with the splits that a dataset declares. If none is for training, their files' names decide."""
    exact = {name: SPLIT_WORDS[name] for name in names if name in SPLIT_WORDS}
    splits: dict[str, Split | None] = {name: exact.get(name, "unused") if name else None for name in names}
    for name in names:
        words = _splits_in(name)
        if words and words[0] not in exact.values():  # Such as train_sft.
            splits[name] = words[0]
    return splits if "train" in splits.values() else dict.fromkeys(names)


def _named_splits(files: Sequence[str]) -> dict[str, list[Split]]:
    if not re.search("|".join(SPLIT_WORDS), "/".join(files).lower()):  # Far quicker, for a folder of many files.
        return {file: [] for file in files}
    # What all the paths begin with tells none from another, as in dev_train.csv and dev_test.csv.
    shared = len(re.sub(r"[A-Za-z]+$", "", os.path.commonprefix(list(files))))
    in_name = functools.cache(_splits_in)
    named = {}
    for file in files:
        *folders, name = file[shared:].split("/")
        telling = [one for one in (*folders, name) if in_name(one)]
        plain = [in_name(one)[0] for one in telling if ONLY_A_SPLIT.fullmatch(one)]
        # A folder such as train_test_split holds both.
        named[file] = plain or [
            split for one in telling if one == name or len(set(in_name(one))) == 1 for split in in_name(one)
        ]
    return named


def _splits_in(name: str) -> list[Split]:
    words = SPLIT_WORD.findall(name.lower()) or SPLIT_WORD.findall(CAMEL_HUMP.sub(" ", name).lower())
    return [SPLIT_WORDS[word] for word in words]
