"""The sizes of a Llama-like model, read from its config alone."""

from dataclasses import dataclass

from launcher.config.lora import ModelLayers
from launcher.storage import JsonObject


@dataclass(frozen=True)
class Family:
    """How a model_type differs from Llama, and what transformers assumes where its config is silent."""

    always_qkv_bias: bool = False
    reads_attention_bias: bool = True
    qk_norm: bool = False
    tied: bool = False
    head_dim: int | None = None
    kv_heads: int | None = None


FAMILIES = {
    "llama": Family(),
    "granite": Family(),
    "mistral": Family(reads_attention_bias=False, kv_heads=8),
    "qwen2": Family(always_qkv_bias=True, reads_attention_bias=False, kv_heads=32),
    "qwen3": Family(qk_norm=True, head_dim=128, kv_heads=32),
    "gemma": Family(tied=True, head_dim=256, kv_heads=16),
    "smollm3": Family(tied=True, kv_heads=4),
}


@dataclass(frozen=True)
class Shape:
    vocabulary: int
    width: int
    ffn: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    tied: bool
    block_vectors: int
    """Parameters of one block that are in norms and biases."""
    qk_norm: bool = False

    @property
    def query_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def block_matrices(self) -> int:
        return self.width * (2 * self.query_width + 2 * self.kv_width + 3 * self.ffn)

    @property
    def embedding(self) -> int:
        return self.vocabulary * self.width

    @property
    def outside_blocks(self) -> int:
        return self.embedding * (1 if self.tied else 2) + self.width

    @property
    def parameters(self) -> int:
        return self.layers * (self.block_matrices + self.block_vectors) + self.outside_blocks

    @property
    def has_separate_ends(self) -> bool:
        """Whether FSDP can make embedding and head units of their own."""
        return not self.tied

    @property
    def targets_per_token(self) -> float:
        """Positions that the head scores, for each of `max_length`."""
        return 1

    @property
    def matrices_per_token(self) -> float:
        return self.layers * self.block_matrices + self.embedding

    def flops_per_token(self, document_length: float) -> float:
        return training_flops(self.matrices_per_token, self.layers * self.query_width, document_length)

    @property
    def linear_layers(self) -> dict[str, tuple[int, int]]:
        """The widths of each one's input and output, by its name in the model."""
        block = {
            "self_attn.q_proj": (self.width, self.query_width),
            "self_attn.k_proj": (self.width, self.kv_width),
            "self_attn.v_proj": (self.width, self.kv_width),
            "self_attn.o_proj": (self.query_width, self.width),
            "mlp.gate_proj": (self.width, self.ffn),
            "mlp.up_proj": (self.width, self.ffn),
            "mlp.down_proj": (self.ffn, self.width),
        }
        return {f"model.layers.{number}.{name}": block[name] for number in range(self.layers) for name in block}

    @property
    def model_layers(self) -> ModelLayers:
        return ModelLayers(list(self.linear_layers), ["model.embed_tokens"], ["lm_head"], self.tied)


def training_flops(matrix_parameters: float, attention_width: int, document_length: float) -> float:
    """For one token, forward and backward. Causal attention counts as half the square; recomputation is left out."""
    return 6 * matrix_parameters + 6 * attention_width * document_length


def shape_of(config: JsonObject) -> Shape | None:
    """From a Hugging Face config. None for a model that is not laid out as a Llama is."""
    family = FAMILIES.get(str(config.get("model_type")))
    keys = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    if not family or config.get("auto_map") or not all(isinstance(config.get(key), int) for key in keys):
        return None
    vocabulary, width, ffn, layers, heads = (config[key] for key in keys)
    kv_heads = config.get("num_key_value_heads", family.kv_heads) or heads
    head_dim = config.get("head_dim") or family.head_dim or width // heads
    attention_bias = family.reads_attention_bias and config.get("attention_bias")

    vectors = 2 * width  # The two norms.
    if family.qk_norm:
        vectors += 2 * head_dim
    if family.always_qkv_bias or attention_bias:
        vectors += (heads + 2 * kv_heads) * head_dim
    # FM9G's qkv_bias has no output bias: the one that Llama adds stays zero, and is no parameter.
    if attention_bias and "fm9g" not in config:
        vectors += width
    if config.get("mlp_bias"):
        vectors += 2 * ffn + width
    return Shape(
        vocabulary=vocabulary,
        width=width,
        ffn=ffn,
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        tied=bool(config.get("tie_word_embeddings", family.tied)),
        block_vectors=vectors,
        qk_norm=family.qk_norm,
    )
