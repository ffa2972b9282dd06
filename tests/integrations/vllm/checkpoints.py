"""Small checkpoints in each format that vLLM reads, written from the formats' own definitions.

Codes and scales are drawn at random, and the values that they stand for go into a float32 model.
"""

import functools
import importlib.metadata
import json
import zlib
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import save_file

FP8 = torch.float8_e4m3fn
HIDDEN, INNER, EXPERTS, VOCABULARY = 256, 512, 4, 64
SIZES = {"hidden_size": HIDDEN, "intermediate_size": INNER, "vocab_size": VOCABULARY}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"head_dim": 128, "tie_word_embeddings": False, "max_position_embeddings": 64}
MODELS = {
    "llama": {"model_type": "llama", "attention_bias": True},
    "moe": {
        "model_type": "qwen3_moe",
        "num_experts": EXPERTS,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": INNER,
        "norm_topk_prob": True,
    },
}
MODELS["shared"] = MODELS["moe"] | {"model_type": "qwen2_moe", "head_dim": 64}
MODELS["shared"] |= {"shared_expert_intermediate_size": HIDDEN}
INPUT_SCALE = 2.0**-4  # of static layers
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def spread(scales, n, k):
    return (
        scales.float()
        .repeat_interleave(n // len(scales), 0)
        .repeat_interleave(k // scales.shape[1], 1)
    )


def draw_scales(shape, k, code_spread, dtype=torch.float32):
    """Results come out about as large as inputs."""
    return ((torch.rand(shape) + 0.5) / (code_spread * k**0.5)).to(dtype)


def words(values, order=range(8)):
    """As many values of the last axis as `order` has in each int32, `order[0]` lowest."""
    count = len(order)
    runs = values.long().unflatten(-1, (-1, count))[..., list(order)]
    return (runs << 32 // count * torch.arange(count)).sum(-1).int()


def eight_bits(n, k, dtype, grid, name="weight_scale", static=False, zero_point=None, **_):
    codes = (32 * torch.randn(n, k)).round().clamp(-127, 127).to(dtype)
    shape = {"tensor": (1, 1), "channel": (n, 1), "block": (n // 128, k // 128)}[grid]
    scales = draw_scales(shape, k, 32)
    if grid == "tensor":  # vLLM rounds joined layers to their largest scale, so they share one
        scales.fill_(1 / (32 * k**0.5))
    stored = {"weight": codes, name: scales.view(1) if grid == "tensor" else scales}
    if static:
        stored["input_scale"] = torch.tensor([INPUT_SCALE])
    if zero_point is not None:
        stored["input_zero_point"] = torch.tensor([zero_point], dtype=torch.int8)
    return stored, codes.float() * spread(scales, n, k)


def integers(n, k, group, asymmetric, family, bits=4, reordered=False, seed=0):
    """Layers that read one input have one `seed`, and so one activation order."""
    codes, shape = torch.randint(2**bits, (n, k)), (n, k // group if group > 0 else 1)
    zeros = torch.randint(6, 10, shape) if asymmetric else torch.full(shape, 2 ** (bits - 1))
    scales = draw_scales(shape, k, 0.29 * 2**bits, torch.bfloat16)
    g_idx, packed = torch.arange(k) // (k // shape[1]), range(32 // bits)
    if reordered:
        g_idx = g_idx[torch.randperm(k, generator=torch.Generator().manual_seed(seed))]
    values = (codes - zeros[:, g_idx]) * scales.float()[:, g_idx]
    if family == "gptq":
        stored = {"qweight": words(codes, packed).T, "qzeros": words(zeros.T - 1, packed)}
        stored |= {"scales": scales.T, "g_idx": g_idx.int()}
    elif family == "awq":
        order = 0, 2, 4, 6, 1, 3, 5, 7
        stored = {"qweight": words(codes.T, order), "qzeros": words(zeros.T, order)}
        stored["scales"] = scales.T
    else:
        stored = {"weight_packed": words(codes, packed), "weight_scale": scales}
        stored["weight_shape"] = torch.tensor([n, k])
        if reordered:
            stored["weight_g_idx"] = g_idx.int()
        if asymmetric:
            stored["weight_zero_point"] = words(zeros.T).T
    return stored, values


def nvfp4(n, k, family, weight_only=False, **_):
    codes = torch.randint(16, (n, k), dtype=torch.uint8)
    scales, factor = (8 * torch.rand(n, k // 16) + 4).to(FP8), torch.tensor([1 / (24 * k**0.5)])
    values = torch.cat((E2M1, -E2M1))[codes.long()] * spread(scales, n, k) * factor
    data, one = codes[:, ::2] | codes[:, 1::2] << 4, torch.ones(1)
    if family == "modelopt":
        stored = {"weight": data, "weight_scale_2": factor[0], "input_scale": one[0]}
    else:
        stored = {"weight_packed": data, "weight_global_scale": 1 / factor}
        stored["input_global_scale"] = one
    stored = {key: each for key, each in stored.items() if not (weight_only and "input" in key)}
    return stored | {"weight_scale": scales}, values


def mxfp4(n, k, **_):
    """Rows differ in their largest scale."""
    codes = torch.randint(16, (n, k), dtype=torch.uint8)
    exponents = torch.randint(-8, -5, (n, k // 32)) + torch.randint(2, (n, 1))
    values = torch.cat((E2M1, -E2M1))[codes.long()] * spread(2.0**exponents, n, k)
    data = codes[:, ::2] | codes[:, 1::2] << 4
    return {"weight_packed": data, "weight_scale": (127 + exponents).byte()}, values


class Format(NamedTuple):
    config: dict
    draw: object  # from N, K and a seed, a layer's stored tensors and their values
    name: str  # as the log has it
    exact_tokens: bool = False  # whether they stay in 16 bits
    has_experts: bool = True  # whether vLLM takes MoE layers in it


def compressed(form, weights, inputs=None):
    weights = {"symmetric": True, "dynamic": False} | weights
    group = {"targets": ["Linear"], "weights": weights}
    group["input_activations"] = None if inputs is None else weights | inputs
    return {
        "quant_method": "compressed-tensors",
        "format": form,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head", "re:.*gate$"],
    }


def w8a8(kind, grid, inputs, **options):
    weights = {"num_bits": 8, "type": kind, "strategy": grid}
    if grid == "block":
        weights["block_structure"] = [128, 128]
    dtype, name = (FP8, "FP8") if kind == "float" else (torch.int8, "INT8")
    draw = functools.partial(eight_bits, dtype=dtype, grid=grid, **options)
    config = compressed(f"{kind}-quantized", weights, inputs)
    if inputs is None:
        return Format(config, draw, f"weight-only {name}", True, False)
    has_experts = kind == "float" or "static" not in options
    return Format(config, draw, f"block {name}" if grid == "block" else name, False, has_experts)


def fp8(scheme, block):
    config = {"quant_method": "fp8", "activation_scheme": scheme}
    options = {"grid": "tensor", "static": scheme == "static"}
    if block:
        config["weight_block_size"] = [128, 128]
        options = {"grid": "block", "name": "weight_scale_inv"}
    draw = functools.partial(eight_bits, dtype=FP8, **options)
    return Format(config, draw, "block FP8" if block else "FP8")


def packed(family, group, asymmetric, bits=4, reordered=False, inputs=None):
    config = {"quant_method": family, "bits": bits, "group_size": group}
    if family == "gptq":
        config |= {"sym": True, "desc_act": reordered}
    elif family == "awq":
        config |= {"zero_point": True, "version": "gemm"}
    else:
        weights = {"num_bits": bits, "type": "int", "strategy": "channel"}
        if group > 0:
            weights |= {"strategy": "group", "group_size": group}
        weights |= {"symmetric": not asymmetric} | ({"actorder": "group"} if reordered else {})
        config = compressed("pack-quantized", weights, inputs)
    options = {"asymmetric": asymmetric, "family": family, "bits": bits, "reordered": reordered}
    draw = functools.partial(integers, group=group, **options)
    return Format(config, draw, "W4A8" if inputs else {4: "INT4", 8: "W8A16"}[bits], not inputs)


TOKEN, TENSOR = {"strategy": "token", "dynamic": True}, {"strategy": "tensor"}
GROUP = {"strategy": "group", "group_size": 128, "dynamic": True, "block_structure": None}
FP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
MX = FP4 | {"strategy": "group", "group_size": 32}
FP8_TOKEN = TOKEN | {"num_bits": 8, "type": "float", "group_size": None}
MODELOPT = {"quant_method": "modelopt", "ignore": ["lm_head", "*mlp.gate"]}
FORMATS = {
    "fp8": w8a8("float", "channel", TOKEN),
    "fp8_static": w8a8("float", "tensor", TENSOR, static=True),
    "fp8_block": w8a8("float", "block", GROUP),
    "deepseek_block": fp8("dynamic", True),
    "fp8_by_tensor": fp8("dynamic", False),
    "fp8_by_tensor_static": fp8("static", False),
    "modelopt_fp8": fp8("static", False)._replace(config=MODELOPT | {"quant_algo": "FP8"}),
    "int8": w8a8("int", "channel", TOKEN),
    "int8_azp": w8a8("int", "channel", TOKEN | {"symmetric": False}),
    "int8_static": w8a8("int", "tensor", TENSOR, static=True),
    "int8_static_azp": w8a8(
        "int", "channel", TENSOR | {"symmetric": False}, static=True, zero_point=-16
    ),
    "w4a16": packed("compressed", 128, False),
    "w4a16_asym": packed("compressed", 32, True),
    "w4a16_channel": packed("compressed", -1, False),
    "gptq": packed("gptq", 64, False),
    "awq": packed("awq", 128, True),
    "nvfp4": Format(
        compressed("nvfp4-pack-quantized", FP4, {"dynamic": "local"}),
        functools.partial(nvfp4, family="compressed"),
        "NVFP4",
        True,
    ),
    "modelopt_nvfp4": Format(
        MODELOPT | {"quant_algo": "NVFP4", "group_size": 16},
        functools.partial(nvfp4, family="modelopt"),
        "NVFP4",
        True,
    ),
    "nvfp4a16": Format(
        compressed("nvfp4-pack-quantized", FP4),
        functools.partial(nvfp4, family="compressed", weight_only=True),
        "NVFP4",
        True,
    ),
    "modelopt_nvfp4a16": Format(
        MODELOPT | {"quant_algo": "W4A16_NVFP4", "group_size": 16},
        functools.partial(nvfp4, family="modelopt"),
        "NVFP4",
        True,
    ),
    "mxfp4": Format(compressed("mxfp4-pack-quantized", MX), mxfp4, "MXFP4", True),
    "mxfp4_a4": Format(
        compressed("mxfp4-pack-quantized", MX, {"dynamic": True}), mxfp4, "MXFP4", True
    ),
    "mxfp4_a8": Format(compressed("mxfp4-pack-quantized", MX, FP8_TOKEN), mxfp4, "MXFP4"),
    "w4a8": packed("compressed", 128, False, inputs=FP8_TOKEN),
    "w8a16": packed("compressed", 128, False, bits=8),
    "w8a16_channel": packed("compressed", -1, False, bits=8),
    "gptq_8": packed("gptq", 32, False, bits=8),
    "w8a16_fp8": w8a8("float", "channel", None),
    "w8a16_fp8_tensor": w8a8("float", "tensor", None),
}
# In activation order, which only vLLM 0.26 reads.
REORDERED = {
    "gptq_reordered": packed("gptq", 64, False, reordered=True),
    "gptq_8_reordered": packed("gptq", 128, False, bits=8, reordered=True),
    "w4a16_asym_reordered": packed("compressed", 32, True, reordered=True),
}
if importlib.metadata.version("vllm").startswith("0.26."):
    FORMATS |= REORDERED
else:  # 0.26 fails on it, whatever the kernel
    FORMATS["w8a16_fp8_block"] = w8a8("float", "block", None)


def write_gpt_oss(folder, hidden=HIDDEN, inner=INNER):
    """As OpenAI's: only the experts are quantized, and their gate and up rows alternate."""
    torch.manual_seed(0)
    sizes = SIZES | {"hidden_size": hidden, "intermediate_size": inner, "head_dim": 64}
    sizes |= {"num_local_experts": EXPERTS, "num_experts_per_tok": 2}
    config = transformers.AutoConfig.for_model("gpt_oss", **sizes)
    oracle = transformers.AutoModelForCausalLM.from_config(config).float().eval()
    files = {}
    for name, parameter in oracle.requires_grad_(False).named_parameters():
        if name.endswith("_proj"):
            count, k, n = parameter.shape
            stored, values = mxfp4(count * n, k)
            boost = 2 * name.endswith("up_proj")  # so that some values pass the gate's limit
            parameter.copy_(values.view(count, n, k).mT * 2**boost)
            files[f"{name}_blocks"] = stored["weight_packed"].view(count, n, k // 32, 16)
            files[f"{name}_scales"] = stored["weight_scale"].view(count, n, -1) + boost
        else:
            mean, deviation = (1, 0.2) if "norm" in name else (0, 0.05)
            deviation = 1 if "embed" in name or "proj_bias" in name else deviation
            files[name] = parameter.normal_(mean, deviation).bfloat16()
            parameter.copy_(files[name])
    settings = config.to_dict() | {"architectures": [type(oracle).__name__], "dtype": "bfloat16"}
    settings["quantization_config"] = {"quant_method": "mxfp4"}
    (folder / "config.json").write_text(json.dumps(settings))
    save_file(files, folder / "model.safetensors")
    return oracle


def write(folder, model, format, seed=0):
    """Returns transformers' model of the same values, in float32."""
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(**SIZES | MODELS[model])
    oracle = transformers.AutoModelForCausalLM.from_config(config).float().eval()
    files = {}

    def fill(layer, weight):
        block, _, leaf = layer.rpartition(".")
        inputs = f"{seed}{layer if leaf in ('o_proj', 'down_proj') else block}"
        stored, values = format.draw(*weight.shape, seed=zlib.crc32(inputs.encode()))
        weight.copy_(values)
        files.update({f"{layer}.{key}": each.contiguous().clone() for key, each in stored.items()})

    for name, parameter in oracle.requires_grad_(False).named_parameters():
        layer, _, leaf = name.rpartition(".")
        if leaf == "gate_up_proj":
            for expert, (gate, up) in enumerate(parameter.unflatten(1, (2, -1))):
                fill(f"{layer}.{expert}.gate_proj", gate)
                fill(f"{layer}.{expert}.up_proj", up)
        elif leaf == "down_proj":
            for expert, down in enumerate(parameter):
                fill(f"{layer}.{expert}.down_proj", down)
        elif name.endswith("_proj.weight"):
            fill(layer, parameter)
        else:
            mean, deviation = (1, 0.2) if "norm" in name else (0, 1 if "embed" in name else 0.1)
            files[name] = parameter.normal_(mean, deviation).bfloat16()
            parameter.copy_(files[name])

    settings = config.to_dict() | {"architectures": [type(oracle).__name__], "dtype": "bfloat16"}
    settings["quantization_config"] = dict(format.config)
    if format.config["quant_method"] == "fp8":
        routers = [f"model.layers.{i}.mlp.gate" for i in range(config.num_hidden_layers)]
        settings["quantization_config"]["modules_to_not_convert"] = routers
    elif format.config["quant_method"] == "awq":
        routers = ["mlp.gate"] if model == "moe" else []
        settings["quantization_config"]["modules_to_not_convert"] = routers
    (folder / "config.json").write_text(json.dumps(settings))
    save_file(files, folder / "model.safetensors")
    return oracle
