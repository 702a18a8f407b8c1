"""The sizes of a T5 or a BART, read from its config alone."""

from dataclasses import dataclass

from launcher.config.lora import ModelLayers
from launcher.sizing.shape import Shape, training_flops
from launcher.storage import JsonObject

T5_FAMILIES = ("t5", "mt5", "umt5")
BART_FAMILIES = ("bart", "mbart", "marian", "pegasus")
# gelu_new is written out in several operations, each of which keeps its input.
KEPT_BY_ACTIVATION = {"relu": 1, "gated-gelu": 7}


@dataclass(frozen=True, kw_only=True)
class EncoderDecoderShape(Shape):
    """`layers` counts both stacks, and what is said of a block is their mean. A token is one of a full source."""

    encoder_layers: int
    is_t5: bool
    is_gated: bool
    kept_in_mlp: int
    """How many tensors of the MLP's width its activation keeps for the backward pass."""
    has_dropout: bool
    other_parameters: int
    """Norms, biases, and what encodes positions."""
    source_length: int
    target_length: int

    @property
    def decoder_layers(self) -> int:
        return self.layers - self.encoder_layers

    @property
    def _mlp_matrices(self) -> int:
        return (3 if self.is_gated else 2) * self.width * self.ffn

    @property
    def _all_block_matrices(self) -> int:
        attention = 4 * self.width * self.query_width
        return self.layers * (attention + self._mlp_matrices) + self.decoder_layers * attention

    @property
    def block_matrices(self) -> int:
        return self._all_block_matrices // self.layers

    @property
    def outside_blocks(self) -> int:
        return self.embedding * (1 if self.tied else 2) + self.other_parameters

    @property
    def parameters(self) -> int:
        return self._all_block_matrices + self.outside_blocks

    @property
    def has_separate_ends(self) -> bool:
        return False

    @property
    def targets_per_token(self) -> float:
        return self.target_length / self.source_length

    @property
    def matrices_per_token(self) -> float:
        projection = self.width * self.query_width
        # The decoder's keys and values of the source are computed for each of its tokens.
        of_source = self.encoder_layers * (4 * projection + self._mlp_matrices) + self.decoder_layers * 2 * projection
        return of_source + (self._all_block_matrices - of_source + self.embedding) * self.targets_per_token

    def flops_per_token(self, document_length: float) -> float:
        # Only the decoder's attention to itself is causal.
        squares = 2 * self.encoder_layers + self.decoder_layers * self.targets_per_token * (self.targets_per_token + 2)
        return training_flops(self.matrices_per_token, round(squares * self.query_width), document_length)

    @property
    def linear_layers(self) -> dict[str, tuple[int, int]]:
        inward, outward = (self.width, self.query_width), (self.query_width, self.width)
        up, down = (self.width, self.ffn), (self.ffn, self.width)
        layers: dict[str, tuple[int, int]] = {}
        for stack, count in (("encoder", self.encoder_layers), ("decoder", self.decoder_layers)):
            if self.is_t5:
                prefix = f"{stack}.block"
                attentions = ["layer.0.SelfAttention", "layer.1.EncDecAttention"][: 1 + (stack == "decoder")]
                projections = {"q": inward, "k": inward, "v": inward, "o": outward}
                mlp = {"wi_0": up, "wi_1": up, "wo": down} if self.is_gated else {"wi": up, "wo": down}
                mlp = {f"layer.{len(attentions)}.DenseReluDense.{name}": sizes for name, sizes in mlp.items()}
            else:
                prefix = f"model.{stack}.layers"
                attentions = ["self_attn", "encoder_attn"][: 1 + (stack == "decoder")]
                projections = {"k_proj": inward, "v_proj": inward, "q_proj": inward, "out_proj": outward}
                mlp = {"fc1": up, "fc2": down}
            block = {f"{one}.{name}": sizes for one in attentions for name, sizes in projections.items()} | mlp
            layers |= {f"{prefix}.{number}.{name}": block[name] for number in range(count) for name in block}
        return layers

    @property
    def model_layers(self) -> ModelLayers:
        prefix = "" if self.is_t5 else "model."
        embeddings = [f"{prefix}{name}" for name in ("shared", "encoder.embed_tokens", "decoder.embed_tokens")]
        return ModelLayers(list(self.linear_layers), embeddings, ["lm_head"], self.tied)


def encoder_decoder_shape(config: JsonObject, source_length: int, target_length: int) -> EncoderDecoderShape | None:
    """None for another family, or for a config that leaves its sizes to transformers' defaults."""
    model_type = config.get("model_type")
    is_t5 = model_type in T5_FAMILIES
    if is_t5:
        decoder_key = "num_decoder_layers" if config.get("num_decoder_layers") else "num_layers"
        keys = ("vocab_size", "d_model", "d_ff", "num_heads", "num_layers", decoder_key)
    else:
        keys = (
            "vocab_size",
            "d_model",
            "decoder_ffn_dim",
            "decoder_attention_heads",
            "encoder_layers",
            "decoder_layers",
        )
    if not (is_t5 or model_type in BART_FAMILIES) or not all(isinstance(config.get(key), int) for key in keys):
        return None
    vocabulary, width, ffn, heads, encoder_layers, decoder_layers = (config[key] for key in keys)
    sublayers = 2 * encoder_layers + 3 * decoder_layers
    if is_t5:
        activation = config.get("feed_forward_proj", "relu" if model_type == "t5" else "gated-gelu")
        tables = encoder_layers + decoder_layers if model_type == "umt5" else 2
        others = (sublayers + 2) * width + tables * heads * config.get("relative_attention_num_buckets", 32)
    else:
        activation = config.get("activation_function", "gelu")
        biases = (encoder_layers + decoder_layers) * (5 * width + ffn) + decoder_layers * 4 * width
        others = biases + (2 * sublayers + 4) * width + 2 * (config.get("max_position_embeddings", 1024) + 2) * width
    is_gated = activation.startswith("gated")
    return EncoderDecoderShape(
        vocabulary=vocabulary,
        width=width,
        ffn=ffn,
        layers=encoder_layers + decoder_layers,
        heads=heads,
        kv_heads=heads,
        head_dim=config.get("d_kv", 64) if is_t5 else width // heads,
        tied=config.get("tie_word_embeddings") is not False,
        block_vectors=0,
        encoder_layers=encoder_layers,
        is_t5=is_t5,
        is_gated=is_gated,
        kept_in_mlp=KEPT_BY_ACTIVATION.get(activation, 4 if is_gated else 2),
        has_dropout=bool(config.get("dropout_rate" if is_t5 else "dropout", 0.1)),
        other_parameters=others,
        source_length=source_length,
        target_length=target_length,
    )
