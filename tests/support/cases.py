"""The tables of calls that the tests run. A new op or epilogue joins by adding a line.

A case has:

    arguments(m, n, k, draw)  keyword arguments on the CPU, with outputs full of poison
    call(**arguments)         runs the op and returns its results, written or new
    check(arguments, results) compares them with the oracle
    tokens                    the name of the [M, K] argument
    writes                    the names of the arguments that it writes
"""

from dataclasses import dataclass

import pytest
import torch

import qgemm
from qgemm._core.epilogue import DENSE_ACTIVATIONS
from tests.support import oracles
from tests.support.operands import (
    BF16,
    E4M3,
    E5M2,
    FP16,
    FP32,
    INT8,
    Draw,
    blocks,
    poisoned,
    to_device,
)

OPS = torch.ops.qgemm


@dataclass(frozen=True)
class Case:
    name: str

    def build(self, shape, device, seed=0, exact=True):
        """Arguments on `device` for `shape`, which is (M, N, K)."""
        return to_device(self.arguments(*shape, Draw(seed, exact)), device)

    def verify(self, arguments):
        results = self.call(**arguments)
        self.check(arguments, results)
        return results


@dataclass(frozen=True)
class Gemm(Case):
    """One of vLLM's two ops, or `qgemm.scaled_mm` for what they cannot ask for."""

    a: torch.dtype = E4M3
    b: torch.dtype = E4M3
    a_scales: str = "token"  # or "tensor", or "block" for both operands
    b_scales: str = "channel"  # or "tensor"
    out: torch.dtype = BF16
    bias: torch.dtype | None = None
    zero_points: str | None = None  # "tensor" or "token"
    activation: str | None = None
    fast_accum: bool = True

    tokens = "a"
    writes = ("out",)

    def arguments(self, m, n, k, draw):
        weight = draw.codes(n, k, self.b)
        arguments = {"a": draw.codes(m, k, self.a), "b": weight.t()}
        if self.a_scales == "block":
            arguments["a_scales"] = draw.scales(blocks(k), m).t()
            arguments["b_scales"] = draw.scales(blocks(n), blocks(k)).t()
        else:
            arguments["a_scales"] = draw.scales(m if self.a_scales == "token" else 1, 1)
            arguments["b_scales"] = draw.scales(1, n if self.b_scales == "channel" else 1)
        if self.bias:
            arguments["bias"] = draw.normal(n, dtype=self.bias)
        if self.zero_points:
            arguments["azp_adj"] = weight.sum(1, dtype=torch.int32)
        if self.zero_points == "tensor":
            arguments["azp_adj"] *= -37
        if self.zero_points == "token":
            arguments["azp"] = draw.integers(-128, 127, m)
        return {"out": poisoned(m, n, dtype=self.out), **arguments}

    def call(self, **arguments):
        if self.activation or not self.fast_accum:
            qgemm.scaled_mm(**arguments, activation=self.activation, fast_accum=self.fast_accum)
        elif self.zero_points:
            OPS.cutlass_scaled_mm_azp(**arguments)
        else:
            OPS.cutlass_scaled_mm(**arguments)
        return (arguments["out"],)

    def check(self, arguments, results):
        expected = oracles.gemm(
            **{name: value for name, value in arguments.items() if name != "out"},
            activation=self.activation,
            fast_accum=self.fast_accum,
            block_scaled=self.a_scales == "block",
        )
        oracles.assert_rounded_once(results[0], *expected)


@dataclass(frozen=True)
class Linear(Case):
    weight: torch.dtype = E4M3
    weight_scales: str = "channel"  # or "tensor" or "block"
    x: torch.dtype = BF16
    bias: bool = True
    asymmetric: bool = False
    static: bool = False
    activation: str | None = None

    tokens = "x"
    writes = ()

    def arguments(self, m, n, k, draw):
        shapes = {"tensor": (1,), "channel": (n, 1), "block": (blocks(n), blocks(k))}
        x = draw.activations(m, k, self.x)
        if draw.exact and self.weight != INT8:
            # Its codes are 0, 224 and 448, or static multiples of 8, so that sums are exact.
            x = draw.codes(m, k, E4M3).to(self.x)
            x *= 1 if self.static else 64 * draw.scales(m, 1).to(self.x)
        arguments = {
            "x": x,
            "weight": draw.codes(n, k, self.weight),
            "weight_scales": draw.scales(*shapes[self.weight_scales]),
        }
        if self.bias:
            arguments["bias"] = draw.normal(n, dtype=self.x)
        if self.static:
            arguments["input_scale"] = torch.tensor([0.125])
        if self.static and self.asymmetric:
            arguments["input_zero_point"] = torch.tensor([-21], dtype=torch.int32)
        return arguments

    def call(self, **arguments):
        return (qgemm.linear(**arguments, activation=self.activation, asymmetric=self.asymmetric),)

    def check(self, arguments, results):
        x, weight, b_scales = arguments["x"], arguments["weight"], arguments["weight_scales"]
        block_scaled = self.weight_scales == "block"
        operands = {"b": weight.t(), "b_scales": b_scales.t(), "bias": arguments.get("bias")}
        operands |= self._quantized(x, arguments)
        if block_scaled:
            operands["a_scales"] = operands["a_scales"].expand(len(x), blocks(x.shape[1]))
        if self.asymmetric:
            operands["azp_adj"] = weight.sum(1)
        expected = oracles.gemm(
            **to_device(operands, x.device), activation=self.activation, block_scaled=block_scaled
        )
        assert results[0].dtype == x.dtype
        oracles.assert_rounded_once(results[0], *expected)

    def _quantized(self, x, arguments):
        dtype = INT8 if self.weight == INT8 else E4M3
        if self.static:
            scale = arguments["input_scale"].view(1, 1)
            azp = arguments.get("input_zero_point")
            parts = oracles.static_codes(x, scale, dtype, azp), scale, azp
        elif self.asymmetric:
            parts = oracles.zero_point_codes(x, span_zero=True)
        else:
            parts = oracles.tile_codes(
                x, dtype, (1, 128) if self.weight_scales == "block" else None
            )
        return dict(zip(("a", "a_scales", "azp"), parts, strict=False))


@dataclass(frozen=True)
class Quantizer(Case):
    """What the quantizers share. They have no N, and their results must match bit for bit."""

    x: torch.dtype = BF16

    tokens = "input"

    def call(self, **arguments):
        self.op(**arguments)
        return tuple(arguments[name] for name in self.writes)

    def check(self, arguments, results):
        for result, expected in zip(results, self.expected(**arguments), strict=True):
            oracles.assert_same(result, expected)

    def _input_and_result(self, m, k, draw, dtype):
        return {"result": poisoned(m, k, dtype=dtype), "input": draw.activations(m, k, self.x)}


@dataclass(frozen=True)
class Static(Quantizer):
    codes: torch.dtype = E4M3
    scales: str = "tensor"  # or "token" or "channel"
    azp: int | None = None

    writes = ("result",)

    def arguments(self, m, n, k, draw):
        shape = {"tensor": (1, 1), "token": (m, 1), "channel": (1, k)}[self.scales]
        arguments = self._input_and_result(m, k, draw, self.codes) | {"scale": draw.scales(*shape)}
        if self.azp is not None:
            arguments["azp"] = torch.tensor([self.azp], dtype=torch.int32)
        return arguments

    def op(self, **arguments):
        op = OPS.static_scaled_int8_quant if self.codes == INT8 else OPS.static_scaled_fp8_quant
        op(**arguments)

    def expected(self, result, input, scale, azp=None):
        return (oracles.static_codes(input, scale, self.codes, azp),)


@dataclass(frozen=True)
class TensorFp8(Quantizer):
    writes = ("result", "scale")

    def arguments(self, m, n, k, draw):
        return self._input_and_result(m, k, draw, E4M3) | {"scale": poisoned(1, 1, dtype=FP32)}

    def op(self, **arguments):
        OPS.dynamic_scaled_fp8_quant(**arguments)

    def expected(self, input, **outputs):
        return oracles.tensor_codes(input, E4M3)


@dataclass(frozen=True)
class TokenFp8(Quantizer):
    scale_ub: float | None = None

    writes = ("result", "scale")

    def arguments(self, m, n, k, draw):
        arguments = self._input_and_result(m, k, draw, E4M3) | {"scale": poisoned(m, 1, dtype=FP32)}
        if self.scale_ub:
            arguments["scale_ub"] = torch.tensor([self.scale_ub])
        return arguments

    def op(self, **arguments):
        OPS.dynamic_per_token_scaled_fp8_quant(**arguments)

    def expected(self, input, **others):
        return oracles.tile_codes(input, E4M3, bound=self.scale_ub or torch.inf, least=1 / 229376)


@dataclass(frozen=True)
class TokenInt8(Quantizer):
    asymmetric: bool = False

    @property
    def writes(self):
        return ("result", "scale", "azp") if self.asymmetric else ("result", "scale")

    def arguments(self, m, n, k, draw):
        arguments = self._input_and_result(m, k, draw, INT8) | {"scale": poisoned(m, 1, dtype=FP32)}
        if self.asymmetric:
            arguments["azp"] = poisoned(m, 1, dtype=torch.int32)
        return arguments

    def op(self, **arguments):
        OPS.dynamic_scaled_int8_quant(**arguments)

    def expected(self, input, **outputs):
        return (
            oracles.zero_point_codes(input) if self.asymmetric else oracles.tile_codes(input, INT8)
        )


@dataclass(frozen=True)
class GroupFp8(Quantizer):
    group_size: int = 128
    ue8m0: bool = False
    column_major: bool = True

    writes = ("output_q", "output_s")

    def arguments(self, m, n, k, draw):
        scales = poisoned(m, blocks(k, self.group_size), dtype=FP32)
        return {
            "input": draw.activations(m, k, self.x),
            "output_q": poisoned(m, k, dtype=E4M3),
            "output_s": scales.t().contiguous().t() if self.column_major else scales,
        }

    def op(self, input, output_q, output_s):
        OPS.per_token_group_fp8_quant(
            input, output_q, output_s, self.group_size, 1e-10, -448.0, 448.0, self.ue8m0
        )

    def expected(self, input, **outputs):
        tile, least = (1, self.group_size), 1e-10 if self.ue8m0 else oracles.LEAST_SCALE
        return oracles.tile_codes(
            input, E4M3, tile, eps=1e-10, least=least, power_of_two=self.ue8m0
        )


@dataclass(frozen=True)
class Quantize(Quantizer):
    format: str = "fp8"
    axis: int | None = -1
    block: tuple[int, int] | None = None

    tokens = "x"
    writes = ()

    def arguments(self, m, n, k, draw):
        return {"x": draw.activations(m, k, self.x)}

    def call(self, x):
        quantized = qgemm.quantize(x, self.format, axis=self.axis, block=self.block)
        return quantized.data, quantized.scales

    def expected(self, x):
        dtype = {"int8": INT8, "fp8_e5m2": E5M2}.get(self.format, E4M3)
        if self.axis is None:
            return oracles.tensor_codes(x, dtype)
        return oracles.tile_codes(x, dtype, self.block)


# A case for each op and each kernel under it. Every test of a fault runs all of these.
CORE_GEMMS = [
    Gemm("fp8", bias=BF16),
    Gemm("int8_azp_token", INT8, INT8, bias=BF16, zero_points="token"),
    Gemm("block", a_scales="block", bias=BF16),
]
CORE_LINEARS = [
    Linear("linear_fp8"),
    Linear("linear_int8_azp", INT8, asymmetric=True),
    Linear("linear_block", weight_scales="block"),
]
CORE_QUANTIZERS = [
    Static("static_fp8"),
    Static("static_int8_azp", codes=INT8, azp=-150),
    TensorFp8("tensor_fp8"),
    TokenFp8("token_fp8"),
    TokenInt8("token_int8_azp", asymmetric=True),
    GroupFp8("group_fp8"),
    Quantize("quantize_square", format="fp8_block", block=(128, 128)),
]
CORE = CORE_GEMMS + CORE_LINEARS + CORE_QUANTIZERS

# With the other dtypes and options. These run on fewer shapes, since Triton compiles for each.
GEMMS = [
    *CORE_GEMMS,
    Gemm("fp8_tensor", a_scales="tensor", b_scales="tensor"),
    Gemm("fp8_token_tensor", b_scales="tensor", out=FP16, bias=FP16),
    Gemm("fp8_tensor_channel", a_scales="tensor", out=FP32, bias=BF16),
    Gemm("fp8_promoted", fast_accum=False, bias=FP32),
    Gemm("fp8_gelu", out=FP32, bias=FP32, activation="gelu"),
    Gemm("e5m2_e4m3_relu", E5M2, E4M3, activation="relu"),
    Gemm("e4m3_e5m2", E4M3, E5M2, out=FP16),
    Gemm("e5m2", E5M2, E5M2),
    Gemm("int8", INT8, INT8),
    Gemm("int8_tensor", INT8, INT8, "tensor", "tensor", out=FP16, bias=FP16),
    Gemm("int8_azp_tensor", INT8, INT8, "tensor", out=FP32, zero_points="tensor"),
    Gemm("int8_gelu_tanh", INT8, INT8, out=FP32, activation="gelu_tanh"),
    Gemm("block_fp16", a_scales="block", out=FP16),
    Gemm("block_e5m2_silu", E5M2, a_scales="block", out=FP32, activation="silu"),
]
GEMMS += [
    Gemm(f"fp8_{name}", out=FP32, bias=FP32, activation=name)
    for name in DENSE_ACTIVATIONS
    if name not in {case.activation for case in GEMMS}
]
LINEARS = [
    *CORE_LINEARS,
    Linear("linear_fp8_gelu", weight_scales="tensor", x=FP32, activation="gelu"),
    Linear("linear_fp8_static", x=FP16, static=True),
    Linear("linear_e5m2", E5M2, x=FP16, bias=False),
    Linear("linear_int8", INT8, bias=False),
    Linear("linear_int8_static", INT8, "tensor", x=FP16, static=True),
    Linear("linear_int8_static_azp", INT8, static=True, asymmetric=True),
    Linear("linear_block_static", weight_scales="block", static=True),
]
QUANTIZERS = [
    *CORE_QUANTIZERS,
    Static("static_fp8_token", FP32, scales="token"),
    Static("static_fp8_channel", FP16, scales="channel"),
    Static("static_int8", FP32, INT8),
    TensorFp8("tensor_fp8_fp32", FP32),
    TokenFp8("token_fp8_fp32", FP32),
    TokenFp8("token_fp8_bounded", FP16, scale_ub=3.0),
    TokenInt8("token_int8", FP16),
    TokenInt8("token_int8_azp_fp32", FP32, asymmetric=True),
    GroupFp8("group_fp8_64", FP16, 64, column_major=False),
    GroupFp8("group_fp8_ue8m0", FP32, ue8m0=True),
    Quantize("quantize_fp8"),
    Quantize("quantize_e5m2", FP32, "fp8_e5m2"),
    Quantize("quantize_int8_tensor", FP32, "int8", axis=None),
    Quantize("quantize_block", format="fp8_block", block=(1, 128)),
]
EVERY = GEMMS + LINEARS + QUANTIZERS
BY_NAME = {case.name: case for case in EVERY}


def each(cases):
    """Parametrize a test's `case` over `cases`, which may be given by name."""
    cases = [BY_NAME.get(case, case) for case in cases]
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def shapes(*sizes):
    """Parametrize a test's `shape` over (M, N, K) sizes."""
    return pytest.mark.parametrize("shape", sizes, ids=lambda shape: "x".join(map(str, shape)))
