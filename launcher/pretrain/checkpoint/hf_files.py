"""The small files that make a folder of weights a Hugging Face model: config, generation settings and tokenizer."""

import copy
import json
import tempfile
import zlib
from collections.abc import Sequence
from pathlib import Path

from transformers import GenerationConfig, PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils import GENERATION_CONFIG_NAME

from launcher.config.training import Precision
from launcher.data.chat.template import trained_templates
from launcher.data.tokenizers.base import Tokenizer
from launcher.data.tokenizers.templates import DEFAULT_FILE, OTHERS_FOLDER, write_templates
from launcher.pretrain.model.pairs import language_settings
from launcher.pretrain.model.structure import DTYPES
from launcher.retry import FAULTS
from launcher.runs.checkpoints import Checkpoint
from launcher.runs.manifest import FileChecksums
from launcher.runs.side_files import read_side_files
from launcher.storage import replacing

HfFiles = dict[str, bytes]
"""Their content, by their paths within the folder."""


def make_hf_files(
    model: PreTrainedModel,
    source: str,
    tokenizer: Tokenizer,
    precision: Precision,
    chat_end_ids: Sequence[int] = (),
    earlier: Checkpoint | None = None,
) -> HfFiles:
    """`source` is the file, folder or hub name that the model's config came from.

    `chat_end_ids` are the tokens in which the trained chats' answers end, and `earlier` is the checkpoint that this
    launch began with: a model still stops where it once learned to.
    """
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.dtype = DTYPES[precision]
    generation = _generation_config(source) or GenerationConfig.from_model_config(config)
    earlier_files = {name: text for name, text in (read_side_files(earlier) if earlier else {}).items() if text}
    inherited = None
    if GENERATION_CONFIG_NAME in earlier_files:
        inherited = GenerationConfig(eos_token_id=json.loads(earlier_files[GENERATION_CONFIG_NAME]).get("eos_token_id"))
    text_config = config.get_text_config()
    configs = [generation, config, text_config]
    end_ids = _end_ids([*configs, inherited], tokenizer, chat_end_ids)
    for one in configs:
        one.eos_token_id = end_ids[0] if len(end_ids) == 1 else end_ids
        if tokenizer.bos is not None or getattr(one, "bos_token_id", None) not in tokenizer.marks:
            one.bos_token_id = tokenizer.bos
    for key, token in language_settings(model, tokenizer).items():
        setattr(generation, key, token)

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if getattr(model, "_auto_class", None):  # The model has code of its own, which goes along.
            custom_object_save(model, folder, config=config)
        config.save_pretrained(folder)
        tokenizer.save(folder)
        if tokenizer.chat_templates or chat_end_ids:
            write_templates(trained_templates(tokenizer), folder)
        else:
            templates = (DEFAULT_FILE, OTHERS_FOLDER)
            write_hf_files({name: text for name, text in earlier_files.items() if name.startswith(templates)}, folder)
        # Not its save_pretrained, which refuses some published ones that transformers loads and uses.
        generation.to_json_file(folder / GENERATION_CONFIG_NAME)
        return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def _generation_config(source: str) -> GenerationConfig | None:
    if Path(source).is_file():
        return None
    try:
        return GenerationConfig.from_pretrained(source)
    except OSError as error:
        if error.errno in FAULTS:
            raise
        return None  # It has none.


def _end_ids(configs: list[object], tokenizer: Tokenizer, chat_end_ids: Sequence[int]) -> list[int]:
    """Each once. A config's default may be an ordinary word of this tokenizer, at which nothing should stop."""
    given = [getattr(config, "eos_token_id", None) for config in configs]  # Each is one id, a list, or None.
    named = [id for some in given for id in (some if isinstance(some, list) else [some]) if id is not None]
    return list(dict.fromkeys([*(id for id in named if id in tokenizer.marks), tokenizer.eos, *chat_end_ids]))


def checksums_of(files: HfFiles) -> FileChecksums:
    return {name: (len(content), zlib.crc32(content)) for name, content in files.items()}


def write_hf_files(files: HfFiles, folder: Path) -> None:
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(content)
