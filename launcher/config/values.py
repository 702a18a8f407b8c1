"""Values as people type them, turned into the type of their setting; and back into text."""

import math
import operator
import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from launcher.config.fields import LARGEST, Spec
from launcher.errors import InputError, closest, shorten

TRUE, FALSE = {"true", "1", "yes", "on", "y"}, {"false", "0", "no", "off", "n"}
NUMBER = r"[+-]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][+-]?\d{1,3})?"


class Number(str):
    """A JSON number as it was written, so that `2.40` can still serve as a name."""

    def __repr__(self) -> str:
        return str(self)


def canonical_key(key: str) -> str:
    return re.sub(r"[-\s]", "_", key.strip()).lower()


def match_key(key: str, known: Iterable[str]) -> str | None:
    """The known key that `key` spells, in any letter case and with any separators."""
    wanted = canonical_key(key).replace("_", "")
    return next((name for name in known if name.replace("_", "") == wanted), None)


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


def likely_typo_of(key: str, known: Iterable[str]) -> str | None:
    key, known = canonical_key(key), list(known)
    if OTHER_NAMES.get(key) in known:
        return OTHER_NAMES[key]
    # Similarity ratios miss swapped letters in very short keys, such as rl for lr.
    swapped = next((name for name in known if len(key) <= 5 and sorted(name) == sorted(key)), None)
    return swapped or closest(key, known, cutoff=0.8)


def parse_value(spec: Spec, raw: Any, where: str) -> Any:
    """`raw` as the type of `spec`, within its bounds. `where` is its file and line, or the like."""
    try:
        value = _convert(spec, raw)
        if not isinstance(value, str) and not all(
            getattr(operator, name)(value, limit) for name, limit in spec.bounds.items()
        ):
            raise ValueError
    except ValueError as error:
        near = closest(str(raw).lower(), spec.words)
        detail = f"Did you mean {near}? " if near else f"{error} " if str(error) else ""
        raise InputError(
            f"{spec.key} cannot be {shorten(raw)} ({where}).", f"{detail}It takes {spec.expects}."
        ) from None
    return value


def _convert(spec: Spec, raw: Any) -> Any:
    if spec.kind is tuple:
        return tuple(_text(item) for item in (raw if isinstance(raw, list | tuple) else [raw]) if item != "")
    if isinstance(raw, list | tuple | dict):
        raise ValueError
    word = str(raw).strip().lower()
    if word in spec.words:
        return word
    if spec.kind is str:
        return _text(raw)
    if spec.kind is bool and word.removesuffix(".0") in TRUE | FALSE:
        return word.removesuffix(".0") in TRUE
    if spec.kind in (int, float):
        return _number(word, whole=spec.kind is int)
    raise ValueError


def _text(raw: Any) -> str:
    if isinstance(raw, bool | list | dict) or raw is None:
        raise ValueError("Put it in quotes if it is a name.")
    if "\0" in str(raw):
        raise ValueError("No program can be given a NUL character.")
    if not str(raw).isascii() and re.search("[\ud800-\udc7f\udd00-\udfff]", raw):
        raise ValueError("It holds half of a Unicode surrogate pair.")
    return str(raw)


def _number(word: str, whole: bool) -> float:
    if re.fullmatch(r"[+-]?\d+(,\d+)+(\.\d+)?", word):
        raise ValueError("A comma may group thousands or mark decimals; write the number without one.")
    if len(word) > 100 or not re.fullmatch(NUMBER, word):
        raise ValueError
    if whole and re.fullmatch(r"[1-9]\d{0,2}\.000", word):
        raise ValueError(f"It may mean {word[:-4]} or {word.replace('.', '')}; write one of those.")
    exact = Decimal(word)
    if abs(exact) > LARGEST or not math.isfinite(float(exact)):
        raise ValueError(f"It is larger than {LARGEST:.0e}.")
    if whole and exact != int(exact):
        raise ValueError
    return int(exact) if whole else float(exact)


def as_text(value: Any) -> str:
    """The spelling that `parse_value` reads back. Whole numbers have no decimal point."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None else str(value)
