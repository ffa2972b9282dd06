"""Makes `qgemm.nn` layers of the tensors of their matrices, and takes layers apart into those."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from qgemm._checkpoints.tensors import GLOBAL_SCALE, ORDER, ZERO_POINT, Matrix, Shape, State
from qgemm._core import parts, sparsity
from qgemm._core.formats import ALL_SCHEMES, E8M0, Format, Scheme
from qgemm._core.sizes import ceil_div
from qgemm._ops import quantize_weight
from qgemm.nn import DOWN, Arithmetic, Experts, Linear, StaticLinear, recognize
from qgemm.sparse import compress

_STRIP = 2**18  # elements: a CPU quantizes so many at once, in several float32 copies


class Outline(NamedTuple):
    """What float experts compute, and their sizes."""

    module: nn.Module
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
        return cls(module, arithmetic, *arithmetic.sizes(module), bias is not None, weight.dtype)

    @property
    def shapes(self) -> list[Shape]:
        return _shapes(self.arithmetic.gated, self.hidden, self.inner)

    @property
    def is_flattened(self) -> bool:
        return bool(self.arithmetic.flattened)

    def each(self, projections: list[Matrix]) -> list[list[Matrix]]:
        """Every expert's own."""
        step = len(self.shapes)
        return [projections[first : first + step] for first in range(0, len(projections), step)]

    def empty(self, scheme: Scheme) -> Experts:
        """Up's blocks start at its own first row, so both halves get idle channels to fill them."""
        rows = scheme.experts.weight.block_rows if self.arithmetic.gated else 1
        return Experts.like(self.module, scheme, ceil_div(self.inner, rows) * rows)


def _shapes(gated: bool, hidden: int, inner: int) -> list[Shape]:
    """Those of an expert's gate, if it has one, up and down."""
    return [(inner, hidden)] * (1 + gated) + [(hidden, inner)]


def values(matrix: Matrix, format: Format, dtype: torch.dtype, device: Any) -> Tensor:
    state = matrix.load(device)
    extras = state.get(ZERO_POINT), state.get(GLOBAL_SCALE)
    weight = format.dequantize(state["weight"], state["weight_scale"], matrix.k, dtype, *extras)
    return weight[:, state[ORDER].argsort()] if ORDER in state else weight


def quantized(
    weight: Tensor, scheme: Scheme, fetch: Callable[[Tensor], Tensor] = lambda rows: rows
) -> State:
    """A float matrix's tensors, with 2:4 codes as dense ones. `fetch` brings in a few rows."""
    format, (n, k) = scheme.weight, weight.shape
    step = max(_STRIP // max(k * format.block_rows, 1), 1) * format.block_rows
    step = step if fetch(weight[:0]).is_cpu and not format.global_scale else n
    state: State = {}
    for first in range(0, n, step):
        found = quantize_weight(fetch(weight[first : first + step]), scheme)
        for name, part in zip(parts.NAMES, found, strict=False):
            if part is not None:
                rows = format.block_rows if name == "weight_scale" else 1
                if name not in state:
                    state[name] = part.new_empty(ceil_div(n, rows), *part.shape[1:])
                state[name][first // rows :][: len(part)] = part
    return state | {"weight": state["weight"][:, :k]}


def empty_linear(like: Any, scheme: Scheme, is_static: bool = False) -> Linear:
    """On the meta device, to take the place of an `nn.Linear` or a `Conv1D`."""
    if not isinstance(like, nn.Linear):
        return Linear.from_float(like, cast(Any, scheme))
    kind, (n, k) = StaticLinear if is_static else Linear, like.weight.shape
    return kind(k, n, like.bias is not None, scheme, device="meta", dtype=like.weight.dtype)


def build_linear(name: str, matrix: Matrix, layer: Linear, device: Any) -> Linear:
    """Fill the empty `layer`."""
    state, scheme = matrix.load(device), ALL_SCHEMES[layer._scheme_name]
    if scheme.weight.sparse:
        codes = functional.pad(state["weight"], (0, -layer.in_features % sparsity.GROUP))
        try:
            state["weight"], state["weight_meta"] = compress(codes)
        except ValueError as error:
            raise ValueError(f"{name} is not 2:4 sparse: {error}") from error
    if "bias" in state:
        state["bias"] = state["bias"].to(layer._dtype)
    layer.load_state_dict(state, assign=True)
    return layer


def build_experts(
    projections: list[Matrix], scheme: Scheme, outline: Outline, layer: Experts, device: Any
) -> Experts:
    """Fill the empty `layer` from each expert's projections. Those without scales are quantized."""
    format, dtype = scheme.experts.weight, _scale_dtype(projections, outline)
    stacks = [parts.zeros(format, stack._shape, device, dtype) for stack in layer.stacks.values()]
    for state, stack in zip(stacks, layer.stacks.values(), strict=True):
        if outline.is_biased:
            state["bias"] = torch.zeros(stack._shape[:2], dtype=outline.dtype, device=device)
    if any(ORDER in own[0].tensors for own in outline.each(projections)):
        stacks[0][ORDER] = torch.arange(outline.hidden, device=device).repeat(outline.experts, 1)
    for expert, own in enumerate(outline.each(projections)):
        views = _views(stacks, expert, format, outline.shapes)
        for state, places in zip(expert_states(own, scheme, outline, device), views, strict=True):
            for key in places.keys() & state.keys():
                places[key].copy_(state[key])
    for state, stack in zip(stacks, layer.stacks.values(), strict=True):
        stack.load_state_dict(state, assign=True)
    return layer


def check_orders(name: str, projections: list[Matrix], outline: Outline) -> None:
    """Gate and up are one GEMM, so they must take their input's columns in one order."""
    for expert, own in enumerate(outline.each(projections)):
        gate, up = (own[i].tensors.get(ORDER, torch.empty(0, device="cpu")) for i in (0, -2))
        if not gate.int().equal(up.int()):
            raise ValueError(
                f"{name}.{expert} has one g_idx for gate and another for up. They must be equal."
            )


def float_experts(
    projections: list[Matrix], format: Format | None, outline: Outline, device: Any
) -> State:
    """The same experts' values, as the parameters of their float module."""

    def read(matrix: Matrix) -> Tensor:
        if format is None:
            return matrix.tensors["weight"].to(device, outline.dtype)
        return values(matrix, format, outline.dtype, device)

    layout = outline.arithmetic
    stacks: State = {}
    for name, which in ((layout.first, slice(-1)), (DOWN, slice(-1, None))):
        experts = [own[which] for own in outline.each(projections)]
        weights, biases = torch.stack([torch.cat([*map(read, own)]) for own in experts]), None
        if outline.is_biased:
            rows = [torch.cat([matrix.tensors["bias"] for matrix in own]) for own in experts]
            biases = torch.stack(rows).to(weights)
        stacks |= layout.unstacked(name, weights, biases)
    return stacks


def matrices(layer: Linear | Experts, state: State) -> Iterator[tuple[State, int]]:
    """The tensors and K of a linear layer, or of each expert's projections, from its `state`."""
    if isinstance(layer, Linear):
        state, k = dict(state), layer.in_features
        if "weight_meta" in state:
            state["weight"] = sparsity.decompress(state["weight"], state.pop("weight_meta"))[:, :k]
        yield state, k
        return
    format, inner = ALL_SCHEMES[layer.down_proj._scheme_name].weight, layer.intermediate_size
    first, down = stacks = [
        {key.partition(".")[2]: t for key, t in state.items() if key.startswith(f"{name}.")}
        for name in layer.stacks
    ]
    if layer.gated and first["weight"].shape[1] // 2 % format.block_rows:
        raise ValueError(
            f"The experts have {inner} channels, so a block of scales spans gate and up, which "
            f"files hold apart. qgemm.hf.from_pretrained(..., {layer.format!r}) gives experts that "
            "save."
        )
    if ORDER in first:  # readers want one for every matrix or for none
        down.setdefault(ORDER, torch.arange(inner).to(first[ORDER]).expand(layer.num_experts, -1))
    shapes = _shapes(layer.gated, layer.hidden_size, inner)
    for expert in range(layer.num_experts):
        yield from zip(_views(stacks, expert, format, shapes), (k for _, k in shapes), strict=True)


def _views(
    stacks: list[State], expert: int, format: Format, shapes: list[Shape]
) -> Iterator[State]:
    """An expert's projections within the two `stacks`, without any idle channels."""
    halves, step = len(shapes) - 1, format.block_rows
    rows = stacks[0]["weight"].shape[1] // halves
    places = [*((stacks[0], half * rows) for half in range(halves)), (stacks[1], 0)]
    for (whole, first), (n, k) in zip(places, shapes, strict=True):
        stack = {key: tensor[expert] for key, tensor in whole.items()}
        state = {key: t if key == ORDER else t[first : first + n] for key, t in stack.items()}
        state["weight"] = state["weight"][:, : format.width(k)]
        state["weight_scale"] = stack["weight_scale"][first // step :][: ceil_div(n, step)]
        yield state


def expert_states(own: list[Matrix], scheme: Scheme, outline: Outline, device: Any) -> list[State]:
    """One expert's projections, in the format that its layer has."""
    states, format = [matrix.load(device) for matrix in own], scheme.experts.weight
    *firsts, down = states
    if "weight_scale" not in down:
        # As `quantize_model` does, it finds one global scale for gate and up.
        for joined in (firsts, [down]) if format.global_scale else ([each] for each in states):
            weight = torch.cat([state["weight"] for state in joined]).to(outline.dtype)
            for key, part in quantized(weight, scheme.experts).items():
                for state, rows in zip(joined, part.chunk(len(joined)), strict=True):
                    state[key] = rows
    elif scheme.weight.block != format.block:
        for state, matrix in zip(states, own, strict=True):
            state |= _scaled_by_channel(
                values(matrix, scheme.weight, torch.float32, device), format
            )
    # Down's columns come in its own order if gate and up give their channels so.
    if (order := down.pop(ORDER, None)) is not None:
        for state in firsts:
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
