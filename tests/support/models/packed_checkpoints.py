"""GPTQ, AWQ and ModelOpt checkpoints, written with numpy from each layout's description."""

import ml_dtypes
import numpy as np
import torch

from tests.support.models.checkpoints import edit_config, edit_tensors

AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)  # the column in each nibble of a word, from the lowest


def words(values, bits, order=None):
    """The rows of unsigned `values` as int32, the first of each word in its low bits."""
    count = 32 // bits
    padded = np.pad(values, ((0, 0), (0, -values.shape[1] % count))).astype(np.uint32)
    fields = padded.reshape(len(values), -1, count)[..., list(order or range(count))]
    shifted = fields << (bits * np.arange(count, dtype=np.uint32))
    return torch.from_numpy(np.bitwise_or.reduce(shifted, 2).view(np.int32)).contiguous()


def draw(n, k, bits, group, sym, seed, reorder=False, least_zero=0):
    """Codes [K, N], zero points and fp16 scales [groups, N], each column's group, and values."""
    rng, size = np.random.default_rng(seed), k if group < 0 else group
    g_idx, middle = np.arange(k) // size, 2 ** (bits - 1)
    if reorder:
        g_idx = np.random.default_rng(reorder).permutation(g_idx)
    shape = -(-k // size), n
    zeros = np.full(shape, middle) if sym else rng.integers(least_zero, 2 * middle, shape)
    codes = rng.integers(0, 2 * middle, (k, n))
    scales = (rng.uniform(0.02, 0.08, shape) / middle).astype(np.float16)
    values = (codes - zeros[g_idx]).astype(np.float32) * scales[g_idx]
    return codes, zeros, torch.from_numpy(scales), g_idx, torch.from_numpy(values.T.copy())


def gptq(n, k, seed, bits=4, group=128, sym=True, v2=False, reorder=False, least_zero=0):
    """A layer's tensors and its values. `reorder` seeds an activation order."""
    codes, zeros, scales, g_idx, values = draw(n, k, bits, group, sym, seed, reorder, least_zero)
    tensors = {
        "qweight": words(codes.T, bits).t().contiguous(),
        "qzeros": words(zeros if v2 else (zeros - 1) % 2**bits, bits),
        "scales": scales,
        "g_idx": torch.from_numpy(g_idx).int(),
    }
    return tensors, values


def awq(n, k, seed, group=128, sym=False):
    codes, zeros, scales, _, values = draw(n, k, 4, group, sym, seed)
    qweight, qzeros = (words(each, 4, AWQ_ORDER) for each in (codes, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales}, values


def pack_quantized(n, k, seed, group=128, reorder=False):
    """compressed-tensors' asymmetric INT4, with the `weight_g_idx` that its package has dropped."""
    codes, zeros, scales, g_idx, values = draw(n, k, 4, group, False, seed, reorder)
    tensors = {
        "weight_packed": words(codes.T, 4),
        "weight_zero_point": words(zeros, 4).t().contiguous(),
        "weight_scale": scales.t().contiguous(),
        "weight_g_idx": torch.from_numpy(g_idx).int(),
        "weight_shape": torch.tensor([n, k]),
    }
    return tensors, values


def modelopt_nvfp4(n, k, seed):
    rng = np.random.default_rng(seed)
    codes = rng.integers(0, 16, (n, k), dtype=np.uint8)
    scales = torch.from_numpy(rng.uniform(100, 448, (n, k // 16))).to(torch.float8_e4m3fn)
    global_scale = torch.tensor(rng.uniform(3e-5, 6e-5), dtype=torch.float32)
    steps = torch.from_numpy(codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32))
    tensors = {
        "weight": torch.from_numpy(codes[:, ::2] | codes[:, 1::2] << 4),
        "weight_scale": scales,
        "weight_scale_2": global_scale,
        "input_scale": torch.tensor(0.01),
    }
    return tensors, steps * scales.float().repeat_interleave(16, 1) * global_scale


def modelopt_fp8(n, k, seed):
    codes = torch.randn(n, k, generator=torch.Generator().manual_seed(seed)).to(torch.float8_e4m3fn)
    scales = {"weight_scale": torch.tensor(0.05), "input_scale": torch.tensor(2**-4)}
    return {"weight": codes, **scales}, codes.float() * scales["weight_scale"]


def write_layers(model, folder, settings, make):
    """Save `model` with `make(name, n, k, seed)` for each layer, and give it their values."""
    model.save_pretrained(folder)
    values = {}

    def replace(tensors):
        for seed, (key, weight) in enumerate(sorted(tensors.items())):
            layer, values[key] = key.removesuffix(".weight"), weight
            if weight.dim() == 2 and not layer.endswith(("embed_tokens", "head", ".gate")):
                del tensors[key]
                parts, values[key] = make(layer, *weight.shape, seed)
                tensors.update({f"{layer}.{name}": part for name, part in parts.items()})

    edit_tensors(folder, replace)
    edit_config(folder, lambda config: config.update(quantization_config=settings))
    return type(model).from_pretrained(None, config=model.config, state_dict=values)
