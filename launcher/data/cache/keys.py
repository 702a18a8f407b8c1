"""The names of the cache's files. Each is a digest of all that decides the file's content.

What goes into a digest is a stored format: any other spelling of it orphans every cache there is. So it is written out
here, and never taken from a class's fields or repr. A new setting joins a key only where it differs from its default.
"""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from launcher.data.cache.build import TokenRecipe
from launcher.data.cache.index import RowLayout
from launcher.data.sources.readers import format_ending
from launcher.data.tokenizers.base import Tokenizer
from launcher.errors import InputError
from launcher.formats import DATA_RULES
from launcher.storage import digest

SAMPLE_BYTES = 16384


def token_key(first_rules_key: str, tokenizer: Tokenizer) -> str:
    """Names the shards of one file, unless those that the first rules made of it are right as they are."""
    templates = [sorted(tokenizer.chat_templates.items()), tokenizer.special_tokens] if tokenizer.chat_templates else []
    return digest([first_rules_key, DATA_RULES.version, tokenizer.opening, templates])


def first_rules_key(path: str, recipe: TokenRecipe, tokenizer_fingerprint: str) -> str:
    """Names the shards that version 1 of the data rules made of one file."""
    options = recipe.source.options
    stage = "pt" if recipe.loss_on_all else "sft"
    # Without a transform the seed changes no token, so runs of every seed share their shards.
    transform = [recipe.transform_hash, recipe.seed, options.incontext_weight] if recipe.transform_hash else None
    settings = [
        [tokenizer_fingerprint, stage, options.src_txt, options.tgt_txt, recipe.source.layout],
        [options.text_unit, options.data_encoding],
        transform,
        *([recipe.pair_marks] if recipe.pair_marks else []),
    ]
    return digest([settings, format_ending(path), _file_identity(path)])


def row_key(token_keys: Iterable[str], layout: RowLayout) -> str:
    """Names the index of one source's rows."""
    cutting = layout.cutting
    # This text only looks like Python. Its words stay as they are, whatever the classes and their fields are called.
    spelled = (
        f"Layout(cutting=Cutting(max_length={cutting.max_length}, seed={cutting.seed}, "
        f"oversize_rule='{cutting.oversize_rule}', do_compact={cutting.do_compact}), "
        f"packing={layout.packing}, held_out={layout.held_out_share or 0}, is_held_out={layout.is_held_out}, "
        f"num_samples={layout.num_samples})"
    )
    pairs = [cutting.pairs.target_length, cutting.pairs.closing] if cutting.pairs else []
    return digest([list(token_keys), spelled, *pairs])


def _file_identity(path: str) -> tuple[str, int, int, str]:
    """Path, size, time and three samples: it changes with the file, and costs the same for a terabyte."""
    try:
        with open(path, "rb") as file:
            stat = os.fstat(file.fileno())
            offsets = {0, stat.st_size // 2, max(0, stat.st_size - SAMPLE_BYTES)}
            samples = b"".join(os.pread(file.fileno(), SAMPLE_BYTES, offset) for offset in sorted(offsets))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", "Data must be a regular, readable file.") from None
    return str(Path(path).resolve()), stat.st_size, stat.st_mtime_ns, hashlib.sha256(samples).hexdigest()[:16]
