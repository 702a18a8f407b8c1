"""A URL where a path is meant. To the file system, s3://bucket is a folder named `s3:`."""

import re
from collections.abc import Iterable

from launcher.config.settings import Settings
from launcher.errors import InputError, shorten

# pathlib makes one slash of the two.
URL = re.compile(r"\s*(?P<scheme>[a-z][a-z0-9+.-]+):/", re.I)
SOURCE_KEYS = ("data", "eval_data", "path")
SOURCE_SCHEMES = ("hf", "python")
WRITTEN_KEYS = ("work_dir", "cache_dir", "output")
LOCAL_PATH_KEYS = (
    "work_dir",
    "cache_dir",
    "model_config",
    "dataset_config",
    "dataset_dir",
    "data",
    "eval_data",
    "pretrained_model",
    "tokenizer_path",
    "chat_template",
    "resume",
    "resume_ckpt",
    "entry",
    "hosts",
    "ssh_config",
    "template",
)


def refuse_urls(settings: Settings, keys: Iterable[str]) -> None:
    """Raises if one of those settings takes a path, and is given a URL."""
    for key in keys:
        # Another entry point gets this text as it stands, and may know what to do with it.
        is_passed_on = key == "tokenizer_path" and not settings.bundled
        if key in LOCAL_PATH_KEYS and not is_passed_on:
            refuse_url(key, settings.text(key), settings[key].where or "command line")


def refuse_url(key: str, text: str, where: str) -> None:
    """Raises if `text`, or one of the sources that it names, is a URL."""
    is_source = key in SOURCE_KEYS
    for name in text.split(",") if is_source else [text]:
        url = URL.match(name)
        if url and not (is_source and url["scheme"] in SOURCE_SCHEMES):
            message = f"{key} cannot be {shorten(name.strip())} ({where}): it takes a path, and not a URL."
            raise InputError(message, _way_out(key, name, url["scheme"].lower()))


def _way_out(key: str, url: str, scheme: str) -> str:
    if scheme == "file":
        return "Leave out the file://."
    if key in WRITTEN_KEYS:
        return "Name a folder on a file system that all nodes have mounted, and copy the results to the store."
    if scheme == "hf" or re.search(r"//(huggingface|hf)\.co/", url):
        if key in SOURCE_KEYS:
            return "For a dataset on the hub, write hf:OWNER/NAME."
        if key in ("pretrained_model", "tokenizer_path", "model_config", "chat_template"):
            return "For a model on the hub, write OWNER/NAME."
    return "Download it or mount its store, and name that path."
