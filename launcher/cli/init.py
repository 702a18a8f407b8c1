"""`fmlaunch init`."""

import json
import os
from pathlib import Path

import click

from launcher.cli.messages import value_text
from launcher.cli.options import Command, json_option, print_json
from launcher.config.fm9g.import_wrapper import ImportedWrapper, import_wrapper
from launcher.config.locate import BUNDLED, DATASET, MODEL, SITE_DEFAULTS, TRAIN
from launcher.config.settings import TRAIN_SPECS
from launcher.console import columns
from launcher.errors import InputError


@click.command("init", cls=Command)
@click.option("--from", "wrapper", type=click.Path(path_type=Path), help="Your edited wrapper, to take defaults from.")
@json_option
def init_command(wrapper: Path | None, as_json: bool) -> None:
    """Lay out a working folder here. Nothing is overwritten."""
    bundled = (path for folder in (TRAIN, MODEL, DATASET) for path in sorted((BUNDLED / folder).glob("*.json")))
    files = {path.relative_to(BUNDLED): path.read_text() for path in bundled}
    imported = import_wrapper(wrapper) if wrapper else ImportedWrapper()
    if imported.taken:
        sections: dict[str, dict[str, object]] = {}
        for key, value in imported.taken.items():
            sections.setdefault("pretrain" if key in TRAIN_SPECS else "launch", {})[key] = value
        files[SITE_DEFAULTS] = json.dumps(sections, indent=2, ensure_ascii=False) + "\n"
        if os.path.lexists(SITE_DEFAULTS) and SITE_DEFAULTS.read_bytes() != files[SITE_DEFAULTS].encode():
            raise InputError(f"{SITE_DEFAULTS} exists.", f"Move it away, or add these to it: {json.dumps(sections)}")
    kept = [path for path in files if os.path.lexists(path)]
    written = [path for path in files if path not in kept]
    for path in written:
        path.parent.mkdir(exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(files[path])
    if as_json:
        print_json({"written": written, "kept": kept, **vars(imported)})
        return
    rows = [("kept" if path in kept else "wrote", str(path)) for path in files]
    rows += [("took", f"{key} {value_text(value)}") for key, value in imported.taken.items()]
    rows += [("took", "nothing: its defaults are the stock wrapper's")] * bool(wrapper and not imported.taken)
    click.echo(columns(rows + [("left", text) for text in imported.left]))
