"""A layer's three GEMMs under a recipe, from the oracles' codes and in float64."""

import itertools
from types import SimpleNamespace

import numpy as np
import torch
from torch.nn import functional

from qgemm.training import Recipe
from tests.support import format_oracles, oracles
from tests.support.operands import E4M3, E5M2

RECIPES = {
    "mxfp8": Recipe(),
    "mxfp8_floor": Recipe("mxfp8", "e4m3", "floor"),
    "mxfp4": Recipe("mxfp4"),
    "mxfp4_rht": Recipe("mxfp4", with_rht=True),
    "hifloat8": Recipe("hifloat8"),
    "fp8": Recipe("fp8"),
    "fp8_e4m3": Recipe("fp8", "e4m3"),
    "fp8_block": Recipe("fp8_block"),
}

_SIGNS = [1 - 2 * int(bit) for bit in reversed(f"{0xD7E8:016b}")]
_SYLVESTER = [[(-1) ** (i & j).bit_count() for j in range(16)] for i in range(16)]
_TRANSFORM = torch.tensor(_SIGNS).double()[:, None] * torch.tensor(_SYLVESTER) / 4
_FINITE_HIFLOAT8 = np.sort(format_oracles.HIFLOAT8[np.isfinite(format_oracles.HIFLOAT8)])


def rounded(matrix, recipe, role, amax=None):
    """What `matrix` becomes once it is quantized along its last axis."""
    matrix = matrix.detach().cpu()
    if recipe is None or not matrix.numel():
        return matrix.double()
    wide = role == "gradient" and recipe.fp8_format == "hybrid"
    if recipe.format == "hifloat8":
        return _hifloat8(matrix, amax.cpu().float() / (224 if role == "gradient" else 15))
    block = None
    if recipe.format == "fp8":
        format, parts = "fp8", oracles.tile_codes(matrix, E5M2 if wide else E4M3)
    elif recipe.format == "fp8_block":
        block = (128 if role == "weight" else 1, 128)
        format, parts = "fp8_block", oracles.tile_codes(matrix, E4M3, block)
    else:
        format = "mxfp4" if recipe.format == "mxfp4" else "mxfp8_e5m2" if wide else "mxfp8_e4m3"
        parts = format_oracles.mx_codes(matrix, format, recipe.rounding)
    fields = {"format": format, "axis": -1, "shape": matrix.shape, "block": block}
    return format_oracles.values(SimpleNamespace(data=parts[0], scales=parts[1], **fields))


def _hifloat8(matrix, scale):
    scaled = (matrix.float() / scale).double().numpy()
    middles = (_FINITE_HIFLOAT8[1:] + _FINITE_HIFLOAT8[:-1]) / 2
    nearest = _FINITE_HIFLOAT8[np.searchsorted(middles, np.abs(scaled), side="right")]
    return torch.from_numpy(np.sign(scaled) * nearest) * scale.double()


def over_tokens(rows, recipe, role, amax=None):
    """One group's columns, quantized along its tokens."""
    matrix = rows.detach().cpu().t()
    if recipe is not None and recipe.with_rht:
        padded = functional.pad(matrix.double(), (0, -len(rows) % 16))
        matrix = (padded.reshape(-1, 16) @ _TRANSFORM).view(padded.shape)
    return rounded(matrix, recipe, role, amax)


def gemm(a, b, recipe, on_gpu, *addends):
    """`a @ b.T` and the addends, and a bound on the error of each element's float32 value."""
    value, error = format_oracles.gemm(a, b.t(), *addends)
    if on_gpu and recipe is not None and recipe.format in ("fp8", "fp8_block"):
        # Each instruction of 32 terms truncates 34 numbers to 13 bits. None of those is larger
        # than a term, or than a difference of two running sums.
        for start in range(0, a.shape[1], 128 if recipe.format == "fp8_block" else 2**31):
            window = slice(start, start + 128 if recipe.format == "fp8_block" else None)
            terms = a[:, None, window] * b[None, :, window]
            largest = 2 * terms.cumsum(-1).abs().amax(-1)
            error = error + -(-terms.shape[-1] // 32) * 34 * 2.0**-13 * largest
    return value, error


def layer(x, weight, bias, dy, counts, recipe, before=None):
    """The value and the error bound of y, of dx and of dw, which is added to `before`."""
    peaks = [each.detach().abs().amax() if each.numel() else None for each in (x, weight, dy)]
    (x_peak, w_peak, dy_peak), results = peaks, []
    edges = [0, *itertools.accumulate(counts)]
    for group, rows in enumerate(itertools.starmap(slice, itertools.pairwise(edges))):
        w, addend = weight[group], None if bias is None else bias[group].detach()
        y = rounded(x[rows], recipe, "activation", x_peak), rounded(w, recipe, "weight", w_peak)
        dx = (
            rounded(dy[rows], recipe, "gradient", dy_peak),
            rounded(w.t(), recipe, "weight", w_peak),
        )
        dy_columns = over_tokens(dy[rows], recipe, "gradient", dy_peak)
        dw = dy_columns, over_tokens(x[rows], recipe, "activation", x_peak)
        results.append(
            (
                gemm(*y, recipe, x.is_cuda, addend),
                gemm(*dx, recipe, x.is_cuda),
                gemm(*dw, recipe, x.is_cuda, None if before is None else before[group]),
            )
        )
    y, dx, dw = (zip(*each, strict=True) for each in zip(*results, strict=True))
    below = (0, 0, 0, len(x) - edges[-1])
    by_rows = ([functional.pad(torch.cat(part), below) for part in each] for each in (y, dx))
    return *by_rows, [torch.stack(part) for part in dw]


def assert_matches(results, expected):
    for result, (value, error) in zip(results, expected, strict=True):
        oracles.assert_rounded_once(result.detach().cpu().reshape(value.shape), value, error)
