"""Cases, as cases.py describes them, for `quantize_dual`, `matmul` and the formats they add."""

from dataclasses import dataclass

import torch

import qgemm
from tests.support import format_oracles, oracles
from tests.support.cases import Case
from tests.support.format_oracles import DTYPES, HIFLOAT8, MX
from tests.support.operands import BF16, E4M3, FP16, FP32, blocks, poisoned

PLAIN = {"bf16": BF16, "fp16": FP16}
# Each kind of operand that `matmul` takes, and the format, axis and block of one along its rows.
KINDS = {
    **{format: (format, -1, None) for format in DTYPES},
    "fp8_tensor": ("fp8", None, None),
    "fp8_square": ("fp8_block", -1, (128, 128)),
    **dict.fromkeys(PLAIN),
}


def draw_parts(kind, rows, k, draw):
    """The codes of [rows, k] values and their scales, or a plain tensor alone."""
    if kind in PLAIN:
        return (draw.normal(rows, k, dtype=PLAIN[kind]),)
    format, axis, block = KINDS[kind]
    if format == "mxfp4":  # with noise in the spare nibble too
        codes = draw.integers(0, 255, rows, blocks(k, 2), dtype=torch.uint8)
    elif format == "hifloat8":
        usual = torch.from_numpy(abs(HIFLOAT8) <= 15).nonzero()[:, 0].to(torch.uint8)
        codes = usual[draw.integers(0, len(usual) - 1, rows, k)]
    else:
        codes = draw.codes(rows, k, DTYPES[format])
    if format in MX:
        return codes, draw.integers(121, 127, rows, blocks(k, 32), dtype=torch.uint8)
    if format == "fp8_block":
        return codes, draw.scales(blocks(rows) if block else rows, blocks(k))
    return codes, draw.scales(1 if axis is None or format == "hifloat8" else rows, 1)


def assemble(kind, k, data, scales=None):
    """The operand that has these parts."""
    if kind in PLAIN:
        return data
    format, axis, block = KINDS[kind]
    return qgemm.QuantizedTensor(data, scales, format, axis, (*data.shape[:-1], k), block)


def draw_operand(kind, rows, k, draw, device="cpu"):
    return assemble(kind, k, *(part.to(device) for part in draw_parts(kind, rows, k, draw)))


@dataclass(frozen=True)
class Matmul(Case):
    """With a bias, and into `out`. `b` is held as a weight is, [N, K]."""

    a: str = "bf16"
    b: str = "mxfp4"
    out: torch.dtype = FP32
    accumulate: bool = False

    tokens = "a"
    writes = ("out",)

    def arguments(self, m, n, k, draw):
        arguments = {"bias": draw.normal(n, dtype=BF16), "out": poisoned(m, n, dtype=self.out)}
        for name, kind, rows in (("a", self.a, m), ("b", self.b, n)):
            parts = draw_parts(kind, rows, k, draw)
            arguments |= zip((name, f"{name}_scales"), parts, strict=False)
        if self.accumulate:
            arguments["before"] = draw.normal(m, n, dtype=self.out)
        if self.a == self.b == "mxfp4":  # neither shape tells K
            arguments["ruler"] = torch.zeros(k)
        return arguments

    def operands(self, a, b, a_scales=None, b_scales=None, ruler=None, **_):
        k = (ruler if ruler is not None else b if self.a == "mxfp4" else a).shape[-1]
        return assemble(self.a, k, a, a_scales), assemble(self.b, k, b, b_scales).t()

    def call(self, bias, out, before=None, **parts):
        if self.accumulate:
            out.copy_(before)
        return (
            qgemm.matmul(*self.operands(**parts), bias=bias, out=out, accumulate=self.accumulate),
        )

    def check(self, arguments, results):
        addends = arguments["bias"], arguments.get("before")
        expected = format_oracles.gemm(*self.operands(**arguments), *addends)
        oracles.assert_rounded_once(results[0].cpu(), *expected)


@dataclass(frozen=True)
class Quantizer(Case):
    """`quantize` along each of `axes`, or `quantize_dual` if there are two."""

    format: str = "mxfp4"
    axes: tuple[int, ...] = (-1,)
    block: tuple[int, int] | None = None
    rounding: str = "up"
    x: torch.dtype = BF16

    tokens = "x"
    writes = ()

    def arguments(self, m, n, k, draw):
        return {"x": draw.activations(m, k, self.x)}

    def call(self, x):
        options = {"block": self.block, "rounding": self.rounding}
        if len(self.axes) == 2:
            return qgemm.quantize_dual(x, self.format, **options)
        return (qgemm.quantize(x, self.format, axis=self.axes[0], **options),)

    def check(self, arguments, results):
        x = arguments["x"]
        assert tuple(q.axis for q in results) == self.axes
        for q in results:
            if self.format != "fp8_block":
                format_oracles.assert_quantized(q, x, self.rounding)
                continue
            codes, scales = oracles.tile_codes(x.movedim(q.axis, -1), E4M3, q.block)
            oracles.assert_same(q.data, codes.movedim(-1, q.axis))
            oracles.assert_same(q.scales, scales.movedim(-1, q.axis))


BOTH = (-1, -2)
DUAL_MXFP4 = Quantizer("dual_mxfp4", axes=BOTH)
DUAL_BLOCK = Quantizer("dual_block", "fp8_block", BOTH)
DUAL_HIFLOAT8 = Quantizer("dual_hifloat8", "hifloat8", BOTH, x=FP16)
QUANTIZERS = [
    Quantizer("mxfp8", "mxfp8_e4m3"),
    Quantizer("mxfp8_down", "mxfp8_e5m2", (0,), rounding="floor", x=FP32),
    Quantizer("dual_square", "fp8_block", BOTH, (128, 128)),
    *(DUAL_MXFP4, DUAL_BLOCK, DUAL_HIFLOAT8),
]

MXFP4_WEIGHTS = Matmul("mxfp4_weights", out=BF16)
MXFP8_GRADIENT = Matmul("mxfp8_gradient", "mxfp8_e5m2", "mxfp8_e4m3", accumulate=True)
BLOCK_GRADIENT = Matmul("block_gradient", "fp8_block", "fp8_block", accumulate=True)
MATMULS = [
    *(MXFP4_WEIGHTS, MXFP8_GRADIENT, BLOCK_GRADIENT),
    Matmul("hifloat8_by_rows", "hifloat8", "fp8", out=FP16),
]
