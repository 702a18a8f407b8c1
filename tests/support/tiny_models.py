"""A tiny model of any causal architecture that the installed transformers has."""

import dataclasses
import importlib.util
import inspect

import torch
from transformers import (
    CONFIG_MAPPING,
    MODEL_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    AutoModelForTextToWaveform,
    Gemma3nVisionConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

ARCHITECTURES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY = 300
LAYERS = 4
POSITIONS = 128
WINDOW = 20
"""As in a real model, windows are longer than the documents of the probe, and shorter than some of the data's."""
MOST_PARAMETERS = 5_000_000

# Each size, with the names that configs have for it.
NAMES_BY_SIZE = {
    VOCABULARY: """vocab_size vocab_size_per_layer_input unpadded_vocab_size decoder_vocab_size shape_vocab_size
        pronunciation_vocab_size encoder_hash_byte_group_vocab ngram_vocab_size_base""",
    POSITIONS: "max_position_embeddings n_positions n_ctx max_seq_len max_target_positions context_length",
    48: """intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dff d_ff dim_ff d_inner mlp_dim
        intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size mlp_only_intermediate_size
        feed_forward_size""",
    32: """hidden_size d_model n_embd emb_dim embedding_dim embedding_size word_embed_proj_dim lru_width
        input_embedding_size output_embedding_size out_hidden_size hidden_size_global ple_embed_dim""",
    16: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size
        shared_experts_intermediate_size moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank o_lora_rank
        pronunciation_embed_dim shape_embed_dim router_hidden_size image_size""",
    8: """head_dim dim_head d_head d_kv kv_channels v_head_dim swa_head_dim global_head_dim attention_head_size
        linear_head_dim linear_key_head_dim linear_value_head_dim index_head_dim indexer_head_dim
        qk_rope_head_dim qk_nope_head_dim hidden_size_per_layer_input mamba_d_state state_size ssm_state_size
        chunk_size mamba_chunk_size hc_lowrank laurel_rank adapter_rank loop_gate_rank patch_size""",
    WINDOW: """sliding_window sliding_window_size window_size attention_window_size attention_chunk_size
        local_attention keep_window_size index_topk indexer_budget floor_scale log_scaling_n_floor""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads
        num_decoder_attention_heads num_encoder_attention_heads swa_num_attention_heads linear_num_heads
        linear_num_value_heads index_n_heads rotary_dim time_step_rank mamba_dt_rank
        n_routed_experts num_experts num_local_experts moe_num_experts""",
    2: """num_key_value_heads num_kv_heads kv_n_heads swa_num_key_value_heads linear_num_key_heads
        num_experts_per_tok moe_k moe_topk top_k_experts zero_expert_num split_ngram_parts""",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace depth encoder_layers num_encoder_layers",
}
SIZES = {name: size for size, names in NAMES_BY_SIZE.items() for name in names.split()}
LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "num_decoder_layers")
SIZES |= dict.fromkeys(LAYER_COUNTS, LAYERS)

# Off by default, but on in models that people train.
SWITCHED_ON = {
    "is_decoder": True,
    "causal": True,
    "use_sliding_window": True,
    "sliding_window": WINDOW,
    "max_window_layers": LAYERS // 2,
    "log_scaling_n_floor": WINDOW,
}

# Chance; and the routers' loss, which transformers leaves out unless it is asked.
SWITCHED_OFF = ("drop", "jitter", "aux_loss_coef")

# What the rules above get wrong, by model_type.
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8}
SHARED_KEYS = {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1}
ASSISTANTS_TEXT = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "num_kv_shared_layers": LAYERS}
SPECIAL = {
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 48, "moe_loss_weight": 0.0},
    },
    "deepseek_v2": EXPERTS,
    "dory": {"n_recurrent_loops": 2},
    "dots1": EXPERTS,
    "dots3_note_text": {
        "swa_head_dim": 16,
        "swa_num_attention_heads": 2,
        "swa_num_key_value_heads": 2,
        **dict.fromkeys(["swa_kv_lora_rank", "swa_q_lora_rank", "swa_qk_nope_head_dim", "swa_v_head_dim"], 8),
    },
    "dots3_note_audio_encoder": {"adapter_input_size": 32, "adapter_out_dim": 32, "downsample_hidden_size": 8},
    "dots3_note_vision_encoder": {"adapter_in_dim": 32, "adapter_out_dim": 32},
    "encodec": {"num_filters": 4, "codebook_size": 16, "codebook_dim": 32},
    "emu3": {"vocabulary_map": {"<image>": 299, "<|extra_200|>": 298}},
    "emu3_vqgan": {"base_channels": 32, "channel_multiplier": [1], "codebook_size": 16, "num_res_blocks": 1},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 64},
    "gemma3n_audio": {
        "conf_num_attention_heads": 4,
        "conf_num_hidden_layers": 1,
        "sscp_conv_channel_size": [4, 4],
        "vocab_size": 2,
        "vocab_offset": VOCABULARY - 2,
    },
    "gemma3n_vision": {"label_names": ["a"], "vocab_size": 2, "vocab_offset": VOCABULARY - 4},
    "gemma3n_text": SHARED_KEYS | {"intermediate_size": 48},
    "gemma4_text": SHARED_KEYS,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": MAMBA | {"layer_types": ["mamba", "attention"] * 2},
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 2},
    "llama4_vision_model": dict.fromkeys(["projector_input_dim", "projector_output_dim", "vision_output_dim"], 32),
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "full_attn_idxs": [1, 3]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "ministral": {"head_dim": 8},
    "nemotron": {"num_key_value_heads": 2},
    "phi4_multimodal_audio": dict.fromkeys(
        ["ext_pw_out_channel", "depthwise_separable_out_channel", "nemo_conv_channels"], 32
    )
    | {"num_blocks": 1},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 8,
        "indexer_budget": WINDOW,
        "indexer_compress_ratio": 4,
    },
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "xlnet": {"attn_type": "uni"},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}
# With more, rounding alone moves the gradient by a percent, as between transformers' own kinds of attention.
NOISE = {"dory": 0.01}


class TowerWithoutTimm(PreTrainedModel):
    """For Gemma 3n's images, which text never passes. timm needs a torchvision that the CPU's torch cannot load."""

    config_class = Gemma3nVisionConfig
    _supports_sdpa = True

    def __init__(self, config):
        super().__init__(config)
        self.stem = torch.nn.Conv2d(3, 4, 3)
        self.post_init()


if not importlib.util.find_spec("timm"):
    MODEL_MAPPING._extra_content[Gemma3nVisionConfig] = TowerWithoutTimm


def tiny_config(model_type, **changes):
    config_class = CONFIG_MAPPING[model_type]
    if model_type == "gemma4_assistant":  # Its defaults fail its own checks.
        text = tiny_config("gemma4_text", **ASSISTANTS_TEXT)
        return config_class(text_config=text.to_dict(), backbone_hidden_size=32, **changes)
    return _shrunk(config_class, **changes)


def _shrunk(config_class, default=None, **changes):
    special = SPECIAL.get(config_class.model_type, {})
    default = default or config_class()
    names = {field.name for field in dataclasses.fields(config_class)}
    names |= set(inspect.signature(config_class.__init__).parameters)
    stated = {name: value for name, value in vars(default).items() if name in names}
    layers = next((stated[name] for name in LAYER_COUNTS if name in stated), None)
    values = {}
    for name, value in stated.items():
        if isinstance(value, PreTrainedConfig):
            values[name] = _shrunk(type(value), value).to_dict()
        elif name in SIZES and type(value) is int:
            values[name] = SIZES[name]
        elif type(value) is float and any(word in name for word in SWITCHED_OFF):
            values[name] = 0.0
        elif name.endswith(("_token_id", "_token_index")) and value is not None:
            values[name] = _special_token(name)
        elif isinstance(value, list) and len(value) == layers and "use_sliding_window" not in stated:
            values[name] = _each_kind_of_layer(value)
    values |= {name: value for name, value in SWITCHED_ON.items() if name in stated}
    if "qk_rope_head_dim" in stated:  # Latent attention has as many keys as queries.
        values["num_key_value_heads"] = SIZES["num_attention_heads"]
    return config_class(**values | special | changes)


def _special_token(name):
    """The byte tokenizer's, and for an image or the like an id that no text has."""
    return {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}.get(name, VOCABULARY - 1)


def _each_kind_of_layer(per_layer):
    kinds = [kind for index, kind in enumerate(per_layer) if kind not in per_layer[:index]]
    return (kinds * LAYERS)[:LAYERS]


def tiny_model(model_type, seed=0, seq2seq=False, **changes):
    """Every number of it is drawn, also those that start as 0 or 1: a tensor that is lost or swapped then shows."""
    config = tiny_config(model_type, **changes)
    # A model that sees images too is published whole, also where AutoModelForCausalLM takes only its text part.
    is_wrapper = model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and "text_config" in config.sub_configs
    factory = AutoModelForImageTextToText if is_wrapper else AutoModelForCausalLM
    if "audio_encoder" in config.sub_configs:  # MusicGen, which AutoModelForCausalLM cannot build from its config.
        factory = AutoModelForTextToWaveform
    if seq2seq:
        factory = AutoModelForSeq2SeqLM
    with torch.device("meta"):
        parameters = factory.from_config(config).num_parameters()
    assert parameters < MOST_PARAMETERS, f"{parameters:,} parameters are not tiny"
    torch.manual_seed(seed)
    model = factory.from_config(config, dtype=torch.float32)
    biases = [buffer for name, buffer in model.named_buffers() if name.endswith("_bias")]  # Those of routers.
    for tensor in [*(parameter.data for parameter in model.parameters()), *biases]:
        tensor.add_(NOISE.get(model_type, 0.1) * torch.randn_like(tensor))
    return model
