"""The small files that make a folder of weights a Hugging Face model: config, generation settings and tokenizer."""

import contextlib
import copy
import tempfile
from pathlib import Path

from transformers import GenerationConfig, PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save

from launcher.config.training import Precision
from launcher.data.tokenizers.base import Tokenizer
from launcher.pretrain.model.structure import DTYPES
from launcher.storage import replacing

HfFiles = dict[str, bytes]
"""Their content, by their paths within the folder."""


def make_hf_files(model: PreTrainedModel, source: str, tokenizer: Tokenizer, precision: Precision) -> HfFiles:
    """`source` is the file, folder or hub name that the model's config came from."""
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.dtype = DTYPES[precision]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if getattr(model, "_auto_class", None):  # The model has code of its own, which goes along.
            custom_object_save(model, folder, config=config)
        config.save_pretrained(folder)
        tokenizer.save(folder)
        generation = GenerationConfig.from_model_config(config)
        if not Path(source).is_file():
            with contextlib.suppress(OSError):  # It has none.
                generation = GenerationConfig.from_pretrained(source)
        with contextlib.suppress(ValueError):  # Some published ones break transformers' own rules.
            generation.save_pretrained(folder)
        return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def write_hf_files(files: HfFiles, folder: Path) -> None:
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(content)
