"""A launch as it is handed to other processes: its settings and config files, frozen when it is submitted."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import cast

from pydantic import JsonValue

import launcher
from launcher import formats
from launcher.config.dataset import SOURCE_SPECS
from launcher.config.fields import FieldSpec
from launcher.config.keys import match_key
from launcher.config.loose_json import LocatedObject, plain
from launcher.config.reader import read_config
from launcher.config.settings import Settings, StoredSettings
from launcher.errors import FailureKind, InputError, LaunchError
from launcher.launch.plan import LaunchPlan, awaits_model
from launcher.runs.job_files import NAME_DIGEST_LENGTH, config_name, write_if_different
from launcher.runs.paths import RunPaths
from launcher.runs.record import Code
from launcher.storage import RecordFile, digest, versioned


class FrozenJob(RecordFile):
    """Job scripts hold one as text, so a job that waited through an upgrade is read by the later fmlaunch."""

    FORMAT = formats.JOB

    version: str = "0.1.0"
    """Of the fmlaunch that wrote it. The first release did not say."""
    directory: str
    settings: StoredSettings
    configs: dict[str, object]
    """The content of the model config and the dataset config, by setting."""
    code: Code | None = None

    @classmethod
    def of(cls, plan: LaunchPlan) -> "FrozenJob":
        settings, topology = plan.requested, plan.topology
        if topology.is_remote:
            settings = settings.derive("the job", nnodes=topology.nnodes)
            if topology.devices.per_node:
                settings = settings.derive("the job", n_gpus=topology.devices.per_node)
        return cls(
            version=launcher.__version__,
            directory=os.getcwd(),
            settings=settings.to_stored(),
            configs=_configs_of(plan),
            code=plan.code,
        )

    @classmethod
    def load(cls, path: Path) -> "FrozenJob":
        job = cls.read(path)
        if not job and path.is_file():
            raise LaunchError(
                f"The job {path} fails its checksum: it is damaged, or the settings in the job's script were edited.",
                "`fmlaunch resume` writes both again, and takes flags for what is to change; "
                "a script from --dry-run needs another dry run. "
                'To run an edited script as it is, delete its line with "checksum".',
                FailureKind.DAMAGE,
            )
        if not job:
            raise InputError(f"Cannot read the job {path}.", "All nodes need the work folder, at the same path.")
        return job

    @property
    def requested(self) -> Settings:
        return Settings.from_stored(self.settings, self.version)

    @property
    def text(self) -> str:
        """JSON in ASCII, a setting per line: no line of it can be taken for a directive, or end a here-document.

        The checksum has a line of its own, for whoever edits a script to delete.
        """
        stored = self.settings.to_json()
        given = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in stored["given"].items())
        code = f' "code": {json.dumps(self.code.to_json())},\n' if self.code else ""
        first = f'{{"format": {self.FORMAT.version}, "version": {json.dumps(self.version)},\n'
        rest = (
            f' "directory": {json.dumps(self.directory)},\n'
            f' "settings": {{"extra_args": {json.dumps(stored["extra_args"])}, "given": {{\n{given}}}}},\n'
            f'{code} "configs": {json.dumps(self.configs)}}}'
        )
        checksum = versioned(json.loads(first + rest), self.FORMAT)["checksum"]
        return f'{first} "checksum": "{checksum}",\n{rest}'

    @property
    def paths(self) -> RunPaths:
        """Absolute."""
        paths = RunPaths.of(self.requested)
        return RunPaths(os.path.normpath(os.path.join(self.directory, paths.work_dir)), paths.run_id, paths.exp_group)

    @property
    def file(self) -> Path:
        return self.paths.jobs / f"{digest(self.text, NAME_DIGEST_LENGTH)}.json"

    def save(self) -> Path:
        file = self.file
        write_if_different(file, self.text + "\n")
        return file

    def thaw_configs(self) -> dict[str, str]:
        """Writes the frozen configs as files, and returns their paths by setting."""
        folder, files = self.paths.jobs, {}
        for key, content in self.configs.items():
            path = folder / config_name(key, content)
            write_if_different(path, json.dumps(content, indent=1))  # One from an earlier start may be damaged.
            files[key] = str(path)
        return files


def _configs_of(plan: LaunchPlan) -> dict[str, object]:
    if not plan.requested.entry.pass_settings:
        return {}
    files = {"model_config": plan.job.model.config_path}
    if plan.predecessor and awaits_model(plan.requested) and not plan.requested.chosen("model_config"):
        files = {}  # The model may bring its own.
    if not (plan.entry_point.is_bundled and plan.job.data.data):
        files["dataset_config"] = plan.job.data.dataset_config
    configs: dict[str, object] = {}
    for key, path in files.items():
        if os.path.isfile(path):
            content = _standalone(Path(path), SOURCE_SPECS if key == "dataset_config" else {})
            # A config that names its own code has to stay beside it.
            if not (isinstance(content, dict) and "auto_map" in content):
                configs[key] = content
    return configs


def _standalone(path: Path, specs: Mapping[str, FieldSpec]) -> JsonValue:
    """A config's content, with the paths that start at its own folder made absolute. `specs` are of its entries."""
    written = read_config(path)[0]
    entries = [_standalone_entry(entry, specs) for entry in (written if isinstance(written, list) else [written])]
    return entries if isinstance(written, list) else entries[0]


def _standalone_entry(written: object, specs: Mapping[str, FieldSpec]) -> JsonValue:
    entry = plain(written)
    if isinstance(written, LocatedObject):
        for key, value in written.items():
            name = match_key(key, specs)
            if name and specs[name].kind is str and isinstance(value, str):
                entry[key] = str(value)  # A bare 2024.10 or `no` is a name here, and must stay as it was written.
            if name == "transforms" and isinstance(value, str) and value:
                entry[key] = os.path.abspath(written.path.parent / os.path.expanduser(value))
    return cast(JsonValue, entry)
