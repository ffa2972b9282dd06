"""Cases, as cases.py describes them, for `quantize_dual`, `matmul` and the formats they add."""

from dataclasses import dataclass

import torch

import qgemm
from qgemm._core.formats import FORMATS, format_named
from tests.support import format_oracles, oracles
from tests.support.cases import Case
from tests.support.operands import BF16, FP16, FP32, INT8, poisoned

PLAIN = {"bf16": BF16, "fp16": FP16}
# Each kind of operand that `matmul` takes, and the format, axis and block of one along its rows.
KINDS = {
    **{name: (name, -1, None) for name in FORMATS},
    "fp8_tensor": ("fp8", None, None),
    **{
        f"{name.removesuffix('_block')}_{'square' if block[0] > 1 else block[1]}": (name, -1, block)
        for name, format in FORMATS.items()
        for block in format.blocks
        if block != format.block
    },
    **dict.fromkeys(PLAIN),
}


_WHOLE_ROW = "whole row"
# With the other groups that a weight may have.
WEIGHTS = {kind: fields for kind, fields in KINDS.items() if fields} | {
    f"{name}_{group}": (name, -1, _WHOLE_ROW if group == "row" else (1, group))
    for name, format in FORMATS.items()
    for group in (*format.groups, *["row"][: bool(format.groups and format.block)])
    if (1, group) != format.block
}


def fields_of(kind, k):
    name, axis, block = WEIGHTS[kind]
    return name, axis, (1, k) if block == _WHOLE_ROW else block


def format_of(kind, k):
    name, axis, block = fields_of(kind, k)
    return format_named(name, block, axis is None)


def suffixes(kind):
    """What follows an operand's name in those of its parts."""
    if kind in PLAIN:
        return ("",)
    format = FORMATS[WEIGHTS[kind][0]]
    extras = (f"_{name}" for name in ("zero_points", "global_scale") if getattr(format, name))
    return "", "_scales", *extras


def draw_parts(kind, rows, k, draw, group_scales=FP32, narrow=False):
    """The codes of [rows, k] values, their scales and any other part, or a plain tensor alone.

    With `narrow`, no value is much past 1, and a row's exact scales span a factor of 4 at most.
    """
    if kind in PLAIN:
        return (draw.normal(rows, k, dtype=PLAIN[kind]),)
    format = format_of(kind, k)
    if format.element.packing > 1:  # with noise in the spare bits too
        codes = draw.integers(0, 255, rows, format.width(k), dtype=torch.uint8)
    elif format.dtype == torch.uint8:
        every = torch.arange(256).to(torch.uint8)
        usual = every[format.element.decode(every, 256).abs() <= format.rule.highest]
        codes = usual[draw.integers(0, len(usual) - 1, rows, k)]
    else:
        codes = draw.codes(rows, k, format.dtype)
    shape = format.scale_shape((rows, k))
    parts = [codes, _draw_scales(format, shape, draw, group_scales, narrow)]
    if format.zero_points:
        lowest, highest = int(format.rule.lowest), int(format.rule.highest)
        parts.append(draw.integers(lowest, highest, *shape, dtype=format.zero_point_dtype))
    return (*parts, draw.scales(rows)) if format.global_scale else tuple(parts)


def _draw_scales(format, shape, draw, group_scales, narrow):
    if format.is_mx:
        return draw.integers(*(122, 124) if narrow else (121, 127), *shape, dtype=torch.uint8)
    if format.global_scale:
        return (64 * draw.scales(*shape)).to(format.scale_dtype)
    smaller = 16 if narrow and format.dtype == INT8 else 1
    if format.block is None or not (format.groups or narrow):
        return draw.scales(*shape) / smaller
    # Kernels may round a group's scale times a code, which a power of two leaves exact.
    scales = 2.0 ** draw.integers(-6, -4, *shape) if draw.exact else draw.scales(*shape)
    if not format.groups:
        return scales
    return (scales * (2 * draw.integers(0, 1, *shape) - 1) / smaller).to(group_scales)


def is_packed(kind):
    return kind not in PLAIN and FORMATS[WEIGHTS[kind][0]].element.packing > 1


def assemble(kind, k, data, *parts):
    """The operand that has these parts."""
    if kind in PLAIN:
        return data
    format, axis, block = fields_of(kind, k)
    named = {end[1:]: part for end, part in zip(suffixes(kind)[1:], parts, strict=True)}
    shape = *data.shape[:-1], k
    return qgemm.QuantizedTensor(data, format=format, axis=axis, shape=shape, block=block, **named)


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
            arguments |= zip((name + end for end in suffixes(kind)), parts, strict=True)
        if self.accumulate:
            arguments["before"] = draw.normal(m, n, dtype=self.out)
        if is_packed(self.a) and is_packed(self.b):  # neither shape tells K
            arguments["ruler"] = torch.zeros(k)
        return arguments

    def operands(self, ruler=None, **parts):
        k = (ruler if ruler is not None else parts["b" if is_packed(self.a) else "a"]).shape[-1]
        a, b = (
            assemble(kind, k, *(parts[name + end] for end in suffixes(kind)))
            for name, kind in (("a", self.a), ("b", self.b))
        )
        return a, b.t()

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
            format_oracles.assert_quantized(q, x, self.rounding)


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
