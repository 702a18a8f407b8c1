"""A job as it is handed to other machines: its settings and config files, frozen when it is submitted."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.config.keys import match_key
from launcher.config.loose_json import plain
from launcher.config.reader import read_config
from launcher.config.settings import Settings, StoredSettings
from launcher.errors import InputError
from launcher.launch.plan import LaunchPlan
from launcher.runs.paths import RunPaths
from launcher.storage import FORMAT, Json, digest, read_json, write_text


@dataclass(frozen=True)
class Job:
    settings: Settings
    directory: str
    configs: Json
    """The content of the model config and the dataset config, by setting."""

    @classmethod
    def freeze(cls, plan: LaunchPlan) -> "Job":
        files = {"model_config": plan.job.model.config_path}
        if not (plan.settings.bundled and plan.settings.train.data):
            files["dataset_config"] = plan.job.data.dataset_config
        readable = {
            key: Path(path)
            for key, path in files.items()
            if plan.settings.launch.pass_settings and os.path.isfile(path)
        }
        configs = {key: _standalone(path) for key, path in readable.items()}
        # A config that names its own code has to stay beside it.
        configs = {key: content for key, content in configs.items() if "auto_map" not in content}
        counts = {
            key: plan.settings[key].value for key in ("nnodes", "n_gpus") if plan.is_remote and plan.settings[key].value
        }
        return cls(plan.requested.derive("the job", **counts), os.getcwd(), configs)

    @classmethod
    def read(cls, path: Path) -> "Job":
        content = read_json(path)
        if not content:
            raise InputError(f"Cannot read the job {path}.", "All nodes need the work folder, at the same path.")
        return cls(
            Settings.from_stored(StoredSettings.model_validate(content["settings"])),
            content["directory"],
            content["configs"],
        )

    @property
    def text(self) -> str:
        """JSON in ASCII, a setting a line: no line of it can be taken for a directive, or end a here-document."""
        stored = self.settings.to_stored().to_json()
        given = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in stored["given"].items())
        return (
            f'{{"format": {FORMAT}, "directory": {json.dumps(self.directory)},\n'
            f' "settings": {{"extra_args": {json.dumps(stored["extra_args"])}, "given": {{\n{given}}}}},\n'
            f' "configs": {json.dumps(self.configs)}}}'
        )

    @property
    def paths(self) -> RunPaths:
        paths = RunPaths.of(self.settings)
        return RunPaths(os.path.normpath(os.path.join(self.directory, paths.work_dir)), paths.run_id, paths.exp_group)

    @property
    def file(self) -> Path:
        return self.paths.logs / "jobs" / f"{digest(self.text, 12)}.json"

    def write(self) -> Path:
        self.file.parent.mkdir(parents=True, exist_ok=True)
        write_text(self.file, self.text + "\n")
        return self.file

    def thaw_configs(self) -> dict[str, str]:
        """Writes the frozen configs as files, and returns their paths by setting."""
        files = {key: self.file.with_name(f"{key}-{digest(content, 12)}.json") for key, content in self.configs.items()}
        for key, path in files.items():
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                write_text(path, json.dumps(self.configs[key], indent=1))
        return {key: str(path) for key, path in files.items()}


def _standalone(path: Path) -> Any:
    """A config's content, with the paths that start at its own folder made absolute."""
    content = plain(read_config(path)[0])
    for entry in content if isinstance(content, list) else [content]:
        for key in entry if isinstance(entry, dict) else ():
            if match_key(key, ["transforms"]) and isinstance(entry[key], str) and entry[key]:
                entry[key] = os.path.abspath(path.parent / os.path.expanduser(entry[key]))
    return content
