"""An adapter of any of peft's kinds, merged into the weights of its base a block at a time.

peft puts the adapter on a model whose blocks have only placeholders for their matrices. A block gets its real ones in
a copy, when it is run or read, and peft merges that copy.
"""

import contextlib
import copy
import functools
import logging
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from launcher import progress
from launcher.config.model_folder import check_has_peft, check_is_downloaded
from launcher.errors import InputError, LaunchError, first_line
from launcher.hardware.host import map_large_allocations
from launcher.pretrain.distributed.shards import Region
from launcher.pretrain.model.structure import blocks_of, first_and_count
from launcher.pretrain.model.tensor_files import LazyTensor, LazyWeights
from launcher.pretrain.model.tying import tied_names

logger = logging.getLogger(__name__)

ADAPTER_NAME = "default"
KINDS_BY_BLOCK = ("LORA", "ADALORA", "IA3", "LOHA", "LOKR", "OFT", "BOFT", "HRA", "VERA", "LN_TUNING")
"""peft builds these without the values of their base's matrices. DoRA is a LORA."""
PLAIN_STARTS = (True, False, "gaussian", "orthogonal", "eva")
"""Of a LoRA. With any other, such as PiSSA, peft first takes a part out of the base."""
TRIAL_TOKENS = 8
MERGE_TOLERANCE = 1e-3
"""How far merging may move the logits, as a share of their spread."""
USE_THE_BASE = "Start from the base model; or merge the two yourself, and name the folder that save_pretrained writes."


def merge_adapter(adapter: str, base: LazyWeights, model: PreTrainedModel, strict: bool) -> LazyWeights:
    """`base` with the adapter's changes, a tied parameter under each of its names.

    The rank holds in fp32 the adapter, what is outside the blocks, and the block that was read last.
    """
    check_has_peft(f"The adapter {adapter}")
    for file in Path(adapter).glob("adapter_model.*"):
        check_is_downloaded(file)
    # An adapter of a tied head leaves the embedding alone, so each name needs numbers of its own.
    base = base | {name: base[first] for first, *others in tied_names(model) if first in base for name in others}
    config = _config_of(adapter)
    if config.is_prompt_learning:
        raise InputError(f"{adapter} is a learned prompt, which cannot be merged into weights.", USE_THE_BASE)
    if getattr(config, "layer_replication", None):
        raise InputError(f"{adapter} has other blocks than its base, by layer_replication.", USE_THE_BASE)
    by_block = config.peft_type in KINDS_BY_BLOCK and getattr(config, "init_lora_weights", True) in PLAIN_STARTS
    if not by_block and any(parameter.is_meta for parameter in model.parameters()):
        logger.warning(
            f"peft may need all of the base to build {adapter}, so each rank holds the whole model in fp32 to merge "
            "it. If that is too much, merge the two yourself, and name the folder that save_pretrained writes."
        )
    map_large_allocations()  # peft makes and drops a whole matrix for each small one that it keeps.
    with _quietly(), torch.random.fork_rng([]):
        return _Merge(adapter, config, base, model, list(blocks_of(model)) if by_block else [], strict).weights()


def _config_of(adapter: str) -> Any:
    from peft import PeftConfig

    with _quietly(), _explaining_failure(adapter):
        return PeftConfig.from_pretrained(adapter)


@contextlib.contextmanager
def _explaining_failure(adapter: str) -> Iterator[None]:
    try:
        yield
    except LaunchError:
        raise
    except Exception as error:  # From the hub, the files, or any of peft's methods.
        reason = " ".join(str(error).split())[:300] or first_line(error)
        raise InputError(f"Cannot put the adapter {adapter} on its base: {reason}", USE_THE_BASE) from None


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # What peft's warnings tell of is checked here.
        yield


class _Merge:
    def __init__(
        self, adapter: str, config: Any, base: LazyWeights, model: PreTrainedModel, blocks: list[str], strict: bool
    ) -> None:
        """`blocks` are those that get placeholders."""
        self.adapter = adapter
        self.base = base
        self.model, self.placeholders = _unfilled_copy(model, base, blocks)
        self.tuner = _load_adapter(self.model, adapter, config, strict)
        if any(any(one.stride()) for one in self.placeholders):
            raise InputError(f"The adapter {adapter} changes its base in a way that is not known here.", USE_THE_BASE)
        self.blocks = {name: self.model.get_submodule(name) for name in blocks}

    def weights(self) -> LazyWeights:
        """Raises InputError unless the merged model has the logits of the model with its adapter."""
        before = self._trial_logits(self._filled_block)
        if not before.isfinite().all():
            raise InputError(f"The adapter {self.adapter} gives logits that are not finite.", USE_THE_BASE)
        with self._without_blocks():
            outside = self._merged(self.model).state_dict()
        moved = self._trial_logits(self._merged_block) - before
        if not moved.norm() <= MERGE_TOLERANCE * (before - before.mean()).norm():
            raise InputError(f"The adapter {self.adapter} gives other logits once it is merged.", USE_THE_BASE)

        @functools.lru_cache(maxsize=1)
        def tensors_of(block: str) -> dict[str, Tensor]:
            with _quietly():
                return self._merged_block(block).state_dict(prefix=f"{block}.")

        def read(block: str, name: str, region: Region) -> Tensor:
            return tensors_of(block)[name][region]

        weights = {name: LazyTensor.of(tensor) for name, tensor in outside.items() if name in self.base}
        for block in self.blocks:
            for name in [name for name in self.base if name.startswith(f"{block}.")]:
                meta = self.base[name].meta
                meta = meta.float() if meta.is_floating_point() else meta
                weights[name] = LazyTensor(meta, functools.partial(read, block, name))
        return weights

    def _filled_block(self, name: str) -> nn.Module:
        """A copy, with the adapter still on it."""
        progress.report(phase=progress.current_phase())
        block = self.blocks[name]
        real: dict[int, Any] = {
            id(one): nn.Parameter(self.placeholders[one].read().to(one.dtype, copy=True), requires_grad=False)
            for one in block.parameters()
            if one in self.placeholders
        }
        filled: nn.Module = copy.deepcopy(block, real)
        vars(filled).pop("forward", None)  # That of the trial.
        return filled

    def _merged_block(self, name: str) -> nn.Module:
        return self._merged(nn.ModuleDict({"block": self._filled_block(name)})).get_submodule("block")

    def _merged(self, part: nn.Module) -> nn.Module:
        """In place, as peft would merge it within the model."""
        self.tuner.model = part
        try:
            self.tuner.merge_and_unload(safe_merge=True)
        except (AttributeError, NotImplementedError, ValueError, RuntimeError) as error:
            raise InputError(
                f"The adapter {self.adapter} cannot be merged: {first_line(error)}", USE_THE_BASE
            ) from None
        finally:
            self.tuner.model = self.model
        return part

    @contextlib.contextmanager
    def _without_blocks(self) -> Iterator[None]:
        for name in self.blocks:
            self.model.set_submodule(name, nn.Identity())
        yield
        for name, block in self.blocks.items():
            self.model.set_submodule(name, block)

    def _trial_logits(self, make_block: Callable[[str], nn.Module]) -> Tensor:
        """(1, tokens, vocab)."""

        def forward(name: str, *args: Any, **kwargs: Any) -> Any:
            return make_block(name).forward(*args, **kwargs)

        for name, block in self.blocks.items():
            block.forward = functools.partial(forward, name)
        ids = torch.arange(TRIAL_TOKENS)[None]
        target = {"decoder_input_ids": ids} if self.model.config.is_encoder_decoder else {}
        with _explaining_failure(self.adapter):
            logits: Tensor = self.model(input_ids=ids, use_cache=False, **target).logits
        return logits


def _unfilled_copy(
    model: PreTrainedModel, weights: LazyWeights, blocks: list[str]
) -> tuple[PreTrainedModel, dict[Tensor, LazyTensor]]:
    """Of a model whose matrices may be on the meta device; and what each of its placeholders stands for.

    Nothing in it is tied. A placeholder takes no memory, and is NaN, so that it spoils whatever is computed from it.
    """
    unfilled = copy.deepcopy(model)
    placeholders: dict[Tensor, LazyTensor] = {}
    within_blocks = tuple(f"{block}." for block in blocks)
    for name, old in unfilled.state_dict().items():
        owner_name, _, attribute = name.rpartition(".")
        owner = unfilled.get_submodule(owner_name)
        is_parameter = isinstance(getattr(owner, attribute), nn.Parameter)
        tensor: Tensor
        if is_parameter and old.ndim > 1 and name in weights and name.startswith(within_blocks):
            tensor = nn.Parameter(torch.tensor(torch.nan, dtype=old.dtype).expand(old.shape), requires_grad=False)
            placeholders[tensor] = weights[name]
        else:
            # What the base lacks is only needed for the trial, and is drawn later.
            tensor = torch.zeros_like(old, device="cpu") if old.is_meta else old.clone()
            if name in weights:
                tensor.copy_(weights[name].read())
            tensor = nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor
        setattr(owner, attribute, tensor)
    return unfilled, placeholders


def _load_adapter(base: PreTrainedModel, adapter: str, config: Any, strict: bool) -> Any:
    """Changes `base`, and returns peft's tuner."""
    from peft import PeftModel

    with _explaining_failure(adapter):
        torch.default_generator.manual_seed(0)  # Some decompositions are random, and all ranks need the same.
        adapted = PeftModel(base, config, ADAPTER_NAME)
        report = adapted.load_adapter(adapter, ADAPTER_NAME, torch_device="cpu")

    differences = []
    if report.missing_keys:
        differences.append(f"lacks {first_and_count(report.missing_keys)}")
    if report.unexpected_keys:
        differences.append(f"has an extra {first_and_count(report.unexpected_keys)}")
    problem = f"The adapter {adapter} {' and '.join(differences)}"
    if differences and strict:
        raise InputError(f"{problem}.", "Check its base model, or pass --strict_state_dict 0 to merge what matches.")
    if differences:
        logger.warning(f"{problem}; only what matches is merged.")
    return adapted.eval().base_model
