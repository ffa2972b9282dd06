"""Every format that `qgemm.quantize` makes, and every scheme that a layer can take."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from qgemm._core.formats import elements
from qgemm._core.formats.elements import (
    E2M1,
    E4M3,
    E5M2,
    E8M0,
    HIFLOAT8,
    INT4,
    INT8,
    UINT4,
    Element,
)
from qgemm._core.formats.format import Block, Format
from qgemm._core.formats.rule import ScaleRule

BLOCK = 128  # the side of an FP8 block
ROW_BLOCK, SQUARE_BLOCK = (1, BLOCK), (BLOCK, BLOCK)
MX_BLOCK = 32  # elements that share an MX scale
MX_SCALES = (torch.uint8, torch.float8_e8m0fnu)  # the dtypes that callers hold those in
GROUPS = (32, 64, 128)


def _up_to(largest: float) -> ScaleRule:
    return ScaleRule(-largest, largest)


def _mx(name: str, element: Element) -> Format:
    return Format(name, element, "block", _up_to(element.largest), (1, MX_BLOCK), (), E8M0)


FORMATS = {
    format.name: format
    for format in (
        Format("fp8", E4M3, "row", _up_to(E4M3.largest), groups=(32, 64)),  # 128 is "fp8_block"
        Format("fp8_e5m2", E5M2, "row", _up_to(E5M2.largest)),
        Format("int8", INT8, "row", ScaleRule(-128.0, 127.0), groups=GROUPS),
        Format(
            "fp8_block", E4M3, "block", _up_to(E4M3.largest), ROW_BLOCK, (ROW_BLOCK, SQUARE_BLOCK)
        ),
        Format("int4", INT4, "block", ScaleRule(-8.0, 7.0), (1, 128), groups=GROUPS),
        # A range that includes 0 has a zero point that is itself a code.
        Format(
            "uint4",
            UINT4,
            "block",
            ScaleRule(0.0, 15.0, span_zero=True),
            (1, 128),
            zero_points=True,
            groups=GROUPS,
        ),
        # No scale is below E4M3's least, 2^-9.
        Format(
            "nvfp4",
            E2M1,
            "block",
            ScaleRule(-6.0, 6.0, least_scale=2.0**-9),
            (1, 16),
            scale_element=E4M3,
            global_scale=True,
        ),
        _mx("mxfp8_e4m3", E4M3),
        _mx("mxfp8_e5m2", E5M2),
        _mx("mxfp4", E2M1),
        # Its precision tapers, so amax goes on the last value that has three bits of mantissa. A
        # gradient needs range more, and gets the last value that has two.
        Format("hifloat8", HIFLOAT8, "tensor", _up_to(15.0), gradient_rule=_up_to(224.0)),
    )
}

# DeepSeek-V3.1's "ue8m0": FP8 blocks whose float32 scales are rounded up to powers of two.
_UE8M0 = replace(
    FORMATS["fp8_block"],
    name="fp8_block_ue8m0",
    rule=FORMATS["fp8_block"].rule._replace(power_of_two=True),
)
_NAMED = {
    (format.name, block): format.with_block(block)
    for format in (*FORMATS.values(), _UE8M0)
    for block in (None, *format.blocks, *((1, group) for group in format.groups))
}
_WHOLE_ROWS = {
    name: each.with_whole_rows()
    for name, each in FORMATS.items()
    if each.groups or each.block is None
}
_ONE_SCALE = {name: each.with_one_scale() for name, each in FORMATS.items() if each.block is None}


def format_named(name: str, block: Sequence[int] | None, one_scale: bool = False) -> Format:
    """The format that a `QuantizedTensor`'s checked fields stand for."""
    if one_scale:
        return _ONE_SCALE[name]
    fields = name, None if block is None else (block[0], block[1])
    return _NAMED[fields] if fields in _NAMED else _WHOLE_ROWS[name]


# Tensors that are not quantized, by their dtype.
PLAIN = {
    element.dtype: Format(element.name, element, None, _up_to(element.largest))
    for element in (elements.BFLOAT16, elements.FLOAT16, elements.FLOAT32)
}
# For `addmm` and `reduce`, which also take FP8 values without scales.
UNSCALED = PLAIN | {
    element.dtype: Format(element.name, element, None, _up_to(element.largest))
    for element in (E4M3, E5M2, elements.E4M3FNUZ)
}


@dataclass(frozen=True, eq=False)
class Scheme:
    """The format of a layer's weight, and the one that its input is quantized to on each call."""

    name: str
    weight: Format
    activation: Format | None  # None is weight-only: the input stays in 16 bits
    nearest_for_experts: str | None = None  # where `fused_moe` lacks this scheme
    searches: bool = False  # whether its weight's quantizer searches each group's clipping
    variant_of: str | None = None

    @property
    def base(self) -> str:
        """Its name in `SCHEMES`, which users know it by."""
        return self.variant_of or self.name

    def with_block(self, block: Block | None, zero_points: bool = False) -> "Scheme | None":
        """Its variant with a scale for each `block` of the weight, or each row, if it has one."""
        zero_points |= self.weight.zero_points
        for each in ALL_SCHEMES.values():
            if (each.base, each.weight.block, each.weight.zero_points) == (
                self.base,
                block,
                zero_points,
            ):
                return each
        return None

    @property
    def asymmetric(self) -> bool:
        return self.activation is not None and self.activation.zero_points

    @property
    def experts(self) -> "Scheme":
        return ALL_SCHEMES[self.nearest_for_experts or self.name]

    @property
    def power_of_two(self) -> "Scheme | None":
        """Its variant whose quantizers round scales up to powers of two, if it has one."""
        return ALL_SCHEMES.get(f"{self.name.removesuffix('_ue8m0')}_ue8m0")


_FP8, _INT8, _FP8_BLOCK = FORMATS["fp8"], FORMATS["int8"], FORMATS["fp8_block"]
# A range without 0 could need a zero point so large that its correction overflows int32.
_INT8_AZP = replace(_INT8, zero_points=True, rule=_INT8.rule._replace(span_zero=True))

SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("fp8", _FP8, _FP8),
        Scheme("int8", _INT8, _INT8),
        Scheme("int8_azp", _INT8, _INT8_AZP, "int8"),
        Scheme("fp8_block", _FP8_BLOCK.with_block(SQUARE_BLOCK), _FP8_BLOCK),
        Scheme("mxfp8_e4m3", FORMATS["mxfp8_e4m3"], None, "fp8"),
        Scheme("mxfp4", FORMATS["mxfp4"], None, searches=True),
        Scheme("fp8_sparse", _FP8.with_sparsity(), _FP8, "fp8"),
        Scheme("int8_sparse", _INT8.with_sparsity(), _INT8, "int8"),
        Scheme("w4a16", FORMATS["int4"], None, searches=True),
        Scheme("w4a16_asym", FORMATS["uint4"], None, searches=True),
        Scheme("w4a8", FORMATS["int4"], _FP8, searches=True),
        Scheme("nvfp4", FORMATS["nvfp4"], None, searches=True),
        Scheme("mxfp4_a8", FORMATS["mxfp4"], _FP8, searches=True),
        Scheme("w8a16", _INT8, None, searches=True),
        Scheme("w8a16_fp8", _FP8, None, searches=True),
    )
}


def _variants(scheme: Scheme) -> Iterator[Scheme]:
    """The same scheme with the other groups that checkpoints have."""
    own = scheme.weight
    formats = [own.with_whole_rows(), *(own.with_block((1, group)) for group in own.groups)]
    if own is _FP8:
        formats += [_FP8_BLOCK, _FP8_BLOCK.with_block(SQUARE_BLOCK)]
    if own is _INT8:
        formats += [replace(each, zero_points=True, rule=_INT8_AZP.rule) for each in formats]
    for format in formats:
        if format.key != own.key:
            name = f"{scheme.name}:{format.key}"
            yield replace(scheme, name=name, weight=format, variant_of=scheme.name)


# With the variants that only a checkpoint asks for.
ALL_SCHEMES = SCHEMES | {
    scheme.name: scheme
    for scheme in (
        Scheme(_UE8M0.name, _UE8M0.with_block(SQUARE_BLOCK), _UE8M0, variant_of="fp8_block"),
        *(
            each
            for base in SCHEMES.values()
            if base.searches and base.weight.groups
            for each in _variants(base)
        ),
    )
}

# Every format that an op can be told of, by its `key`.
KEYED = {
    format.key: format
    for format in (
        *PLAIN.values(),
        *_NAMED.values(),
        *_WHOLE_ROWS.values(),
        *_ONE_SCALE.values(),
        *(FORMATS[name].with_block(SQUARE_BLOCK) for name in ("fp8", "fp8_e5m2")),
        *(scheme.weight for scheme in ALL_SCHEMES.values()),
    )
}
