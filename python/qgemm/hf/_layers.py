"""Checks a layer's tensors in a checkpoint, and makes a `qgemm.nn` module of them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

import qgemm
from qgemm.hf._schemes import Scheme
from qgemm.nn._formats import layer_format
from qgemm.nn._stacked import DOWN, recognize
from qgemm.nn._static import StaticLinear

FLOATS = (torch.bfloat16, torch.float16, torch.float32)

_WEIGHT_SCALES = ("weight_scale", "weight_scale_inv")  # both are multipliers
_INPUT_SCALES = ("input_scale", "activation_scale")
_E8M0 = (torch.float8_e8m0fnu, torch.uint8)
_INTEGERS = (torch.int8, torch.int32, torch.int64)

# The names of all that a quantized layer may have beside its weight and its bias.
COMPANIONS = (*_WEIGHT_SCALES, *_INPUT_SCALES, "input_zero_point", "weight_zero_point")


class Stored(NamedTuple):
    """A linear layer in a checkpoint."""

    tensors: dict[str, Tensor]  # the whole checkpoint's
    name: str

    def get(
        self,
        keys: Sequence[str],
        dtypes: Sequence[torch.dtype],
        shapes: Sequence[tuple[int, ...]] = (),
    ) -> Tensor:
        """The tensor that goes by one of `keys`. Without `shapes`, any matrix will do."""
        names = [f"{self.name}.{key}" for key in keys]
        name = next((name for name in names if name in self.tensors), None)
        if name is None:
            raise ValueError(f"The checkpoint has no {' or '.join(names)}.")
        tensor = self.tensors[name]
        if tensor.dtype not in dtypes:
            wanted = " or ".join(map(str, dtypes))
            raise ValueError(f"{name} has dtype {tensor.dtype}. By config.json it is {wanted}.")
        if tensor.shape not in shapes if shapes else tensor.dim() != 2:
            wanted = " or ".join(map(str, dict.fromkeys(shapes))) or "a matrix"
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}. It must be {wanted}.")
        return tensor

    def codes(self, format: str, *shapes: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        """The codes, and float32 scales in the shape that `qgemm.nn` gives them."""
        layout = layer_format(format)
        codes = self.get(["weight"], [layout.dtype], shapes)
        full = layout.scale_shape(*codes.shape)
        allowed = [full] if layout.block else [full, full[:1], (), (1,), (1, 1)]
        scales = self.get(_WEIGHT_SCALES, FLOATS + _E8M0, allowed)
        scales = scales.view(_E8M0[0]) if scales.dtype in _E8M0 else scales
        zeros = self.tensors.get(f"{self.name}.weight_zero_point")
        if zeros is not None and zeros.float().any():
            raise ValueError(f"{self.name}.weight_zero_point is not zero. Weights are symmetric.")
        return codes, scales.float().reshape(-1, full[1]).expand(full)

    def values(self, format: str, dtype: torch.dtype) -> Tensor:
        codes, scales = self.codes(format)
        layout = layer_format(format)
        matrix = qgemm.QuantizedTensor(codes, scales, layout.codes, -1, codes.shape, layout.block)
        return matrix.dequantize(dtype)


def linear(stored: Stored, scheme: Scheme, device: torch.device, hollow: nn.Module) -> nn.Module:
    """The quantized layer that takes the place of `hollow`, an `nn.Linear` with its bias loaded."""
    assert isinstance(hollow, nn.Linear)
    weight, scales = stored.codes(scheme.format, tuple(hollow.weight.shape))
    state = {"weight": weight, "weight_scale": scales}
    if has_bias := hollow.bias is not None:
        state["bias"] = hollow.bias
    if scheme.static:
        state["input_scale"] = stored.get(_INPUT_SCALES, FLOATS, [(), (1,)]).view(1)
        if layer_format(scheme.format).asymmetric:
            zero_point = stored.get(["input_zero_point"], _INTEGERS, [(), (1,)])
            state["input_zero_point"] = zero_point.view(1)

    kind = StaticLinear if scheme.static else qgemm.nn.Linear
    sizes = hollow.in_features, hollow.out_features
    layer = kind(*sizes, has_bias, scheme.format, device=device, dtype=hollow.weight.dtype)
    layer.load_state_dict(state)
    return layer


def experts(
    projections: Callable[[int], list[Stored]],
    format: str,
    is_quantized: bool,
    device: torch.device,
    hollow: nn.Module,
) -> nn.Module:
    """The experts that take the place of `hollow`, from each one's gate, up and down."""
    arithmetic, layout = recognize(hollow), layer_format(format)
    assert arithmetic is not None
    sample, bias = arithmetic.projection(hollow, DOWN, 0)
    count, (hidden, inner) = len(hollow.get_parameter(DOWN)), sample.shape
    # Up's blocks start at its own first row, so both halves are filled out with idle channels.
    step = layout.block[0] if layout.block else 1
    padded = inner + -inner % step
    layer = qgemm.nn.Experts(
        count,
        hidden,
        padded,
        bias is not None,
        format,
        activation=arithmetic.activation,
        device=device,
        dtype=sample.dtype,
    )
    layer.intermediate_size = inner

    places = (
        (layer.gate_up_proj, 0, (inner, hidden)),
        (layer.gate_up_proj, padded, (inner, hidden)),
        (layer.down_proj, 0, (hidden, inner)),
    )
    for expert in range(count):
        for stored, (stack, first, shape) in zip(projections(expert), places, strict=True):
            if is_quantized:
                codes, scales = stored.codes(format, shape)
            else:
                weight = stored.get(["weight"], FLOATS, [shape]).to(device, sample.dtype)
                quantized = qgemm.quantize(weight, layout.codes, block=layout.block)
                codes, scales = quantized.data, quantized.scales
            rows = slice(first, first + shape[0])
            stack.weight[expert, rows, : shape[1]].copy_(codes)
            stack.weight_scale[expert].narrow(0, first // step, len(scales)).copy_(scales)
            if stack.bias is not None:
                stack.bias[expert, rows].copy_(stored.get(["bias"], FLOATS, [shape[:1]]))
    return layer
