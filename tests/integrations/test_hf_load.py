"""`qgemm.hf.from_pretrained` on 16-bit checkpoints, and on quantized ones from other code."""

import subprocess
import sys

import pytest
import safetensors.torch
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import qgemm.hf
from qgemm.nn import Experts, Linear, quantize_model
from tests.support.format_oracles import mx_codes, values
from tests.support.models.checkpoints import (
    FP8_ERROR,
    INT8_ERROR,
    MX_ERROR,
    TOKENS,
    assert_same_bits,
    assert_same_weights,
    build,
    edit_config,
    edit_tensors,
    error,
    group,
    logits,
    weight_values,
    widened,
    write_compressed_tensors,
    write_fp8,
    write_mxfp4,
)

theirs = transformers.AutoModelForCausalLM.from_pretrained
RAGGED = {"hidden_size": 200, "intermediate_size": 136}


def formats(model):
    return [layer.format for layer in model.modules() if isinstance(layer, (Linear, Experts))]


@pytest.mark.parametrize(
    ("name", "format", "dtype"),
    [
        ("llama", None, torch.bfloat16),
        ("llama", "int8_azp", torch.float16),
        ("gpt2", "fp8_block", torch.float32),
        ("mixtral", "int8_azp", torch.bfloat16),
        ("qwen3_moe", "fp8_block", torch.bfloat16),
        ("deepseek_v3", "fp8", torch.bfloat16),
        ("gpt_oss", "int8", torch.bfloat16),
        ("gpt_oss", "mxfp4", torch.bfloat16),
        ("mixtral", "mxfp4", torch.float16),
        ("qwen3_moe", "mxfp8_e4m3", torch.bfloat16),
        ("mixtral", "fp8_sparse", torch.bfloat16),
    ],
)
def test_a_float_checkpoint_loads_as_quantize_model_makes_it(tmp_path, device, name, format, dtype):
    build(name, dtype).save_pretrained(tmp_path, max_shard_size="300KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    model = qgemm.hf.from_pretrained(tmp_path, format, device)
    expected = quantize_model(theirs(tmp_path).to(device), format or "fp8")
    assert_same_bits(model, expected)
    assert torch.equal(logits(model), logits(expected))
    assert not any(module.training for module in model.modules())


@pytest.mark.parametrize(
    ("scheme", "format"),
    [
        (("float", "channel", "token"), "fp8"),
        (("float", "tensor", "tensor"), "fp8"),
        (("float", "block", "group"), "fp8_block"),
        (("int", "channel", "token"), "int8"),
        (("int", "channel", "token", False), "int8_azp"),
        (("int", "tensor", "tensor"), "int8"),
        (("int", "channel", "tensor", False), "int8_azp"),
    ],
    ids=str,
)
def test_compressed_tensors_files_give_that_packages_logits(tmp_path, device, scheme, format):
    groups = {"all": group(*scheme)}
    write_compressed_tensors(build("llama"), tmp_path, groups, ["lm_head"], max_shard_size="200KB")
    model, expected = qgemm.hf.from_pretrained(tmp_path, device=device), theirs(tmp_path)
    assert formats(model) == [format] * 7
    assert error(model, expected) < (FP8_ERROR if scheme[0] == "float" else INT8_ERROR)
    assert_same_weights(model, expected)  # its first pass has dequantized it


@pytest.mark.hub
@pytest.mark.parametrize(
    "scheme",
    [
        ("float", "channel", "token"),
        ("float", "tensor", "tensor"),
        ("float", "block", "token"),
        ("int", "channel", "token"),
        ("int", "channel", "token", False),
    ],
    ids=str,
)
def test_a_trained_models_files_give_that_packages_states(tmp_path, device, scheme):
    def first_layers():
        return theirs("HuggingFaceTB/SmolLM2-135M-Instruct", num_hidden_layers=2).model.float()

    @torch.no_grad()
    def states(model):
        return model(TOKENS.to(model.device)).last_hidden_state.cpu()

    write_compressed_tensors(first_layers(), tmp_path, {"all": group(*scheme)}, [])
    # Its blocks are ragged, and transformers then leaves the activations as they are.
    options = transformers.CompressedTensorsConfig(dequantize=scheme[1] == "block")
    expected = transformers.AutoModel.from_pretrained(tmp_path, quantization_config=options)
    model, target = qgemm.hf.from_pretrained(tmp_path, device=device), states(expected)
    assert_same_weights(model, expected)
    # At worst the two round their activations independently, each by no more than the whole error.
    assert (states(model) - target).norm() < 2**0.5 * (states(first_layers()) - target).norm()


@pytest.mark.parametrize(("preset", "format"), [("MXFP8", "mxfp8_e4m3"), ("MXFP4", "mxfp4")])
@pytest.mark.parametrize("activations", ["A16", ""])
def test_mx_files_load_with_16_bit_activations(tmp_path, device, preset, format, activations):
    def keep_activations(config):
        for scheme in config["quantization_config"]["config_groups"].values():
            scheme["input_activations"] = None

    groups, source = {preset + activations: ["Linear"]}, build("llama", torch.bfloat16)
    write_compressed_tensors(source, tmp_path, groups, ["lm_head"], max_shard_size="100KB")
    model = qgemm.hf.from_pretrained(tmp_path, device=device)
    edit_config(tmp_path, keep_activations)
    expected = widened(theirs(tmp_path))
    assert formats(model) == [format] * 7
    assert_same_weights(model, expected)
    assert error(model.float(), expected) < MX_ERROR


def test_mxfp8_experts_keep_all_but_their_least_weights_in_fp8(tmp_path, device):
    def quantize(tensors):
        for key in [key for key in tensors if ".experts." in key]:
            tensors[key], tensors[f"{key}_scale"] = mx_codes(tensors[key], "mxfp8_e4m3")

    source = build("mixtral")
    for weight in source.model.layers[0].mlp.experts.parameters():
        weight.data[..., 32:64] *= 2**-12
        weight.data[:, 0] = 0
    source.save_pretrained(tmp_path)
    edit_tensors(tmp_path, quantize)
    scheme = group("float", "group", "token")
    scheme["weights"]["group_size"] = 32
    settings = {"quant_method": "compressed-tensors", "format": "mxfp8-quantized"}
    settings["config_groups"] = {"all": scheme}
    edit_config(tmp_path, lambda config: config.update(quantization_config=settings))

    model = qgemm.hf.from_pretrained(tmp_path, device=device)
    assert formats(model) == ["fp8"]
    for name, weight in source.model.layers[0].mlp.experts.named_parameters():
        parts = mx_codes(weight.data, "mxfp8_e4m3")
        expected = values(qgemm.QuantizedTensor(*parts, "mxfp8_e4m3", -1, weight.shape))
        found = weight_values(getattr(model.model.layers[0].mlp.experts, name))
        peak = expected.abs().amax(-1, keepdim=True)
        allowed = torch.where(expected.abs() >= 2**-13 * peak, 0, 2**-17 * peak)
        assert ((found - expected).abs() <= allowed).all()


def test_gpt_oss_is_what_transformers_dequantizes_it_to(tmp_path, device):
    write_mxfp4(build("gpt_oss", torch.bfloat16, hidden_size=160, intermediate_size=96), tmp_path)
    model = qgemm.hf.from_pretrained(tmp_path, device=device)
    expected = theirs(tmp_path, quantization_config=transformers.Mxfp4Config(dequantize=True))
    assert formats(model) == ["mxfp4"]
    assert_same_weights(model, expected)
    assert_same_bits(qgemm.hf.from_pretrained(tmp_path, device="cpu", skip="*"), expected)
    assert error(model.float(), widened(expected)) < MX_ERROR


@pytest.mark.parametrize(("kind", "format"), [("float", "fp8_sparse"), ("int", "int8_sparse")])
def test_pruned_weights_that_were_saved_dense_compress_on_request(tmp_path, device, kind, format):
    source = build("llama")
    for weight in (p for p in source.model.layers.parameters() if p.dim() == 2):
        weight.data[:, 1::4] = weight.data[:, 2::4] = 0
    write_compressed_tensors(
        source, tmp_path, {"all": group(kind, "channel", "token")}, ["lm_head"]
    )
    model, expected = qgemm.hf.from_pretrained(tmp_path, format, device), theirs(tmp_path)
    assert formats(model) == [format] * 7
    assert error(model, expected) < (FP8_ERROR if kind == "float" else INT8_ERROR)
    assert_same_weights(model, expected)


@pytest.mark.parametrize("scheme", [("float", True), ("int", True), ("int", False)], ids=str)
@torch.no_grad()
def test_static_scales_and_zero_points_clip_as_that_packages_do(tmp_path, device, scheme):
    groups = {"all": group(scheme[0], "channel", "tensor", scheme[1])}
    write_compressed_tensors(build("llama"), tmp_path, groups, ["lm_head"])
    expected = theirs(tmp_path)
    logits(expected)
    model = qgemm.hf.from_pretrained(tmp_path, device=device).half().float()
    layer, oracle = (m.model.layers[0].mlp.down_proj for m in (model, expected))
    x = 1e6 * torch.eye(128)  # far past the calibrated range, and each output is one product
    x = torch.cat([x, -x])
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for run in (layer, compiled):
        torch.testing.assert_close(run(x.to(device)).cpu(), oracle(x), rtol=2**-21, atol=0)


def test_ragged_blocks_with_bf16_scales_load(tmp_path):
    groups = {"all": group("float", "block", "token")}
    write_compressed_tensors(
        build("llama", torch.bfloat16, **RAGGED), tmp_path, groups, ["lm_head"]
    )
    model = qgemm.hf.from_pretrained(tmp_path)
    layer = model.model.layers[0].mlp.up_proj
    stored = safetensors.torch.load_file(tmp_path / "model.safetensors")
    scales = stored["model.layers.0.mlp.up_proj.weight_scale"]
    assert (scales.dtype, scales.shape) == (torch.bfloat16, (2, 2))
    assert torch.equal(layer.weight_scale, scales.float())
    options = transformers.CompressedTensorsConfig(dequantize=True)
    assert error(model, theirs(tmp_path, quantization_config=options)) < FP8_ERROR


def test_each_group_takes_its_targets_and_ignored_layers_stay(tmp_path):
    groups = {
        "rest": group("float", "channel", "token"),
        "pattern": group("int", "channel", "token", targets=["re:.*[qk]_proj"]),
        "name": group("int", "channel", "token", False, ["model.layers.0.self_attn.k_proj"]),
    }
    ignore = ["lm_head", r"re:.*mlp\.(gate|up)"]
    write_compressed_tensors(build("llama"), tmp_path, groups, ignore)
    edit_config(tmp_path, lambda config: config["quantization_config"].update(ignore=ignore))
    model = qgemm.hf.from_pretrained(tmp_path)
    assert formats(model) == ["int8", "int8_azp", "fp8", "fp8", "fp8"]
    assert error(model, theirs(tmp_path)) < FP8_ERROR


@pytest.mark.parametrize("name", ["llama", "mixtral", "qwen3_moe", "deepseek_v3"])
def test_fp8_blocks_are_what_transformers_dequantizes_them_to(tmp_path, device, name):
    write_fp8(build(name), tmp_path)
    model = qgemm.hf.from_pretrained(tmp_path, device=device)
    options = transformers.FineGrainedFP8Config(dequantize=True)
    expected = theirs(tmp_path, quantization_config=options)
    assert_same_weights(model, expected)
    assert error(model, expected) < FP8_ERROR


@pytest.mark.parametrize(
    "keys", [("weight_scale", "input_scale"), ("weight_scale_inv", "activation_scale")]
)
def test_fp8_by_tensor_loads_under_both_spellings(tmp_path, keys):
    expected = write_fp8(build("mixtral"), tmp_path, "tensor", *keys)
    model = qgemm.hf.from_pretrained(tmp_path)
    assert_same_weights(model, expected)
    assert model.model.layers[0].self_attn.q_proj.input_scale == 2**-4
    assert error(model, expected) < FP8_ERROR


@pytest.mark.parametrize("dtype", [torch.float8_e8m0fnu, torch.uint8])
def test_e8m0_scales_are_powers_of_two(tmp_path, dtype):
    def narrow(tensors):
        for key in [key for key in tensors if key.endswith("scale_inv")]:
            tensors[key] = (tensors[key].log2().round() + 127).byte().view(dtype)

    expected = write_fp8(build("llama", **RAGGED), tmp_path)
    edit_tensors(tmp_path, narrow)
    assert_same_weights(qgemm.hf.from_pretrained(tmp_path), expected)


def test_experts_whose_gate_ends_inside_a_block_keep_their_scales(tmp_path, device):
    expected = write_fp8(build("mixtral", **RAGGED), tmp_path)
    assert error(qgemm.hf.from_pretrained(tmp_path, device=device), expected) < FP8_ERROR


def test_layers_that_the_model_needs_as_floats_are_dequantized(tmp_path, caplog):
    expected = write_fp8(build("gpt2"), tmp_path)
    assert_same_bits(qgemm.hf.from_pretrained(tmp_path), expected)
    assert "transformer.h.0.mlp.c_fc" in caplog.text and "transformer.wte" in caplog.text


def test_layers_that_the_model_lacks_are_passed_over(tmp_path):
    def add(tensors):
        tensors.update({k.replace("s.0.", "s.1.", 1): t.clone() for k, t in tensors.items()})

    expected = write_fp8(build("qwen3_moe"), tmp_path)
    edit_tensors(tmp_path, add)
    assert_same_weights(qgemm.hf.from_pretrained(tmp_path), expected)


@pytest.mark.parametrize("name", ["llama", "mixtral", "gpt_oss"])
def test_no_quantized_weight_passes_through_floats(tmp_path, monkeypatch, name):
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **(kwargs or {}))
            is_new = isinstance(out, torch.Tensor) and not op.is_view and "set_" not in str(op)
            if is_new and out.is_cpu and out.is_floating_point() and out.itemsize > 1:
                sizes.append(out.numel())
            return out

    (write_mxfp4 if name == "gpt_oss" else write_fp8)(build(name), tmp_path)
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # a mode sees only its own thread
    with Watch():
        qgemm.hf.from_pretrained(tmp_path)
    assert 0 < max(sizes) < 128 * 256  # the smallest weight


@pytest.mark.gpu
def test_loading_takes_little_more_device_memory_than_the_model(tmp_path, device):
    write_fp8(build("mixtral", num_hidden_layers=4), tmp_path)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    model = qgemm.hf.from_pretrained(tmp_path, device=device)
    size = sum(tensor.nbytes for tensor in model.state_dict().values())
    assert torch.cuda.max_memory_allocated(device) - before <= 1.2 * size


def test_a_config_that_holds_infinity_loads(tmp_path):
    sizes = {"hidden_size": 32, "num_heads": 4, "head_dim": 16, "state_size": 8, "chunk_size": 4}
    config = transformers.Mamba2Config(vocab_size=64, num_hidden_layers=1, n_groups=1, **sizes)
    transformers.Mamba2ForCausalLM(config).save_pretrained(tmp_path)
    model = qgemm.hf.from_pretrained(tmp_path)
    assert model.config.time_step_limit[1] == float("inf")
    assert error(model, theirs(tmp_path)) < FP8_ERROR


def test_importing_the_module_leaves_transformers_alone():
    code = "import sys, qgemm.hf; sys.exit('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.hub
def test_a_model_loads_by_its_name_on_the_hub():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    expected = quantize_model(transformers.AutoModel.from_pretrained(name), "int8")
    assert_same_bits(qgemm.hf.from_pretrained(name, "int8"), expected)
