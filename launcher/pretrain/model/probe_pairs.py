"""Finding out, by trying, how an encoder-decoder can be trained."""

import numpy as np
import torch
from torch import Tensor

from launcher.config.model import OTHER_MODELS
from launcher.errors import InputError
from launcher.pretrain.distributed.parallel_model import ParallelModel
from launcher.pretrain.model.agreement import Tolerances, agree
from launcher.pretrain.model.attention import own_attention
from launcher.pretrain.model.encoder_decoder import PACKABLE, pair_hidden, pair_logits
from launcher.pretrain.model.head import is_plain_head, with_head_weight
from launcher.pretrain.model.inputs import FIRST_ORDINARY_ID
from launcher.pretrain.model.loss import LMHead
from launcher.pretrain.model.pairs import Pair, PairCollator
from launcher.pretrain.model.traits import Isolation, ModelTraits

LENGTH = 6


def probe_encoder_decoder(model: ParallelModel, max_length: int, tolerances: Tolerances) -> ModelTraits:
    """Each way is held against the model's own pass on one pair, with `labels` alone."""
    hf_model, context = model.hf_model, model.context
    collator = PairCollator(context, Isolation.UNPACKED, max_length, model=hf_model, target_length=max_length)
    length = min(LENGTH, max_length // 2)
    vocabulary = hf_model.get_input_embeddings().num_embeddings
    texts = np.random.default_rng(0).integers(FIRST_ORDINARY_ID, vocabulary, (3, 2, length))
    pair, before, altered = (Pair(source, target, 0) for source, target in texts)
    longer = Pair(np.append(before.source, altered.source), np.append(before.target, altered.target), 0)

    def logits(isolation: Isolation, rows: list[list[Pair]]) -> Tensor:
        """Of the last pair."""
        batch = collator.lay_out(rows)
        return model.run(lambda: pair_logits(hf_model, batch, isolation, context))[
            batch.target_indices[-length:]
        ].float()

    def own_logits() -> Tensor:
        source, target = (context.to_device(torch.from_numpy(ids))[None] for ids in (pair.source, pair.target))
        own: Tensor = hf_model(input_ids=source, labels=target, use_cache=False).logits[0]
        return own.float()

    def our_head(head: LMHead) -> Tensor:
        hidden = pair_hidden(hf_model, collator.lay_out([[pair]]), Isolation.UNPACKED, context)
        return with_head_weight(hf_model.get_output_embeddings(), hidden, head.logits)

    model.root.eval()
    own = model.run(own_logits)
    is_sound = agree(own, logits(Isolation.UNPACKED, [[pair]]), tolerances.other_head, context) and agree(
        own, logits(Isolation.UNPACKED, [[longer], [pair]]), tolerances.other_attention, context
    )
    if not is_sound:
        problem = f"This {hf_model.config.model_type} model gives other logits in a batch than for one pair alone."
        raise InputError(problem, OTHER_MODELS)

    isolation = Isolation.UNPACKED
    if hf_model.config.model_type in PACKABLE:
        packed, after_altered = (logits(Isolation.MASKS, [[first, pair]]) for first in (before, altered))
        is_blind = agree(packed, after_altered, tolerances.same_kernels, context)
        if is_blind and agree(own, packed, tolerances.other_attention, context):
            isolation = Isolation.MASKS

    head = LMHead.of(hf_model.config.get_text_config())
    # A bias that is small here may still matter to the loss.
    has_bias = bool(getattr(hf_model, "final_logits_bias", torch.zeros(1)).any())
    suits_head = is_plain_head(hf_model.get_output_embeddings()) and not has_bias
    suits_head = suits_head and agree(own, model.run(lambda: our_head(head)), tolerances.other_head, context)
    model.root.train()
    model.reshard()
    return ModelTraits(isolation=isolation, lm_head=head if suits_head else None, own_attention=own_attention(hf_model))
