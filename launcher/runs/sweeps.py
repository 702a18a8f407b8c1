"""A sweep's record: which runs belong to it, and the settings in which they differ."""

from pathlib import Path

from launcher.storage import Json, read_json, write_json


def _path(work_dir: str, name: str) -> Path:
    return Path(work_dir, "sweeps", f"{name}.json")


def read_sweep(work_dir: str, name: str) -> Json | None:
    return None if "/" in name else read_json(_path(work_dir, name))


def record_sweep(work_dir: str, name: str, runs: Json) -> None:
    """Adds to what it had, so that a grid can be widened later."""
    _path(work_dir, name).parent.mkdir(parents=True, exist_ok=True)
    earlier = read_sweep(work_dir, name) or {"runs": {}}
    write_json(_path(work_dir, name), {"name": name, "runs": earlier["runs"] | runs})
