"""A checkpoint, a folder or a hub model as a plain transformers model, whole, on one device."""

import os
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from transformers import PreTrainedModel

from launcher.config.model_folder import ADAPTER_CONFIG_NAME, adapter_base, weight_files
from launcher.data.tokenizers.base import Tokenizer
from launcher.errors import InputError, first_line
from launcher.pretrain.checkpoint.export import export_checkpoint
from launcher.pretrain.distributed.context import choose_device
from launcher.pretrain.model.adapter import merge_adapter
from launcher.pretrain.model.build import auto_class
from launcher.pretrain.model.pairs import language_settings
from launcher.pretrain.model.structure import DTYPES, first_and_count, loop_over_odd_experts
from launcher.pretrain.model.tensor_files import LazyTensor
from launcher.pretrain.model.tying import tied_names, untie
from launcher.pretrain.model.weights import OBSOLETE, OTHER_SENSES
from launcher.pretrain.tools.found_model import FoundModel, working_in
from launcher.runs.checkpoints import UNFINISHED


@dataclass(frozen=True)
class SavedModel:
    model: PreTrainedModel
    tokenizer: Tokenizer
    step: int | None
    end_ids: list[int]
    """The tokens that end an answer. A chat model may name more of them than its tokenizer does."""

    @property
    def is_encoder_decoder(self) -> bool:
        return bool(self.model.config.is_encoder_decoder)

    def text_of(self, answer: list[int]) -> str:
        """Without end tokens, and without those that the tokenizer puts around an encoder-decoder's target."""
        framing = self.tokenizer.encode_side([""], is_target=True)[0] if self.is_encoder_decoder else []
        return self.tokenizer.decode([token for token in answer if token not in (*self.end_ids, *framing)])

    def also_ending_at(self, ids: Iterable[int]) -> "SavedModel":
        return replace(self, end_ids=sorted({*self.end_ids, *ids}))


def load_saved_model(found: FoundModel) -> SavedModel:
    """On a GPU in the precision that it was trained in, and on a CPU in fp32."""
    device = choose_device()
    on_gpu = device.type == "cuda"
    with working_in(found.request.directory), tempfile.TemporaryDirectory(prefix=UNFINISHED) as scratch:
        folder = Path(scratch, "model")
        source = found.request.source
        if found.checkpoint:
            export_checkpoint(found.checkpoint, folder, "hf", precision=None if on_gpu else "fp32")
            opener = auto_class(found.spec.is_encoder_decoder)
            model = opener.from_pretrained(folder, trust_remote_code=found.trust_remote_code)
        elif base := adapter_base(source):
            model = _open(_without_adapter(base, folder), torch.float32, found)
            _merge_into(model, source, DTYPES[found.spec.gpu_precision] if on_gpu else torch.float32)
        else:
            model = _open(source, "auto" if on_gpu else torch.float32, found)
    loop_over_odd_experts(model)
    for key, token in language_settings(model, found.tokenizer).items():
        if getattr(model.generation_config, key) is None:
            setattr(model.generation_config, key, token)
    named = model.generation_config.eos_token_id or []  # One id, or a list.
    end_ids = sorted({found.tokenizer.eos, *np.ravel(named).tolist()})
    return SavedModel(model.to(device), found.tokenizer, found.checkpoint.step if found.checkpoint else None, end_ids)


def _open(source: str, dtype: torch.dtype | str, found: FoundModel) -> PreTrainedModel:
    if os.path.isdir(source):
        weight_files(Path(source))  # For its errors, which are plainer.
    try:
        model, report = auto_class(found.spec.is_encoder_decoder).from_pretrained(
            source,
            dtype=dtype,
            trust_remote_code=found.trust_remote_code,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # They are then in the report, by name.
        )
    except Exception as error:  # From the hub, the files, or the model's own code.
        raise InputError(f"Cannot load {source}: {first_line(error)}", "Copy or download the model again.") from None
    # transformers would draw at random what is missing, and leave out what is extra.
    extra = [name for name in report["unexpected_keys"] if not (name.endswith(OBSOLETE) or OTHER_SENSES.search(name))]
    faults = {
        "lacks": report["missing_keys"],
        "has another shape for": [name for name, *_ in report["mismatched_keys"]],
        "has an extra": extra,
    }
    for fault, names in faults.items():
        if names:
            hint = "Its weights must be those of the language model that its config.json describes."
            raise InputError(f"{source} {fault} {first_and_count(names)}.", hint)
    return model


def _without_adapter(base: str, scratch: Path) -> str:
    """transformers would apply an adapter that lies beside the weights, which would then count twice."""
    if not os.path.lexists(Path(base, ADAPTER_CONFIG_NAME)):
        return base
    scratch.mkdir()
    for file in Path(base).absolute().iterdir():
        if not file.name.startswith("adapter_"):
            (scratch / file.name).symlink_to(file)
    return str(scratch)


def _merge_into(model: PreTrainedModel, adapter: str, dtype: torch.dtype) -> None:
    weights = {name: LazyTensor.of(tensor) for name, tensor in model.state_dict().items()}
    try:
        merged = {name: tensor.read() for name, tensor in merge_adapter(adapter, weights, model, strict=True).items()}
    except InputError as error:
        if "--" not in error.hint:
            raise
        raise InputError(
            error.message, f"Check the base model in its {ADAPTER_CONFIG_NAME}."
        ) from None  # No flag here.
    # An adapter of a tied head leaves the embedding alone.
    groups = tied_names(model)
    untie(model, [name for first, *others in groups for name in others if not merged[name].equal(merged[first])])
    model.load_state_dict(merged)
    for parameter in model.parameters():  # Not the buffers, such as the frequencies of positions.
        parameter.data = parameter.data.to(dtype)
