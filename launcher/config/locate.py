"""Finding a config: as a path, then under the working directory, then among the bundled ones."""

import os
from pathlib import Path

from launcher.errors import InputError, closest, shorten

PACKAGE = Path(__file__).resolve().parents[1]
# A wheel has the data folders inside the package; a checkout has them beside it.
BUNDLED = PACKAGE / "_bundled" if (PACKAGE / "_bundled").is_dir() else PACKAGE.parent
TRAIN, MODEL, DATASET = "train_configs", "model_configs", "dataset_configs"
SITE_DEFAULTS = Path(TRAIN, "defaults.json")
YAML_ENDINGS = (".yaml", ".yml")
# Of two configs with one name, that of the earlier ending is read.
CONFIG_ENDINGS = (".json", *YAML_ENDINGS)
FILE_ENDINGS = (
    *CONFIG_ENDINGS,
    ".jsonl",
    ".txt",
    ".model",
    ".jinja",
    ".pt",
    ".bin",
    ".csv",
    ".tsv",
    *(".gz", ".bz2", ".xz", ".zst", ".zstd"),
    ".arrow",
    ".parquet",
    ".safetensors",
)


def find_config(folder: str, name: str) -> Path | None:
    """The file that `name` means among the configs of `folder`, one of TRAIN, MODEL and DATASET."""
    stem, ending = _split_ending(name)
    candidates = [Path(os.path.expanduser(name))] if ending or "/" in name else []
    endings = [ending] if ending else CONFIG_ENDINGS
    for spelling in (stem, stem.strip().lower()):
        candidates += [root / folder / f"{spelling}{one}" for root in (Path(), BUNDLED) for one in endings]
    # os.path, unlike pathlib, answers no for a name that is too long.
    return next((path for path in candidates if os.path.isfile(path)), None)


def configs_named(folder: Path | str, stem: str) -> list[Path]:
    """The files of that name in `folder`, in any format. The first is the one that is read."""
    paths = (Path(folder, stem + ending) for ending in CONFIG_ENDINGS)
    return [path for path in paths if os.path.isfile(path)]


def is_yaml(path: Path) -> bool:
    return path.suffix.lower() in YAML_ENDINGS


def config_names(folder: str) -> list[str]:
    paths = (path for root in (Path(), BUNDLED) for path in (root / folder).glob("*"))
    return sorted({path.stem for path in paths if path.suffix in CONFIG_ENDINGS} - {SITE_DEFAULTS.stem})


def config_name(name: str) -> str:
    return _split_ending(Path(name).name)[0]


def _split_ending(name: str) -> tuple[str, str]:
    """The ending is "" unless it is that of a config: `2.4b` has none."""
    stem, ending = os.path.splitext(name)
    return (stem, ending) if ending.lower() in CONFIG_ENDINGS else (name, "")


def missing_config(folder: str, name: str) -> InputError:
    known = config_names(folder)
    near = closest(name.lower(), known)
    kind = folder.removesuffix("s").replace("_", " ")
    return InputError(
        f"No {kind} {shorten(name)}: it is no file, and not in {folder}/.",
        (f"Did you mean {near}? " if near else "") + f"Known: {', '.join(known[:20])}.",
    )


def is_hub_name(name: str) -> bool:
    """Whether a name that is not on disk reads like `owner/repo` rather than like a mistyped path."""
    parts = name.split("/")
    return (
        len(parts) <= 2
        and all(part[:1].isalnum() and all(c.isalnum() or c in "._-" for c in part) for part in parts)
        and not os.path.exists(parts[0])
        and not name.lower().endswith(FILE_ENDINGS)
    )


def cached_hub_file(repo: str, name: str) -> Path | None:
    """A file of a hub model, if Hugging Face's cache has it. The hub is not asked."""
    from huggingface_hub import try_to_load_from_cache

    try:
        found = try_to_load_from_cache(repo, name)
    except ValueError:  # No model could have such a name.
        return None
    return Path(found) if isinstance(found, str) else None
