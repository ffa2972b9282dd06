"""Makes `qgemm.nn` layers of the tensors of their matrices, and takes layers apart into those."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from qgemm._checkpoints.tensors import GLOBAL_SCALE, ORDER, ZERO_POINT, Matrix, Shape, State
from qgemm._core import parts, sparsity
from qgemm._core.formats import E8M0, Format, Scheme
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
        if (arithmetic := recognize(module)) is None or arithmetic != Arithmetic(*arithmetic[:3]):
            return None
        weight, bias = arithmetic.projection(module, DOWN, 0)
        sizes = len(module.get_parameter(DOWN)), weight.shape[0], weight.shape[1]
        return cls(arithmetic, *sizes, bias is not None, weight.dtype)

    @property
    def shapes(self) -> list[Shape]:
        """Those of gate, up and down."""
        return [(self.inner, self.hidden)] * 2 + [(self.hidden, self.inner)]


def values(matrix: Matrix, format: Format, dtype: torch.dtype, device: Any) -> Tensor:
    state = matrix.load(device)
    extras = state.get(ZERO_POINT), state.get(GLOBAL_SCALE)
    weight = format.dequantize(state["weight"], state["weight_scale"], matrix.k, dtype, *extras)
    return weight[:, state[ORDER].argsort()] if ORDER in state else weight


def build_linear(name: str, matrix: Matrix, scheme: Scheme, like: nn.Linear, device: Any) -> Linear:
    """The layer that takes the place of `like`."""
    state, dtype = matrix.load(device), like.weight.dtype
    if scheme.weight.sparse:
        codes = functional.pad(state["weight"], (0, -like.in_features % sparsity.GROUP))
        try:
            state["weight"], state["weight_meta"] = compress(codes)
        except ValueError as error:
            raise ValueError(f"{name} is not 2:4 sparse: {error}") from error
    if is_biased := "bias" in state:
        state["bias"] = state["bias"].to(dtype)
    kind = StaticLinear if "input_scale" in state else Linear
    layer = kind(like.in_features, like.out_features, is_biased, scheme, device="meta", dtype=dtype)
    layer.load_state_dict(state, assign=True)
    return layer


def build_experts(
    projections: list[Matrix], scheme: Scheme, outline: Outline, device: Any
) -> Experts:
    """Experts from each one's gate, up and down in turn. Those without scales are quantized."""
    # Up's blocks start at its own first row, so both halves are filled out with idle channels.
    format, count, hidden = scheme.experts.weight, outline.experts, outline.hidden
    half = ceil_div(outline.inner, format.block_rows) * format.block_rows
    stacks = {}
    for name, (n, k) in {GATE_UP: (2 * half, hidden), DOWN: (hidden, half)}.items():
        stacks[name] = parts.zeros(
            format, (count, n, k), device, _scale_dtype(projections, outline)
        )
        if outline.is_biased:
            stacks[name]["bias"] = torch.zeros(count, n, dtype=outline.dtype, device=device)
    if any(ORDER in gate.tensors for gate in projections[::3]):
        stacks[GATE_UP][ORDER] = torch.arange(hidden, device=device).repeat(count, 1)
    for expert in range(count):
        states = _expert(projections[3 * expert : 3 * expert + 3], scheme, outline, device)
        for state, places in zip(
            states, _views(stacks, expert, format, outline.shapes), strict=True
        ):
            for key in places.keys() & state.keys():
                places[key].copy_(state[key])

    options: Any = {"activation": outline.arithmetic.activation, "dtype": outline.dtype}
    layer = Experts(count, hidden, half, outline.is_biased, scheme, device="meta", **options)
    layer.intermediate_size, layer._float_layout = outline.inner, outline.arithmetic
    state = {f"{name}.{key}": t for name, stack in stacks.items() for key, t in stack.items()}
    layer.load_state_dict(state, assign=True)
    return layer


def check_orders(name: str, projections: list[Matrix]) -> None:
    """Gate and up are one GEMM, so they must take their input's columns in one order."""
    for expert, pair in enumerate(zip(projections[0::3], projections[1::3], strict=True)):
        gate, up = (each.tensors.get(ORDER, torch.empty(0, device="cpu")) for each in pair)
        if not gate.int().equal(up.int()):
            raise ValueError(
                f"{name}.{expert} has one g_idx for gate and another for up. They must be equal."
            )


def float_experts(
    projections: list[Matrix], format: Format, outline: Outline, device: Any
) -> State:
    """The same experts' values, as the parameters of their float module."""

    def stack(firsts: tuple[int, ...], read: Callable[[Matrix], Tensor]) -> Tensor:
        axis, experts = (
            int(outline.arithmetic.interleaved),
            zip(*(projections[i::3] for i in firsts), strict=True),
        )
        return torch.stack(
            [torch.stack([*map(read, each)], axis).flatten(0, 1) for each in experts]
        )

    stacks = {}
    for name, firsts in ((GATE_UP, (0, 1)), (DOWN, (2,))):
        weights = stack(firsts, lambda matrix: values(matrix, format, outline.dtype, device))
        stacks[name] = weights.mT.contiguous() if outline.arithmetic.transposed else weights
        if outline.is_biased:
            stacks[f"{name}_bias"] = stack(firsts, lambda matrix: matrix.tensors["bias"]).to(
                weights
            )
    return stacks


def matrices(layer: Linear | Experts, format: Format) -> Iterator[tuple[State, int]]:
    """The tensors and K of a linear layer, or of each expert's gate, up and down in turn."""
    if isinstance(layer, Linear):
        state, k = layer.state_dict(), layer.in_features
        if format.sparse:
            state["weight"] = sparsity.decompress(state["weight"], state.pop("weight_meta"))[:, :k]
        yield state, k
        return
    hidden, inner = layer.hidden_size, layer.intermediate_size
    stacks = {name: getattr(layer, name).state_dict() for name in (GATE_UP, DOWN)}
    if stacks[GATE_UP]["weight"].shape[1] // 2 % format.block_rows:
        raise ValueError(
            f"The experts have {inner} channels, so a block of scales spans gate and up, which "
            f"files hold apart. qgemm.hf.from_pretrained(..., {layer.format!r}) gives experts that "
            "save."
        )
    if ORDER in stacks[GATE_UP]:  # readers want one for every matrix or for none
        stacks[DOWN].setdefault(
            ORDER, torch.arange(inner).to(stacks[GATE_UP][ORDER]).expand(layer.num_experts, -1)
        )
    shapes = [(inner, hidden)] * 2 + [(hidden, inner)]
    for expert in range(layer.num_experts):
        yield from zip(_views(stacks, expert, format, shapes), (hidden, hidden, inner), strict=True)


def _views(
    stacks: dict[str, State], expert: int, format: Format, shapes: list[Shape]
) -> Iterator[State]:
    """An expert's gate, up and down within the `stacks`, without any idle channels."""
    half, step = stacks[GATE_UP]["weight"].shape[1] // 2, format.block_rows
    for name, first, (n, k) in zip((GATE_UP, GATE_UP, DOWN), (0, half, 0), shapes, strict=True):
        stack = {key: tensor[expert] for key, tensor in stacks[name].items()}
        state = {key: t if key == ORDER else t[first : first + n] for key, t in stack.items()}
        state["weight"] = state["weight"][:, : format.width(k)]
        state["weight_scale"] = stack["weight_scale"][first // step :][: ceil_div(n, step)]
        yield state


def _expert(three: list[Matrix], scheme: Scheme, outline: Outline, device: Any) -> list[State]:
    """One expert's gate, up and down, in the format that its layer has."""
    states, format = [matrix.load(device) for matrix in three], scheme.experts.weight
    gate, up, down = states
    if "weight_scale" not in gate:
        # As `quantize_model` does, it finds one global scale for gate and up.
        for joined in ([gate, up], [down]) if format.global_scale else ([gate], [up], [down]):
            weight = torch.cat([state["weight"] for state in joined]).to(outline.dtype)
            for key, part in parts.pack(format, *quantize_weight(weight, scheme.experts)).items():
                for state, rows in zip(joined, part.chunk(len(joined)), strict=True):
                    state[key] = rows
    elif scheme.weight.block != format.block:
        for state, matrix in zip(states, three, strict=True):
            state |= _scaled_by_channel(
                values(matrix, scheme.weight, torch.float32, device), format
            )
    # Down's columns come in its own order if gate and up give their channels so.
    if (order := down.pop(ORDER, None)) is not None:
        for state in (gate, up):
            state |= {key: tensor[order] for key, tensor in state.items() if key != ORDER}
    return states


def _scale_dtype(projections: list[Matrix], outline: Outline) -> torch.dtype:
    """The dtype that holds each one's scales, if they are floats."""
    found = {
        matrix.tensors["weight_scale"].dtype
        for matrix in projections
        if "weight_scale" in matrix.tensors
    }
    return outline.dtype if not found else found.pop() if len(found) == 1 else torch.float32


def _scaled_by_channel(weight: Tensor, format: Format) -> State:
    """MXFP8's values, which `fused_moe` lacks, as FP8 with a power of two for each row.

    Only exponents change, so a weight keeps its value if it is at least 2^-13 of its row's amax.
    """
    _, exponents = weight.abs().amax(1, keepdim=True).frexp()
    # The largest code then lies from 128 to 256, and no scale is a denormal.
    scales = E8M0.decode((exponents - 8 + 127).clamp(min=1).byte(), 1)
    return {"weight": (weight / scales).to(format.dtype), "weight_scale": scales}
