"""Finding out, by trying, how this model can be trained. Packed documents leak silently in some."""

import inspect
import math

import numpy as np
import torch
from torch import Tensor

from launcher.config.model import CAUSAL_ONLY
from launcher.data.sampling.mixture import Batch
from launcher.errors import InputError
from launcher.pretrain.model.build import Model
from launcher.pretrain.model.loss import Head
from launcher.pretrain.network import Isolation, Network

LENGTH = 8


@torch.no_grad()
def probe(network: Network, full_precision: bool) -> None:
    """Sets the fastest isolation that holds, and the chunked loss if it gives the model's own logits."""
    config, length = network.model.config, min(LENGTH, network.max_length // 2)
    vocabulary = network.model.get_input_embeddings().num_embeddings
    first, second, other = np.random.default_rng(0).integers(3, vocabulary, (3, length + 1), np.uint32)
    half = length // 2
    other[:half] = first[:half]
    # Equal shapes round alike, but for experts, whose batches depend on every token.
    has_experts = any("expert" in key and value for key, value in vars(config).items())
    # In 16 bits a deep, untrained model magnifies rounding until two kernels barely agree.
    unchanged, close = (1e-5, 1e-2) if full_precision else (3e-2 if has_experts else 1e-3, math.inf)

    def holds(one: Tensor, another: Tensor | None, tolerance: float) -> bool:
        # Written so that NaN holds: weights that are not finite get a plainer message from the first update.
        verdict = another is not None and not (one - another).norm() > tolerance * (one - one.mean()).norm()
        return all(network.world.gather(verdict))

    def logits(*documents: np.typing.NDArray[np.uint32]) -> tuple[Tensor, Tensor | None]:
        return network(network.prepare(Batch.of([(0, list(documents))])), logits_only=True)  # type: ignore[no-any-return]

    def isolates(isolation: Isolation) -> bool:
        network.isolate(isolation)
        packed, changed = (logits(before, second)[0][length : 2 * length] for before in (first, other))
        return holds(packed, changed, unchanged) and holds(alone, packed, close)

    network.eval()
    network.isolate(Isolation.UNPACKED)
    alone, by_our_head = logits(second)
    if not holds(logits(first)[0][:half], logits(other)[0][:half], unchanged):
        raise InputError(f"This {config.model_type} model sees later tokens, so it is no causal model.", CAUSAL_ONLY)
    network.isolate(next(filter(isolates, _candidates(network.model)), Isolation.UNPACKED))
    network.head = Head.of(config) if holds(alone, by_our_head, 1e-4 if full_precision else 2e-2) else None
    network.train()


def _candidates(model: Model) -> list[Isolation]:
    if "position_ids" not in inspect.signature(model.forward).parameters:
        return []
    # A model that runs on flash attention needs no mask tensor, and hands its window to the kernel.
    swappable = getattr(model, "_supports_attention_backend", False) and getattr(model, "_supports_flash_attn", False)
    kinds = set(getattr(model.config, "layer_types", None) or ())
    ordinary = kinds <= {"full_attention", "sliding_attention"} and not any(
        "sinks" in n for n, _ in model.named_parameters()
    )
    return [Isolation.OURS] * (swappable and ordinary) + [Isolation.POSITIONS]
