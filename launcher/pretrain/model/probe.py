"""Finding out, by trying, how a model can be trained. Packed documents leak silently in some."""

import contextlib
import functools
import inspect
import re
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from launcher.config.model import OTHER_MODELS
from launcher.data.sampling.mixture import Batch
from launcher.data.tokenizers.encode import Tokens
from launcher.errors import InputError, first_line
from launcher.pretrain.distributed.parallel_model import ParallelModel
from launcher.pretrain.model.agreement import Tolerances, agree, tolerances_of
from launcher.pretrain.model.attention import VARLEN_ATTENTION, own_attention, set_attention
from launcher.pretrain.model.head import is_plain_head, with_head_weight
from launcher.pretrain.model.inputs import FIRST_ORDINARY_ID, Collator
from launcher.pretrain.model.loss import LMHead
from launcher.pretrain.model.packing import RECORDING_ATTENTION, AttentionCalls, cannot_split_rows, packing_candidates
from launcher.pretrain.model.probe_pairs import probe_encoder_decoder
from launcher.pretrain.model.routing import Routing, are_router_logits
from launcher.pretrain.model.traits import Isolation, ModelTraits

DOCUMENT_LENGTH = 8
MIXED_TYPES = re.compile("dtype|scalar type|should be the same")
"""How torch's kernels say that their operands' types differ."""


@torch.no_grad()
def probe(model: ParallelModel, max_length: int, in_fp32: bool) -> ModelTraits:
    """The fastest isolation that holds, and the chunked loss if it gives the model's own logits.

    Every rank calls this, and gets the same answer. Raises InputError for a model that does not run, or is not causal.
    """
    model_type = model.hf_model.config.model_type
    if model.hf_model.config.is_encoder_decoder:
        with _explaining_failure(model_type, in_fp32):
            return probe_encoder_decoder(model, max_length, tolerances_of(model.hf_model.config, in_fp32))
    trials = _Trials(model, max_length, tolerances_of(model.hf_model.config, in_fp32))
    model.root.eval()
    with _explaining_failure(model_type, in_fp32):
        is_causal = trials.is_causal()
    if not is_causal:
        raise InputError(f"This {model_type} model sees later tokens, so it is no causal model.", OTHER_MODELS)
    lm_head = trials.matching_lm_head()
    routing = trials.routing(through_base_model=lm_head is not None)
    candidates = packing_candidates(model.hf_model, max_length)
    isolation = Isolation.UNPACKED
    if candidates and trials.counts_positions_from_zero():
        isolation = next(filter(trials.isolates, candidates), Isolation.UNPACKED)
    if model.context.dims.cp > 1 and not (isolation is Isolation.VARLEN and trials.mixes_tokens_only_in_attention()):
        raise cannot_split_rows(model.hf_model, model.context.dims.cp)

    set_attention(model.hf_model, trials.own_attention)
    model.root.train()
    model.reshard()
    calls = tuple(trials.attention_calls.calls) if isolation is Isolation.VARLEN else ()
    return ModelTraits(isolation, lm_head, trials.own_attention, attention_calls=calls, routing=routing)


@contextlib.contextmanager
def _explaining_failure(model_type: str, in_fp32: bool) -> Iterator[None]:
    """Of the model's own first pass. Any other RuntimeError may be a device's or a peer's, which a restart can cure."""
    try:
        yield
    except (TypeError, ValueError, AttributeError, LookupError, AssertionError, ImportError) as error:
        problem = (
            f"This {model_type} model does not run on token ids alone ({type(error).__name__}: {first_line(error)})"
        )
        hint = "If it has code of its own, check which version of transformers that was written for."
        raise InputError(f"{problem}.", hint) from None
    except RuntimeError as error:
        if in_fp32 or not MIXED_TYPES.search(str(error)):
            raise
        problem = f"This {model_type} model mixes fp32 with 16 bits in a way that fails here ({first_line(error)})."
        raise InputError(problem, "Pass --precision fp32.") from None


class _Trials:
    """Forward passes on three short documents of random tokens."""

    def __init__(self, model: ParallelModel, max_length: int, tolerances: Tolerances) -> None:
        self.model = model
        self.max_length = max_length
        self.attention_calls = AttentionCalls()
        self.tolerances = tolerances
        self.own_attention = own_attention(model.hf_model)
        self.length = min(DOCUMENT_LENGTH, max_length // 2)
        vocabulary = model.hf_model.get_input_embeddings().num_embeddings
        # A document's last token is only a target.
        documents = np.random.default_rng(0).integers(FIRST_ORDINARY_ID, vocabulary, (3, self.length + 1), np.uint32)
        self.first, self.second, self.altered_first = documents
        self.common_length = self.length // 2
        self.altered_first[: self.common_length] = self.first[: self.common_length]

    def is_causal(self) -> bool:
        """Whether the start of a document is blind to a change in its end."""
        original = self._logits(Isolation.UNPACKED, self.first)[: self.common_length]
        altered = self._logits(Isolation.UNPACKED, self.altered_first)[: self.common_length]
        return agree(original, altered, self.tolerances.same_kernels, self.model.context)

    def counts_positions_from_zero(self) -> bool:
        """Whether the positions that packing passes are those that the model would choose. RoBERTa's begin at 2."""
        given = self._logits(Isolation.POSITION_IDS, self.second)
        return agree(
            self._logits(Isolation.UNPACKED, self.second), given, self.tolerances.same_kernels, self.model.context
        )

    def isolates(self, isolation: Isolation) -> bool:
        """Whether a packed document is blind to the one before it, and has the logits that it has alone."""
        if isolation is Isolation.VARLEN and not self._suits_varlen():
            return False
        second_document = slice(self.length, 2 * self.length)
        packed = self._logits(isolation, self.first, self.second)[second_document]
        after_altered = self._logits(isolation, self.altered_first, self.second)[second_document]
        if not agree(packed, after_altered, self.tolerances.same_kernels, self.model.context):
            return False
        alone = self._logits(Isolation.UNPACKED, self.second)
        return agree(alone, packed, self.tolerances.other_attention, self.model.context)

    def mixes_tokens_only_in_attention(self) -> bool:
        """Whether, with an attention that gives zeros, the end of a document is blind to a change in its start."""
        altered = np.concatenate([self.first[: self.common_length], self.second[self.common_length :]])
        ends = [
            self.model.run(functools.partial(self._forward, Isolation.VARLEN, one, attention=RECORDING_ATTENTION))
            for one in (self.second, altered)
        ]
        end = slice(self.common_length, self.length)
        return agree(ends[0][end], ends[1][end], self.tolerances.same_kernels, self.model.context)

    def matching_lm_head(self) -> LMHead | None:
        """Our head, if it makes the model's own logits of the model's last hidden state."""
        hf_model = self.model.hf_model
        head = LMHead.of(hf_model.config.get_text_config())

        def both_logits() -> tuple[Tensor, Tensor | None]:
            hidden: list[Tensor] = []  # Each (1, length, width).
            with hf_model.base_model.register_forward_hook(lambda _module, _args, output: hidden.append(output[0])):
                own = self._forward(Isolation.UNPACKED, self.second)
            layer = hf_model.get_output_embeddings()
            if not is_plain_head(layer) or len(hidden) != 1:
                return own, None
            if (layer.in_features, layer.out_features) != (hidden[0].shape[-1], own.shape[-1]):
                return own, None
            dtype = with_head_weight(layer, hidden[0], lambda _, weight: weight.dtype)
            return own, head.finished(layer(hidden[0].to(dtype))).flatten(0, 1)

        own, ours = self.model.run(both_logits)
        return head if ours is not None and agree(own, ours, self.tolerances.other_head, self.model.context) else None

    def routing(self, through_base_model: bool) -> Routing | None:
        """Its config's, if the model gives its routers' logits when it is called as training calls it."""
        hf_model = self.model.hf_model
        routing = Routing.of(hf_model.config)
        called = hf_model.base_model if through_base_model else hf_model
        parameters = inspect.signature(called.forward).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        if not routing or not (takes_any or "output_router_logits" in parameters):
            return None
        collator = Collator(self.model.context, Isolation.UNPACKED, self.max_length)
        kwargs = collator.model_kwargs(collator.collate(Batch.of([(0, [self.second])])))
        recorded = self.model.run(lambda: getattr(called(**kwargs, output_router_logits=True), "router_logits", None))
        return (
            routing if all(self.model.context.all_gather(are_router_logits(recorded, self.length, routing))) else None
        )

    def _suits_varlen(self) -> bool:
        self.attention_calls.listen()
        self.model.root.train()  # Only then does a model ask for dropout.
        self.model.run(lambda: self._forward(Isolation.VARLEN, self.second, attention=RECORDING_ATTENTION))
        self.model.root.eval()
        return self.attention_calls.suit_varlen(self.model.hf_model, self.max_length)

    def _logits(self, isolation: Isolation, *documents: Tokens) -> Tensor:
        """(positions, vocab), for one row of `documents`."""
        return self.model.run(lambda: self._forward(isolation, *documents))

    def _forward(self, isolation: Isolation, *documents: Tokens, attention: str | None = None) -> Tensor:
        hf_model = self.model.hf_model
        usual_attention = VARLEN_ATTENTION if isolation is Isolation.VARLEN else self.own_attention
        set_attention(hf_model, attention or usual_attention)
        collator = Collator(self.model.context, isolation, self.max_length)
        batch = collator.collate(Batch.of([(0, list(documents))]))
        logits: Tensor = hf_model(**collator.model_kwargs(batch)).logits
        return logits.float().flatten(0, 1)
