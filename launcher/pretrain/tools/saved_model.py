"""A checkpoint as a plain transformers model, whole, on one device."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from transformers import AutoModelForCausalLM, PreTrainedModel

from launcher.config.training import ModelSettings
from launcher.data.tokenizers.base import Tokenizer, load_tokenizer
from launcher.data.tokenizers.locate import choose_tokenizer
from launcher.errors import InputError
from launcher.pretrain.checkpoint.export import export_checkpoint
from launcher.pretrain.distributed.context import choose_device
from launcher.runs.checkpoints import UNFINISHED, Checkpoint


@dataclass(frozen=True)
class SavedModel:
    model: PreTrainedModel
    tokenizer: Tokenizer
    step: int

    @property
    def end_ids(self) -> list[int]:
        """The tokens that end an answer. A chat model may name more of them than its tokenizer does."""
        named = self.model.generation_config.eos_token_id or []  # One id, or a list.
        return sorted({self.tokenizer.eos, *np.ravel(named).tolist()})


def load_saved_model(checkpoint: Checkpoint, settings: ModelSettings, fm9g_vocab: str) -> SavedModel:
    """On a GPU in the precision that it was trained in, and on a CPU in fp32."""
    device = choose_device()
    with tempfile.TemporaryDirectory(prefix=UNFINISHED) as scratch:
        folder = Path(scratch, "model")
        export_checkpoint(checkpoint, folder, "hf", precision=None if device.type == "cuda" else "fp32")
        model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=settings.trust_remote_code).to(device)
    try:
        tokenizer_name = choose_tokenizer(settings.tokenizer_path, model.config.vocab_size, fm9g_vocab)
    except InputError:
        tokenizer_name = str(checkpoint.path)  # The original has moved; the checkpoint has a copy.
    # The checkpoint has the template that was trained, whatever has become of its file.
    chat_template = str(checkpoint.path) if checkpoint.manifest.settings.get("chat_template") else ""
    return SavedModel(model, load_tokenizer(tokenizer_name, settings.trust_remote_code, chat_template), checkpoint.step)
