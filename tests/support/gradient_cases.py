"""Cases, as cases.py describes them, for the ops under the grouped GEMMs of `qgemm.training`."""

import itertools
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch.nn import functional

from tests.support import format_oracles, oracles
from tests.support.cases import OPS, Case
from tests.support.format_cases import KINDS, PLAIN, draw_parts
from tests.support.format_oracles import MX
from tests.support.operands import BF16, FP32, blocks, raw
from tests.training import training_oracles
from tests.training.training_cases import values

FLOATS = {**PLAIN, "fp32": FP32}


def draw_ends(m, count, draw):
    """Groups of any size, and maybe a last row in none."""
    ends = draw.integers(0, m, count, dtype=torch.int64).sort().values
    ends[-1] = max(m - m % 2, ends[-1])
    return ends


def spans(ends):
    return [slice(*pair) for pair in itertools.pairwise([0, *ends.tolist()])]


def block_length(format):
    return 32 if format in MX else 128


def padded_spans(format, ends):
    """Where each group's tokens lie once they are quantized along the tokens."""
    length = block_length(format)
    firsts = ((rows.start // length + group) * length for group, rows in enumerate(spans(ends)))
    pairs = zip(firsts, spans(ends), strict=True)
    return [slice(first, first + rows.stop - rows.start) for first, rows in pairs]


def decoded(kind, length, data, scales=None):
    """The float64 values of rows."""
    if scales is None:
        return format_oracles.values(data)
    format, _, block = KINDS[kind]
    block = block or ((1, 128) if format == "fp8_block" else None)
    fields = {"format": format, "axis": -1, "shape": (*data.shape[:-1], length), "block": block}
    return format_oracles.values(SimpleNamespace(data=data, scales=scales, **fields))


def decoded_groups(kind, ends, data, scales):
    """Each group's channels of tokens, up to the next group's, from codes that are padded."""
    length = data.shape[1] * (2 if kind == "mxfp4" else 1)
    starts = [places.start for places in padded_spans(kind, ends)]
    by_group = kind in ("fp8", "fp8_e5m2")
    whole = decoded(kind, length, data, scales.new_ones(1, 1) if by_group else scales)
    parts = whole.tensor_split(starts[1:], 1)
    if by_group:
        return [part * scales[:, group, None].cpu() for group, part in enumerate(parts)]
    return parts


def draw_rows(kind, channels, length, draw):
    if kind in FLOATS:
        return (draw.normal(channels, length, dtype=FLOATS[kind]),)
    return draw_parts(kind, channels, length, draw)


def operand(kind, data, scales, by_group=False):
    """An operand's fields. Only scales for blocks or groups keep their last axis."""
    if kind in FLOATS:
        return data, None, None, None
    format, _, block = KINDS[kind]
    if format == "hifloat8":
        scales = scales.flatten()
    elif format not in (*MX, "fp8_block") and not by_group:
        scales = scales.squeeze(-1)
    return data, scales, format, block


@dataclass(frozen=True)
class GroupQuantizer(Case):
    recipe: str = "fp8_block"
    gradient: bool = False
    x: torch.dtype = BF16
    groups: int = 3

    tokens = "x"
    writes = ()

    @property
    def format(self):
        recipe = training_oracles.RECIPES[self.recipe]
        wide = self.gradient and recipe.fp8_format == "hybrid"
        names = {"mxfp8": ("mxfp8_e4m3", "mxfp8_e5m2"), "fp8": ("fp8", "fp8_e5m2")}
        return names.get(recipe.format, 2 * [recipe.format])[wide]

    def arguments(self, m, n, k, draw):
        return {"x": values(draw, m, k, dtype=self.x), "ends": draw_ends(m, self.groups, draw)}

    def call(self, x, ends):
        recipe = training_oracles.RECIPES[self.recipe]
        options = recipe.rounding, self.gradient, recipe.with_rht
        return OPS._quantize_groups(x, ends, self.format, *options)

    def check(self, arguments, results):
        x, ends = arguments["x"], arguments["ends"]
        amax = functional.pad(x.float().abs().flatten(), (0, 1), value=1e-30).amax()
        role = "gradient" if self.gradient else "activation"
        how, used = (training_oracles.RECIPES[self.recipe], role, amax), int(ends[-1])
        rows = decoded(self.format, x.shape[1], *results[:2])
        assert torch.equal(rows[:used], training_oracles.rounded(x[:used], *how))
        groups = decoded_groups(self.format, ends, *results[2:])
        for channels, tokens in zip(groups, spans(ends), strict=True):
            expected = x.new_zeros(x.shape[1], 0, dtype=torch.float64, device="cpu")
            if x[tokens].numel():
                expected = training_oracles.over_tokens(x[tokens], *how)
            padding = (0, channels.shape[1] - expected.shape[1])
            assert torch.equal(channels, functional.pad(expected, padding)), tokens


@dataclass(frozen=True)
class PickedQuantizer(GroupQuantizer):
    """Of rows in any order, some of them many times."""

    def arguments(self, m, n, k, draw):
        given = super().arguments(m, n, k, draw)
        picks = draw.integers(0, m // 3, m, dtype=torch.int64)
        return given | {"x": given["x"][: m // 3 + 1].clone(), "picks": picks}

    def call(self, x, ends, picks):
        recipe = training_oracles.RECIPES[self.recipe]
        options = recipe.rounding, self.gradient, recipe.with_rht
        return OPS._quantize_groups(x, ends, self.format, *options, picks)

    def check(self, arguments, results):
        super().check(arguments | {"x": arguments["x"][arguments["picks"]]}, results)


GATES = {
    "silu": lambda gate, up: gate / (1 + (-gate).exp()) * up,
    "gelu": lambda gate, up: gate * torch.special.ndtr(gate) * up,
    "gelu_tanh": lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
    "swiglu_oai": lambda gate, up: (
        gate.where(gate <= 7, 7)
        * (1.702 * gate.where(gate <= 7, 7)).sigmoid()
        * (up.where(up.abs() <= 7, 7 * up.sign()) + 1)
    ),
}


@dataclass(frozen=True)
class GateQuantizer(GroupQuantizer):
    """K hidden units, or with `gradient`, the gradient of their 2K inputs."""

    activation: str = "silu"
    interleaved: bool = False

    def arguments(self, m, n, k, draw):
        return {
            "x": 4 * values(draw, m, 2 * k, dtype=self.x),
            "ends": draw_ends(m, self.groups, draw),
            "weights": draw.normal(m, dtype=FP32),
        } | ({"grad": values(draw, m, k, dtype=self.x)} if self.gradient else {})

    def call(self, x, ends, weights, grad=None, keep=True):
        options = self.format, training_oracles.RECIPES[self.recipe].rounding, False
        gate = self.activation, self.interleaved, weights, grad
        *parts, weights_grad, kept = OPS._quantize_gate(x, ends, *options, *gate, keep)
        return *parts, kept, *([weights_grad] if self.gradient else [])

    def check(self, arguments, results):
        """The values are held to float64's, and the codes to those of the values."""
        x, weights = (arguments[name].detach().cpu().double() for name in ("x", "weights"))
        in_groups, k = torch.arange(len(x)) < int(arguments["ends"][-1]), x.shape[1] // 2
        with torch.enable_grad():
            x.requires_grad_(), weights.requires_grad_()
            halves = (x[:, ::2], x[:, 1::2]) if self.interleaved else (x[:, :k], x[:, k:])
            expected = GATES[self.activation](*halves) * (weights * in_groups)[:, None]
        # Sigmoids and error functions are within 2^-20 of their range, and each factor grows that.
        error = 2.0**-20 * (1 + halves[0].detach().abs()) * (1 + halves[1].detach().abs())
        if self.gradient:
            grad = arguments["grad"].detach().cpu().double()
            expected, dots = torch.autograd.grad(expected, (x, weights), grad)
            error = error * grad.abs()
            summing = 1 + k * oracles.ROUNDOFF * 2.0**20
            oracles.assert_rounded_once(results[5].cpu(), dots, summing * error.sum(1))
            error = error.repeat_interleave(2, 1) if self.interleaved else error.repeat(1, 2)
        error = error * weights.detach().abs()[:, None]
        oracles.assert_rounded_once(results[4].cpu(), expected.detach(), error)
        super().check({"x": results[4], "ends": arguments["ends"]}, results[:4])


@dataclass(frozen=True)
class GroupedMatmul(Case):
    """Each operand is a kind of format_cases.py, or "fp32"."""

    a: str = "mxfp8_e4m3"
    b: str = "mxfp8_e4m3"
    out: torch.dtype = BF16
    bias: bool = True
    groups: int = 3

    tokens = "a"
    writes = ()

    def arguments(self, m, n, k, draw):
        weights = zip(*(draw_rows(self.b, n, k, draw) for _ in range(self.groups)), strict=True)
        stacks = [torch.stack(parts) for parts in weights]
        if self.b == "hifloat8":
            stacks[1] = stacks[1][:1]
        return {
            **dict(zip(("a", "a_scales"), draw_rows(self.a, m, k, draw), strict=False)),
            **dict(zip(("b", "b_scales"), stacks, strict=False)),
            **({"bias": draw.normal(self.groups, n, dtype=self.out)} if self.bias else {}),
            "ends": draw_ends(m, self.groups, draw),
            "ruler": torch.zeros(k),  # packed codes do not tell K
        }

    def call(self, a, b, ends, ruler, a_scales=None, b_scales=None, bias=None):
        operands = *operand(self.a, a, a_scales), *operand(self.b, b, b_scales)
        return (OPS._gemm(self.out, bias, True, *operands, len(ruler), ends),)

    def check(self, arguments, results):
        k, bias = len(arguments["ruler"]), arguments.get("bias", [None] * self.groups)
        a = decoded(self.a, k, arguments["a"], arguments.get("a_scales"))
        b = decoded(self.b, k, arguments["b"], arguments.get("b_scales"))
        value, error = a.new_zeros(2, len(a), b.shape[1])
        for group, rows in enumerate(spans(arguments["ends"])):
            value[rows], error[rows] = format_oracles.gemm(a[rows], b[group].t(), bias[group])
        assert results[0].dtype == self.out
        oracles.assert_rounded_once(results[0].cpu(), value, error)


@dataclass(frozen=True)
class GroupedGradient(Case):
    """[G, N, K], summed over M tokens. With `writes` it is added to `out`."""

    a: str = "fp8_block"
    b: str = "fp8_block"
    out: torch.dtype = FP32
    groups: int | None = 3  # None is a dense layer's gradient, whose codes have no padding
    writes: tuple[str, ...] = ()

    tokens = "b"

    def arguments(self, m, n, k, draw):
        arguments = {"ruler": torch.zeros(m)}
        if self.groups:
            arguments["ends"] = draw_ends(m, self.groups, draw)
        for name, kind, channels in (("a", self.a, n), ("b", self.b, k)):
            parts = self._channels(kind, channels, m, arguments.get("ends"), draw)
            arguments |= zip((name, f"{name}_scales"), parts, strict=False)
        if self.writes:
            arguments["before"] = draw.normal(self.groups or 1, n, k, dtype=self.out)
            arguments["out"] = arguments["before"].clone()
        return arguments

    def _channels(self, kind, channels, m, ends, draw):
        if kind in FLOATS:
            return (draw_rows(kind, m, channels, draw)[0].t(),)
        if ends is None:
            codes, scales = draw_parts(kind, channels, m, draw)
            return codes, scales.t().contiguous().t()
        length = (m // block_length(kind) + self.groups) * block_length(kind)
        codes, scales = draw_parts(kind, channels, length, draw)
        bits = torch.zeros(length, dtype=torch.uint8)
        for places in padded_spans(kind, ends):
            bits[places] = 0xFF
        raw(codes).bitwise_and_(bits[::2] & 0x0F | bits[1::2] & 0xF0 if kind == "mxfp4" else bits)
        if kind in ("fp8", "fp8_e5m2", "fp8_block"):
            scales = draw.scales(
                blocks(length) if kind == "fp8_block" else self.groups, channels
            ).t()
        return codes, scales

    def call(self, a, b, ruler, ends=None, a_scales=None, b_scales=None, out=None, before=None):
        grouped = ends is not None
        operands = *operand(self.a, a, a_scales, grouped), *operand(self.b, b, b_scales, grouped)
        inputs = *operands, len(ruler), ends
        if out is None:
            return (OPS._wgrad(self.out, *inputs),)
        OPS._wgrad_add(out.copy_(before), *inputs)
        return (out,)

    def check(self, arguments, results):
        def groups(name, kind):
            parts, m = (arguments[name], arguments.get(f"{name}_scales")), len(arguments["ruler"])
            if not self.groups:
                return [decoded(kind, m, *parts)]
            if kind in FLOATS:
                return [parts[0][:, tokens] for tokens in spans(arguments["ends"])]
            return decoded_groups(kind, arguments["ends"], *parts)

        before = arguments.get("before", [None] * len(results[0]))
        assert results[0].dtype == self.out
        for result, a, b, addend in zip(
            results[0].cpu(), groups("a", self.a), groups("b", self.b), before, strict=True
        ):
            oracles.assert_rounded_once(result, *format_oracles.gemm(a, b.t(), addend))
