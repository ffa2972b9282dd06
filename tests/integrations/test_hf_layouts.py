"""8-bit checkpoints as other tools publish them. Each must load with its own values."""

import json

import pytest
import safetensors.torch
import torch

import qgemm.hf
from qgemm.nn import dequantize_model
from tests.support import format_oracles
from tests.support.models.checkpoints import (
    allowed_error,
    assert_same_bits,
    build,
    error,
    group,
    quantization,
    read_by_transformers,
)
from tests.support.models.layouts import (
    BLOCK,
    COLUMN,
    ROW,
    TENSOR,
    Files,
    build_multimodal,
    exponents,
)

INV, INT8 = "{}_scale_inv", torch.int8
STACKS = r".*(experts\.\w+_proj|put_linear\.weight)"
ATTENTION = r".*self_attn.*_proj\.weight"
STATIC = torch.tensor(2**-4)


def fp8(tile=None, method="fp8", **more):
    return {"quant_method": method, "weight_block_size": tile and list(tile), **more}


def compressed(*groups, **more):
    named = {f"group_{index}": each for index, each in enumerate(groups)}
    settings = {"format": "naive-quantized", "quantization_status": "compressed"}
    return {"quant_method": "compressed-tensors", "config_groups": named, **settings, **more}


def tiled(kind, **weights):
    scheme = group(kind, "channel", "token")
    return scheme | {"weights": scheme["weights"] | weights}


def quark(dtype="fp8_e4m3", qscheme="per_tensor", inputs=None, **more):
    inputs = inputs and {"dtype": dtype, **inputs}
    settings = {"weight": {"dtype": dtype, "qscheme": qscheme, **more}, "input_tensors": inputs}
    return {"quant_method": "quark", "global_quant_config": settings}


def modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm}


BY_CHANNEL = compressed(group("float", "channel", "token"))
# How the files are made, their config, and the format that the layers get.
LAYOUTS = {
    "blocks-256": (lambda f: f.quantize((256, 256), INV), fp8((256, 256)), "fp8_block"),
    "blocks-64": (lambda f: f.quantize((64, 64), INV), fp8((64, 64)), "w8a16_fp8"),
    "blocks-96": (lambda f: f.quantize((96, 96), INV), fp8((96, 96)), "w8a16_fp8"),
    "rows-of-128": (lambda f: f.quantize((1, 128), INV), fp8((1, 128)), "w8a16_fp8"),
    "float-scales-of-32": (lambda f: f.quantize((1, 32), INV), fp8((1, 32)), "w8a16_fp8"),
    "called-scale": (
        lambda f: f.quantize(BLOCK, "{1}.scale", then=exponents),
        fp8(BLOCK),
        "fp8_block",
    ),
    "fbgemm": (
        lambda f: f.quantize(ROW).beside("input_scale_ub", torch.tensor([1200.0])),
        fp8(method="fbgemm_fp8"),
        "fp8",
    ),
    "int8-blocks": (
        lambda f: f.quantize(BLOCK, INV, dtype=INT8),
        fp8(BLOCK, "blockwise_int8"),
        "w8a16",
    ),
    "compressed-blocks-32": (
        lambda f: f.quantize((32, 32)),
        compressed(tiled("float", strategy="block", block_structure=[32, 32])),
        "w8a16_fp8",
    ),
    "compressed-groups-256": (
        lambda f: f.quantize((1, 256), dtype=INT8),
        compressed(tiled("int", strategy="group", group_size=256)),
        "w8a16",
    ),
    "one-target-twice": (
        lambda f: f.quantize(ROW),
        compressed(group("float", "channel", "token"), group("int", "channel", "token")),
        "fp8",
    ),
    "quark-static": (
        lambda f: f.quantize(TENSOR, then=torch.squeeze).beside("input_scale", STATIC),
        quark(inputs={"is_dynamic": False}),
        "fp8",
    ),
    "quark-int8": (
        lambda f: f.quantize(ROW, dtype=INT8, then=torch.flatten),
        quark("int8", "per_channel", {"is_dynamic": True}, ch_axis=0),
        "int8",
    ),
    "quark-weight-only": (lambda f: f.quantize(TENSOR), quark(), "w8a16_fp8"),
    "quark-blocks": (
        lambda f: f.quantize(BLOCK),
        quark("fp8_e4m3", "per_block", {"is_dynamic": True}, block_size=[128, 128]),
        "fp8_block",
    ),
    "modelopt-channels": (
        lambda f: f.quantize(ROW, then=torch.flatten),
        modelopt("FP8_PER_CHANNEL_PER_TOKEN"),
        "fp8",
    ),
    "modelopt-blocks": (
        lambda f: f.quantize(BLOCK, then=lambda scales: scales[:, None, :, None]),
        modelopt("fp8_pb_wo"),
        "fp8_block",
    ),
}


def formats(model):
    return {layer.format for layer in model.modules() if hasattr(layer, "format")}


def assert_loads(files, config, expected_formats, device="cpu", is_exact=True):
    """With the files' values, and again once it is saved."""
    floats = files.write(config)
    model = qgemm.hf.from_pretrained(files.folder, device=device)
    assert formats(model) == set(expected_formats.split())
    # INT8 in groups of 32 is off by a step of 3 sigma / 127, over sqrt(12).
    assert error(model, floats) < allowed_error(model) + (not is_exact) * 8**0.5 * 3 / 127 / 12**0.5
    model.save_pretrained(files.folder / "again")
    assert_same_bits(qgemm.hf.from_pretrained(files.folder / "again", device=device), model)
    if is_exact:
        assert_same_bits(qgemm.hf.from_pretrained(files.folder, skip="*"), floats)
        assert_same_bits(dequantize_model(model), floats)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_linear_layers_and_experts_load_with_their_values(tmp_path, device, layout):
    make, config, format = LAYOUTS[layout]
    assert_loads(make(Files(build("mixtral"), tmp_path)), config, format, device)


@pytest.mark.parametrize("side", [16, 100])
def test_blocks_that_no_group_fits_are_quantized_again_more_finely(tmp_path, side):
    files = Files(build("mixtral"), tmp_path).quantize((side, side), INV)
    assert_loads(files, fp8((side, side)), "w8a16", is_exact=False)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        (INV, fp8((1, 32), "mxfp8")),
        (INV, fp8((1, 32))),
        ("{}_scale", modelopt("MXFP8")),
        ("{}_scale", quark("fp8_e4m3", "per_group", group_size=32, scale_format="e8m0")),
    ],
)
def test_mxfp8_loads_under_any_name(tmp_path, name, config):
    files = Files(build("llama", attention_bias=False), tmp_path)
    assert_loads(files.quantize((1, 32), name, then=exponents), config, "mxfp8_e4m3")


@pytest.mark.parametrize("algorithm", ["FP8", "MXFP8"])
def test_modelopt_may_be_named_in_its_own_file_alone(tmp_path, algorithm):
    files = Files(build("llama", attention_bias=False), tmp_path)
    if algorithm == "FP8":
        files.quantize(TENSOR, then=torch.squeeze).beside("input_scale", STATIC)
    else:
        files.quantize((1, 32), then=exponents)
    settings = {"quantization": {"quant_algo": algorithm, "exclude_modules": ["lm_head"]}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(settings))
    assert_loads(files, None, "fp8" if algorithm == "FP8" else "mxfp8_e4m3")


def stacked(name):
    if name == "qwen3_vl_moe":
        rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [24, 20, 20]}
        sizes = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 384}
        return build_multimodal(name, **sizes, rope_parameters=rope)
    return build(name, intermediate_size=384)


@pytest.mark.parametrize("name", ["granitemoe", "qwen3_vl_moe", "llama4", "gpt_oss"])
@pytest.mark.parametrize("scales", ["tensor", "flat", "channel", "block", "input"])
def test_stacked_experts_load_with_scales_by_any_tile(tmp_path, device, name, scales):
    files = Files(stacked(name), tmp_path)
    is_turned = any(t.shape == (2, 256, 768) for t in files.values.values())
    by_output, by_input = (COLUMN, ROW) if is_turned else (ROW, COLUMN)
    if scales == "block":  # gpt-oss's hold rows of gate and up in turn
        files.quantize(BLOCK, INV, STACKS)
        assert_loads(files, fp8(BLOCK), "w8a16_fp8" if name == "gpt_oss" else "fp8_block", device)
    elif scales == "input":
        files.quantize(by_input, pattern=STACKS)
        assert_loads(files, BY_CHANNEL, "w8a16", device, is_exact=False)
    else:
        then = torch.flatten if scales == "flat" else lambda each: each
        files.quantize(by_output if scales == "channel" else TENSOR, pattern=STACKS, then=then)
        assert_loads(files, BY_CHANNEL, "fp8", device)


def test_a_block_may_span_the_gate_and_up_of_a_stack(tmp_path):
    files = Files(build("granitemoe", intermediate_size=96), tmp_path)
    assert_loads(files.quantize(BLOCK, INV, STACKS), fp8(BLOCK), "w8a16_fp8")


def test_modelopts_stacks_have_one_scale_each(tmp_path):
    files = Files(build("llama4"), tmp_path)
    for key in [key for key in files.values if key.endswith("_proj")]:
        files.tensors[key] = (files.values[key] * 2**10).to(torch.float8_e4m3fn)
        files.values[key] = files.tensors[key].float() / 2**10
        files.tensors |= {f"{key}_weight_scale": torch.tensor(2**-10), f"{key}_input_scale": STATIC}
    assert_loads(files, modelopt("FP8"), "fp8")


def test_a_stack_may_be_stored_as_a_linear_layer_is(tmp_path):
    files = Files(build("gpt_oss", intermediate_size=256), tmp_path)
    files.quantize(COLUMN, pattern=STACKS)
    for key in [key for key in files.values if key.endswith("_proj")]:
        files.tensors[f"{key}.weight"] = files.tensors.pop(key).mT
        files.tensors[f"{key}.weight_scale"] = files.tensors.pop(f"{key}_scale")[:, 0]
        files.tensors[f"{key}.bias"] = files.tensors.pop(f"{key}_bias")
    assert_loads(files, quark(qscheme="per_channel", inputs={"is_dynamic": True}), "fp8")


def test_fbgemms_scales_of_a_square_stack_are_by_output(tmp_path):
    files = Files(build("llama4", intermediate_size=256), tmp_path)
    files.quantize(COLUMN, pattern=r".*experts\.gate_up_proj")
    files.quantize(COLUMN, pattern=r".*experts\.down_proj", then=lambda scales: scales.mT)
    assert_loads(files, fp8(method="fbgemm_fp8"), "fp8")


@pytest.mark.parametrize(
    ("key", "tensor"),
    [
        ("output_linear.weight_scale", None),
        ("output_linear.weight_scale", torch.ones(2, 5, 1)),
        ("input_linear.weight_scale", torch.full((2,), torch.nan)),
        ("input_linear.weight", torch.ones(2, 256, 256)),
        ("input_linear.weight_zero_point", torch.ones(2)),
    ],
)
def test_damage_to_a_stack_is_named(tmp_path, key, tensor):
    files = Files(build("granitemoe"), tmp_path).quantize(ROW, pattern=STACKS)
    key = f"model.layers.0.block_sparse_moe.{key}"
    files.tensors.pop(key) if tensor is None else files.tensors.update({key: tensor})
    files.write(BY_CHANNEL)
    with pytest.raises(ValueError, match=key):
        qgemm.hf.from_pretrained(tmp_path)


def test_experts_in_fp4_load_beside_fp8_blocks(tmp_path):
    files = Files(build("mixtral"), tmp_path).quantize(BLOCK, "{1}.scale", ATTENTION)
    for key in [key for key in files.values if ".experts." in key]:
        codes, scales = format_oracles.mx_codes(files.values[key], "mxfp4")
        files.tensors |= {key: codes.view(INT8), key.replace("weight", "scale"): scales}
        pairs = torch.stack([codes & 15, codes >> 4], -1).flatten(1).long()
        sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        spread = (2.0 ** (scales.float() - 127)).repeat_interleave(32, 1)
        files.values[key] = torch.cat([sizes, -sizes])[pairs] * spread
    assert_loads(files, fp8(BLOCK, expert_dtype="fp4"), "fp8_block mxfp4")


@pytest.mark.parametrize("name", ["mixtral", "granitemoe"])
@pytest.mark.parametrize(("kind", "format"), [("float", "fp8"), ("int", "int8")])
def test_rounded_floats_give_the_codes_that_they_came_from(tmp_path, name, kind, format):
    dtype, pattern = (
        INT8 if kind == "int" else torch.float8_e4m3fn,
        r".*(_proj|w\d|_linear)\.weight",
    )
    model = build(name, attention_multiplier=128**-0.5)  # Granite has 1, which amplifies rounding
    files = Files(model, tmp_path).quantize(ROW, pattern=pattern, dtype=dtype)
    files.tensors |= files.values
    config = compressed(
        group(kind, "channel", "token"), format="dense", quantization_status="frozen"
    )
    assert_loads(files, config, format)


def test_codes_that_were_cast_to_floats_are_not_taken_for_rounded_weights(tmp_path):
    files = Files(build("llama"), tmp_path).quantize(ROW)
    files.tensors = {key: tensor.float() for key, tensor in files.tensors.items()}
    files.write(BY_CHANNEL | {"quantization_status": "frozen"})
    with pytest.raises(ValueError, match=r"_proj\.weight is in floats.*its codes"):
        qgemm.hf.from_pretrained(tmp_path)


def test_a_pattern_outranks_a_class_where_the_tensors_fit_both(tmp_path):
    weight_only = group("float", "channel", "token", targets=["re:.*mlp.*"])
    config = compressed(
        group("float", "channel", "token"), weight_only | {"input_activations": None}
    )
    assert_loads(Files(build("llama"), tmp_path).quantize(ROW), config, "fp8 w8a16_fp8")


def test_overlapping_patterns_are_told_apart_by_the_tensors(tmp_path):
    files = Files(build("llama"), tmp_path).quantize(ROW, pattern=ATTENTION)
    files.quantize(BLOCK, pattern=r".*(gate|up)_proj\.weight")
    files.quantize(ROW, pattern=r".*down_proj\.weight", dtype=INT8)
    config = compressed(
        group("float", "channel", "token", targets=["re:.*_proj$"]),
        group("float", "block", "group", targets=["re:.*mlp.*"]),
        group("int", "channel", "token", targets=["re:model.*down_proj"]),
    )
    assert_loads(files, config, "fp8 fp8_block int8")


def test_experts_of_two_formats_are_named(tmp_path):
    files = Files(build("mixtral"), tmp_path).quantize(ROW, pattern=r".*w[13]\.weight")
    files.quantize(ROW, pattern=r".*w2\.weight", dtype=INT8).write(LAYOUTS["one-target-twice"][1])
    with pytest.raises(ValueError, match=r"experts\.0\.w2 is 'int8'.*w1 is 'fp8'"):
        qgemm.hf.from_pretrained(tmp_path)


def test_a_group_for_attention_alone_is_kept_and_the_weights_are_quantized(tmp_path):
    attention = {"targets": ["LlamaAttention"], "weights": None}
    attention["input_activations"] = group("float", "tensor", "tensor")["input_activations"]
    scales = {f"model.layers.0.self_attn.{each}_scale": torch.tensor([0.05]) for each in "qkv"}
    files = Files(build("llama"), tmp_path / "a")
    files.tensors |= scales
    floats = files.write(compressed(attention, format="dense"))
    model = qgemm.hf.from_pretrained(tmp_path / "a", "int8")
    assert_same_bits(model, qgemm.nn.quantize_model(floats, "int8"))
    model.save_pretrained(tmp_path / "b")
    assert attention in quantization(tmp_path / "b")["config_groups"].values()
    assert scales.keys() < safetensors.torch.load_file(tmp_path / "b/model.safetensors").keys()
    assert_same_bits(qgemm.hf.from_pretrained(tmp_path / "b"), model)
    read_by_transformers(tmp_path / "b")
