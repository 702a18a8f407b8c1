"""Laying out a working folder."""

import json
import os
from pathlib import Path

from launcher.config.fields import SettingValue
from launcher.config.fm9g.import_wrapper import ImportedWrapper, import_wrapper
from launcher.config.locate import BUNDLED, DATASET, MODEL, SITE_DEFAULTS, TRAIN, configs_named
from launcher.config.settings import TRAIN_SPECS
from launcher.errors import InputError
from launcher.storage import Record


class InitReport(Record):
    """The fields of `fmlaunch init --json`."""

    written: list[str]
    kept: list[str]
    """Files that were there already."""
    taken: dict[str, SettingValue]
    """From the wrapper."""
    left: list[str]


def init_folder(wrapper: Path | None) -> InitReport:
    """Copies the bundled configs here, and makes the edits in `wrapper` the site's defaults. It overwrites nothing."""
    files = {
        path.relative_to(BUNDLED): path.read_text()
        for folder in (TRAIN, MODEL, DATASET)
        for path in sorted((BUNDLED / folder).glob("*.json"))
    }
    imported = import_wrapper(wrapper) if wrapper else ImportedWrapper()
    if imported.taken:
        files[SITE_DEFAULTS] = _site_defaults_text(imported.taken)
    written, kept = [], []
    for path, text in files.items():
        # A copy in JSON would take the place of the user's own in YAML.
        own = [path] if os.path.lexists(path) else configs_named(path.parent, path.stem)
        if own:
            kept.append(str(own[0]))
            continue
        path.parent.mkdir(exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
        written.append(str(path))
    return InitReport(written=written, kept=kept, taken=imported.taken, left=imported.left)


def _site_defaults_text(taken: dict[str, SettingValue]) -> str:
    sections: dict[str, dict[str, SettingValue]] = {}
    for key, value in taken.items():
        sections.setdefault("pretrain" if key in TRAIN_SPECS else "launch", {})[key] = value
    text = json.dumps(sections, indent=2, ensure_ascii=False) + "\n"
    own = configs_named(TRAIN, SITE_DEFAULTS.stem)
    if own and own[0].read_bytes() != text.encode():
        raise InputError(f"{own[0]} exists.", f"Move it away, or add these to it: {json.dumps(sections)}")
    return text
