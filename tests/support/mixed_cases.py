"""Cases, as cases.py describes them, for weights in another format than their tokens."""

import functools
from dataclasses import dataclass

import torch

import qgemm
from qgemm._core import parts as named_parts
from qgemm._core import prepacked
from qgemm._core.formats import FORMATS, SCHEMES
from qgemm._core.problems import is_w8a8
from tests.support import format_oracles, oracles
from tests.support.cases import OPS, Case
from tests.support.expert_cases import INT64, Layer
from tests.support.format_cases import WEIGHTS, assemble, draw_parts, format_of, suffixes
from tests.support.operands import BF16, E4M3, FP32, Draw, blocks, raw

EXPERT_SCHEMES = list(dict.fromkeys(scheme.experts.name for scheme in SCHEMES.values()))
_FP8_SUM = (
    2.0**-7
)  # of the terms' magnitudes: what Hopper may drop from a few hundred of both signs
_FP16_FLOOR = 2.0**-15  # of a channel's largest weight: float16's subnormal steps
_X_KEYS = {"16bit": None, "fp8": FORMATS["fp8"].key}
# The kinds of weight and the activations for which Hopper has a layout of its own.
PACKED = [
    (kind, activations)
    for kind in WEIGHTS
    for activations, key in _X_KEYS.items()
    if (format_of(kind, 1).key, key) in prepacked.PREPACKED
]


def _weight(kind, name, k, arguments):
    return assemble(kind, k, *(arguments[name + suffix] for suffix in suffixes(kind)))


def packed_format(case, k):
    return prepacked.PREPACKED[format_of(case.kind, k).key, _X_KEYS[case.activations]]


def _packed(case, name, k, plain):
    """A weight's prepacked tensors, of rank 3 at most, and for the oracle its values."""
    q, format = _weight(case.kind, name, k, plain), packed_format(case, k)
    stored = named_parts.pack(format, q.data, q.scales, q.zero_points, q.global_scale)
    data, records, channel_scales = map(prepacked.pack_parts(format, stored).get, prepacked.NAMES)
    return {
        name: data,
        f"{name}_records": records.flatten(-2),
        f"{name}_channel_scales": channel_scales,
        f"{name}_values": format_oracles.values(q),
    }


def _packed_tensors(name, arguments):
    data = arguments[name]
    records = arguments[f"{name}_records"].unflatten(-1, (16 * blocks(data.shape[-2], 16), -1))
    return data, records, arguments[f"{name}_channel_scales"]


def packed_layouts(*names):
    """Only `prepack` makes these tensors, so they are never views."""
    ends = ("", "_records", "_channel_scales", "_values")
    return {name + end: ["dense"] for name in names for end in ends}


@dataclass(frozen=True)
class MixedInputLinear(Case):
    """`linear`, on what `prepack` makes of a weight.

    Exact draws lose nothing to any rounding of the weights, nor to FP8 tokens and their sums.
    """

    kind: str = "int4"
    activations: str = "16bit"  # or "fp8"
    x: torch.dtype = BF16
    scales: torch.dtype = BF16  # of groups
    bias: bool = True
    activation: str | None = None

    tokens = "x"
    writes = ()

    def arguments(self, m, n, k, draw):
        x = draw.activations(m, k, self.x)
        if draw.exact:
            x = draw.integers(-2, 2, m, k)
            x[:, k // 2 :][:, :1] = 7  # so that its E4M3 codes are 64 times these
            x = (x * 2.0 ** draw.integers(-2, 1, m, 1)).to(self.x)
        parts = draw_parts(self.kind, n, k, draw, self.scales, narrow=True)
        arguments = {"x": x}
        arguments |= zip((f"weight{end}" for end in suffixes(self.kind)), parts, strict=True)
        return arguments | ({"bias": draw.normal(n, dtype=self.x)} if self.bias else {})

    def call(self, x, bias=None, **parts):
        weight = _weight(self.kind, "weight", x.shape[1], parts)
        weight = qgemm.prepack(weight, activations=self.activations)
        return (qgemm.linear(x, weight, bias=bias, activation=self.activation),)

    def values(self, name, k, arguments):
        return format_oracles.values(_weight(self.kind, name, k, arguments))

    def check(self, arguments, results):
        x = arguments["x"]
        weight = self.values("weight", x.shape[1], arguments)
        value, error = format_oracles.gemm(x, weight.t(), arguments.get("bias"))
        error += self.slack(x.double().cpu(), weight, arguments)
        assert results[0].dtype == self.x
        expected = oracles.after_activation(self.activation, value, error)
        oracles.assert_rounded_once(results[0].cpu(), *expected)

    def slack(self, x, weight, arguments):
        return 0


@dataclass(frozen=True)
class RoundedLinear(MixedInputLinear):
    """For inexact draws, with 16-bit tokens or with FP8 ones that hold their values."""

    def arguments(self, m, n, k, draw):
        arguments = super().arguments(m, n, k, draw)
        if self.activations == "fp8":
            arguments["x"] = super().arguments(m, 1, k, Draw(m))["x"]
        return arguments

    def slack(self, x, weight, arguments):
        format, size = format_of(self.kind, x.shape[1]), x.abs() @ weight.abs().t()
        is_rounded = format.block is not None and format.scale_dtype == FP32
        if self.activations == "fp8":
            rounded = weight
            if is_rounded:  # to E4M3, under the power of two of the channel's largest scale
                scales = arguments["weight_scales"].double().cpu()
                step = scales.abs().amax(1, keepdim=True).log2().floor().exp2()
                step /= 8 if format.zero_points else 16
                scales = scales.repeat_interleave(format.block[1], 1)[:, : x.shape[1]]
                codes = (weight / scales).nan_to_num()
                rounded = (codes * (scales / step).half()).half().to(E4M3).double() * step
            return (x @ (rounded - weight).t()).abs() + _FP8_SUM * size
        # A group's scale and then each weight may round to the tokens' type.
        unit = torch.finfo(self.x).eps / 2
        floor = 0 if self.x == BF16 else _FP16_FLOOR * weight.abs().amax(1)
        return is_rounded * (2 * unit + unit**2) * size + floor * x.abs().sum(1, keepdim=True)


@dataclass(frozen=True)
class PackedLinear(MixedInputLinear):
    """The op under it, on tensors that are prepacked already, whatever their device."""

    def arguments(self, m, n, k, draw):
        plain = super().arguments(m, n, k, draw)
        kept = {name: plain[name] for name in ("x", "bias") if name in plain}
        return kept | _packed(self, "weight", k, plain)

    def call(self, x, bias=None, **parts):
        k = x.shape[1]
        element, group, fp8_tokens = packed_format(self, k).prepacked
        options = self.activation, element, group, fp8_tokens, k
        return (OPS._prepacked_linear(x, *_packed_tensors("weight", parts), bias, *options),)

    def values(self, name, k, arguments):
        return arguments[f"{name}_values"].cpu()


@dataclass(frozen=True)
class MixedInputLayer(Layer):
    """`fused_moe`, on what `prepack` makes of its weights."""

    kind: str = "mxfp4"
    activations: str = "16bit"
    group_scales: torch.dtype = BF16
    prepacks: bool = True

    values = MixedInputLinear.values

    def row_bytes(self, k):
        return format_of(self.kind, k).width(k)

    def _projection(self, name, n, k, terms, draw):
        options = self.kind, n, k, draw, self.group_scales
        experts = [draw_parts(*options, narrow=True) for _ in range(self.experts)]
        codes, *others = map(torch.stack, zip(*experts, strict=True))
        kept = torch.zeros(self.experts, n, k + k % 2, dtype=torch.bool)
        if k:
            kept.scatter_(2, draw.integers(0, k - 1, self.experts, n, terms, dtype=INT64), True)
        kept[..., k:] = True  # a spare nibble may hold anything
        format = format_of(self.kind, k)
        if format.granularity == "tensor":
            others[0] = others[0][:1]
        zeros = torch.zeros_like(kept, dtype=torch.uint8)
        if format.zero_points:
            zeros[..., :k] = format.spread(others[1], (*codes.shape[:2], k))
        if format.element.packing == 1:
            raw(codes).mul_(kept[..., :k])
        else:
            nibbles = torch.stack((codes % 16, codes // 16), -1).flatten(-2).where(kept, zeros)
            codes = nibbles[..., ::2] + 16 * nibbles[..., 1::2]
        named = zip((name + end for end in suffixes(self.kind)), (codes, *others), strict=True)
        bias = draw.normal(self.experts, n, dtype=self.x) if self.bias else None
        return dict(named) | {f"{name}_bias": bias}

    def _apart(self, arguments, use):
        """`use(name, k, arguments)` of each weight, and the arguments that are no part of one."""
        sizes = {"w13": arguments["x"].shape[1], "w2": arguments["w13"].shape[1] // 2}
        others = {n: t for n, t in arguments.items() if n[0] != "w" or n.endswith("_bias")}
        return {name: use(name, k, arguments) for name, k in sizes.items()}, others

    def call(self, **arguments):
        weights, others = self._apart(arguments, functools.partial(_weight, self.kind))
        if self.prepacks:
            weights = {
                n: qgemm.prepack(w, activations=self.activations) for n, w in weights.items()
            }
        return super().call(**others | weights)

    def expected(self, arguments, **options):
        weights, others = self._apart(arguments, self.values)
        others |= {name: values.to(others["x"].device) for name, values in weights.items()}
        codes = E4M3 if self.activations == "fp8" else self.x
        return super().expected(others, codes=codes, **options)


@dataclass(frozen=True)
class PackedLayer(MixedInputLayer):
    """The op under it, on tensors that are prepacked already, whatever their device."""

    values = PackedLinear.values

    def _projection(self, name, n, k, terms, draw):
        plain = super()._projection(name, n, k, terms, draw)
        return _packed(self, name, k, plain) | {f"{name}_bias": plain[f"{name}_bias"]}

    def call(self, **arguments):
        def fields(name, k, arguments):
            data, records, channel_scales = _packed_tensors(name, arguments)
            return data, records, None, channel_scales, packed_format(self, k).key

        (w13, w2), x = self._apart(arguments, fields)[0].values(), arguments["x"]
        rest = map(arguments.get, ("w13_bias", "w2_bias", "topk_weights", "topk_ids", "expert_map"))
        tokens = _X_KEYS[self.activations], x.shape[1]
        return (OPS._fused_moe(x, *w13, *w2, *tokens, *rest, self.activation),)


@dataclass(frozen=True)
class MxLayer(MixedInputLayer):
    """With MXFP4's codes and scales as bare tensors."""

    call = Layer.call

    def dense_arguments(self, shape, device, draw):
        arguments = self.build(shape, "cpu")
        arguments["x"] = draw.normal(*arguments["x"].shape, dtype=self.x)
        for name in ("w13", "w2"):
            arguments[name] = draw.integers(0, 255, *arguments[name].shape, dtype=torch.uint8)
        return {name: tensor.to(device) for name, tensor in arguments.items()}


def layer_of(name, **options):
    """The layer that experts in this scheme make."""
    weight, tokens = SCHEMES[name].weight, SCHEMES[name].activation
    if tokens is None or not is_w8a8(tokens, weight):
        activations = "16bit" if tokens is None else tokens.name
        return MixedInputLayer(name, kind=weight.name, activations=activations, **options)
    scales = {"row": "channel"}.get(weight.granularity, weight.granularity)
    return Layer(name, weight.dtype, scales, **options)


MOE_MXFP4 = MxLayer("moe_mxfp4", activation="swiglu_oai")
PACKED_UINT4 = PackedLinear("packed_uint4", "uint4")
