"""`Format`: how values are stored as codes and scales, with the reference for both directions."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from qgemm._core import sparsity
from qgemm._core.formats.elements import E8M0, FLOAT32, MX_NAN, Element
from qgemm._core.formats.rule import ScaleRule
from qgemm._core.sizes import ceil_div

Block = tuple[int, int]  # the rows and the columns that share a scale
_FP8_NAN = 0x7F


@dataclasses.dataclass(frozen=True, eq=False)
class Format:
    """Values [..., rows, K] as codes, packed along K, and a grid of scales of the same rank.

    The `with_` methods give variants, which keep the name. So ask a format for its properties.
    """

    name: str
    element: Element
    granularity: Literal["tensor", "row", "block"] | None  # what shares a scale; None has none
    rule: ScaleRule
    block: Block | None = None
    blocks: tuple[Block, ...] = ()  # those that a caller may choose among
    scale_element: Element = FLOAT32
    gradient_rule: ScaleRule | None = None  # in place of `rule`, where a gradient needs more range
    zero_points: bool = False  # whether each scale has one
    sparse: bool = False  # whether the codes are 2:4, and compressed as `sparsity` has it
    by_reciprocal: bool = False  # whether values are multiplied by 1 / scale, not divided
    # The groups along K that a weight may have instead, as may its whole row. Their scales may
    # also be 16-bit.
    groups: tuple[int, ...] = ()
    global_scale: bool = False  # whether a float32 scale for each row multiplies the others
    prepacked: Any = None  # a `prepacking.Layout`, if the tensors are in a kernel's own order

    # These follow from the rest. Every call reads them, and a property would take longer.
    key: str = dataclasses.field(init=False)  # tells the variants apart, for ops' schemas
    dtype: torch.dtype = dataclasses.field(init=False)
    scale_dtype: torch.dtype = dataclasses.field(init=False)
    is_mx: bool = dataclasses.field(init=False)
    block_rows: int = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        scaling = self.granularity if self.block is None else "{}x{}".format(*self.block)
        packed = self.prepacked and ("packed_a8" if self.prepacked.fp8_tokens else "packed")
        words = self.name, scaling, self.zero_points and "zp", self.sparse and "2:4", packed
        vars(self).update(
            key="/".join(word for word in words if word),
            dtype=self.element.dtype,
            scale_dtype=self.scale_element.dtype,
            is_mx=self.scale_element is E8M0,
            block_rows=1 if self.block is None else self.block[0],
        )

    @property
    def zero_point_dtype(self) -> torch.dtype:
        return torch.uint8 if self.element.bits < 8 else torch.int32

    def with_block(self, block: Sequence[int] | None) -> "Format":
        """None leaves the format as it is."""
        if block is None or (block[0], block[1]) == self.block:
            return self
        return _variant(self, granularity="block", block=(block[0], block[1]))

    def with_whole_rows(self) -> "Format":
        return (
            self
            if self.granularity == "row"
            else _variant(self, granularity="row", block=None, by_reciprocal=False)
        )

    def with_one_scale(self) -> "Format":
        """As vLLM's per-tensor quantizers do, it multiplies by the reciprocal."""
        if self.granularity == "tensor":
            return self
        return _variant(self, granularity="tensor", block=None, by_reciprocal=True)

    def with_reciprocals(self) -> "Format":
        return _variant(self, by_reciprocal=True)

    def with_zero_points(self) -> "Format":
        return _variant(self, zero_points=True)

    def with_sparsity(self) -> "Format":
        return _variant(self, sparse=True)

    def width(self, k: int) -> int:
        """The stored elements in a row of `k` values."""
        if self.sparse:
            return 2 * ceil_div(k, sparsity.GROUP)
        return k if self.element.bits >= 8 else (k * self.element.bits + 7) // 8

    def data_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return (*shape[:-1], self.width(shape[-1])) if shape else ()

    def scale_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        if self.block is None:
            return (*shape[:-1], 1) if self.granularity == "row" else (1,) * len(shape)
        rows, columns = self.block
        leading = shape[:-1] if rows == 1 else (*shape[:-2], ceil_div(shape[-2], rows))
        return *leading, ceil_div(shape[-1], columns)

    def quantize(
        self, x: Tensor, rule: ScaleRule | None = None, round_up: bool = True
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The codes, scales and zero points of `x`, which is not empty.

        Nothing is pruned, and `x` must already be divided by any global scale.
        """
        x, rule = x.float(), rule or self.rule
        scales, zero_points = self.find_scales(x, rule, round_up)
        return self.encode(x, scales, zero_points, rule, self.by_reciprocal), scales, zero_points

    def find_scales(
        self, x: Tensor, rule: ScaleRule, round_up: bool = True, scale_ub: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The scales and zero points of float32 `x`. `round_up` is how MX picks its exponents."""
        if self.zero_points:
            low, high = self._extremes(x, torch.amin), self._extremes(x, torch.amax)
            scales, zero_points = rule.asymmetric(low, high)
            return scales, zero_points.to(self.zero_point_dtype)
        amax = self._extremes(x.abs(), torch.amax)
        if self.global_scale:
            scales = rule.symmetric(amax).clamp(max=self.scale_element.largest)
            return self.scale_element.encode(scales.masked_fill(amax.isinf(), torch.nan)), None
        if not self.is_mx:
            return rule.symmetric(amax, scale_ub), None
        exponents = (amax.view(torch.int32) + self.element.carry(round_up)) >> 23
        chosen = (exponents - self.element.largest_exponent).clamp(min=0)
        return torch.where(amax.isfinite(), chosen, MX_NAN).to(torch.uint8), None

    def encode(
        self,
        x: Tensor,
        scales: Tensor,
        zero_points: Tensor | None,
        rule: ScaleRule,
        by_reciprocal: bool,
    ) -> Tensor:
        """The codes of float32 `x` under given scales."""
        if self.is_mx:
            # Under `torch.set_flush_denormal`, byte 0 reads as zero, and would divide into NaN.
            scaled = x * self.spread(E8M0.decode(254 - scales, 0), x.shape)  # 255 wraps to itself
        elif by_reciprocal:
            scaled = x * self.spread(scales.reciprocal(), x.shape)
        else:
            scaled = x / self.spread(scales.float(), x.shape)
        if rule.truncates:
            scaled.trunc_()
        if zero_points is not None:
            scaled.round_().add_(self.spread(zero_points, x.shape))
        codes = self.element.encode(scaled.clamp_(rule.lowest, rule.highest))
        if self.is_mx and codes.is_floating_point():
            codes.view(torch.uint8).masked_fill_(scaled.isnan(), _FP8_NAN)
        return codes

    def dequantize(
        self,
        data: Tensor,
        scales: Tensor | None,
        k: int,
        dtype: torch.dtype = torch.float32,
        zero_points: Tensor | None = None,
        global_scale: Tensor | None = None,
    ) -> Tensor:
        """Each code times its scale, in float32 or wider, rounded to `dtype`.

        `data` is neither sparse nor prepacked, and `global_scale` broadcasts to [..., rows].
        """
        wide = torch.promote_types(dtype, torch.float32)
        values = self.element.decode(data, k).to(wide)
        if zero_points is not None:
            values = values - self.spread(zero_points, values.shape)
        if scales is not None:
            scales = self.scale_element.decode(scales, scales.shape[-1] if scales.dim() else 1)
            values = values * self.spread(scales.to(wide), values.shape)
        if global_scale is not None:
            values = values * global_scale[..., None]
        return values.to(dtype)

    def spread(self, grid: Tensor, shape: Sequence[int]) -> Tensor:
        """A grid of scales or zero points, so that it broadcasts over values of `shape`."""
        for axis, size in self._blocked_axes():
            if grid.shape[axis] != 1:
                grid = grid.repeat_interleave(size, axis).narrow(axis, 0, shape[axis])
        return grid

    def _blocked_axes(self) -> list[tuple[int, int]]:
        rows, columns = self.block or (1, 1)
        return [(axis, size) for axis, size in ((-1, columns), (-2, rows)) if size > 1]

    def _extremes(self, x: Tensor, extreme: Callable[..., Tensor]) -> Tensor:
        if self.block is None:
            return extreme(x, -1 if self.granularity == "row" else (), keepdim=True)
        for axis, size in self._blocked_axes():
            size = min(size, x.shape[axis])
            if spare := -x.shape[axis] % size:  # repeating the edge leaves a ragged block's range
                x = torch.cat((x, x.narrow(axis, -1, 1).repeat_interleave(spare, axis)), axis)
            x = extreme(x.unflatten(axis, (-1, size)), axis)
        return x


# Bounded, since vLLM's static quantizer takes blocks as tall as its batch.
_cached_variant = functools.lru_cache(maxsize=1024)(dataclasses.replace)


def _variant(format: Format, **changes: Any) -> Format:
    """torch.compile warns of a cache that it traces through."""
    make = dataclasses.replace if torch.compiler.is_compiling() else _cached_variant
    return make(format, **changes)
