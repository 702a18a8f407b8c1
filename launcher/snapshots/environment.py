"""The Python environment that the ranks run in, read from its folders, since it need not be fmlaunch's own."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlparse

from launcher.launch.command import EntryPoint

SITE_FOLDER_NAMES = ("site-packages", "dist-packages")


def site_folders(entry_point: EntryPoint) -> list[Path]:
    """In the order in which Python searches them."""
    programs = Path(entry_point.torchrun[0]).parent
    if programs != Path(sys.executable).parent and (found := sorted(programs.parent.glob("lib/python*/*-packages"))):
        return found
    return [Path(folder) for folder in sys.path if Path(folder).name in SITE_FOLDER_NAMES]


def package_versions(sites: list[Path]) -> dict[str, str]:
    """By name. A folder such as `torch-2.13.0.dist-info` says both, so no file is opened."""
    versions: dict[str, str] = {}
    for site in sites:
        for folder in site.glob("*.dist-info"):
            name, _, version = folder.stem.partition("-")
            versions.setdefault(name.lower().replace("_", "-"), version)
    return dict(sorted(versions.items()))


def editable_folders(sites: list[Path]) -> Iterator[str]:
    """The checkouts that `pip install --editable`, or a .pth file, has linked."""
    for site in sites:
        for file in site.glob("*.dist-info/direct_url.json"):
            with contextlib.suppress(OSError, ValueError, KeyError):
                origin = json.loads(file.read_bytes())
                if origin["dir_info"]["editable"]:
                    yield unquote(urlparse(origin["url"]).path)
        for file in site.glob("*.pth"):  # `setup.py develop` and `conda develop` write only these.
            with contextlib.suppress(OSError):
                lines = map(str.rstrip, os.fsdecode(file.read_bytes()).splitlines())
                yield from (str(site / line) for line in lines if line and not line.startswith(("#", "import ")))
