"""`prepack`, and how `linear` and `fused_moe` take a weight that is an object."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from qgemm import _backends
from qgemm._core import checks, parts, prepacked
from qgemm._core.formats import E4M3, E5M2, FORMATS, INT8, KEYED, Format, Scheme, format_named
from qgemm._core.quantized import QuantizedTensor, check_parts
from qgemm._ops.autograd import refusal

ON_EVERY_DEVICE = False  # lets tests prepack where no kernel reads the result

Weight = tuple[Scheme, torch.Size, Mapping[str, Any]]  # with its shape and its parts


def _activation(format: Format, activations: str | None) -> Format | None:
    if activations == "16bit":
        return None
    if format.element in (E4M3, E5M2) and not format.is_mx:
        return FORMATS["fp8_block" if format.block_rows > 1 else "fp8"]
    if activations == "fp8":
        return FORMATS["fp8"]
    return FORMATS["int8"] if format.element is INT8 else None


_ACTIVATIONS = (None, "fp8", "16bit")
_SCHEMES = {
    (key, activations): Scheme(key, format, _activation(format, activations))
    for key, format in KEYED.items()
    for activations in _ACTIVATIONS
}


class PrepackedWeight:
    """What `prepack` returns. A copy or a file of one holds the plain layout.

    Attributes:
        format: The name of its format.
        shape: The shape of its values.
        activations: As `prepack` was given it.
    """

    def __init__(self, weight: QuantizedTensor, activations: str | None = None) -> None:
        checks.one_of("activations", activations, _ACTIVATIONS)
        if not isinstance(weight, QuantizedTensor):
            raise checks.bad_type("weight", weight, "a QuantizedTensor")
        if len(weight.shape) not in (2, 3):
            raise ValueError(
                f"weight has shape {tuple(weight.shape)}. It must have shape (N, K) or (E, N, K)."
            )
        scheme, shape, plain = plain_weight("weight", weight, activations)
        for name, part in weight._tensors().items():
            checks.same_device(f"weight.{name}", part, "weight.data", weight.data)
        self.format, self.shape, self.activations = weight.format, shape, activations
        self._axis, self._block, self._refusal = weight.axis, weight.block, weight._refusal
        if (refused := refusal("prepack", weight._tensors())) is not None:
            # Packing hides the scales from autograd.
            self._refusal = refused if self._refusal is None else refused + self._refusal
        self._scales = weight.scales.shape, weight.scales.dtype
        self._weight: Weight = scheme, shape, prepack_parts(scheme, shape[-1], plain) or plain

    def unpack(self) -> QuantizedTensor:
        """The weight that went in, with the same bits."""
        scheme, shape, stored = self._weight
        data, scales, *extras, _ = map(plain_parts(scheme, shape[-1], stored).get, parts.NAMES)
        assert data is not None and scales is not None
        scales = scales.view(self._scales[0]).view(self._scales[1])
        weight = QuantizedTensor(data, scales, self.format, self._axis, shape, self._block, *extras)
        return weight._refusing(self._refusal)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.unpack().dequantize(dtype)

    def to(self, device: torch.device | str | int) -> "PrepackedWeight":
        """The same weight, in the order that `device` wants."""
        return PrepackedWeight(self.unpack().to(device), self.activations)

    def __reduce__(self) -> tuple[Any, ...]:
        return PrepackedWeight, (self.unpack(), self.activations)

    def __repr__(self) -> str:
        fields = f"format={self.format!r}, shape={tuple(self.shape)}"
        return f"PrepackedWeight({fields}, activations={self.activations!r})"


PrepackedWeight.__module__ = "qgemm"
torch.serialization.add_safe_globals([PrepackedWeight])


def prepack(
    weight: QuantizedTensor | PrepackedWeight, *, activations: str | None = None
) -> PrepackedWeight:
    """Put a weight in the order that its device's kernel wants, for `linear` or `fused_moe`.

    Where no kernel wants another order, the result shares the memory of `weight`.

    Args:
        weight: [N, K] or [E, N, K], quantized along K in any format.
        activations: "fp8" quantizes them on each call, and "16bit" leaves them as they are. By
            default only FP8 and INT8 weights quantize them.
    """
    if isinstance(weight, PrepackedWeight):
        weight = weight.unpack()
    return PrepackedWeight(weight, activations)


def prepacked_format(scheme: Scheme) -> Format | None:
    activation = None if scheme.activation is None else scheme.activation.key
    return prepacked.PREPACKED.get((scheme.weight.key, activation))


def prepack_parts(scheme: Scheme, k: int, plain: Mapping[str, Any]) -> dict[str, Tensor] | None:
    """The prepacked parts of a weight or a stack, or None if it stays plain."""
    format, codes = prepacked_format(scheme), plain["weight"]
    if format is None or not codes.numel() or codes.is_meta:
        return None
    is_native = codes.is_cuda and _backends.choose(codes.device)[0] in _backends.NATIVE
    if not (ON_EVERY_DEVICE or is_native):
        return None
    with torch.no_grad():
        return prepacked.pack_parts(format, plain)


def plain_parts(scheme: Scheme, k: int, stored: Mapping[str, Any]) -> Mapping[str, Tensor]:
    """The parts that `prepack_parts` made these of, if it did."""
    format = prepacked_format(scheme)
    if format is None or "packed_data" not in stored:
        return stored
    return prepacked.unpack_parts(format, k, stored)


def weight_fields(scheme: Scheme, stored: Mapping[str, Any]) -> tuple[Any, ...]:
    """The tensors that `arguments.WEIGHT` lists, and their format's key."""
    if "packed_data" in stored and (format := prepacked_format(scheme)):
        data, records = stored["packed_data"], stored["packed_records"]
        return data, records, None, stored["packed_channel_scales"], format.key
    extras = stored.get("weight_zero_point"), stored.get("weight_global_scale")
    return stored["weight"], stored["weight_scale"], *extras, scheme.weight.key


def as_weight(name: str, given: object, scales: object, rank: int) -> Weight:
    """A `QuantizedTensor` or a `PrepackedWeight` of `rank`, beside which no `scales` belong."""
    if not isinstance(given, PrepackedWeight | QuantizedTensor):
        raise checks.bad_type(name, given, "a tensor, a QuantizedTensor or a prepacked weight")
    if scales is not None:
        raise ValueError(f"{name}_scales is given. It must be None, as {name} holds its scales.")
    if len(given.shape) != rank:
        raise ValueError(f"{name} has shape {tuple(given.shape)}. It must have rank {rank}.")
    return given._weight if isinstance(given, PrepackedWeight) else plain_weight(name, given, None)


def plain_weight(name: str, weight: QuantizedTensor, activations: str | None) -> Weight:
    data, scales, axis, shape = weight.data, weight.scales, weight.axis, weight.shape
    fields = weight.format, axis, shape, weight.block
    check_parts(f"{name}.", data, scales, *fields, weight.zero_points, weight.global_scale)
    format = format_named(weight.format, weight.block, axis is None)
    if format.granularity == "tensor":
        scales = scales.view((1,) * len(shape))
    elif axis not in (-1, len(shape) - 1) and format.block_rows == 1:
        raise ValueError(f"{name} is quantized along axis {axis}. It must be quantized along K.")
    plain = parts.pack(format, data, scales, weight.zero_points, weight.global_scale)
    return _SCHEMES[format.key, activations], shape, plain


def refusing(out: Tensor, *weights: Any) -> Tensor:
    """`out`, which depends on whatever the weights were quantized from. See `autograd.refusal`."""
    for weight in weights:
        if weight._refusal is not None:
            out = out + weight._refusal.to(out.dtype)
    return out
