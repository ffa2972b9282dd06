"""The order in which Hopper's mixed-input mainloop reads weights, and the way back from it.

csrc/formats/decoders.h gives the layout and its reasons. Nothing is rounded in either direction.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from qgemm._core.formats import MX_NAN, pack_nibbles, unpack_nibbles
from qgemm._core.sizes import ALIGNMENT, ceil_div

WHOLE_ROW = 0
_NVFP4_GROUP = 16
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class Layout(NamedTuple):
    """What tells one prepacked weight's tensors from another's."""

    element: str  # "int4", "uint4", "e2m1", "int8", "e4m3" or "e5m2"
    group: int  # values of a row under one scale: 16 (NVFP4), 32, 64, 128 or WHOLE_ROW
    fp8_tokens: bool

    @property
    def is_4_bit(self) -> bool:
        return self.element in ("int4", "uint4", "e2m1")


class Prepacked(NamedTuple):
    """Each may have an axis for experts first."""

    data: Tensor  # uint8 [N, bytes], in whole runs of 16
    records: Tensor  # [records in a row, N up to a multiple of 16, fields]
    channel_scales: Tensor  # float32 [N]


def pack(
    layout: Layout,
    codes: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    global_scale: Tensor | None = None,
) -> Prepacked:
    """`scales` and `zero_points` are [..., N, groups]. `global_scale` broadcasts to [..., N]."""
    codes = codes.view(torch.uint8)
    codes = functional.pad(codes, (0, -codes.shape[-1] % ALIGNMENT))
    if layout.group == _NVFP4_GROUP:
        assert global_scale is not None
        scales = scales.view(torch.uint8)
        codes = _with_signs(codes, scales)
        is_nan = ((scales & 0x7F) == 0x7F).any(-1)
        channel_scales = global_scale.expand(is_nan.shape).masked_fill(is_nan, torch.nan)
        records = _interleaved(functional.pad(scales, (0, -scales.shape[-1] % 4)))
    else:
        room = _room(layout, zero_points)
        if layout.group == WHOLE_ROW:  # the epilogue multiplies by these in float32
            channel_scales = scales[..., 0].float() * room
            scales = (torch.full_like(channel_scales, 2.0**127) / room).bfloat16()[..., None]
        else:
            channel_scales = _top_powers(scales) * room
            scales = _shifted(scales, channel_scales, +1)
        records = scales[..., None]
        if zero_points is not None:
            fields = zero_points.to(_INTEGERS[scales.itemsize]).view(scales.dtype)
            records = torch.stack((scales, fields), -1)
    records = functional.pad(records.transpose(-2, -3), (0, 0, 0, -codes.shape[-2] % ALIGNMENT))
    data = _permuted(layout, _recoded(layout, codes, forward=True), forward=True)
    return Prepacked(data, records.contiguous(), channel_scales.contiguous())


def unpack(layout: Layout, prepacked: Prepacked, k: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """The codes as uint8, the scales and the zero points. Those of a whole row are float32."""
    data, records, channel_scales = prepacked
    codes = _recoded(layout, _permuted(layout, data, forward=False), forward=False)
    records, zero_points = records[..., : data.shape[-2], :].transpose(-2, -3), None
    if layout.group == _NVFP4_GROUP:
        scales = _interleaved(records.flatten(-2)).flatten(-2)[..., : ceil_div(k, _NVFP4_GROUP)]
        codes, scales = _with_signs(codes, scales), scales.view(torch.float8_e4m3fn)
    else:
        if records.shape[-1] == 2:
            zero_points = records[..., 1].view(_INTEGERS[records.itemsize]).byte().contiguous()
        if layout.group == WHOLE_ROW:
            scales = (channel_scales / _room(layout, zero_points))[..., None]
        else:
            scales = _shifted(records[..., 0], channel_scales, -1)
    width = ceil_div(k, 2) if layout.is_4_bit else k
    return codes[..., :width].contiguous(), scales.contiguous(), zero_points


def with_one_scale(prepacked: Prepacked) -> Prepacked:
    """The same weight under one channel scale for each matrix, [..., 1], for bfloat16 tokens.

    The rest of each channel's power of two goes back into its groups' scales. Decoded weights have
    room for that down to 2^-60 of the matrix's largest. NVFP4's channels must all have one scale.
    """
    data, records, channel_scales = prepacked
    largest = channel_scales.amax(-1, keepdim=True)
    shifts = _exponents((channel_scales.double() / largest).nan_to_num(1))
    shifts = functional.pad(shifts, (0, records.shape[-2] - shifts.shape[-1]))[..., None, :]
    records, scales = records.clone(), records[..., 0]
    if records.dtype == torch.uint8:
        records[..., 0] = (scales + shifts.short()).clamp_(min=0)
    else:
        records[..., 0] = scales * _power_of_two(shifts).to(scales.dtype)
    return Prepacked(data, records, largest)


def _room(layout: Layout, zero_points: Tensor | None) -> Tensor | int:
    """How much smaller each row's scales are kept, so that E4M3 holds codes less zero points."""
    if zero_points is None or not layout.fp8_tokens:
        return 1
    return torch.where(zero_points.amax(-1) > 16, 16, 1)


def _permuted(layout: Layout, codes: Tensor, forward: bool) -> Tensor:
    """Each 16 bytes, with the quad's thread as their first axis."""
    sizes, order = (2, 4, 2), [1, 0, 2]
    if layout.is_4_bit:
        codes = unpack_nibbles(codes, 2 * codes.shape[-1])
        sizes, order = ((2, 4, 4), order) if layout.fp8_tokens else ((4, 4, 2), [1, 2, 0])
    shape = sizes if forward else [sizes[axis] for axis in order]
    axes = order if forward else [order.index(axis) for axis in range(3)]
    runs = codes.reshape(-1, *shape).permute(0, *(axis + 1 for axis in axes)).reshape(codes.shape)
    return pack_nibbles(runs) if layout.is_4_bit else runs


def _recoded(layout: Layout, codes: Tensor, forward: bool) -> Tensor:
    if not layout.fp8_tokens:
        return codes ^ {"int4": 0x88, "int8": 0x80}.get(layout.element, 0)
    if layout.element == "uint4":
        # csrc/formats/lookup.cuh has even codes first, and odd ones from 8.
        if forward:
            return ((codes >> 1) & 0x77) | ((codes & 0x11) << 3)
        return ((codes & 0x77) << 1) | ((codes >> 3) & 0x11)
    # Its other tables have the sign in bit 2, and the larger half from code 8.
    swapped = (codes & 0x33) | ((codes & 0x44) << 1) | ((codes & 0x88) >> 1)
    if layout.element != "int4":
        return swapped
    return swapped ^ (codes & (0x88 if forward else 0x44))


def _with_signs(codes: Tensor, scales: Tensor) -> Tensor:
    """Flips the codes under each negative NVFP4 scale."""
    signs = ((scales >> 7) * 0x88).repeat_interleave(_NVFP4_GROUP // 2, -1)
    return codes ^ functional.pad(signs, (0, codes.shape[-1] - signs.shape[-1]))


def _interleaved(scales: Tensor) -> Tensor:
    """Records of four, in the order 0, 2, 1, 3."""
    return scales.unflatten(-1, (-1, 2, 2)).transpose(-1, -2).flatten(-2)


def _top_powers(scales: Tensor) -> Tensor:
    """The power of two at or below each row's largest scale, or NaN if that is not finite."""
    if scales.dtype == torch.uint8:
        top = scales.amax(-1).long()
        return _power_of_two(top - 127).float().masked_fill(top == MX_NAN, torch.nan)
    top = scales.abs().amax(-1).double()
    power = _power_of_two(_exponents(top.masked_fill(top == 0, 1)))
    return power.float().masked_fill(~top.isfinite(), torch.nan)


def _shifted(scales: Tensor, top_powers: Tensor, direction: int) -> Tensor:
    """Moves each row's largest scale to its dtype's top binade, or back."""
    top = 15 if scales.dtype == torch.float16 else 127
    shifts = (top - _exponents(top_powers.double())).masked_fill(top_powers.isnan(), 0)[..., None]
    if scales.dtype == torch.uint8:
        return (scales + direction * shifts).byte()
    return (scales * _power_of_two(direction * shifts)).to(scales.dtype)


def _exponents(doubles: Tensor) -> Tensor:
    return (doubles.view(torch.int64) >> 52) - 1023


def _power_of_two(exponents: Tensor) -> Tensor:
    return ((exponents + 1023) << 52).view(torch.float64)
