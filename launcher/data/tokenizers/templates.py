"""Chat templates as files: the one that `chat_template` names, and those of an export."""

import json
import os
import shutil
from pathlib import Path

from launcher.config.locate import is_hub_name
from launcher.config.reader import read_text
from launcher.errors import InputError, first_line

Templates = dict[str, str]
"""Jinja sources, by name. Nearly every tokenizer has only the default one."""
DEFAULT, FOR_TOOLS = "default", "tool_use"
DEFAULT_FILE, OTHERS_FOLDER = "chat_template.jinja", "additional_chat_templates"
# In the order in which transformers prefers them.
TEMPLATE_FILES = (DEFAULT_FILE, "tokenizer_config.json", "chat_template.json")
KINDS = "a Jinja file, or the folder or hub name of a tokenizer that has a template"


def as_templates(stored: object) -> Templates:
    """From a tokenizer's `chat_template`: a source, sources by name, or a list of names and sources."""
    if isinstance(stored, list):
        stored = {entry.get("name"): entry.get("template") for entry in stored if isinstance(entry, dict)}
    named = stored if isinstance(stored, dict) else {DEFAULT: stored}
    return {str(name): source for name, source in named.items() if source and isinstance(source, str)}


def read_templates(name: str) -> Templates:
    """What the setting `chat_template` names. Only a template's files are read, so no code of a tokenizer runs."""
    if os.path.isfile(name):
        templates = _in_file(Path(name))
    elif os.path.isdir(name):
        templates = _in_folder(Path(name))
    elif is_hub_name(name):
        templates = _in_folder(_download(name))
    else:
        raise InputError(f"There is no chat template at {name}.", f"chat_template is {KINDS}.")
    if not templates:
        raise InputError(f"{name} holds no chat template.", f"chat_template is {KINDS}.")
    return templates


def write_templates(templates: Templates, folder: Path) -> None:
    """In place of those that a tokenizer has saved there."""
    (folder / DEFAULT_FILE).unlink(missing_ok=True)
    shutil.rmtree(folder / OTHERS_FOLDER, ignore_errors=True)
    for name, source in templates.items():
        path = folder / DEFAULT_FILE if name == DEFAULT else folder / OTHERS_FOLDER / f"{Path(name).name}.jinja"
        path.parent.mkdir(exist_ok=True)
        path.write_text(source, encoding="utf-8")


def _in_folder(folder: Path) -> Templates:
    others = {path.stem: read_text(path)[0] for path in sorted(folder.glob(f"{OTHERS_FOLDER}/*.jinja"))}
    files = (folder / name for name in TEMPLATE_FILES if (folder / name).is_file())
    return next(filter(None, map(_in_file, files)), {}) | others


def _in_file(path: Path) -> Templates:
    text, _ = read_text(path)
    if path.suffix != ".json":
        return as_templates(text if "{{" in text or "{%" in text else None)
    try:
        content = json.loads(text)
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {first_line(error)}", f"chat_template is {KINDS}.") from None
    return as_templates(content.get("chat_template") if isinstance(content, dict) else None)


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=[*TEMPLATE_FILES, f"{OTHERS_FOLDER}/*.jinja"]))
    except Exception as error:  # From the hub, the network or the file system.
        problem = f"There is no file {name}, and no chat template could be fetched under that name: {first_line(error)}"
        raise InputError(problem, f"chat_template is {KINDS}.") from None
