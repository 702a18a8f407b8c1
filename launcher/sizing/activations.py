"""What one block keeps for its backward pass."""

from launcher.sizing.encoder_decoder import EncoderDecoderShape
from launcher.sizing.policy import FP32_BYTES
from launcher.sizing.workload import Workload


def block_activation_bytes(work: Workload) -> float:
    """Of an encoder-decoder, the mean over both stacks."""
    if isinstance(work.shape, EncoderDecoderShape):
        return work.layout.batch_size * _pair_bytes(work, work.shape) / work.shape.layers
    return work.tokens * (_frozen_token_bytes(work) if work.lora else _token_bytes(work)) + _expert_bytes(work)


def router_bytes(work: Workload) -> float:
    """What the auxiliary loss keeps of each block, even of one that is recomputed: the logits, and their softmax."""
    return work.tokens * work.shape.experts * FP32_BYTES


def in_flight_bytes(work: Workload) -> float:
    """The gradients of activations that pass through a block's backward pass."""
    shape = work.shape
    dense = work.tokens * (2 * shape.ffn / work.dims.tp + shape.width)
    return work.element_bytes * (dense + work.routed_tokens * 2 * max(shape.expert_ffn, shape.width))


def _expert_bytes(work: Workload) -> float:
    """For each expert that a token meets: the input, what an MLP keeps, and the output, sorted and not."""
    shape = work.shape
    widths = 2 * shape.width + 3 * shape.expert_ffn if work.lora else 3 * shape.width + 4 * shape.expert_ffn
    if work.dims.ep > 1:
        widths += shape.width
    return work.routed_tokens * work.element_bytes * widths + router_bytes(work)


def _token_bytes(work: Workload) -> float:
    """Compilation fuses some of it away."""
    shape, size, tp = work.shape, work.element_bytes, work.dims.tp
    # A norm keeps its input in fp32, and its result before and after the weight.
    norm = 2 * size if work.speed.compile else FP32_BYTES + 2 * size
    # Attention keeps q, k, v and its output.
    attention = 4 * size * shape.query_width / tp
    if shape.qk_norm:
        attention += (shape.query_width + shape.kv_width) / tp * (FP32_BYTES + size)
    # The MLP keeps gate, activation, up and their product.
    mlp = (3 if work.speed.compile else 4) * size * shape.ffn / tp
    return 2 * norm * shape.width + attention + mlp


def _frozen_token_bytes(work: Workload) -> float:
    """A frozen layer keeps no input, so only what an adapter reads is kept of those."""
    shape, size, tp, lora = work.shape, work.element_bytes, work.dims.tp, work.lora
    assert lora
    norms = 2 * (size if work.speed.compile else FP32_BYTES) * shape.width
    attention = 4 * size * shape.query_width / tp
    if shape.qk_norm:
        attention += (shape.query_width + shape.kv_width) / tp * FP32_BYTES
    mlp = (2 if work.speed.compile else 3) * size * shape.ffn / tp
    # The width of each input, and the layers that read it. Attention has kept its own output already.
    inputs = [
        (shape.width, {"q_proj", "k_proj", "v_proj"}),
        (shape.width, {"gate_proj", "up_proj"}),
        (shape.ffn / tp, {"down_proj"}),
        (shape.query_width / tp if lora.has_dropout else 0, {"o_proj"}),
    ]
    if lora.has_dropout:
        read = sum(width * len(layers & lora.adapted) for width, layers in inputs) * (size + _mask_bytes(work))
    else:
        read = sum(width for width, layers in inputs if layers & lora.adapted) * size
    return norms + attention + mlp + read + size * lora.r * len(lora.adapted)


def _mask_bytes(work: Workload) -> int:
    """Dropout's, for each number."""
    return 1 if work.on_gpu else work.element_bytes


def _pair_bytes(work: Workload, shape: EncoderDecoderShape) -> float:
    """Of all blocks, for a source and a target of the full lengths."""
    size, source, target = work.element_bytes, work.max_length, shape.target_length
    mask = _mask_bytes(work) if shape.has_dropout else 0
    # T5's norm keeps its input in fp32 and two results, and BART's its input and one. Each sublayer ends in dropout.
    sublayer = shape.width * ((FP32_BYTES + 2 * size if shape.is_t5 else 2 * size) + mask)
    mlp = sublayer + shape.ffn * (size * shape.kept_in_mlp + (mask + size if shape.is_t5 and mask else 0))
    # T5's bias of positions has a gradient, so its scores are whole: the probabilities, and what dropout leaves.
    scores = shape.heads * (FP32_BYTES + (size + mask if mask else 0)) if shape.is_t5 else size

    def attention(queries: int, keys: int) -> float:
        return queries * (sublayer + keys * scores) + 2 * size * shape.query_width * (queries + keys)

    encoder = attention(source, source) + source * mlp
    decoder = attention(target, target) + attention(target, source) + target * mlp
    return shape.encoder_layers * encoder + shape.decoder_layers * decoder
