"""Prepacked weights, as parts and as operands: which schemes have a layout, and the way back.

A prepacked `Operand` has the three tensors of `prepacking.Prepacked` as its `data`, `scales` and
`global_scale`. Only Hopper's kernels read one.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from qgemm._core import parts, prepacking
from qgemm._core.formats import FORMATS, HIFLOAT8, KEYED, Format
from qgemm._core.operand import Operand, for_each_row
from qgemm._core.prepacking import WHOLE_ROW, Layout, Prepacked
from qgemm._core.sizes import ALIGNMENT, strips

NAMES = ("packed_data", "packed_records", "packed_channel_scales")
# Small parts that the layout widens or repeats. They are kept, so that the same bits come back.
_KEPT = {"packed_scale": "weight_scale", "packed_global_scale": "weight_global_scale"}


def _layout(format: Format, fp8_tokens: bool) -> Layout | None:
    element = format.element
    if format.granularity is None or format.sparse or element is HIFLOAT8:
        return None
    if format.zero_points and element.bits == 8:
        return None
    if fp8_tokens and (element.bits != 4 or format.global_scale):
        return None
    return Layout(element.name, WHOLE_ROW if format.block is None else format.block[1], fp8_tokens)


# By the keys of a scheme's formats: the weight's format once it is prepacked.
PREPACKED = {
    (key, FORMATS["fp8"].key if fp8_tokens else None): replace(format, prepacked=layout)
    for key, format in KEYED.items()
    for fp8_tokens in (False, True)
    if (layout := _layout(format, fp8_tokens))
}
EVERY_FORMAT = KEYED | {format.key: format for format in PREPACKED.values()}
# Many formats share a layout. Any of them will do for a GEMM, but for one whose scales are MX's.
_BY_LAYOUT = {(each.prepacked, each.is_mx): each for each in PREPACKED.values()}


def format_of(layout: Layout, records: Tensor) -> Format:
    is_mx = records.dtype == torch.uint8 and (layout, True) in _BY_LAYOUT
    return _BY_LAYOUT[layout, is_mx]


def pack_parts(format: Format, plain: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The parts of a weight that is not empty, in the prepacked `format`."""
    codes, scales = plain["weight"], plain["weight_scale"]
    rows, global_scale = codes.shape[:-1], plain.get("weight_global_scale")
    kept = {} if global_scale is None else {"packed_global_scale": global_scale}
    if format.block is None or format.block_rows > 1:
        kept["packed_scale"] = scales
        scales = scales.repeat_interleave(format.block_rows, -2)[..., : rows[-1], :]
        scales = scales.expand(*rows, -1)
    if format.is_mx:
        scales = scales.view(torch.uint8)
    factors = None if global_scale is None else for_each_row(global_scale, rows)[..., None]

    def pack(*strip: Tensor | None) -> Sequence[Tensor]:
        *others, factor = strip
        factor = None if factor is None else factor[..., 0]
        data, records, channel_scales = prepacking.pack(format.prepacked, *others, factor)  # type: ignore[arg-type, call-arg]
        return data, records, channel_scales[..., None]

    data, records, channel_scales = _in_strips(
        pack, codes, scales, plain.get("weight_zero_point"), factors
    )
    return dict(zip(NAMES, (data, records, channel_scales[..., 0]), strict=True)) | kept


def unpack_parts(format: Format, k: int, packed: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The parts that went into `pack_parts`."""
    codes, scales, zero_points = _unpack(format, k, *(packed[name] for name in NAMES))
    kept = {plain: packed[name] for name, plain in _KEPT.items() if name in packed}
    return parts.pack(format, codes, scales, zero_points) | kept


def unpacked(operand: Operand) -> Operand:
    """The same values, in a format that every backend reads."""
    format, data, records, k, _, _, channel_scales = operand
    if format.prepacked is None:
        return operand
    assert records is not None and channel_scales is not None
    codes, scales, zero_points = _unpack(format, k, data, records, channel_scales)
    plain = KEYED[format.key.rpartition("/")[0]]
    if plain.block is None:
        plain = plain.with_whole_rows()
    else:  # a square's scale is now in each of its rows
        plain = plain.with_block((1, plain.block[1]))
        scales = scales if plain.groups else scales.to(plain.scale_dtype)
    global_scale = channel_scales if format.global_scale else None
    return Operand.from_grid(plain, codes, scales, k, zero_points, global_scale)


def _unpack(
    format: Format, k: int, data: Tensor, records: Tensor, channel_scales: Tensor
) -> tuple[Tensor, Tensor, Tensor | None]:
    def unpack(*strip: Tensor) -> Sequence[Tensor | None]:
        return prepacking.unpack(
            format.prepacked, Prepacked(strip[0], strip[1], strip[2][..., 0]), k
        )

    codes, scales, zero_points = _in_strips(unpack, data, records, channel_scales[..., None])
    return codes.view(format.dtype), scales, zero_points


def _in_strips(convert: Callable[..., Sequence], first: Tensor, *others: Tensor | None) -> list:
    """Converts some experts, or some rows, at a time. Each tensor has its rows in axis -2."""
    stacked, tensors = first.dim() == 3, (first, *others)
    axis = 0 if stacked else -2
    pieces = strips(len(first), 2 * first[0].numel(), 1 if stacked else ALIGNMENT)
    if len(pieces) == 1:
        return list(convert(*tensors))
    results: list = []
    for piece in reversed(pieces):  # the last shows how far each result is padded
        index = (piece,) if stacked else (..., piece, slice(None))
        converted = convert(*(None if each is None else each[index] for each in tensors))
        results = results or [_room(part, axis, piece.start) for part in converted]
        for result, part in zip(results, converted, strict=True):
            if part is not None:
                result.narrow(axis, piece.start, part.shape[axis]).copy_(part)
    return results


def _room(last: Tensor | None, axis: int, start: int) -> Tensor | None:
    if last is None:
        return None
    shape = list(last.shape)
    shape[axis] += start
    return last.new_empty(shape)
