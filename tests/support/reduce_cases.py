"""Cases for `reduce`, as cases.py describes them, and their oracle."""

import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import torch

import qgemm
from tests.support import oracles
from tests.support.cases import Case
from tests.support.operands import BF16, E4M3, E5M2, FP16, FP32, blocks, poisoned

FNUZ = torch.float8_e4m3fnuz
LIMITS = {
    E4M3: 448,
    E5M2: 57344,
    FP16: 65472,
    BF16: 2.0**128 - 2.0**120,
    FP32: 2.0**128 - 2.0**104,
    FNUZ: 240,
}
_NUMPY_FP8 = {
    E4M3: ml_dtypes.float8_e4m3fn,
    E5M2: ml_dtypes.float8_e5m2,
    FNUZ: ml_dtypes.float8_e4m3fnuz,
}


def exact_terms(x, mask=None, scale=None, x_mxscale=None, x_scale=None):
    """What is summed, in float64 on the CPU."""
    terms = x.detach().cpu().double()
    if x_mxscale is not None:
        scales = x_mxscale.cpu().numpy().view(ml_dtypes.float8_e8m0fnu).astype(np.float64)
        terms = terms * torch.from_numpy(scales).repeat_interleave(32, 2)[:, :, : x.shape[2]]
    for factor in (x_scale, scale):
        terms = terms if factor is None else terms * factor.detach().cpu().double()
    return terms if mask is None else torch.where(mask.cpu() != 0, terms, 0)


@np.errstate(all="ignore")
def stored(values, dtype):
    """`values` rounded to `dtype`. FP8 saturates."""
    if dtype not in _NUMPY_FP8:
        return values.float().to(dtype)
    codes = np.clip(values.numpy(), -LIMITS[dtype], LIMITS[dtype]).astype(_NUMPY_FP8[dtype])
    return torch.from_numpy(codes.view(np.uint8)).view(dtype)


@np.errstate(all="ignore")
def mx_codes(values, dtype):
    """Codes, and for each 32 the least power of two that brings them within the type's range."""
    columns = values.shape[1]
    padded = np.pad(values.double().numpy(), ((0, 0), (0, -columns % 32)))
    amax = np.abs(padded).reshape(len(padded), blocks(columns, 32), 32).max(2)
    exponents = np.maximum(np.ceil(np.log2(amax / LIMITS[dtype])), -127)
    scales = np.where(np.isfinite(amax), np.exp2(exponents), np.nan)
    scaled = torch.from_numpy(padded / scales.repeat(32, 1))[:, :columns]
    codes = np.where(np.isfinite(amax), exponents + 127, 255).astype(np.uint8)
    return stored(scaled, dtype), torch.from_numpy(codes)


def flex_statistics(values, dtype):
    """`actual_scale` and `checksum_scale` for these values, had both started at 0."""
    values = values.float().numpy()
    amax = np.nan_to_num(np.abs(values).max(initial=0), nan=np.inf, posinf=np.inf)
    actual = amax / np.float32(LIMITS[dtype]) + np.float32(1e-30)
    checksum = values.view(np.int32).sum(dtype=np.int64).astype(np.int32)
    return torch.tensor([actual], dtype=FP32), torch.tensor([checksum], dtype=torch.int32)


@dataclass(frozen=True)
class Reduce(Case):
    """M rows and N columns, summed over K terms. No sum of its values rounds in float32."""

    dim: int = 1
    x: torch.dtype = BF16
    y: torch.dtype = BF16
    mask: str | None = None  # the letters of the axes that it changes along
    scale: str | None = None
    x_mx: bool = False
    y_mx: bool = False
    flex: bool = False
    batches: int = 1  # the most that flexpoint's tensors have: they divide M
    writes: tuple[str, ...] = ("y",)

    tokens = "x"

    def arguments(self, m, n, k, draw):
        def shape(letters):
            sizes = {"m": m, "n": n, "k": k}
            return [
                sizes[axis] if axis in letters else 1 for axis in ("kmn", "mkn", "mnk")[self.dim]
            ]

        arguments = {"x": draw.integers(-7, 7, *shape("mnk")).float().to(self.x)}
        if self.mask is not None:
            arguments["mask"] = draw.integers(0, 2, *shape(self.mask)) > 0
        if self.scale is not None:
            arguments["scale"] = draw.integers(-6, 6, *shape(self.scale)) / 4
        if self.x_mx:
            sizes = (*shape("mk")[:2], blocks(n, 32))
            arguments["x_mxscale"] = draw.integers(124, 130, *sizes, dtype=torch.uint8)
        if self.flex:
            count = math.gcd(m, self.batches)
            arguments["x_scale"] = 1.5 - torch.arange(count) % 4
            arguments["expected_scale"] = draw.scales(count)
        return arguments | {name: poisoned(m, n, dtype=self.y) for name in self.writes}

    def call(self, x, x_scale=None, expected_scale=None, **arguments):
        statistics = [x.new_zeros(len(x_scale), dtype=t) for t in (FP32, torch.int32) if self.flex]
        y, y_mxscale = qgemm.reduce(
            x,
            self.dim,
            **arguments,
            x_flex=qgemm.InFlexData(scale=x_scale),
            y_dtype=None if self.writes else self.y,
            y_flex=qgemm.OutFlexData(None, expected_scale, *statistics),
            y_has_mx=self.y_mx,
        )
        return (y, *([y_mxscale] if self.y_mx else []), *statistics)

    def check(self, arguments, results):
        inputs = {name: t for name, t in arguments.items() if name not in ("y", "expected_scale")}
        if self.flex:
            count, rows = len(inputs["x_scale"]), inputs["x"].shape[self.dim == 0]
            x_scale, divisor = (
                arguments[name].detach().cpu().repeat_interleave(rows // count)[:, None]
                for name in ("x_scale", "expected_scale")
            )
            inputs["x_scale"] = x_scale.unsqueeze(self.dim)
        values, statistics = (exact_terms(**inputs).sum(self.dim) + 0.0).float(), ()
        if self.flex:
            each = (flex_statistics(batch, self.y) for batch in values.tensor_split(count))
            statistics = [torch.cat(parts) for parts in zip(*each, strict=True)]
            values = values / divisor.expand_as(values).clone()
        expected = mx_codes(values, self.y) if self.y_mx else (stored(values, self.y),)
        # An empty result leaves the statistics alone.
        statistics = statistics if values.numel() else [0 * each for each in statistics]
        for result, wanted in zip(results, (*expected, *statistics), strict=True):
            oracles.assert_same(result, wanted)


COMBINE = Reduce("reduce_combine", mask="mk", scale="mk")
REDUCE_MX = Reduce("reduce_mx", 0, E4M3, E4M3, x_mx=True, y_mx=True, writes=())
REDUCE_FLEX = Reduce("reduce_flex", 2, FP16, E5M2, mask="mnk", flex=True)
