"""Keys as people spell them, and the settings that they most likely mean."""

import re
from collections.abc import Iterable

from launcher.errors import closest

# What transformers, torchrun and Slurm call our settings.
OTHER_NAMES = {
    "learning_rate": "lr",
    "max_steps": "train_iters",
    "num_train_epochs": "epochs",
    "warmup_steps": "warmup_iters",
    "save_steps": "save_iters",
    "eval_steps": "eval_iters",
    "logging_steps": "log_iters",
    "per_device_train_batch_size": "batch_size",
    "gradient_accumulation_steps": "grad_accum",
    "gradient_checkpointing": "use_checkpoint",
    "max_grad_norm": "clip_grad",
    "model_name_or_path": "pretrained_model",
    "output_dir": "work_dir",
    "nproc_per_node": "n_gpus",
    "gpus_per_node": "n_gpus",
    "gpu": "gpu_type",
}


def canonical_key(key: str) -> str:
    """In lower case, with underscores."""
    return re.sub(r"[-\s]", "_", key.strip()).lower()


def match_key(key: str, known: Iterable[str]) -> str | None:
    """The known key that `key` spells, in any letter case and with any separators."""
    wanted = canonical_key(key).replace("_", "")
    return next((name for name in known if name.replace("_", "") == wanted), None)


def likely_typo_of(key: str, known: Iterable[str]) -> str | None:
    """The known key that `key` almost surely stands for, though it does not spell it."""
    key, known = canonical_key(key), list(known)
    if OTHER_NAMES.get(key) in known:
        return OTHER_NAMES[key]
    # Similarity ratios miss swapped letters in very short keys, such as rl for lr.
    swapped = next((name for name in known if len(key) <= 5 and sorted(name) == sorted(key)), None)
    return swapped or closest(key, known, cutoff=0.8)


def is_comment(key: str) -> bool:
    """Whether a key is one of those that people use for a comment in JSON."""
    return key.startswith(("_comment", "__", "//", "#", "$")) or key.lower() in ("comment", "description")
