"""The entry point's arguments: written by the launcher, and read back by the bundled entry point."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from launcher.config.settings import TRAIN_SPECS, build
from launcher.config.training import TrainSettings
from launcher.config.values import as_text, canonical_key, parse_value
from launcher.errors import InputError, closest, shorten

VOCAB = "./tokenizer/vocab.txt"
SWITCHES = ("offload", "load_grad", "async_save")
LOADER = (
    "dataloader_num_threads",
    "dataloader_prefetch",
    "dataloader_num_workers",
    "dataloader_prefetch_factor",
)
# The wrapper's order, which `entry` scripts that read sys.argv may rely on.
ORDER = """
    batch_size train_iters save_iters save_name max_length lr inspect_iters warmup_iters drop_iters
    lr_scheduler offload vocab flash tensorboard_all_tasks ignore_cuda_oom stop_when_end only_run_dataloader
    eps strict_state_dict only_load_model resume_no_optimze tokenizer_path weight_decay tp_size
    parallel_load_datastate load_dataloader_ckpt drop_begin drop_rate use_checkpoint
"""
# New settings that the wrapper's own flags carry.
CARRIED = ("model_config", "weight_decay", "offload")
PLACES = ("save", "save_name", "save_model", "vocab", "log_dir", "tensorboard", "cache_dir")
ALIASES = {"dataset": "dataset_config", "load": "resume_ckpt"}


@dataclass(frozen=True)
class Places:
    """Where the entry point reads and writes, spelled as it will see them."""

    model_config: str
    dataset: str
    save: str
    save_model: str
    log_dir: str
    tensorboard: str
    load: str
    cache_dir: str


def wrapper_args(train: TrainSettings, places: Places, bundled: bool = False) -> list[str]:
    def pair(key: str) -> list[str]:
        value = getattr(train, key)
        return [TRAIN_SPECS[key].flag, as_text(int(value) if isinstance(value, bool) else value)]

    special = {
        "save_name": ["--save-name", "fm9g_live_checkpoint"],
        "vocab": ["--vocab", VOCAB],
        "weight_decay": ["--weight-decay", as_text(train.weight_decay)],
        "offload": ["--offload"] * bool(train.offload) + ["auto"] * (bundled and train.offload == "auto"),
    }
    args = ["--model-config", places.model_config]
    for key in ORDER.split():
        args += special[key] if key in special else pair(key)
    if train.load_grad:
        args += [TRAIN_SPECS["load_grad"].flag, *pair("grad_ckpt_num")]
    if train.async_save:
        args += [TRAIN_SPECS["async_save"].flag]
    if train.dataloader == "indexed" or bundled:
        args += [word for key in LOADER for word in pair(key)]
    if train.save:
        args += ["--save", places.save, "--save-model", places.save_model]
    args += ["--log-dir", places.log_dir, "--tensorboard", places.tensorboard, "--dataset", places.dataset]
    return args + (["--load", places.load] if places.load else [])


def bundled_args(train: TrainSettings, places: Places) -> list[str]:
    """The wrapper's arguments, then each new setting that is not at its default."""
    args = wrapper_args(train, places, bundled=True)
    for key, spec in TRAIN_SPECS.items():
        value = getattr(train, spec.attribute)
        if spec.role == "trainer" and key not in CARRIED and value != spec.default:
            args += [spec.flag, as_text(value)]
    return [*args, "--cache_dir", places.cache_dir]


@dataclass(frozen=True)
class EntryArgs:
    train: TrainSettings
    """With model_config, dataset_config and resume_ckpt as paths."""
    places: Mapping[str, str]


def parse_entry_args(args: Sequence[str]) -> EntryArgs:
    values: dict[str, Any] = {"offload": False}
    places = {"log_dir": "./data/checkpoints/logs/run", "cache_dir": "./data/cache", "vocab": VOCAB}
    words = list(args)
    while words:
        flag, joined, text = words.pop(0).partition("=")
        key = canonical_key(flag.removeprefix("--"))
        key = ALIASES.get(key, key)
        if not flag.startswith("--") or key not in (*PLACES, *TRAIN_SPECS):
            near = closest(key, TRAIN_SPECS)
            raise InputError(
                f"The bundled entry point has no argument {shorten(flag)}.",
                f"Did you mean --{near}?" if near else "To run another script, name it with --entry.",
            )
        if not joined:
            if key in SWITCHES and (not words or words[0].startswith("--")):
                text = "True"
            elif not words:
                raise InputError(f"{flag} needs a value.", f"Write {flag} VALUE.")
            else:
                text = words.pop(0)
        if key in PLACES:
            places[key] = text
        else:
            values[key] = parse_value(TRAIN_SPECS[key], text, "entry point's arguments")
    return EntryArgs(build(TrainSettings, {**values, "save": "save" in places}), places)
