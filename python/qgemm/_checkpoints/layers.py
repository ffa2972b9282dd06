"""Checks a layer's tensors in a checkpoint, and makes a `qgemm.nn` module of them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

import qgemm
from qgemm._checkpoints.config import Scheme
from qgemm._core.checks import FLOATS
from qgemm._core.formats import E8M0, MX_BLOCK, MX_SCALES
from qgemm.nn import DOWN, GATE_UP, Arithmetic, StaticLinear, recognize
from qgemm.nn._formats import experts_format, layer_format

_WEIGHT_SCALES = ("weight_scale", "weight_scale_inv")  # both are multipliers
_INPUT_SCALES = ("input_scale", "activation_scale")
_INTEGERS = (torch.int8, torch.int32, torch.int64)

PACKED = "weight_packed"  # the name of MXFP4 codes, in place of "weight"
# The names of all that a quantized layer may have beside its weight and its bias.
COMPANIONS = (*_WEIGHT_SCALES, *_INPUT_SCALES, "input_zero_point", "weight_zero_point", PACKED)


class Stored(NamedTuple):
    """A linear layer in a checkpoint, or a stack of experts."""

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
        """The codes of a weight of one of `shapes`, and its scales as `qgemm.nn` holds them."""
        layout = layer_format(format)
        if format == "mxfp4":
            codes = self.get([PACKED], [layout.dtype], [(n, layout.width(k)) for n, k in shapes])
            full = layout.scale_shape(len(codes), 2 * codes.shape[1])
        else:
            codes = self.get(["weight"], [layout.dtype], shapes)
            full = layout.scale_shape(*codes.shape)
        zeros = self.tensors.get(f"{self.name}.weight_zero_point")
        if zeros is not None and zeros.float().any():
            raise ValueError(f"{self.name}.weight_zero_point is not zero. Weights are symmetric.")
        if layout.mx:
            return codes, self.get(_WEIGHT_SCALES[:1], MX_SCALES, [full]).view(torch.uint8)
        allowed = [full] if layout.block else [full, full[:1], (), (1,), (1, 1)]
        scales = self.get(_WEIGHT_SCALES, FLOATS + MX_SCALES, allowed)
        scales = scales.view(torch.float8_e8m0fnu) if scales.dtype in MX_SCALES else scales
        return codes, scales.float().reshape(-1, full[1]).expand(full)

    def values(self, format: str, dtype: torch.dtype) -> Tensor:
        return dequantized(*self.codes(format), format, dtype)

    def packed_stack(self, projection: str, count: int, n: int, k: int) -> tuple[Tensor, Tensor]:
        """MXFP4 codes [E, N, K/2] and their scales, from gpt-oss's layout."""
        layout = layer_format("mxfp4")
        shape = count, *layout.scale_shape(n, k)
        codes = self.get([f"{projection}_blocks"], [torch.uint8], [(*shape, MX_BLOCK // 2)])
        scales = self.get([f"{projection}_scales"], MX_SCALES, [shape])
        return codes.flatten(2)[..., : layout.width(k)], scales.view(torch.uint8)


def dequantized(codes: Tensor, scales: Tensor, format: str, dtype: torch.dtype) -> Tensor:
    layout = layer_format(format)
    shape = torch.Size((len(codes), codes.shape[1] * (2 if format == "mxfp4" else 1)))
    matrix = qgemm.QuantizedTensor(codes, scales, layout.codes, -1, shape, layout.block)
    return matrix.dequantize(dtype)


def linear(stored: Stored, scheme: Scheme, device: torch.device, hollow: nn.Module) -> nn.Module:
    """The quantized layer that takes the place of `hollow`, an `nn.Linear` with its bias loaded."""
    assert isinstance(hollow, nn.Linear)
    layout = layer_format(scheme.format)
    codes, scales = stored.codes(scheme.format, tuple(hollow.weight.shape))
    try:
        state = layout.state(codes.to(device) if layout.sparse else codes, scales)
    except ValueError as error:
        raise ValueError(f"{stored.name} is not 2:4 sparse: {error}") from error
    if has_bias := hollow.bias is not None:
        state["bias"] = hollow.bias
    if scheme.static:
        state["input_scale"] = stored.get(_INPUT_SCALES, FLOATS, [(), (1,)]).view(1)
        if layout.asymmetric:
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
    layout = layer_format(experts_format(format))
    arithmetic, count, hidden, inner = _outline(hollow)
    dtype = hollow.get_parameter(DOWN).dtype
    # Up's blocks start at its own first row, so both halves are filled out with idle channels.
    step = layout.block[0] if layout.block else 1
    padded = inner + -inner % step
    layer = _empty_experts(hollow, arithmetic, (count, hidden, padded), format, device)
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
                if format == "mxfp8_e4m3":
                    codes, scales = _scaled_by_channel(codes.to(device), scales.to(device))
            else:
                weight = stored.get(["weight"], FLOATS, [shape]).to(device, dtype)
                codes, scales = layout.quantize(weight)
            rows = slice(first, first + shape[0])
            stack.weight[expert, rows, : codes.shape[1]].copy_(codes)
            stack.weight_scale[expert].narrow(0, first // step, len(scales)).copy_(scales)
            if stack.bias is not None:
                stack.bias[expert, rows].copy_(stored.get(["bias"], FLOATS, [shape[:1]]))
    return layer


def packed_experts(stored: Stored, device: torch.device, hollow: nn.Module) -> nn.Module:
    """The same from stacks in gpt-oss's layout. `hollow` has its biases loaded."""
    arithmetic, count, hidden, inner = _outline(hollow)
    layer = _empty_experts(hollow, arithmetic, (count, hidden, inner), "mxfp4", device)
    for name, size in ((GATE_UP, (2 * inner, hidden)), (DOWN, (hidden, inner))):
        stack = getattr(layer, name)
        codes, scales = stored.packed_stack(name, count, *size)
        sources = {"weight": codes, "weight_scale": scales}
        if stack.bias is not None:
            sources["bias"] = hollow.get_parameter(f"{name}_bias").detach()
        for key, source in sources.items():
            for expert in range(count):
                getattr(stack, key)[expert].copy_(arithmetic.in_halves(name, source[expert]))
    return layer


def unpacked_experts(
    stored: Stored, projection: str, shape: torch.Size, dtype: torch.dtype
) -> Tensor:
    """The values of one of those stacks, as gpt-oss holds them in floats: `shape` is [E, K, N]."""
    count, k, n = shape
    experts = zip(*stored.packed_stack(projection, count, n, k), strict=True)
    return torch.stack([dequantized(*parts, "mxfp4", dtype).t() for parts in experts])


def _scaled_by_channel(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """MXFP8, which `fused_moe` lacks, as FP8 with a power of two for each row.

    Only exponents change, so a weight keeps its value if it is at least 2^-13 of its row's peak.
    """
    values = dequantized(codes, scales, "mxfp8_e4m3", torch.float32)
    _, exponents = values.abs().amax(1, keepdim=True).frexp()
    # The largest code then lies from 128 to 256, and no scale is a denormal.
    scales = E8M0.decode((exponents - 8 + 127).clamp(min=1).byte(), 0)
    return (values / scales).to(codes.dtype), scales


def _outline(hollow: nn.Module) -> tuple[Arithmetic, int, int, int]:
    """What the experts compute, and their count, hidden size and intermediate size."""
    arithmetic = recognize(hollow)
    assert arithmetic is not None
    hidden, inner = arithmetic.projection(hollow, DOWN, 0)[0].shape
    return arithmetic, len(hollow.get_parameter(DOWN)), hidden, inner


def _empty_experts(
    hollow: nn.Module,
    arithmetic: Arithmetic,
    sizes: tuple[int, int, int],
    format: str,
    device: torch.device,
) -> "qgemm.nn.Experts":
    weight, bias = arithmetic.projection(hollow, DOWN, 0)
    biased, activation = bias is not None, arithmetic.activation
    return qgemm.nn.Experts(
        *sizes, biased, format, activation=activation, device=device, dtype=weight.dtype
    )
