"""Which tokenizer a launch means, and its size, found quickly and without transformers."""

import json
import os
from pathlib import Path

from launcher.config.job import FM9G_VOCAB
from launcher.config.locate import cached_hub_file, is_hub_name
from launcher.config.settings import SPECS
from launcher.errors import InputError, first_line

BYTES = "bytes"
BYTE_VOCABULARY = 259
KINDS = "vocab.txt, a SentencePiece .model, tokenizer.json, a Hugging Face name or folder, or `bytes`"


def choose_tokenizer(name: str, model_vocabulary: int | None, vocab: str = FM9G_VOCAB) -> str:
    """The tokenizer that a launch means, for `load_tokenizer`. Raises if there is none, or if it is in doubt.

    `name` is tokenizer_path. The old 8B trainer read `vocab` in its place, so that is a candidate too.
    """
    if name == BYTES or is_hub_name(name):
        candidates = [name]
    else:
        candidates = [_file_or_folder(path) for path in dict.fromkeys([name, vocab]) if os.path.exists(path)]
    if not candidates:
        places = name if name == vocab else f"{name} or {vocab}"
        raise InputError(
            f"There is no tokenizer at {places}.", f"Put one there, or name it with --tokenizer_path: {KINDS}."
        )
    sizes = {path: tokenizer_size(path) for path in candidates}
    for path in candidates:
        if sizes[path] == model_vocabulary:
            return path

    # None has the model's size. A smaller one will do, since vocabularies are often padded, if it is clearly meant.
    found = " and ".join(f"{path} has {size} ids" for path, size in sizes.items())
    mismatch = f"{found}, but the model has {model_vocabulary}"
    hint = "Name one with --tokenizer_path."
    is_default = name == SPECS["tokenizer_path"].default
    if is_default and len(candidates) > 1:
        raise InputError(f"{mismatch}.", hint)
    if not is_default and name != vocab and candidates == [vocab]:
        raise InputError(f"{mismatch}; {name} does not exist.", hint)
    check_vocabulary(candidates[0], tokenizer_size(candidates[0], with_added=False), model_vocabulary)
    return candidates[0]


def check_vocabulary(name: str, size: int | None, model_vocabulary: int | None) -> None:
    """Raise if the tokenizer has words that the model lacks. A size that is not known passes.

    `size` leaves out added tokens at the end: Gemma 3's embedding lacks one, and data need not use it.
    """
    if size and model_vocabulary and size > model_vocabulary:
        raise InputError(
            f"The tokenizer {name} has {size} ids, but the model's vocab_size is {model_vocabulary}.",
            f"Use the model's own tokenizer, or set vocab_size to at least {size}.",
        )


def _file_or_folder(path: str) -> str:
    """A Hugging Face folder stays one; any other folder stands for the tokenizer file in it."""
    if not os.path.isdir(path):
        folder = os.path.dirname(path) or "."
        is_hugging_face = os.path.basename(path) == "tokenizer.json" and _has_config(folder)
        return folder if is_hugging_face else path
    if _has_config(path):
        return path
    files = [os.path.join(path, name) for name in ("tokenizer.json", "tokenizer.model", "vocab.txt", "vocab.json")]
    found = next(filter(os.path.isfile, files), None)
    if not found:
        raise InputError(f"{path} holds no tokenizer.", f"Name one with --tokenizer_path: {KINDS}.")
    # A vocab.json is nothing without the merges beside it.
    return path if found.endswith("vocab.json") else found


def _has_config(folder: str) -> bool:
    return os.path.isfile(os.path.join(folder, "tokenizer_config.json"))


def tokenizer_size(name: str, with_added: bool = True) -> int | None:
    """One more than the highest id. None where only transformers could tell."""
    if name == BYTES:
        return BYTE_VOCABULARY
    path = Path(name, "tokenizer.json") if os.path.isdir(name) else Path(name)
    if not os.path.exists(name):
        path = cached_hub_file(name, "tokenizer.json") or path
    if not path.is_file():
        return None
    if path.suffix == ".txt":
        return len(read_vocab(path))
    try:
        if path.suffix == ".json":
            content = json.loads(path.read_bytes())
            vocab = content["model"]["vocab"]
            ids = vocab.values() if isinstance(vocab, dict) else [len(vocab) - 1]
            added = content.get("added_tokens", []) if with_added else []
            return int(max([*ids, *(token["id"] for token in added)])) + 1
        import sentencepiece

        return int(sentencepiece.SentencePieceProcessor(model_file=name).get_piece_size())
    except (OSError, ValueError, LookupError, TypeError, RuntimeError):
        raise InputError(f"{path} is not a tokenizer.", f"It may be {KINDS}.") from None


def read_vocab(path: Path) -> list[str]:
    """FM9G's vocab.txt: one JSON string per line."""
    hint = "FM9G's vocab.txt is UTF-8, with one JSON string per line. For another kind, name its Hugging Face folder."
    try:
        lines = path.read_bytes().decode("utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}", hint) from None
    tokens = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        token = _json_string(line.strip())
        if token is None:
            raise InputError(f"{path}:{number} is not a JSON string.", hint)
        tokens.append(token)
    return tokens


def _json_string(text: str) -> str | None:
    if not text.startswith('"'):
        return None
    try:
        # Several times as fast as json.loads, and a dry run reads a hundred thousand of these.
        token, end = json.decoder.scanstring(text, 1, False)  # type: ignore[attr-defined]
    except ValueError:
        return None
    return token if end == len(text) else None
