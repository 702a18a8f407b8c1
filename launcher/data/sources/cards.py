"""A dataset card: the README.md whose YAML header lists the files of each config of a Hugging Face dataset."""

import glob
import os
import re
from pathlib import Path

from launcher.config.loose_json import plain
from launcher.config.yaml import parse_yaml
from launcher.data.sources.compression import reading
from launcher.data.sources.readers import has_data_name
from launcher.errors import InputError
from launcher.storage import JsonObject

FilesBySplit = dict[str, list[str]]
"""The split is "" where the card names none."""

HEADER = re.compile(r"\s*---[ \t]*\n(.*?\n)---", re.S)
# The rest of a header may be many times as long, and YAML is slow to parse.
CONFIGS = re.compile(r"^configs:.*\n(?:[ #-].*\n|\n)*", re.M)
LONGEST_CARD = 2**22


def configs_on_card(folder: str) -> dict[str, FilesBySplit]:
    """The default config, or else all, by name. A partial download has only some of them here."""
    present: dict[str, FilesBySplit] = {}
    for config in _configs(Path(folder, "README.md")):
        name, files = str(config.get("config_name", "default")), _files_of(config, folder)
        if files and (name == "default" or config.get("default") is True):
            return {name: files}
        if files:
            present[name] = files
    return present


def _configs(card: Path) -> list[JsonObject]:
    if not card.is_file():
        return []
    with reading(str(card)), card.open(encoding="utf-8-sig", errors="replace") as file:
        text = file.read(LONGEST_CARD)
    header = HEADER.match(text)
    block = CONFIGS.search(text, header.start(1), header.end(1)) if header else None
    if not block:
        return []
    try:
        # The empty lines keep the numbers of the others.
        configs = plain(parse_yaml("\n" * text.count("\n", 0, block.start()) + block[0], card))["configs"]
    except InputError as error:
        raise InputError(error.message, "Mend the card, or name the files by a glob, which does not read it.") from None
    # Early cards list only the names of their configs.
    return [config for config in configs if isinstance(config, dict)] if isinstance(configs, list) else []


def _files_of(config: JsonObject, folder: str) -> FilesBySplit:
    data_dir = str(config.get("data_dir") or "")
    listed = config.get("data_files") or ("**" if data_dir else [])
    if isinstance(listed, dict):
        listed = [{"split": split, "path": path} for split, path in listed.items()]
    files: FilesBySplit = {}
    for entry in _as_list(listed):
        split, patterns = (entry.get("split", ""), entry.get("path")) if isinstance(entry, dict) else ("", entry)
        for pattern in _as_list(patterns):
            matches = glob.glob(os.path.join(data_dir, str(pattern)), root_dir=folder, recursive=True)
            for match in filter(has_data_name, sorted(matches)):
                files.setdefault(str(split), []).append(os.path.join(folder, os.path.normpath(match)))
    return files


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]
