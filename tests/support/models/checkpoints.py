"""Tiny models, and checkpoints of them that owe nothing to qgemm."""

import json
from types import SimpleNamespace

import safetensors.torch
import torch
import transformers
from torch.nn import functional

from qgemm.nn import quantize_model
from tests.support import format_oracles, sparse_cases

SIZES = {
    "vocab_size": 64,
    "hidden_size": 256,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.05,  # so that the layers' results outweigh the embeddings
}
# Every token takes every expert, so that rounding cannot change a router's choice.
TOP = {"num_experts_per_tok": 2}
LATENT = {"q_lora_rank": 128, "kv_lora_rank": 128, "qk_rope_head_dim": 128, "qk_nope_head_dim": 64}
MODELS = {
    "llama": ("llama", {"attention_bias": True, "tie_word_embeddings": True}),
    "mixtral": ("mixtral", {**TOP, "num_local_experts": 2}),
    "qwen3_moe": ("qwen3_moe", {**TOP, "num_experts": 2, "moe_intermediate_size": 128}),
    "gpt_oss": ("gpt_oss", {**TOP, "num_local_experts": 2}),
    "llama4": ("llama4_text", {**TOP, "num_local_experts": 2, "intermediate_size_mlp": 128}),
    "granitemoe": ("granitemoe", {**TOP, "num_local_experts": 2}),
    "gpt2": ("gpt2", {"bos_token_id": 0, "eos_token_id": 0}),
    "gpt_neox": ("gpt_neox", {}),
    "falcon": ("falcon", {}),
    "deepseek_v3": (
        "deepseek_v3",
        {
            **TOP,
            **LATENT,
            "n_routed_experts": 2,
            "moe_intermediate_size": 128,
            "first_k_dense_replace": 0,
            "n_group": 1,
            "topk_group": 1,
        },
    ),
}
# Two models' logits may differ by the rounding of their activations: in each, four times in a row.
# That of E4M3 is 2^-4 / sqrt(3), and that of INT8 8 / 127 / sqrt(12) if a token peaks at 8 sigma.
FP8_ERROR, INT8_ERROR = 8**0.5 * 2**-4 / 3**0.5, 8**0.5 * 8 / 127 / 12**0.5
# MX layers round their activations to bf16: 2^-9 / sqrt(3), and the experts' results too.
MX_ERROR = 8**0.5 * 2**-8 / 3**0.5
# Other weight-only layers round each weight to bf16 as well, and so may the model beside them.
WEIGHT_ONLY_ERROR = 2 * MX_ERROR
ERRORS = {
    **dict.fromkeys(["fp8", "fp8_block", "fp8_sparse"], FP8_ERROR),
    **dict.fromkeys(["int8", "int8_azp", "int8_sparse"], INT8_ERROR),
    **dict.fromkeys(["mxfp8_e4m3", "mxfp4"], MX_ERROR),
    **dict.fromkeys(["w4a16", "w4a16_asym", "nvfp4", "w8a16", "w8a16_fp8"], WEIGHT_ONLY_ERROR),
    **dict.fromkeys(["w4a8", "mxfp4_a8"], FP8_ERROR),
}
TOKENS = torch.randint(64, (2, 9), generator=torch.Generator().manual_seed(0))


def build(name, dtype=torch.float32, **changes):
    kind, settings = MODELS[name]
    config = transformers.AutoConfig.for_model(kind, **{**SIZES, **settings, **changes})
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for key, parameter in model.named_parameters():
        if key.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    for key, buffer in model.named_buffers():
        if key.endswith("e_score_correction_bias"):  # as every `from_pretrained` gives it
            buffer.data = buffer.float()
    return model


def is_bf16_only(format):
    """compressed-tensors decodes these to bf16, whatever the model's dtype."""
    return format.startswith(("mx", "nv"))


def mixed(first, skip, second=None, name="qwen3_moe", **sizes):
    """A model of two layers in format `first`, but for `skip`, which gets `second`."""
    has_mx = is_bf16_only(first) or is_bf16_only(second or "")
    model = build(name, torch.bfloat16 if has_mx else torch.float32, num_hidden_layers=2, **sizes)
    quantize_model(model, first, skip=["lm_head", skip])
    return quantize_model(model, second) if second else model


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def quantization(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.device)).logits.float().cpu()


def widened(model):
    """`model` in float32, once a pass has made compressed-tensors expand MX weights, to bf16."""
    logits(model)
    return torch.nn.Module.float(model)


def read_by_transformers(folder):
    """The model in `folder`, of which transformers must find every tensor and no other."""
    options = {}
    if (
        quantization(folder)["quant_method"] == "fp8"
    ):  # beside a GPU it would fetch kernels for these
        options["quantization_config"] = transformers.FineGrainedFP8Config(dequantize=True)
    load = transformers.AutoModelForCausalLM.from_pretrained
    model, report = load(folder, output_loading_info=True, **options)
    assert not any(report.values())
    return model


def error(ours, theirs):
    """The distance between two models' logits, as a share of their norm."""
    ours, theirs = logits(ours), logits(theirs)
    return ((ours - theirs).norm() / theirs.norm()).item()


def allowed_error(model):
    """That of the coarsest format in `model`. Experts asked for MXFP8 are FP8."""
    return max(ERRORS[layer.format] for layer in model.modules() if hasattr(layer, "format"))


def assert_same_bits(model, other):
    state, expected = model.state_dict(), other.state_dict()
    assert state.keys() == expected.keys()
    for key, tensor in state.items():
        assert (tensor.dtype, tensor.shape) == (expected[key].dtype, expected[key].shape), key
        bits = (t.cpu().flatten().view(torch.uint8) for t in (tensor, expected[key]))
        assert torch.equal(*bits), key


def weight_values(layer):
    """A layer's codes times its scales, in float32."""
    codes, scales = layer.state_dict()["weight"].cpu(), layer.weight_scale.cpu()
    if layer.format.endswith("sparse"):
        codes = sparse_cases.expanded(codes, layer.weight_meta.cpu())
    *stack, rows, columns = codes.shape
    if layer.format.startswith("mx"):
        shape = *stack, rows, columns * (2 if layer.format == "mxfp4" else 1)
        parts = {"data": codes, "scales": scales, "format": layer.format}
        return format_oracles.values(SimpleNamespace(**parts, axis=-1, shape=shape)).float()
    if layer.format == "fp8_block":
        scales = torch.kron(scales, torch.ones(128, 128))[..., :rows, :columns]
    return codes.float() * scales


def assert_same_weights(model, floats):
    """Each quantized layer's codes times its scales are exactly the weights in `floats`."""
    expected = floats.state_dict()
    layers = [(name, m) for name, m in model.named_modules() if hasattr(m, "weight_scale")]
    assert layers
    for name, layer in layers:
        weight = expected.get(name, expected.get(f"{name}.weight")).float()
        if model.config.model_type == "gpt_oss" and weight.dim() == 3:
            weight = weight.mT
            if name.endswith("gate_up_proj"):
                weight = torch.cat([weight[:, 0::2], weight[:, 1::2]], 1)
        values = weight_values(layer)
        if weight.dim() == 3 and torch.equal(weight, weight.bfloat16().float()):
            values = values.bfloat16().float()  # transformers 5.17 decodes experts to bf16
        assert torch.equal(values, weight), name


def edit_config(folder, edit):
    config = json.loads((folder / "config.json").read_text())
    edit(config)
    (folder / "config.json").write_text(json.dumps(config))


def edit_tensors(folder, edit):
    path = folder / "model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    edit(tensors)
    safetensors.torch.save_file(tensors, path, {"format": "pt"})


def tile_extremes(matrix, rows, columns):
    """The least and the greatest value in each tile."""
    padded = functional.pad(matrix, (0, -matrix.shape[1] % columns, 0, -len(matrix) % rows))
    tiles = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    return tiles.amin((1, 3)), tiles.amax((1, 3))


def tile_of(strategy, shape, group_size=32):
    tiles = {
        "tensor": tuple(shape),
        "channel": (1, shape[1]),
        "block": (128, 128),
        "group": (1, group_size),
        "tensor_group": (1, group_size),
    }
    return tiles[strategy]


def write_compressed_tensors(model, folder, groups, ignore, tokens=TOKENS, **options):
    """Calibrate `model` by its extremes, and have the compressed-tensors package save it."""
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    inputs = {}
    layers = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    hooks = [m.register_forward_pre_hook(lambda m, x: inputs.update({m: x[0]})) for m in layers]
    with torch.no_grad():
        model(tokens)
    for hook in hooks:
        hook.remove()

    def calibrate(layer, prefix, extremes, arguments):
        if (global_scale := getattr(layer, f"{prefix}_global_scale", None)) is not None:
            global_scale.data.copy_(generate_gparam(extremes[0].min(), extremes[1].max()))
        found = calculate_qparams(*extremes, arguments, global_scale)
        for name, value in zip(("scale", "zero_point"), found, strict=True):
            parameter = getattr(layer, f"{prefix}_{name}")
            parameter.data.copy_(value.view(parameter.shape))

    config = quantization.QuantizationConfig(config_groups=groups, ignore=ignore)
    quantization.apply_quantization_config(model, config)
    for layer in layers:
        if scheme := getattr(layer, "quantization_scheme", None):
            tile = tile_of(scheme.weights.strategy, layer.weight.shape, scheme.weights.group_size)
            calibrate(layer, "weight", tile_extremes(layer.weight.data, *tile), scheme.weights)
            if scheme.input_activations and not scheme.input_activations.dynamic:
                calibrate(layer, "input", inputs[layer].aminmax(), scheme.input_activations)
            if hasattr(layer, "input_global_scale"):
                layer.input_global_scale.data.copy_(generate_gparam(*inputs[layer].aminmax()))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, **options)
    compressor.update_config(folder)


def group(kind, weights, inputs, symmetric=True, targets=("Linear",)):
    """One of compressed-tensors' config groups. Only scales by tensor are static."""
    common = {"num_bits": 8, "type": kind}
    blocks = {"block_structure": [128, 128]} if weights == "block" else {}
    groups = {"group_size": 128} if inputs == "group" else {}
    activations = {"strategy": inputs, "dynamic": inputs != "tensor", "symmetric": symmetric}
    return {
        "targets": list(targets),
        "weights": {**common, "strategy": weights, **blocks},
        "input_activations": {**common, **activations, **groups},
    }


def write_fp8(model, folder, strategy="block", scale="weight_scale_inv", input_scale=None):
    """Save `model` with `quant_method: "fp8"`. Its weights become the values of their codes."""
    model.save_pretrained(folder)
    values = {}

    def quantize(tensors):
        for key, weight in list(tensors.items()):
            layer = key.removesuffix(".weight")
            if weight.dim() != 2 or layer.endswith(("embed_tokens", "head", ".gate", "embeddings")):
                values[key] = weight
                continue
            rows, columns = tile_of(strategy, weight.shape)
            largest = tile_extremes(weight.abs().float(), rows, columns)[1]
            # Powers of two fit every dtype of scales. They differ, so that a wrong one shows.
            scales = 2 ** ((largest / 448).log2().ceil() + torch.randint(4, largest.shape))
            spread = torch.kron(scales, torch.ones(rows, columns))[: len(weight), : weight.shape[1]]
            tensors[key] = (weight / spread).to(torch.float8_e4m3fn)
            tensors[f"{layer}.{scale}"] = scales if strategy == "block" else scales.view(())
            values[key] = tensors[key].float() * spread
            if input_scale:
                tensors[f"{layer}.{input_scale}"] = torch.tensor(2**-4)

    edit_tensors(folder, quantize)
    settings = {"quant_method": "fp8", "activation_scheme": "static" if input_scale else "dynamic"}
    settings["weight_block_size"] = [128, 128] if strategy == "block" else None
    edit_config(folder, lambda config: config.update(quantization_config=settings))
    return type(model).from_pretrained(None, config=model.config, state_dict=values)


def write_mxfp4(model, folder):
    """Save a gpt-oss `model` with `quant_method: "mxfp4"`."""
    model.save_pretrained(folder)

    def quantize(tensors):
        for key in [key for key, tensor in tensors.items() if tensor.dim() == 3]:
            codes, scales = format_oracles.mx_codes(tensors.pop(key).mT, "mxfp4")
            tensors[f"{key}_blocks"] = codes.unflatten(2, (-1, 16)).contiguous()
            tensors[f"{key}_scales"] = scales.contiguous()

    edit_tensors(folder, quantize)
    floats = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": floats}
    edit_config(folder, lambda config: config.update(quantization_config=settings))
