"""Other programs get qgemm's logits from every kind of save, or fail with the cause."""

import re

import pytest
import transformers

import qgemm.hf
from qgemm.nn import Linear
from tests.support.models.checkpoints import (
    ERRORS,
    allowed_error,
    assert_same_bits,
    error,
    mixed,
    quantization,
    read_by_transformers,
    widened,
)

RAGGED = {"hidden_size": 192, "intermediate_size": 160}
# A model, its format, the layers that do not get that, what they get, and other sizes.
SAVES = {
    **{format: ("llama", format, "lm_head", None, {}) for format in ERRORS},
    **{f"moe-{format}": ("qwen3_moe", format, "lm_head", None, {}) for format in ERRORS},
    "ragged-blocks": ("llama", "fp8_block", "lm_head", None, RAGGED),
    "ragged-rows": ("llama", "fp8_block", "down_proj", None, {"intermediate_size": 160}),
    "ragged-mixed": ("llama", "fp8", "mlp.*", "fp8_block", RAGGED),
    "ragged-moe": ("qwen3_moe", "fp8_block", "lm_head", None, {"hidden_size": 192}),
    "mixed": ("llama", "int8", "self_attn.*", "fp8", {}),
    "mixed-mx": ("qwen3_moe", "mxfp8_e4m3", "o_proj", "fp8", {}),
    "unfusable": ("llama", "int8", "k_proj", "fp8", {}),
    "unfusable-floats": ("llama", "int8", "up_proj", None, {}),
    "llama4": ("llama4", "int8", "lm_head", None, {}),
    "llama4-mx": ("llama4", "mxfp4", "lm_head", None, {}),
    "llama4-blocks": ("llama4", "fp8_block", "lm_head", None, {}),
    "llama4-mixed": ("llama4", "int8_azp", "layers.0.*", "w4a16_asym", {}),
    "stacks": ("gpt_oss", "fp8", "lm_head", None, {}),
    "stacks-int8": ("granitemoe", "int8", "lm_head", None, {}),
    "stacks-blocks": ("gpt_oss", "fp8_block", "lm_head", None, {}),
    "stacks-mixed": ("granitemoe", "w4a16", "experts", "fp8", {}),
    "stacks-compact": ("gpt_oss", "fp8", "lm_head", None, {}),
    "stacks-w4a16": ("granitemoe", "w4a16", "lm_head", None, {}),
    **{
        f"gpt2-{f}": ("gpt2", f, "lm_head", None, {}) for f in ("fp8", "fp8_block", "int8", "nvfp4")
    },
    "gpt2-sparse": ("gpt2", "int8_sparse", "lm_head", None, {}),
    "float-stacks": ("gpt_oss", "int8", "experts", None, {}),
    "renamed-stacks": ("granitemoe", "fp8", "experts", None, {}),
    "w4a16-fp8": ("qwen3_moe", "fp8", "experts", "w4a16", {}),
    "w4a16-float-experts": ("mixtral", "w4a16", "experts", None, {}),
    "ragged-w4a16": ("llama", "w4a16", "lm_head", None, RAGGED),
    "block-experts": ("qwen3_moe", "int8", "experts", "fp8_block", {}),
    "mixed-experts": ("qwen3_moe", "fp8", "layers.0.*", "mxfp4", {}),
    "ragged-mx": ("qwen3_moe", "mxfp8_e4m3", "experts", None, {"hidden_size": 200}),
    "ragged-mx-experts": ("qwen3_moe", "mxfp4", "self_attn.*", None, {"hidden_size": 200}),
}
TRANSFORMERS_REFUSES = {
    "moe-w4a16_asym": "zero points",
    **dict.fromkeys(["stacks-compact", "stacks-w4a16"], "only as one stack"),
    **dict.fromkeys(["gpt2-int8", "gpt2-nvfp4", "gpt2-sparse"], "Conv1D"),
    "moe-nvfp4": "global scales",
    "ragged-w4a16": "no multiple of 128",
    "block-experts": "'fp8_block' experts beside",
    "mixed-experts": "'mxfp4' experts beside",
    "ragged-mx": "no multiple of 32",
    "ragged-mx-experts": "no multiple of 32",
}


def saved(kind, folder):
    name, first, skip, second, sizes = SAVES[kind]
    model = mixed(first, skip, second, name, **sizes)
    qgemm.hf.save_pretrained(model, folder, compact=kind.endswith("compact"))
    return model


@pytest.mark.parametrize("kind", SAVES)
def test_transformers_gives_the_same_logits_or_the_cause(tmp_path, caplog, kind):
    model = saved(kind, tmp_path)
    assert_same_bits(qgemm.hf.from_pretrained(tmp_path), model)
    assert ("transformers cannot read" in caplog.text) == (kind in TRANSFORMERS_REFUSES)
    assert ("vLLM and transformers" in caplog.text) == (kind == "stacks-compact")
    assert ("cannot fuse" in caplog.text) == kind.startswith("unfusable")
    if kind in TRANSFORMERS_REFUSES:
        with pytest.raises(ValueError, match=f"{TRANSFORMERS_REFUSES[kind]}.*qgemm"):
            read_by_transformers(tmp_path)
    else:
        assert error(model.float(), widened(read_by_transformers(tmp_path))) < allowed_error(model)


@pytest.mark.parametrize("kind", ["ragged-blocks", "mixed", "mixed-mx"])
def test_transformers_dequantizes_to_the_same_logits_or_fails(tmp_path, kind):
    model, options = saved(kind, tmp_path), transformers.CompressedTensorsConfig(dequantize=True)
    try:
        loaded = type(model).from_pretrained(tmp_path, quantization_config=options)
    except RuntimeError:
        assert kind == "mixed-mx"  # some releases decode every layer by one scheme
    else:
        assert error(model.float(), widened(loaded)) < allowed_error(model)


def group_in_vllm(config, name, parts):
    """The group of a layer that joins `parts`: by its own name, its class, or its first part."""
    groups = {t: group for group in config["config_groups"].values() for t in group["targets"]}
    named = [t for t in groups if (re.match(t[3:], name) if t.startswith("re:") else t == name)]
    return groups[next(t for t in (*named, "Linear", *parts) if t in groups)]


@pytest.mark.parametrize("kind", ["int8_azp", "moe-mxfp8_e4m3", "mixed", "mixed-mx", "unfusable"])
def test_vllms_rules_give_joined_layers_their_own_scheme_or_none(tmp_path, kind):
    attention, config = saved(kind, tmp_path).model.layers[1].self_attn, quantization(tmp_path)
    assert config["producer"].get("name") == "qgemm"
    prefix = "model.layers.1.self_attn"
    group = group_in_vllm(config, f"{prefix}.qkv_proj", [f"{prefix}.q_proj"])
    assert isinstance(attention.q_proj, Linear)
    stored = {"int8": "int", "int8_azp": "int", "fp8": "float", "mxfp8_e4m3": "mxfp8"}
    expected = "dense" if kind == "unfusable" else f"{stored[attention.q_proj.format]}-quantized"
    assert group["format"] == expected
