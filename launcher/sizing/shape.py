"""The sizes of a Llama-like model, dense or with experts, read from its config alone."""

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
    has_experts: bool = False
    ffn_key: str = "intermediate_size"
    """The width of its MLP, or of each expert."""


FAMILIES = {
    "llama": Family(),
    "granite": Family(),
    "mistral": Family(reads_attention_bias=False, kv_heads=8),
    "qwen2": Family(always_qkv_bias=True, reads_attention_bias=False, kv_heads=32),
    "qwen3": Family(qk_norm=True, head_dim=128, kv_heads=32),
    "gemma": Family(tied=True, head_dim=256, kv_heads=16),
    "smollm3": Family(tied=True, kv_heads=4),
    "mixtral": Family(reads_attention_bias=False, kv_heads=8, has_experts=True),
    "granitemoe": Family(has_experts=True),
    "qwen3_moe": Family(qk_norm=True, kv_heads=4, has_experts=True, ffn_key="moe_intermediate_size"),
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
    """Parameters of one block that are in norms, biases and its router."""
    qk_norm: bool = False
    experts: int = 0
    """Of each block. They are in place of an MLP of width `ffn`, which is then 0."""
    top_k: int = 0
    expert_ffn: int = 0

    @property
    def query_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def block_matrices(self) -> int:
        """Without the experts."""
        return self.width * (2 * self.query_width + 2 * self.kv_width + 3 * self.ffn)

    @property
    def expert_matrices(self) -> int:
        """Of one expert."""
        return 3 * self.width * self.expert_ffn

    @property
    def block_experts(self) -> int:
        return self.experts * self.expert_matrices

    @property
    def embedding(self) -> int:
        return self.vocabulary * self.width

    @property
    def outside_blocks(self) -> int:
        return self.embedding * (1 if self.tied else 2) + self.width

    @property
    def parameters(self) -> int:
        return self.layers * (self.block_matrices + self.block_experts + self.block_vectors) + self.outside_blocks

    @property
    def active_parameters(self) -> int:
        """All but the experts that a token passes by."""
        return self.parameters - self.layers * (self.experts - self.top_k) * self.expert_matrices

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
        routed = self.top_k * self.expert_matrices + self.experts * self.width
        return self.layers * (self.block_matrices + routed) + self.embedding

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
        names = [name for name, widths in block.items() if all(widths)]
        return {f"model.layers.{number}.{name}": block[name] for number in range(self.layers) for name in names}

    @property
    def model_layers(self) -> ModelLayers:
        return ModelLayers(list(self.linear_layers), ["model.embed_tokens"], ["lm_head"], self.tied)


def training_flops(matrix_parameters: float, attention_width: int, document_length: float) -> float:
    """For one token, forward and backward. Causal attention counts as half the square; recomputation is left out."""
    return 6 * matrix_parameters + 6 * attention_width * document_length


def shape_of(config: JsonObject) -> Shape | None:
    """From a Hugging Face config. None for a model that is not laid out as a Llama is."""
    family = FAMILIES.get(str(config.get("model_type")))
    if not family or config.get("auto_map"):
        return None
    keys = ("vocab_size", "hidden_size", family.ffn_key, "num_hidden_layers", "num_attention_heads")
    experts, top_k = 0, 0
    if family.has_experts:
        experts = config.get("num_local_experts") or config.get("num_experts") or 0
        top_k = config.get("num_experts_per_tok", 0)
        if not (experts and top_k) or config.get("mlp_only_layers") or config.get("decoder_sparse_step", 1) != 1:
            return None
    if not all(isinstance(size, int) for size in (experts, top_k, *map(config.get, keys))):
        return None
    vocabulary, width, ffn, layers, heads = (config[key] for key in keys)
    kv_heads = config.get("num_key_value_heads", family.kv_heads) or heads
    head_dim = config.get("head_dim") or family.head_dim or width // heads
    attention_bias = family.reads_attention_bias and config.get("attention_bias")

    vectors = (2 + experts) * width  # The two norms, and the router.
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
        ffn=0 if experts else ffn,
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        tied=bool(config.get("tie_word_embeddings", family.tied)),
        block_vectors=vectors,
        qk_norm=family.qk_norm,
        experts=experts,
        top_k=top_k,
        expert_ffn=ffn if experts else 0,
    )
