"""Number formats. A new one is a row of `registry.FORMATS`, and perhaps an `Element`."""

from qgemm._core.formats.elements import E2M1, E4M3, E5M2, E8M0, HIFLOAT8, INT8, MX_NAN, Element
from qgemm._core.formats.format import Block, Format
from qgemm._core.formats.registry import (
    ALL_SCHEMES,
    BLOCK,
    FORMATS,
    MX_BLOCK,
    MX_SCALES,
    PLAIN,
    ROW_BLOCK,
    SCHEMES,
    SQUARE_BLOCK,
    Scheme,
    format_named,
)
from qgemm._core.formats.rule import NARROWEST_RANGE, SMALLEST_NORMAL, ScaleRule, divide

__all__ = [
    "ALL_SCHEMES",
    "BLOCK",
    "E2M1",
    "E4M3",
    "E5M2",
    "E8M0",
    "FORMATS",
    "HIFLOAT8",
    "INT8",
    "MX_BLOCK",
    "MX_NAN",
    "MX_SCALES",
    "NARROWEST_RANGE",
    "PLAIN",
    "ROW_BLOCK",
    "SCHEMES",
    "SMALLEST_NORMAL",
    "SQUARE_BLOCK",
    "Block",
    "Element",
    "Format",
    "ScaleRule",
    "Scheme",
    "divide",
    "format_named",
]
