"""All that is known of a model before its weights are read: where they are, its config and its tokenizer."""

import contextlib
import json
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from transformers.utils import cached_file

from launcher.config.model import ModelSpec, load_model_spec
from launcher.config.model_folder import CONFIG_NAME, adapter_base, check_has_weights, fm9g_files, tokenizer_home
from launcher.config.positions import DEFAULT_MAX_LENGTH, Positions, positions_of
from launcher.config.trainer_args import parse_trainer_args
from launcher.data.tokenizers.base import Tokenizer, load_tokenizer
from launcher.data.tokenizers.locate import choose_tokenizer
from launcher.data.tokenizers.templates import DEFAULT_FILE
from launcher.errors import InputError, first_line
from launcher.pretrain.model.build import load_config
from launcher.runs.checkpoints import Checkpoint, find_checkpoint, read_checkpoint
from launcher.runs.side_files import read_side_files
from launcher.runs.tool_calls import ModelRequest

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class FoundModel:
    request: ModelRequest
    checkpoint: Checkpoint | None
    """None if the weights are transformers' or peft's, in the request's `source`."""
    spec: ModelSpec
    tokenizer: Tokenizer
    trust_remote_code: bool

    @property
    def name(self) -> str:
        return self.request.name

    @property
    def positions(self) -> Positions | None:
        return positions_of(self.spec)

    @property
    def knows_chats(self) -> bool:
        """A run whose tokenizer has no template has learned the plain one, if its checkpoint holds that."""
        return bool(self.tokenizer.chat_templates or (self.checkpoint and DEFAULT_FILE in self.checkpoint.side_files))

    def check_it_can_chat(self) -> None:
        if self.spec.is_encoder_decoder:
            hint = "Give it a source with `fmlaunch generate`, and without --chat."
            raise InputError(f"{self.name} is an encoder-decoder, which has no turns.", hint)
        if not self.knows_chats:
            logger.warning(f"{self.name} has no chat template, so turns read Human: and Assistant:.")


def find_model(request: ModelRequest) -> FoundModel:
    with working_in(request.directory):
        if not request.source:
            return _of_run(request)
        checkpoint = read_checkpoint(Path(request.source)) if os.path.isdir(request.source) else None
        if checkpoint:
            tokenizer = load_tokenizer(request.source, request.trust_remote_code)
            return FoundModel(request, checkpoint, _spec_of(checkpoint), tokenizer, request.trust_remote_code)
        return _of_transformers(request)


@contextlib.contextmanager
def working_in(directory: str) -> Iterator[None]:
    """The models of one table may have been made in different folders, and name their parts from there."""
    before = os.getcwd()
    os.chdir(directory)
    try:
        yield
    finally:
        os.chdir(before)


def _of_run(request: ModelRequest) -> FoundModel:
    job = parse_trainer_args(request.entry_args)
    checkpoint = find_checkpoint(Path(request.checkpoints), request.step)
    spec = _spec_of(checkpoint)
    try:
        tokenizer_name = choose_tokenizer(job.model.tokenizer_path, spec.vocab_size, job.paths.vocab)
    except InputError:
        tokenizer_name = str(checkpoint.path)  # The original has moved; the checkpoint has a copy.
    # The checkpoint has the template that was trained, whatever has become of its file.
    chat_template = str(checkpoint.path) if checkpoint.manifest.settings.get("chat_template") else ""
    trusted = job.model.trust_remote_code or request.trust_remote_code
    return FoundModel(request, checkpoint, spec, load_tokenizer(tokenizer_name, trusted, chat_template), trusted)


def _spec_of(checkpoint: Checkpoint) -> ModelSpec:
    """The manifest has the config from before the run, which may have had fewer positions."""
    saved = read_side_files(checkpoint).get(CONFIG_NAME)
    return ModelSpec(str(checkpoint.path), json.loads(saved) if saved else checkpoint.manifest.model)


def _of_transformers(request: ModelRequest) -> FoundModel:
    source, trusted = request.source, request.trust_remote_code
    if os.path.isdir(source):
        check_has_weights(Path(source))
        if fm9g_files(Path(source)):
            hint = "Name the run that wrote them, or an export of it with --format hf."
            raise InputError(f"{request.name} holds FM9G's .pt weights, which transformers does not open.", hint)
        if not adapter_base(source) and not os.path.lexists(Path(source, CONFIG_NAME)):
            raise InputError(f"{request.name} has weights but no {CONFIG_NAME}.", "Copy the model's into it.")
    else:
        _check_is_on_hub(source)
    config = load_config(load_model_spec(source), DEFAULT_MAX_LENGTH, trusted)
    spec = ModelSpec(source, config.get_text_config().to_dict())
    home = tokenizer_home(source)
    if not os.path.isdir(source) and not _hub_file(source, "tokenizer_config.json"):
        home = adapter_base(source) or source
    try:
        # Given a folder with no tokenizer, transformers may make an empty one.
        tokenizer_name = choose_tokenizer(home, spec.vocab_size, vocab=home)
    except InputError as error:
        raise InputError(error.message, "Save the model's own tokenizer in its folder, with save_pretrained.") from None
    return FoundModel(request, None, spec, load_tokenizer(tokenizer_name, trusted), trusted)


def _check_is_on_hub(name: str) -> None:
    try:
        cached_file(name, CONFIG_NAME, _raise_exceptions_for_missing_entries=False)
    except (OSError, ValueError) as error:
        problem = f"There is no folder {name}, and the hub gave no such model: {first_line(error)}"
        raise InputError(problem, "Check the name, and the way to the hub.") from None


def _hub_file(model: str, name: str) -> str | None:
    try:
        path: str | None = cached_file(model, name, _raise_exceptions_for_missing_entries=False)
    except (OSError, ValueError):
        return None
    return path
