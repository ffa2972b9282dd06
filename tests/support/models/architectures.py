"""A tiny random model of each of transformers' causal-LM and MoE architectures."""

import dataclasses
import functools
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
MULTIMODAL = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
VOCABULARY = 128
EXPERTS = r"(moe_num|num|n)_(local_|routed_)?experts"
DEPTH = r"num_hidden_layers|num_layers|n_layers?|(de|en)coder_layers|depth"
NEEDED = rf"head_dim|num_key_value_heads|{EXPERTS}|num_experts_per_tok|top_k_experts|moe_inter.*"
# By a pattern for the names of a config's fields. Every token takes every expert, so that rounding
# cannot change a router's choice.
SIZES = {
    r"vocab_size|vocab_size_per_layer_input|unpadded_vocab_size": VOCABULARY,
    r"hidden_size|d_model|n_embd|emb_dim|embed_dim|embedding_size|(out|text)_hidden_size": 64,
    r"lru_width|word_embed_proj_dim|embedding_dim|attention_hidden_size|input_embedding_size": 64,
    r"(moe|expert|shared_expert|moe_shared_expert)_(intermediate_size|ffn_hidden_size)": 48,
    r".*intermediate_size.*|.*ffn_dim|ffn_hidden_size|d_ff|dff|n_inner|d_inner|dim_ff": 96,
    r"(num|decoder|encoder)_attention_heads|n_heads?|num_heads|num_key_value_heads|kv_n_heads": 2,
    r"linear_num_(key|value)_heads|swa_num_(attention|key_value)_heads|index_n(um)?_heads": 2,
    r"(global_|swa_|v_|linear_key_|linear_value_|index_)?head_dim|dim_head|d_head": 32,
    r"(q|kv|o)_lora_rank|hidden_size_per_layer_input|moe_latent_size": 32,
    r"qk_(rope|nope)_head_dim|rotary_dim|mamba_d_state|ssm_state_size|mamba_chunk_size": 16,
    rf"{EXPERTS}|num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts": 3,
    r"n_groups?|topk_group|mamba_n_groups|o_groups|num_expert_group": 1,
    r"first_k_dense_replace|num_dense_layers|moe_layer_start_index": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"rel_extent|sliding_window_size|router_hidden_size|hc_lowrank": 16,
    r"hc_mult": 2,
    r"max_position_embeddings|n_positions": 256,
}
# What those rules miss.
ROPE = {"rope_type": "default", "rope_theta": 1e4}
SPARSE = {"mlp_layer_types": ["dense", "sparse"]}
INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 32}
INDEXER |= {"indexer_budget": 16, "indexer_compress_ratio": 2}
DOTS = {"swa_num_attention_heads": 2, "swa_num_key_value_heads": 2, "swa_q_lora_rank": 32}
DOTS |= {"swa_kv_lora_rank": 32}
GEMMA_MOE = {"enable_moe_block": True}


def text(**changes):
    return {"text_config": changes}


def sections(*sizes, **more):
    return {"rope_parameters": ROPE | {"mrope_section": list(sizes)} | more}


CHANGES = {
    "bailing_hybrid": {"n_group": 1},
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": ROPE | {"mrope_section": [6, 6, 4]}}
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2": text(**SPARSE, num_experts_per_tok=3),
    "deepseek_v4": {
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8}
    },
    "diffusion_gemma": {"vision_config": {"num_hidden_layers": 1, "intermediate_size": 32}},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": DOTS,
    "dots3_note": text(**DOTS)
    | {
        "vision_config": {"adapter_in_dim": 64, "adapter_out_dim": 64},
        "audio_config": {
            "adapter_input_size": 64,
            "adapter_out_dim": 64,
            "downsample_hidden_size": 8,
        },
    },
    "ernie4_5_vl_moe": text(moe_intermediate_size=[48, 80], **sections(6, 6, 4)),
    "gemma4": text(**GEMMA_MOE),
    "gemma4_text": GEMMA_MOE,
    "glm4v_moe": text(**sections(2, 3, 3, partial_rotary_factor=0.5)),
    "glm5_next": text(qk_rope_head_dim=0, linear_num_heads=2, linear_head_dim=32),
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "hy_v4_vl": text(**sections(2, 3, 3)),
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 1, "index_layers": None, "mlp_only_layers": [0]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 16, "zero_expert_num": 1, "moe_topk": 4},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "muse_spark": text(moe_hidden_size=32)
    | {"audio_config": {"num_hidden_layers": 4, "hidden_sizes": (8, 16, 32, 64)}},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": VOCABULARY - 2},
    "qwen4_exp": text(**INDEXER),
    "qwen4_exp_text": INDEXER,
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"], "feed_forward_size": 96},
    "step3p7": text(sliding_window=16, share_expert_dim=48),
    "xlstm": {"hidden_size": 128, "qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["mamba", "hybrid", "hybrid"]},
    "zaya": {"moe_intermediate_size": 96, "num_experts_per_tok": 1},
}
# These cannot be run alone on text, or need timm, scipy or far larger sizes.
LEFT_OUT = {"blt", "gemma3n", "gemma4_assistant", "gemma4_unified_assistant"}
LEFT_OUT |= {"inkling_mm_model", "musicgen", "musicgen_melody"}


def tiny_config(kind):
    return transformers.CONFIG_MAPPING[kind](
        **merged(shrunk(transformers.CONFIG_MAPPING[kind]()), CHANGES.get(kind, {}))
    )


def merged(settings, changes):
    inner = {
        k: merged(settings[k], v) for k, v in changes.items() if isinstance(settings.get(k), dict)
    }
    return settings | changes | inner


def shrunk(config):
    """The arguments that make a small one of `config`, with a layer of each of its kinds."""
    values = {field.name: vars(config).get(field.name) for field in dataclasses.fields(config)}
    depth = next((values[name] for name in values if re.fullmatch(DEPTH, name)), None)
    lists = {name: v for name, v in values.items() if isinstance(v, list) and len(v) == depth}
    rows = list(zip(*lists.values(), strict=True))
    kept = sorted({0, 1, *map(rows.index, rows)})[:5] if rows[1:] else [0, 1]
    settings = {name: [each[layer] for layer in kept] for name, each in lists.items() if rows[1:]}
    for field in dataclasses.fields(config):
        name, value = field.name, values[field.name]
        size = next((SIZES[key] for key in SIZES if re.fullmatch(key, name)), None)
        is_needed = value is None and re.fullmatch(NEEDED, name) and "int" in str(field.type)
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = shrunk(value) | {"model_type": value.model_type}
        elif re.fullmatch(DEPTH, name) and type(value) is int:
            settings[name] = len(kept)
        elif size is not None and (is_needed or (type(value) is int and field.default is not None)):
            settings[name] = size
        elif re.search("token_(id|index)$", name) and value is not None:
            settings[name] = 0 if name.startswith(("pad", "bos", "eos")) else VOCABULARY - 1
        elif name == "is_decoder":
            settings[name] = True
    return settings


@functools.cache
def architectures():
    """The class of each, by its model type. Of multimodal ones, those with experts."""

    def has_experts(kind):
        text = transformers.CONFIG_MAPPING[kind].sub_configs.get("text_config")
        fields = dataclasses.fields(text) if dataclasses.is_dataclass(text) else ()
        return any(re.fullmatch(EXPERTS, field.name) for field in fields)

    found = dict(CAUSAL) | {kind: name for kind, name in MULTIMODAL.items() if has_experts(kind)}
    return {kind: name for kind, name in found.items() if kind not in LEFT_OUT}


def tiny(kind):
    model_class, config = getattr(transformers, architectures()[kind]), tiny_config(kind)
    if not isinstance(config, model_class.config_class):
        config = config.get_text_config()
    with torch.device("meta"):
        assert model_class(config).num_parameters() < 3e7, "the config was not made small"
    torch.manual_seed(0)
    model = model_class(config).eval()
    for name, parameter in model.named_parameters():
        if parameter.dim() == 3 and "expert" in name:  # some start too small to show in the logits
            torch.nn.init.normal_(parameter, std=0.08)
    return model
