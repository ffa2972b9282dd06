"""Device functions between codes and values, and how the tensor cores take a pair of formats.

An `Element` of codes or of scales has a module of its name here. Its `decode` takes a tile of what
is stored and returns the values exactly, in any float type. Every GEMM then takes that element.
It may also have a faster `decode_ptx`, which returns them in the 16-bit type that it is given.
In bfloat16, that of 4-bit integers has already divided them by their `headroom`.
"""

import dataclasses
import functools
import importlib
import importlib.util
import math
from typing import Any

import torch
from torch import Tensor

from qgemm._core.formats import E4M3, E5M2, INT8, PLAIN, Element, Format

BFLOAT16, FLOAT16, FLOAT32 = (
    PLAIN[dtype].element for dtype in (torch.bfloat16, torch.float16, torch.float32)
)
FP8 = (E4M3, E5M2)
NIBBLE_HEADROOM = 2.0**20


@dataclasses.dataclass(eq=False)
class Decoder:
    """All that a kernel knows of a format, as one constant. Triton 3.2 takes no function as one.

    A kernel reads `DECODER.value`, whether the compiler wrapped the constant or not.
    """

    name: str  # for `explain`
    decode: Any  # None if the tensor cores take the codes as they are
    ptx: bool  # whether that is the element's `decode_ptx`
    decode_scales: Any  # None unless block scales join the values, as `folds_scales` says
    packing: int  # values along K for each stored element
    # The rows, and the values along K, that share a block scale. Both are 0 for scales of whole
    # rows, which are the epilogue's.
    block_rows: int
    block_k: int
    headroom: float = 1.0

    def __post_init__(self) -> None:
        # Triton's cache knows a constant by its text, so that must change with the source.
        fields = [getattr(each, "cache_key", each) for each in vars(self).values()]
        self.value, self._text = self, repr(fields[1:])

    def __repr__(self) -> str:
        return self._text


@functools.cache
def decoder(format: Format, mma: Element, ptx: bool = False, roomy: bool = True) -> Decoder:
    module = _module(format.element) if needs_decoding(format, mma) else None
    ptx = ptx and hasattr(module, "decode_ptx")
    block = "/{}x{}".format(*format.block) if format.block else ""
    return Decoder(
        format.element.name + block + ":decoded" * bool(module),
        module and (module.decode_ptx if ptx else module.decode),
        ptx,
        _module(format.scale_element).decode if folds_scales(format) else None,
        2 if format.sparse else format.element.packing,
        *(format.block or (0, 0)),
        headroom(format, mma) if roomy else 1.0,
    )


def headroom(format: Format, mma: Element) -> float:
    """What decoded values are divided by, and the epilogue multiplies by once it has scaled them.

    bfloat16 has float32's range, so a sum could overflow before a small scale brings it back. This
    keeps finite one of 2^16 terms, each the largest code times the largest bfloat16.
    """
    if mma is not BFLOAT16 or format.is_mx or not needs_decoding(format, mma):
        return 1.0
    if format.element.packing > 1 and not format.global_scale:
        return NIBBLE_HEADROOM
    largest = format.rule.highest * (448 if format.global_scale else 2)  # less a zero point
    return 2.0 ** (16 + math.ceil(math.log2(largest)))


def _module(element: Element) -> Any:
    """None if the element has none."""
    name = f"{__name__}.{element.name}"
    return importlib.util.find_spec(name) and importlib.import_module(name)


def loadable(codes: Tensor, fp8: bool) -> Tensor:
    """On a device without `fp8` types, FP8 goes to kernels as bytes, which its decoders take."""
    return codes if fp8 or codes.itemsize > 1 else codes.view(torch.int8)


def folds_scales(format: Format) -> bool:
    """Whether block scales join the decoded values before the MMA, and not its result after.

    Only scales of one byte do, whose products with the codes are exact in 16 bits.
    """
    return format.scale_element.bits == 8


@functools.cache
def mma_type(a: Format, b: Format, fp8: bool) -> Element:
    """The narrowest type that holds both operands, on a device with or without `fp8`.

    E4M3 stands for both kinds of FP8.
    """
    elements = {a.element, b.element}
    if FLOAT32 in elements:
        return FLOAT32
    if BFLOAT16 in elements or a.is_mx or b.is_mx:
        return BFLOAT16
    if elements == {INT8} and a.block is None and b.block is None and not b.zero_points:
        return INT8
    as_codes = fp8 and elements.issubset(FP8) and not (folds_scales(a) or folds_scales(b))
    return E4M3 if as_codes else FLOAT16


def needs_decoding(format: Format, mma: Element) -> bool:
    return format.element.bits <= 8 < mma.bits


@functools.cache
def unreadable(format: Format) -> str | None:
    """Why the GEMM kernels cannot read `format`, if they cannot."""
    for element in (format.element, format.scale_element):
        if element.bits <= 8 and _module(element) is None:
            return f"Triton has no decoder for {element.name}"
    if format.block is not None and (format.block[1].bit_count() > 1 or format.block[1] < 16):
        return f"Triton takes no blocks of {format.block[1]} along K"
    return None
