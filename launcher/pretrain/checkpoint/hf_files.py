"""The small files that make a folder of weights a model: config, generation settings and tokenizer."""

import contextlib
import copy
import tempfile
from pathlib import Path

from transformers import GenerationConfig
from transformers.dynamic_module_utils import custom_object_save

from launcher.data.tokenizers.base import Tokenizer
from launcher.pretrain.distributed.parallelize import DTYPES
from launcher.pretrain.model.build import Model
from launcher.storage import replacing


def model_assets(model: Model, source: str, tokenizer: Tokenizer, precision: str) -> dict[str, bytes]:
    """Content by file name. `source` is where the model's config came from."""
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], DTYPES[precision]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if getattr(model, "_auto_class", None):
            custom_object_save(model, folder, config=config)
        config.save_pretrained(folder)
        tokenizer.save(folder)
        generation = GenerationConfig.from_model_config(config)
        if not Path(source).is_file():
            with contextlib.suppress(OSError):
                generation = GenerationConfig.from_pretrained(source)
        with contextlib.suppress(ValueError):  # Some published ones break transformers' own rules.
            generation.save_pretrained(folder)
        return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def write_assets(assets: dict[str, bytes], folder: Path) -> None:
    for name, content in assets.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with replacing(folder / name) as file:
            file.write(content)
