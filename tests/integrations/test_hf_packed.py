"""4-bit and weight-only checkpoints from other people's code."""

import json
import re

import pytest
import torch
import transformers

import qgemm.hf
from qgemm.nn import Experts, Linear, quantize_model
from tests.support.models import packed_checkpoints as packed
from tests.support.models.checkpoints import (
    TOKENS,
    allowed_error,
    assert_same_bits,
    build,
    edit_config,
    edit_tensors,
    error,
    group,
    is_bf16_only,
    quantization,
    read_by_transformers,
    widened,
    write_compressed_tensors,
)

theirs = transformers.AutoModelForCausalLM.from_pretrained
QUERY, EXPERT = "model.layers.0.self_attn.q_proj", "model.layers.0.block_sparse_moe.experts.1"
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
ASYM = GPTQ | {"sym": False, "group_size": 32}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "gemm"}
ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 128, "sym": True}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": False}
ORDERED = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"all": {"targets": ["Linear"], "weights": INT4 | {"actorder": "group"}}},
}


def order_seed(name):
    """Layers with one input have one order, and each expert has its own."""
    return 1 + sum(re.sub(r"w[13]$|(q|k|v|gate|up)_proj$", "", name).encode())


def each(make, **options):
    return lambda name, *sizes: make(*sizes, **options)


def ordered(make, **options):
    return lambda name, *sizes: make(*sizes, reorder=order_seed(name), **options)


def attention(first, rest):
    return lambda name, *sizes: (first if "self_attn" in name else rest)(name, *sizes)


# A config, what makes each layer, and the formats that they load as.
KINDS = {
    "gptq": (GPTQ, each(packed.gptq), {"w4a16"}),
    "gptq-asym": (ASYM, each(packed.gptq, sym=False, group=32), {"w4a16_asym"}),
    "gptq-v2": (
        ASYM | {"checkpoint_format": "gptq_v2"},
        each(packed.gptq, sym=False, group=32, v2=True),
        {"w4a16_asym"},
    ),
    "gptq-rows": (GPTQ | {"group_size": -1}, each(packed.gptq, group=-1), {"w4a16"}),
    "gptq-order": (
        ASYM | {"desc_act": True},
        ordered(packed.gptq, sym=False, group=32),
        {"w4a16_asym"},
    ),
    "gptq-8": (GPTQ | {"bits": 8}, each(packed.gptq, bits=8), {"w8a16"}),
    "gptq-8-asym-order": (
        ASYM | {"bits": 8, "desc_act": True},
        ordered(packed.gptq, bits=8, sym=False, group=32),
        {"w8a16"},
    ),
    "gptq-dynamic": (
        GPTQ | {"dynamic": {"+:.*self_attn": {"bits": 8, "group_size": 64}, "-:lm_head": {}}},
        attention(each(packed.gptq, bits=8, group=64), each(packed.gptq)),
        {"w4a16", "w8a16"},
    ),
    "awq": (AWQ, each(packed.awq, group=64), {"w4a16_asym"}),
    "round-gptq": (
        ROUND | {"packing_format": "auto_round:auto_gptq", "extra_config": {QUERY: {"bits": 8}}},
        lambda name, *sizes: packed.gptq(*sizes, bits=8 if name == QUERY else 4),
        {"w4a16", "w8a16"},
    ),
    "round-awq": (
        ROUND | {"packing_format": "auto_round:auto_awq", "sym": False},
        each(packed.awq),
        {"w4a16_asym"},
    ),
    "g_idx": (ORDERED, ordered(packed.pack_quantized, group=32), {"w4a16_asym"}),
    "modelopt": (
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        each(packed.modelopt_nvfp4),
        {"nvfp4"},
    ),
    "modelopt-mixed": (
        {
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "NVFP4"}},
        },
        attention(each(packed.modelopt_fp8), each(packed.modelopt_nvfp4)),
        {"fp8", "nvfp4"},
    ),
}


def write(kind, folder, name="mixtral", **sizes):
    return packed.write_layers(build(name, **sizes), folder, *KINDS[kind][:2])


def formats(model):
    return {layer.format for layer in model.modules() if isinstance(layer, Linear | Experts)}


def assert_same_linears(model, floats, **tolerances):
    for name, layer in model.named_modules():
        if isinstance(layer, Linear):
            expected = floats.get_submodule(name).weight.detach()
            torch.testing.assert_close(layer.weight.cpu().clone(), expected, **tolerances)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_a_checkpoint_has_its_values_and_saves(tmp_path, device, name, kind):
    expected = write(kind, tmp_path / "a", name, intermediate_size=160)  # a ragged group of 128
    model = qgemm.hf.from_pretrained(tmp_path / "a", device=device)
    assert formats(model) == KINDS[kind][2]
    assert_same_linears(model, expected, rtol=0, atol=0)
    assert_same_bits(qgemm.hf.from_pretrained(tmp_path / "a", skip="*"), expected)
    assert error(model, expected) < allowed_error(model)
    model.save_pretrained(tmp_path / "b")
    again = qgemm.hf.from_pretrained(tmp_path / "b", device=device)
    if kind.startswith("modelopt"):  # the files hold the reciprocal of a global scale
        assert_same_linears(again, expected, rtol=2**-21, atol=0)
        assert error(again, expected) < allowed_error(model)
    else:
        assert_same_bits(again, model)


@pytest.mark.parametrize(
    ("name", "kind", "cause"),
    [
        ("mixtral", "gptq", None),
        ("mixtral", "gptq-rows", None),
        ("mixtral", "gptq-dynamic", None),
        ("llama", "awq", None),
        ("mixtral", "awq", "zero points"),
        ("mixtral", "modelopt", "global scales"),
        ("llama", "g_idx", "actorder"),
    ],
)
def test_transformers_reads_a_converted_checkpoint_or_fails(tmp_path, name, kind, cause):
    expected = write(kind, tmp_path / "a", name)
    model = qgemm.hf.from_pretrained(tmp_path / "a")
    model.save_pretrained(tmp_path / "b")
    if cause:
        with pytest.raises(ValueError, match=cause):
            read_by_transformers(tmp_path / "b")
    else:
        assert error(widened(read_by_transformers(tmp_path / "b")), expected) < allowed_error(model)


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_vllm_is_stopped_where_it_would_join_global_scales(tmp_path, caplog, name):
    write("modelopt", tmp_path / "a", name)
    qgemm.hf.from_pretrained(tmp_path / "a").save_pretrained(tmp_path / "b")
    assert "cannot fuse" in caplog.text
    assert len(quantization(tmp_path / "b")["config_groups"]["vllm_cannot_fuse"]["targets"]) == 2


@pytest.mark.parametrize(
    ("kind", "file"), [("modelopt", "hf_quant_config.json"), ("gptq", "quantize_config.json")]
)
def test_settings_in_a_file_of_their_own_apply_only_to_codes(tmp_path, kind, file):
    settings = {key: value for key, value in KINDS[kind][0].items() if key != "quant_method"}
    expected = write(kind, tmp_path, "llama")
    edit_config(tmp_path, lambda config: config.pop("quantization_config"))
    nested = {"quantization": settings} if kind == "modelopt" else settings
    (tmp_path / file).write_text(json.dumps(nested))
    assert_same_linears(qgemm.hf.from_pretrained(tmp_path), expected, rtol=0, atol=0)
    expected.save_pretrained(tmp_path)
    assert formats(qgemm.hf.from_pretrained(tmp_path, "int8")) == {"int8"}


PRESETS = {
    "W4A16": "w4a16",
    "W4A16_ASYM": "w4a16_asym",
    "W4AFP8": "w4a8",
    "W4A8": "w4a16",
    "W8A16": "w8a16",
    "NVFP4A16": "nvfp4",
    "NVFP4": "nvfp4",
}


def keep_activations(config):
    for scheme in config["quantization_config"]["config_groups"].values():
        scheme["input_activations"] = None


@pytest.mark.parametrize(("preset", "format"), PRESETS.items())
def test_compressed_tensors_files_give_that_packages_logits(tmp_path, device, preset, format):
    source = build("llama", torch.bfloat16 if is_bf16_only(format) else torch.float32)
    groups = {preset: ["re:.*mlp"], "rest": group("float", "channel", "token")}
    groups["rest"]["input_activations"] = None
    write_compressed_tensors(source, tmp_path, groups, ["lm_head"])
    model = qgemm.hf.from_pretrained(tmp_path, device=device, dtype=torch.float32)
    assert formats(model) == {format, "w8a16_fp8"}
    if format != "w4a8":
        edit_config(tmp_path, keep_activations)
    expected = widened(theirs(tmp_path))
    # The package rounds a scale and then a weight to the model's dtype.
    assert_same_linears(model, expected, rtol=torch.finfo(source.dtype).eps, atol=0)
    assert error(model, expected) < allowed_error(model)


@pytest.mark.hub
@pytest.mark.parametrize("preset", ["W4A16", "W4A16_ASYM", "NVFP4A16"])
@torch.no_grad()
def test_a_trained_models_files_give_that_packages_states(tmp_path, device, preset):
    from compressed_tensors.quantization import preset_name_to_scheme

    source = theirs("HuggingFaceTB/SmolLM2-135M-Instruct", num_hidden_layers=2).model
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights.group_size = min(scheme.weights.group_size, 64)  # its hidden size is 576
    write_compressed_tensors(source, tmp_path, {"all": scheme}, [])
    expected = transformers.AutoModel.from_pretrained(tmp_path)
    expected(TOKENS)
    model = qgemm.hf.from_pretrained(tmp_path, device=device, dtype=torch.float32)
    assert_same_linears(model, torch.nn.Module.float(expected), rtol=2**-7, atol=0)
    ours, target = (m(TOKENS.to(m.device)).last_hidden_state.cpu() for m in (model, expected))
    assert (ours - target).norm() < allowed_error(model) * target.norm()


@pytest.mark.parametrize("format", ["w4a16_asym", "nvfp4", "w8a16"])
def test_prepacked_layers_load_and_save_as_plain_ones(tmp_path, monkeypatch, format):
    build("mixtral", torch.bfloat16).save_pretrained(tmp_path / "a")
    expected = quantize_model(theirs(tmp_path / "a"), format)
    monkeypatch.setattr("qgemm._ops.prepacked.ON_EVERY_DEVICE", True)
    qgemm.hf.from_pretrained(tmp_path / "a", format).save_pretrained(tmp_path / "b")
    assert_same_bits(qgemm.hf.from_pretrained(tmp_path / "b"), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["gptq", "awq", "modelopt"])
def test_loading_takes_little_more_device_memory_than_the_model(tmp_path, device, kind):
    write(kind, tmp_path, num_hidden_layers=32, num_local_experts=4)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    model = qgemm.hf.from_pretrained(tmp_path, device=device)
    peak = torch.cuda.max_memory_allocated(device) - before
    assert peak <= 1.2 * sum(tensor.nbytes for tensor in model.state_dict().values())


@pytest.mark.parametrize(
    ("kind", "key", "edit"),
    [
        ("gptq", f"{QUERY}.qweight", None),
        ("gptq", f"{QUERY}.qweight", lambda t: t[1:]),
        ("gptq", f"{QUERY}.qweight", lambda t: t.long()),
        ("gptq", f"{QUERY}.scales", lambda t: t / 0),
        ("gptq", f"{QUERY}.qzeros", lambda t: t * 0),
        ("gptq", f"{QUERY}.g_idx", lambda t: t + 1),
        ("gptq", f"{QUERY}.g_idx", lambda t: t * 0),
        ("gptq", f"{QUERY}.bias", lambda _: torch.ones(256)),
        ("gptq-asym", f"{EXPERT}.w2.qzeros", None),
        ("gptq-order", f"{QUERY}.g_idx", None),
        ("awq", f"{EXPERT}.w1.scales", lambda t: t.t()),
        ("awq", "model.layers.0.block_sparse_moe.act.scales", lambda _: torch.ones(128)),
        ("g_idx", f"{QUERY}.weight_g_idx", None),
        ("g_idx", f"{QUERY}.weight_zero_point", None),
        ("modelopt", f"{QUERY}.weight_scale_2", None),
        ("modelopt", f"{QUERY}.weight_scale", lambda t: (t.float() * torch.nan).to(t.dtype)),
        ("modelopt", f"{QUERY}.pre_quant_scale", lambda _: torch.ones(256)),
    ],
)
def test_a_damaged_tensor_is_named(tmp_path, kind, key, edit):
    write(kind, tmp_path)
    edit_tensors(
        tmp_path, lambda t: t.update({key: edit(t.get(key)).contiguous()}) if edit else t.pop(key)
    )
    with pytest.raises(ValueError, match=re.escape(key)):
        qgemm.hf.from_pretrained(tmp_path)


@pytest.mark.parametrize("bits", [4, 8])
def test_gptqmodels_zero_points_borrow_within_a_word(tmp_path, bits):
    def make(name, *sizes):
        tensors, values = packed.gptq(*sizes, bits=bits, group=32, sym=False, v2=True)
        tensors["qzeros"] -= {4: 0x11111111, 8: 0x01010101}[bits]
        return tensors, values

    settings = ASYM | {"bits": bits, "meta": {"quantizer": ["gptqmodel:2.2.0"]}}
    expected = packed.write_layers(build("llama"), tmp_path, settings, make)
    assert_same_bits(qgemm.hf.from_pretrained(tmp_path, skip="*"), expected)


def test_an_expert_whose_gate_and_up_differ_in_order_is_named(tmp_path):
    write("gptq-order", tmp_path)
    key = f"{EXPERT}.w3.g_idx"
    edit_tensors(tmp_path, lambda tensors: tensors.update({key: tensors[key].flip(0)}))
    with pytest.raises(ValueError, match=f"{EXPERT} has one g_idx for gate"):
        qgemm.hf.from_pretrained(tmp_path)
