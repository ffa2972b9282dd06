"""The layouts in which `qgemm.hf.save_pretrained` writes experts, and who reads them."""

import copy
import json

import pytest
import safetensors.torch
import torch
import transformers

import qgemm.hf
from qgemm.nn import quantize_model
from tests.support.models.checkpoints import (
    FP8_ERROR,
    allowed_error,
    assert_same_bits,
    assert_same_weights,
    build,
    edit_config,
    edit_tensors,
    error,
    group,
    mixed,
    quantization,
    read_by_transformers,
    widened,
    write_fp8,
    write_mxfp4,
)

theirs = transformers.AutoModelForCausalLM.from_pretrained
FIRST_LAYER, FIRST_EXPERTS = "layers.0.*", "layers.0.mlp.experts"


def warnings(caplog):
    return [record.message for record in caplog.records if record.name == "qgemm.hf"]


@pytest.mark.parametrize("format", ["fp8", "int8", "fp8_block", "mxfp8_e4m3", "mxfp4"])
@pytest.mark.parametrize("skip", ["experts", FIRST_EXPERTS])
@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
def test_experts_left_in_16_bits_read_back(tmp_path, caplog, name, skip, format):
    model = mixed(format, skip, name=name)
    qgemm.hf.save_pretrained(model, tmp_path)
    assert not warnings(caplog)
    assert_same_bits(qgemm.hf.from_pretrained(tmp_path), model)
    loaded = read_by_transformers(tmp_path)
    assert_same_bits(*(each.model.layers[0].mlp.experts for each in (loaded, model)))
    assert error(model.float(), widened(loaded)) < allowed_error(model)


@pytest.mark.parametrize(
    ("first", "skip", "second"),
    [
        ("fp8", "experts", "int8"),
        ("int8", "experts", "fp8"),
        ("mxfp4", "experts", "int8"),
        ("mxfp8_e4m3", "experts", "mxfp4"),
        ("int8", FIRST_LAYER, "fp8"),
    ],
)
@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
def test_transformers_tells_each_layers_format(tmp_path, caplog, name, first, skip, second):
    model = mixed(first, skip, second, name)
    qgemm.hf.save_pretrained(model, tmp_path)
    assert not warnings(caplog)
    assert_same_bits(qgemm.hf.from_pretrained(tmp_path), model)
    assert_same_weights(model, widened(read_by_transformers(tmp_path)))


def test_transformers_reads_mxfp4_experts_beside_int8_layers(tmp_path):
    """In bf16 it rounds the INT8 layers' scales, so their weights cannot be compared."""
    model = mixed("int8", "experts", "mxfp4")
    qgemm.hf.save_pretrained(model, tmp_path)
    assert error(model.float(), widened(read_by_transformers(tmp_path))) < allowed_error(model)


def test_int8_experts_are_saved_as_plain_codes_of_no_other_format(tmp_path):
    """vLLM takes them only so, though transformers must be told that they are like FP8's."""
    model = quantize_model(build("qwen3_moe"), "int8")
    qgemm.hf.save_pretrained(model, tmp_path)
    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
    codes = tensors[f"model.{FIRST_EXPERTS}.1.down_proj.weight"]
    expected = model.model.layers[0].mlp.experts.down_proj.state_dict()["weight"][1]
    torch.testing.assert_close(codes, expected, rtol=0, atol=0)
    with pytest.raises(ValueError, match=r"quantized already, to \['int8'\]"):
        qgemm.hf.from_pretrained(tmp_path, "fp8")


def test_packed_experts_with_a_scale_for_each_channel_have_the_group_size_that_vllm_needs(tmp_path):
    model = quantize_model(build("qwen3_moe"), "w8a16")
    qgemm.hf.save_pretrained(model, tmp_path)
    groups = json.loads((tmp_path / "config.json").read_text())["quantization_config"][
        "config_groups"
    ]
    assert groups["group_0"]["weights"]["group_size"] == -1
    assert_same_bits(qgemm.hf.from_pretrained(tmp_path), model)


@pytest.mark.parametrize("format", ["int8", "int8_azp"])
def test_int8_experts_saved_without_the_hint_to_transformers_load(tmp_path, format):
    model = quantize_model(build("mixtral"), format)
    qgemm.hf.save_pretrained(model, tmp_path)
    edit_config(tmp_path, lambda c: c["quantization_config"]["config_groups"].pop("experts_hint"))
    assert_same_bits(qgemm.hf.from_pretrained(tmp_path), model)


def test_gpt_oss_is_saved_as_it_came(tmp_path, device):
    write_mxfp4(build("gpt_oss", torch.bfloat16, intermediate_size=96), tmp_path / "a")
    model = qgemm.hf.from_pretrained(tmp_path / "a", device=device)
    for _ in range(2):
        qgemm.hf.save_pretrained(model, tmp_path / "b")
    before, after = (safetensors.torch.load_file(tmp_path / d / "model.safetensors") for d in "ab")
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert_same_bits(qgemm.hf.from_pretrained(tmp_path / "b"), model)
    options = transformers.Mxfp4Config(dequantize=True)
    assert_same_weights(model, theirs(tmp_path / "b", quantization_config=options))


@pytest.mark.parametrize("format", ["fp8", {"experts": "int8"}], ids=["all", "only_experts"])
def test_stacks_that_transformers_needs_in_floats_are_saved_as_values(tmp_path, caplog, format):
    model = quantize_model(build("granitemoe", torch.bfloat16), format)
    model.save_pretrained(tmp_path / "a")
    assert "compact=True" in warnings(caplog)[-1]
    floats = qgemm.hf.from_pretrained(tmp_path / "a", skip="*")
    read = theirs(tmp_path / "a")
    assert_same_bits(*(each.model.layers[0].block_sparse_moe for each in (read, floats)))
    assert_same_bits(floats, qgemm.nn.dequantize_model(copy.deepcopy(model)))

    assert_same_bits(again := qgemm.hf.from_pretrained(tmp_path / "a"), model)
    again.save_pretrained(tmp_path / "b", compact=True)
    assert_same_bits(qgemm.hf.from_pretrained(tmp_path / "b"), model)
    sizes = [(tmp_path / each / "model.safetensors").stat().st_size for each in "ab"]
    stacks = read.model.layers[0].block_sparse_moe.experts.parameters()
    assert sizes[0] - sizes[1] > 0.9 * len(read.model.layers) * sum(t.numel() for t in stacks)


def test_stacks_whose_scales_their_values_would_not_give_keep_their_codes(tmp_path):
    model = quantize_model(build("granitemoe"), "fp8")
    state = model.model.layers[-1].block_sparse_moe.experts.down_proj.state_dict()
    state["weight"].copy_(state["weight"].float() / 2)
    model.save_pretrained(tmp_path)
    assert "rounded_experts" not in quantization(tmp_path)
    assert_same_bits(qgemm.hf.from_pretrained(tmp_path), model)


@pytest.mark.parametrize(
    ("rounded", "cause"),
    [({"model.norm": "fp8"}, "experts model.norm"), ({"model.norm": "fp7"}, "rounded_experts")],
)
def test_rounded_experts_that_cannot_be_are_named(tmp_path, rounded, cause):
    quantize_model(build("granitemoe"), "fp8").save_pretrained(tmp_path)
    edit_config(tmp_path, lambda c: c["quantization_config"].update(rounded_experts=rounded))
    with pytest.raises(ValueError, match=cause):
        qgemm.hf.from_pretrained(tmp_path)


def test_experts_in_whole_blocks_are_saved_as_they_came(tmp_path):
    write_fp8(build("qwen3_moe"), tmp_path / "a")
    model = qgemm.hf.from_pretrained(tmp_path / "a")
    for _ in range(2):
        qgemm.hf.save_pretrained(model, tmp_path / "b")
    before, after = (safetensors.torch.load_file(tmp_path / d / "model.safetensors") for d in "ab")
    assert before.keys() == after.keys()
    assert all(torch.equal(before[key].float(), after[key].float()) for key in before)
    assert_same_bits(qgemm.hf.from_pretrained(tmp_path / "b"), model)


@pytest.mark.parametrize(
    ("name", "sizes", "side"),
    [
        ("mixtral", {"intermediate_size": 192}, 64),  # which two blocks of 96 would fit as well
        ("mixtral", {"intermediate_size": 136}, 8),
        ("qwen3_moe", {"hidden_size": 288}, 32),
        ("deepseek_v3", {"qk_rope_head_dim": 64}, 64),  # only linear layers are ragged
    ],
)
def test_ragged_blocks_are_saved_as_smaller_whole_ones(tmp_path, device, name, sizes, side):
    floats = write_fp8(build(name, **sizes), tmp_path / "a")
    model = qgemm.hf.from_pretrained(tmp_path / "a", device=device)
    qgemm.hf.save_pretrained(model, tmp_path / "b")
    assert quantization(tmp_path / "b")["weight_block_size"] == [side, side]
    tensors = safetensors.torch.load_file(tmp_path / "b" / "model.safetensors")
    for key in (key for key in tensors if key.endswith("_scale_inv")):
        weight = tensors[key.removesuffix("_scale_inv")]
        assert tuple(side * count for count in tensors[key].shape) == weight.shape
    assert_same_bits(qgemm.hf.from_pretrained(tmp_path / "b", device=device), model)
    loaded = read_by_transformers(tmp_path / "b")
    assert_same_bits(loaded, floats)
    assert error(model, loaded) < FP8_ERROR


def test_ragged_experts_in_compressed_tensors_load(tmp_path):
    write_fp8(build("mixtral", intermediate_size=136), tmp_path, scale="weight_scale")
    expected = qgemm.hf.from_pretrained(tmp_path)
    groups = {"config_groups": {"group_0": group("float", "block", "group")}, "producer": "qgemm"}
    layout = {"quant_method": "compressed-tensors", "format": "float-quantized", **groups}
    edit_config(tmp_path, lambda config: config.update(quantization_config=layout))
    assert_same_bits(qgemm.hf.from_pretrained(tmp_path), expected)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda scales: scales.index_fill(0, torch.tensor(1), 2.0), "64 x 64 with scales of their"),
        (lambda scales: scales[:2], "has shape"),
        (lambda scales: scales.flatten(), "has shape"),
    ],
)
def test_small_blocks_that_make_no_whole_ones_are_named(tmp_path, edit, cause):
    model = quantize_model(build("qwen3_moe", hidden_size=192), "fp8_block")
    qgemm.hf.save_pretrained(model, tmp_path)
    key = "model.layers.0.self_attn.q_proj.weight_scale_inv"
    edit_tensors(tmp_path, lambda tensors: tensors.update({key: edit(tensors[key])}))
    with pytest.raises(ValueError, match=f"{key} .*{cause}"):
        qgemm.hf.from_pretrained(tmp_path)
