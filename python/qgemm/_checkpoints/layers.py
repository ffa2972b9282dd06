"""Makes `qgemm.nn` layers of the tensors of their matrices, and takes layers apart into those."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from qgemm._checkpoints.tensors import Deferred, State
from qgemm._core import sparsity
from qgemm._core.formats import E8M0, SCHEMES, Format, Scheme
from qgemm._core.sizes import ceil_div
from qgemm._ops import quantize_weight
from qgemm.nn import DOWN, GATE_UP, Arithmetic, Experts, Linear, StaticLinear, recognize
from qgemm.sparse import compress


class Outline(NamedTuple):
    """What float experts compute, and their sizes."""

    arithmetic: Arithmetic
    experts: int
    hidden: int
    inner: int
    is_biased: bool
    dtype: torch.dtype

    @classmethod
    def of(cls, module: nn.Module) -> "Outline | None":
        """None unless `Experts` can take the place of `module`."""
        if (arithmetic := recognize(module)) is None:
            return None
        weight, bias = arithmetic.projection(module, DOWN, 0)
        sizes = len(module.get_parameter(DOWN)), weight.shape[0], weight.shape[1]
        return cls(arithmetic, *sizes, bias is not None, weight.dtype)

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """Those of gate, up and down."""
        return [(self.inner, self.hidden)] * 2 + [(self.hidden, self.inner)]


def values(state: State, format: Format, dtype: torch.dtype, device: Any) -> Tensor:
    codes, scales = state["weight"].to(device), state["weight_scale"].to(device)
    return format.dequantize(codes, scales, codes.shape[1] * format.element.packing, dtype)


def build_linear(name: str, state: State, scheme: Scheme, like: nn.Linear, device: Any) -> Linear:
    """The layer that takes the place of `like`."""
    if scheme.weight.sparse:
        codes = functional.pad(state["weight"].to(device), (0, -like.in_features % sparsity.GROUP))
        try:
            state = state | dict(zip(("weight", "weight_meta"), compress(codes), strict=True))
        except ValueError as error:
            raise ValueError(f"{name} is not 2:4 sparse: {error}") from error
    kind = StaticLinear if "input_scale" in state else Linear
    sizes = like.in_features, like.out_features
    layer = kind(*sizes, "bias" in state, scheme.name, device=device, dtype=like.weight.dtype)
    layer.load_state_dict(state)
    return layer


def build_experts(
    projections: list[State], scheme: Scheme, outline: Outline, device: Any
) -> Experts:
    """Experts from each one's gate, up and down in turn. Those without scales are quantized."""
    # Up's blocks start at its own first row, so both halves are filled out with idle channels.
    step = _block_rows(scheme.experts)
    layer = Experts(
        outline.experts,
        outline.hidden,
        ceil_div(outline.inner, step) * step,
        outline.is_biased,
        scheme.name,
        activation=outline.arithmetic.activation,
        device=device,
        dtype=outline.dtype,
    )
    layer.intermediate_size = outline.inner
    for state, places in zip(projections, experts_states(layer), strict=True):
        if "weight_scale" not in state:
            codes, scales, *_ = quantize_weight(
                state["weight"].to(device, outline.dtype), scheme.experts
            )
            state = state | {"weight": codes, "weight_scale": scales}
        elif scheme.weight.block != scheme.experts.weight.block:
            state = state | _scaled_by_channel(
                values(state, scheme.weight, torch.float32, device), scheme.experts.weight
            )
        for key, place in places.items():
            place.copy_(state[key])
    return layer


def float_experts(projections: list[State], format: Format, outline: Outline, device: Any) -> State:
    """The same experts' values, as the parameters of their float module."""
    stacks = {}
    for name, firsts in ((GATE_UP, (0, 1)), (DOWN, (2,))):
        weights, biases = [], []
        for start in range(0, len(projections), 3):
            parts = [projections[start + first] for first in firsts]
            weights.append([values(part, format, outline.dtype, device) for part in parts])
            biases.append(
                [part["bias"].to(device, outline.dtype) for part in parts if "bias" in part]
            )
        for key, tensors in ((name, weights), (f"{name}_bias", biases))[: 1 + outline.is_biased]:
            axis = int(outline.arithmetic.interleaved)
            stacks[key] = torch.stack([torch.stack(rows, axis).flatten(0, 1) for rows in tensors])
        if outline.arithmetic.transposed:
            stacks[name] = stacks[name].mT.contiguous()
    return stacks


def linear_state(layer: Linear) -> dict[str, Any]:
    state: dict[str, Any] = layer.state_dict(keep_vars=True)
    if (meta := state.pop("weight_meta", None)) is not None:
        kept, k = state["weight"], layer.in_features
        state["weight"] = Deferred(len(kept) * k, lambda: sparsity.decompress(kept, meta)[:, :k])
    return state


def experts_states(layer: Experts) -> Iterator[State]:
    """Each expert's gate, up and down in turn, as views of the layer's memory."""
    scheme, hidden, inner = SCHEMES[layer.format], layer.hidden_size, layer.intermediate_size
    gate_up, down = (getattr(layer, name).state_dict(keep_vars=True) for name in (GATE_UP, DOWN))
    step, half = _block_rows(scheme), gate_up["weight"].shape[1] // 2
    if half % step:
        raise ValueError(
            f"The experts have {inner} channels, so a block of scales spans gate and up, which "
            f"files hold apart. qgemm.hf.from_pretrained(..., {layer.format!r}) gives experts that "
            "save."
        )
    parts = (gate_up, 0, inner, hidden), (gate_up, half, inner, hidden), (down, 0, hidden, inner)
    for expert in range(layer.num_experts):
        for stack, first, n, k in parts:
            state = {key: tensor[expert, first : first + n] for key, tensor in stack.items()}
            state["weight"] = state["weight"][:, : scheme.weight.width(k)]
            state["weight_scale"] = stack["weight_scale"][expert, first // step :][
                : ceil_div(n, step)
            ]
            yield state


def _block_rows(scheme: Scheme) -> int:
    return scheme.weight.block[0] if scheme.weight.block else 1


def _scaled_by_channel(weight: Tensor, format: Format) -> State:
    """MXFP8's values, which `fused_moe` lacks, as FP8 with a power of two for each row.

    Only exponents change, so a weight keeps its value if it is at least 2^-13 of its row's amax.
    """
    _, exponents = weight.abs().amax(1, keepdim=True).frexp()
    # The largest code then lies from 128 to 256, and no scale is a denormal.
    scales = E8M0.decode((exponents - 8 + 127).clamp(min=1).byte(), 1)
    return {"weight": (weight / scales).to(format.dtype), "weight_scale": scales}
