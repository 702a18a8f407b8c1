"""One forward pass before a LoRA is trained, for what its frozen base could never learn."""

import logging
import math
from collections import defaultdict
from contextlib import ExitStack

import numpy as np
import torch

from launcher.config.lora import layer_words, short_names
from launcher.data.sampling.mixture import Mixture
from launcher.data.tokenizers.base import Tokenizer
from launcher.errors import InputError
from launcher.pretrain.lora.layers import Lora
from launcher.pretrain.objective import NextTokenObjective

logger = logging.getLogger(__name__)

ROWS_SEARCHED = 64
TOKENS_SHOWN = 4


@torch.no_grad()
def try_lora(objective: NextTokenObjective, lora: Lora, rows: Mixture, tokenizer: Tokenizer, lora_layer: str) -> None:
    """Every rank calls this. Raises InputError for a layer that was asked for by name, and cannot be adapted."""
    model = objective.model
    added = np.array(list(tokenizer.marks), np.int64)
    candidates = [rows.batch(rows.readable_from + row, 1) for row in range(ROWS_SEARCHED)]
    row = max(candidates, key=lambda one: len(np.intersect1d(one.targets, added)))
    batch = objective.collator.collate(row)
    called: set[str] = set()
    model.root.eval()
    with ExitStack() as hooks, torch.compiler.set_stance("force_eager"):
        for name in lora.adapter.adapted:
            layer = model.hf_model.get_submodule(name)
            hooks.enter_context(layer.register_forward_pre_hook(lambda *_, name=name: called.add(name)))
        losses = objective(batch).by_target
    model.root.train()
    model.reshard()

    # A row may pass an expert by.
    _check_are_called(
        [name for name in lora.adapter.adapted if name not in called and "expert" not in name], lora_layer
    )
    if lora.adapter.whole or not lora.base.name:
        return
    by_token = defaultdict(list)
    own = list(zip(batch.targets.tolist(), losses.tolist(), strict=True))
    for share in model.context.all_gather([(token, loss) for token, loss in own if token in tokenizer.marks]):
        for token, loss in share:
            by_token[token].append(loss)
    config = model.hf_model.config.get_text_config()
    known = np.ravel(getattr(config, "eos_token_id", None) or []).tolist()
    # Where a blind guess would do better each time, the base has never been trained to write the token.
    new = [token for token in by_token if token not in known and min(by_token[token]) > math.log(config.vocab_size)]
    if new:
        shown = ", ".join(tokenizer.marks[token].text for token in new[:TOKENS_SHOWN])
        logger.warning(
            f"the answers have tokens that seem new to the base: {shown}. With a frozen embedding and head it may "
            f"never learn to write them. Pass --lora_layer {','.join(layer_words(lora_layer))},embedding,head."
        )


def _check_are_called(idle: list[str], lora_layer: str) -> None:
    """Some models, such as Mamba, multiply by a layer's matrix without calling the layer."""
    if not idle:
        return
    problem = f"This model never calls {', '.join(short_names(idle))}, so an adapter there learns nothing."
    if {word.rpartition(".")[2] for word in layer_words(lora_layer)} & set(short_names(idle)):
        raise InputError(problem, "Take that out of lora_layer.")
    logger.warning(problem)
