"""What can be told about the user's script or module before the launch, without running it."""

import os

from launcher.config.launching import is_module_name
from launcher.config.settings import Settings
from launcher.errors import InputError
from launcher.launch.findings import Findings


def check_entry(settings: Settings, findings: Findings) -> None:
    if settings.entry.module:
        _check_module(settings, findings)
    elif not os.path.isfile(settings.entry.script):
        findings.block(InputError(f"{settings.describe('entry')} does not exist.", "Name a Python script."))


def _check_module(settings: Settings, findings: Findings) -> None:
    """Only its form: `setup` lines or a container may be what makes it importable."""
    name = settings.entry.module
    if is_module_name(name):
        return
    hint = "It reads like my_package.train. Its arguments go after `--`."
    if name.endswith(".py") or "/" in name:
        hint = f"Write --module {name.removesuffix('.py').strip('./').replace('/', '.')}, or --entry {name}."
    findings.block(InputError(f"{settings.describe('module')} is no module's name.", hint), certain=True)
