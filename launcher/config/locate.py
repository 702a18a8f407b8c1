"""Finding a config: as a path, then under the working directory, then among the bundled ones."""

import os
from pathlib import Path

from launcher.errors import InputError, closest, shorten

PACKAGE = Path(__file__).resolve().parents[1]
# A wheel has the data folders inside the package; a checkout has them beside it.
BUNDLED = PACKAGE / "_bundled" if (PACKAGE / "_bundled").is_dir() else PACKAGE.parent
TRAIN, MODEL, DATASET = "train_configs", "model_configs", "dataset_configs"
SITE_DEFAULTS = Path(TRAIN, "defaults.json")
FILE_ENDINGS = (
    ".json",
    ".jsonl",
    ".txt",
    ".model",
    ".pt",
    ".bin",
    ".csv",
    ".tsv",
    ".gz",
    ".parquet",
    ".safetensors",
)


def find_config(folder: str, name: str) -> Path | None:
    """The file that `name` means among the configs of `folder`, one of TRAIN, MODEL and DATASET."""
    stem = name.removesuffix(".json")
    candidates = []
    if name.lower().endswith(".json") or "/" in name:
        candidates.append(Path(os.path.expanduser(name)))
    for spelling in (stem, stem.strip().lower()):
        candidates += [Path(folder, f"{spelling}.json"), BUNDLED / folder / f"{spelling}.json"]
    # os.path, unlike pathlib, answers no for a name that is too long.
    return next((path for path in candidates if os.path.isfile(path)), None)


def config_names(folder: str) -> list[str]:
    return sorted({path.stem for root in (Path(), BUNDLED) for path in (root / folder).glob("*.json")} - {"defaults"})


def config_name(name: str) -> str:
    return Path(name).name.removesuffix(".json")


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
