"""Cases, as cases.py describes them, for the ops with a norm or a gate in them.

A residual is read as well as written, so a call first fills it from the argument `start`.
"""

from dataclasses import dataclass

import torch

import qgemm
from qgemm._ops.fused_quantize import _as_quantized
from tests.support import oracles
from tests.support.cases import OPS, Case, Linear
from tests.support.fused import fused_oracles
from tests.support.operands import BF16, E4M3, FP32, INT8, blocks, poisoned

EPS = 2.0**-10  # large enough to show in the smaller tokens


@dataclass(frozen=True)
class FusedQuantizer(Case):
    """They have no N. Without a `format`, the values stay in the dtype of x."""

    format: str | None = "fp8"
    x: torch.dtype = BF16
    static: bool = False

    tokens = "x"
    writes = ()

    def _scale(self):
        return {"scale": torch.tensor([0.0123])} if self.static else {}

    def _check(self, arguments, result, values):
        if self.format is None:
            assert result.dtype == self.x
            return fused_oracles.assert_plain(result, values)
        assert result.data.dtype == (INT8 if self.format == "int8" else E4M3)
        if self.static:
            assert result.scales.item() == arguments["scale"].item()
            return fused_oracles.assert_static(result.data, arguments["scale"], values)
        group = 128 * (self.format == "fp8_block")
        return fused_oracles.assert_quantized(result.data, result.scales, values, group)


@dataclass(frozen=True)
class Norm(FusedQuantizer):
    residual: torch.dtype | None = None
    weight: torch.dtype | None = None  # by default, that of x
    addend: bool = False  # which only the op takes

    @property
    def writes(self):
        return ("residual",) if self.residual else ()

    def arguments(self, m, n, k, draw):
        arguments = {"x": draw.activations(m, k, self.x)}
        if self.addend:
            arguments["addend"] = draw.activations(m, k, self.x)
        arguments["weight"] = draw.normal(k, dtype=self.weight or self.x)
        if self.residual:
            arguments["start"] = draw.activations(m, k, self.residual)
            arguments["residual"] = poisoned(m, k, dtype=self.residual)
        return arguments | self._scale()

    def call(self, x, weight, scale=None, addend=None, **others):
        residual = started(**others)
        if self.format is None or self.addend:
            parts = OPS._rms_norm_quantize(x, weight, self.format, EPS, scale, residual, addend)
            result = _as_quantized(parts, self.format, scale, None) if self.format else parts[0]
        else:
            options = {"eps": EPS, "residual": residual, "scale": scale}
            result = qgemm.rms_norm_quantize(x, weight, self.format, **options)
        return (result, residual)[: 1 + len(self.writes)]

    def check(self, arguments, results):
        total = checked_sum(arguments["x"], arguments, results)
        values = fused_oracles.normalized(total, arguments["weight"], EPS)
        self._check(arguments, results[0], values)


def started(residual=None, start=None):
    return residual if start is None else residual.copy_(start)


def checked_sum(x, arguments, results):
    """What is normalized. It must be the last of the results, if there is a residual."""
    if "addend" in arguments:
        x = x.cpu().float() + arguments["addend"].cpu().float()
    if "start" not in arguments:
        return x
    total = fused_oracles.residual_sum(x, arguments["start"])
    oracles.assert_same(results[-1], total)
    return x + arguments["start"].cpu().float() if "addend" in arguments else total


@dataclass(frozen=True)
class Gate(FusedQuantizer):
    activation: str = "silu"

    def arguments(self, m, n, k, draw):
        return {"x": 4 * draw.activations(m, 2 * k, self.x)} | self._scale()

    def call(self, x, scale=None):
        if self.format is None:
            return OPS._gate_quantize(x, None, self.activation, None)[:1]
        return (qgemm.gate_quantize(x, self.format, activation=self.activation, scale=scale),)

    def check(self, arguments, results):
        values = fused_oracles.gated(fused_oracles.exactly(arguments["x"]), self.activation)
        self._check(arguments, results[0], values)


@dataclass(frozen=True)
class QuantizedLinear(Linear):
    """`linear`, on the codes that it would have made of x. The field `x` is the result's dtype."""

    def arguments(self, m, n, k, draw):
        arguments = super().arguments(m, n, k, draw)
        parts = self._quantized(arguments["x"], arguments)
        arguments.pop("input_scale", None)
        return arguments | {"x": parts["a"], "x_scales": parts["a_scales"]}

    def call(self, x, x_scales, **arguments):
        name = "int8" if self.weight == INT8 else "fp8"
        if self.weight_scales == "block" and not self.static:
            name = "fp8_block"
        tokens = qgemm.QuantizedTensor(x, x_scales, name, None if self.static else -1, x.shape)
        return (qgemm.linear(tokens, **arguments, activation=self.activation, out_dtype=self.x),)

    def check(self, arguments, results):
        a, a_scales, block_scaled = (
            arguments["x"],
            arguments["x_scales"],
            self.weight_scales == "block",
        )
        if block_scaled:
            a_scales = a_scales.expand(len(a), blocks(a.shape[1]))
        b, b_scales = arguments["weight"].t(), arguments["weight_scales"].t()
        options = {"activation": self.activation, "block_scaled": block_scaled}
        expected = oracles.gemm(a, b, a_scales, b_scales, arguments.get("bias"), **options)
        assert results[0].dtype == self.x
        oracles.assert_rounded_once(results[0], *expected)


@dataclass(frozen=True)
class Mlp(Case):
    """N is the inner size. The tokens' codes are few and simple, so the first sum is exact."""

    weight: torch.dtype = E4M3
    scales: str = "channel"  # or "tensor" or "block"
    x: torch.dtype = BF16
    activation: str = "silu"
    norm: bool = True
    residual: bool = True

    tokens = "x"

    @property
    def writes(self):
        return ("residual",) if self.residual else ()

    def arguments(self, m, n, k, draw):
        sizes = 2.0 ** draw.integers(-4, 1, m, 1)
        arguments = {"x": (draw.integers(-1, 1, m, k) * sizes).to(self.x)}
        for name, rows, columns in (("w13", 2 * n, k), ("w2", k, n)):
            shape = {"tensor": (1,), "channel": (rows, 1), "block": (blocks(rows), blocks(columns))}
            arguments[name] = draw.codes(rows, columns, self.weight)
            size = 1 / 32 if self.weight == INT8 else 2
            arguments[f"{name}_scales"] = size * draw.scales(*shape[self.scales])
        if self.norm:
            arguments["norm_weight"] = (2.0 ** draw.integers(-1, 0, k)).to(self.x)
        if self.residual:
            arguments["start"] = (draw.integers(-1, 1, m, k) * sizes).to(self.x)
            arguments["residual"] = poisoned(m, k, dtype=self.x)
        return arguments

    def call(self, residual=None, start=None, **arguments):
        options = {"activation": self.activation, "eps": EPS, "residual": started(residual, start)}
        return (qgemm.fused_mlp(**arguments, **options), residual)[: 1 + len(self.writes)]

    def check(self, arguments, results):
        def project(values, name):
            weight, scales = arguments[name], arguments[f"{name}_scales"]
            block_scaled = self.scales == "block" and scales.numel() != 1
            return fused_oracles.projected(values, weight, scales, block_scaled)

        total = checked_sum(arguments["x"], arguments, results)
        values = fused_oracles.exactly(total)
        if self.norm:
            values = fused_oracles.normalized(total, arguments["norm_weight"], EPS)
        hidden = fused_oracles.gated(project(values, "w13").rounded(self.x), self.activation)
        assert results[0].dtype == self.x
        fused_oracles.assert_plain(results[0], project(hidden, "w2"))


NORM = Norm("norm_fp8", residual=BF16)
THREE_TERMS = Norm("norm_three_terms", None, residual=BF16, addend=True)
GATE = Gate("gate_fp8")
QUANTIZED_LINEAR = QuantizedLinear("quantized_linear")
MLP = Mlp("mlp_fp8")
FUSED = [
    *(NORM, Norm("norm_block", "fp8_block"), Norm("norm_static", "int8", FP32, True, FP32)),
    *(GATE, Gate("gate_block", "fp8_block"), Gate("gate_plain", None, activation="gelu_tanh")),
    *(QUANTIZED_LINEAR, QuantizedLinear("quantized_block", weight_scales="block")),
    *(MLP, Mlp("mlp_block", scales="block", residual=False)),
    THREE_TERMS,
]
