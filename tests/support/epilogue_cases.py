"""Cases, as cases.py describes them, for what only `qgemm.scaled_mm` takes."""

from dataclasses import dataclass

import torch

import qgemm
from tests.support import oracles
from tests.support.cases import Gemm
from tests.support.operands import BF16, E4M3, E5M2, FP16, FP32, INT8, poisoned

INT32 = torch.int32


@dataclass(frozen=True)
class Fused(Gemm):
    """Scales may be None, and `out` FP8 or int32. With no `writes`, the result is a new tensor."""

    row_bias: torch.dtype | None = None
    residual: torch.dtype | None = None
    batch: int | None = None
    writes: tuple[str, ...] = ("out",)

    def arguments(self, m, n, k, draw):
        if self.batch is None:
            arguments = self._matrix(m, n, k, draw)
        else:
            each = [self._matrix(m, n, k, draw) for _ in range(max(self.batch, 1))]
            arguments = {name: torch.stack([one[name] for one in each]) for name in each[0]}
            arguments["b"] = arguments["b"].mT.contiguous().mT
            arguments = {name: stack[: self.batch] for name, stack in arguments.items()}
        if self.out in (E4M3, E5M2):  # so that a few results saturate
            factor = 3 + 16 * draw.scales(1)
            arguments["out_scale"] = factor * self._size(k, draw) / oracles.LARGEST_CODE[self.out]
        if self.writes:
            arguments["out"] = poisoned(*arguments["a"].shape[:-1], n, dtype=self.out)
        return arguments

    def _matrix(self, m, n, k, draw):
        arguments = super().arguments(m, n, k, draw)
        del arguments["out"]
        for name in ("a_scales", "b_scales"):
            if getattr(self, name) is None:
                del arguments[name]
        # An addend much larger than the product would hide it in FP8.
        size = min(self._size(k, draw), 1e4)
        for name, shape in {"bias": (n,), "row_bias": (m,), "residual": (m, n)}.items():
            if dtype := getattr(self, name):
                arguments[name] = (size * draw.normal(*shape)).to(dtype)
        return arguments

    def _size(self, k, draw):
        """Of a usual element of the scaled product."""
        term = 5400 if self.a == INT8 else 2 if draw.exact else 256
        return term * (k + 1) ** 0.5 / 64 ** (bool(self.a_scales) + bool(self.b_scales))

    def call(self, **arguments):
        options = {"activation": self.activation, "fast_accum": self.fast_accum}
        return (qgemm.scaled_mm(**arguments, out_dtype=self.out, **options),)

    def check(self, arguments, results):
        (result,), out_scale = results, arguments.get("out_scale")
        given = {name: t for name, t in arguments.items() if name not in ("out", "out_scale")}
        assert result.dtype == self.out
        assert result.shape == (*given["a"].shape[:-1], given["b"].shape[-1])
        if self.batch is None:
            self._check_matrix(result, out_scale, **given)
        for index in range(self.batch or 0):
            self._check_matrix(result[index], out_scale, **{n: t[index] for n, t in given.items()})

    def _check_matrix(self, result, out_scale, a, row_bias=None, residual=None, **others):
        one, blocks = torch.ones(1, device=a.device), self.a_scales == "block"
        operands = {"a_scales": one, "b_scales": one} | others
        value, error = oracles.gemm(a, **operands, fast_accum=self.fast_accum, block_scaled=blocks)
        if self.out == INT32:
            oracles.assert_same(result, value.int())
            return
        if row_bias is not None:
            value, error = oracles.plus(value, error, row_bias.reshape(-1, 1))
        value, error = oracles.after_activation(self.activation, value, error)
        if residual is not None:
            value, error = oracles.plus(value, error, residual)
        if self.out in (E4M3, E5M2):
            oracles.assert_saturated(result, value, error, one if out_scale is None else out_scale)
        else:
            oracles.assert_rounded_once(result, value, error)


UNSCALED = {"a_scales": None, "b_scales": None}
ADDENDS = {"bias": BF16, "row_bias": BF16, "residual": BF16}

RESIDUAL = Fused("residual", **ADDENDS)
TO_FP8 = Fused("block_to_e4m3", a_scales="block", out=E4M3, row_bias=FP32, residual=BF16)
TO_INT32 = Fused("int32", INT8, INT8, **UNSCALED, out=INT32)
BATCH = Fused("batch", **ADDENDS, batch=3)
BATCH_BLOCK = Fused("batch_block", a_scales="block", batch=2)
# Every test of a fault runs these.
FEW_EPILOGUES = [TO_FP8, TO_INT32, BATCH]
EPILOGUES = [
    *(RESIDUAL, *FEW_EPILOGUES, BATCH_BLOCK),
    Fused("row_bias", row_bias=BF16),
    Fused("residual_only", out=FP16, residual=FP16, writes=()),
    Fused("residual_fp32", out=FP32, residual=FP32, fast_accum=False),
    Fused("int8_silu_residual", INT8, INT8, zero_points="token", activation="silu", **ADDENDS),
    Fused("to_e4m3", out=E4M3, writes=()),
    Fused("to_e5m2_relu", E5M2, out=E5M2, bias=FP32, activation="relu", residual=FP16),
    Fused("int8_to_e4m3", INT8, INT8, "tensor", "tensor", out=E4M3, bias=BF16),
    Fused("unscaled", **UNSCALED, out=FP32, writes=()),
    Fused("unscaled_residual_to_e4m3", **UNSCALED, out=E4M3, residual=BF16),
    Fused("int8_unscaled", INT8, INT8, **UNSCALED),
    Fused("only_a_scales", b_scales=None, bias=BF16),
    Fused("only_b_scales", INT8, INT8, None, out=FP16),
    Fused("int32_azp", INT8, INT8, **UNSCALED, out=INT32, zero_points="token", writes=()),
    Fused("batch_plain", batch=3, writes=()),
    Fused("batch_of_one", a_scales="tensor", b_scales="tensor", batch=1, fast_accum=False),
    Fused("batch_int8_gelu", INT8, INT8, zero_points="token", activation="gelu", batch=2),
    Fused("batch_int32", INT8, INT8, **UNSCALED, out=INT32, zero_points="tensor", batch=2),
    Fused("batch_to_e4m3", E4M3, E5M2, out=E4M3, residual=BF16, batch=2),
]
