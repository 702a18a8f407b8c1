"""The sizes of a Llama-like model, read from its config alone."""

from dataclasses import dataclass

from launcher.storage import Json

# By model_type: bias on q, k and v; norms on q and k; whether the head is tied if the config is silent.
FAMILIES = {
    "llama": (False, False, False),
    "granite": (False, False, False),
    "mistral": (False, False, False),
    "qwen2": (True, False, False),
    "qwen3": (False, True, False),
    "gemma": (False, False, True),
    "smollm3": (False, False, True),
}
DEFAULT_HEAD_DIMS = {"qwen3": 128, "gemma": 256}
DEFAULT_KV_HEADS = {"mistral": 8, "qwen2": 32, "qwen3": 32, "gemma": 16, "smollm3": 4}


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

    def flops_per_token(self, document_length: float) -> float:
        return training_flops(
            self.layers * self.block_matrices + self.embedding,
            self.layers * self.query_width,
            document_length,
        )


def training_flops(matrix_parameters: int, attention_width: int, document_length: float) -> float:
    """For one token, forward and backward. Causal attention counts as half the square; recomputation is left out."""
    return 6 * matrix_parameters + 6 * attention_width * document_length


def shape_of(config: Json) -> Shape | None:
    """None for a model whose layout is not known here."""
    kind = config.get("model_type")
    keys = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    if kind not in FAMILIES or config.get("auto_map") or not all(isinstance(config.get(key), int) for key in keys):
        return None
    vocabulary, width, ffn, layers, heads = (config[key] for key in keys)
    qkv_bias, qk_norm, tied = FAMILIES[kind]
    kv_heads = config.get("num_key_value_heads", DEFAULT_KV_HEADS.get(kind)) or heads
    head_dim = config.get("head_dim") or DEFAULT_HEAD_DIMS.get(kind, width // heads)
    all_biased = kind not in ("mistral", "qwen2") and bool(config.get("attention_bias"))
    vectors = 2 * width + 2 * head_dim * qk_norm + (heads + 2 * kv_heads) * head_dim * (qkv_bias or all_biased)
    # FM9G's qkv_bias has no output bias: the one that Llama adds stays zero, and is no parameter.
    vectors += width * (all_biased and "fm9g" not in config) + (2 * ffn + width) * bool(config.get("mlp_bias"))
    tied = bool(config.get("tie_word_embeddings", tied))
    return Shape(vocabulary, width, ffn, layers, heads, kv_heads, head_dim, tied, vectors, qk_norm)
