"""Takes apart the tensors that hold one projection of every expert."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qgemm._checkpoints import tiles
from qgemm._checkpoints.layers import Outline
from qgemm._checkpoints.reader import (
    INPUT_SCALES,
    WEIGHT_SCALES,
    LayerScheme,
    Reader,
    as_held,
)
from qgemm._checkpoints.tensors import Matrix, State, Stored
from qgemm._core.checks import FLOATS
from qgemm._core.formats import MX_SCALES, Format


class Stack(NamedTuple):
    """The tensor `key` of `stored`, and how it holds the experts."""

    stored: Stored
    key: str
    parts: tuple[int, ...]  # which of an expert's projections, as `Outline.shapes` counts them
    transposed: bool  # whether an expert is [in, out]
    interleaved: bool  # whether the rows of two parts alternate

    @property
    def path(self) -> str:
        return self.stored.path(self.key)

    def keys(self, names: Sequence[str]) -> list[str]:
        """What the tensors that a linear layer has by these `names` are called beside a stack."""
        if self.key == "weight":
            return list(names)
        shortened = (name.removeprefix("weight_") for name in names)
        return [f"{self.key}_{name}" for name in (*shortened, *names)]

    def rows(self, tensor: Tensor, part: int) -> Tensor:
        """Those of `tensor` [experts, rows, ...] that belong to one of its parts."""
        index, count = self.parts.index(part), len(self.parts)
        return tensor[:, index::count] if self.interleaved else tensor.chunk(count, 1)[index]

    def is_quantized(self) -> bool:
        has_scales = any(key in self.stored for key in self.keys(WEIGHT_SCALES[:2]))
        return has_scales or self.stored[self.key].itemsize == 1


def float_matrices(stacks: list[Stack], outline: Outline) -> list[Matrix]:
    """Each expert's projections in turn, from stacks in floats."""
    states = [{"weight": _weights(stack, outline, FLOATS)} for stack in stacks]
    return [Matrix(state, k) for state, k, _ in _split(stacks, states, outline)]


def quantized_matrices(
    stacks: list[Stack], outline: Outline, reader: Reader, layer: LayerScheme
) -> tuple[LayerScheme, list[Matrix]]:
    """The same from 8-bit stacks, and the scheme that runs them."""
    format, states, sources = layer.stored, [], []
    if format.element.bits != 8 or format.zero_points:
        raise ValueError(
            f"{stacks[0].path} holds all experts as one stack, in {layer.scheme.base!r}. Only "
            "8-bit codes without zero points, and gpt-oss's MXFP4, load as stacks."
        )
    for stack in stacks:
        is_rounded = reader.is_rounded(stack.stored[stack.key])
        codes = _weights(stack, outline, FLOATS if is_rounded else [format.dtype])
        scales, source = _scales(stack, codes, format, reader.scales_by_output)
        states.append({"weight": codes, "weight_scale": scales})
        sources.append(source)
        stack.stored.used |= stack.stored.keys() & stack.keys(INPUT_SCALES)  # tokens get their own
    is_restated = layer.source is not None or any(each.block != format.block for each in sources)
    if is_restated:
        scheme = tiles.scheme_for(sources, layer.scheme.activation is not None)
        layer = layer._replace(format=scheme.name)
    layers = [layer._replace(source=source if is_restated else None) for source in sources]
    pieces = _split(stacks, states, outline)
    return layer, [reader.matrix(stacks[at].path, layers[at], state, k) for state, k, at in pieces]


def _weights(stack: Stack, outline: Outline, dtypes: Sequence[torch.dtype]) -> Tensor:
    """As [experts, out, in]."""
    n, k = outline.shapes[stack.parts[0]]
    rows, columns = (len(stack.parts) * n, k)[:: -1 if stack.transposed else 1]
    shapes = [(outline.experts, rows, columns), (outline.experts * rows, columns)]
    tensor = stack.stored.read([stack.key], dtypes, shapes[: 1 + outline.is_flattened])
    return tensor.view(shapes[0]).mT if stack.transposed else tensor.view(shapes[0])


def _scales(stack: Stack, codes: Tensor, format: Format, by_output: bool) -> tuple[Tensor, Format]:
    """Scales that `Stack.rows` can divide as it does the codes, and the format that they make."""
    (count, n, k), parts = codes.shape, len(stack.parts)

    def as_stored(rows: int, columns: int) -> tuple[int, ...]:
        return (count, columns, rows) if stack.transposed else (count, rows, columns)

    grids = {as_stored(*format.scale_shape((n, k))): format.scale_shape((count, n, k))}
    if format.block is None:
        grids |= dict.fromkeys([(), (1,)], (1, 1, 1))
        for rows in (1, parts, n):
            shapes = (count, rows), (count, rows, 1), (count, 1, rows)
            grids |= dict.fromkeys(shapes, (count, rows, 1))
        grids[count,] = count, 1, 1
        if not by_output:  # as a quantizer gives them that takes [in, out] for [out, in]
            grids[as_stored(1, k)] = count, 1, k
    dtypes = MX_SCALES if format.is_mx else FLOATS + MX_SCALES
    scales = stack.stored.read(stack.keys(WEIGHT_SCALES), dtypes, list(grids))
    grid = grids[tuple(scales.shape)]
    scales = (scales.mT if stack.transposed and scales.dim() == 3 else scales).reshape(grid)
    scales = as_held(scales, format).expand(count, -1, -1)

    if format.block is None and grid[2] > 1:
        return scales.expand(-1, parts, -1), format.with_block((n, 1))
    if format.block is None:
        if stack.interleaved and grid[1] == parts:
            return scales.repeat(1, n // parts, 1), format
        return scales.repeat_interleave(n // grid[1], 1), format
    rows, columns = format.block
    if rows > 1 and parts > 1 and (stack.interleaved or n // parts % rows):
        # A block has rows of both gate and up.
        return scales.repeat_interleave(rows, 1)[:, :n], format.with_block((1, columns))
    return scales, format


def _split(
    stacks: list[Stack], states: list[State], outline: Outline
) -> list[tuple[State, int, int]]:
    """Each matrix's tensors, its K, and the index of its stack."""
    parts = {
        part: ({key: stack.rows(tensor, part) for key, tensor in state.items()}, index)
        for index, (stack, state) in enumerate(zip(stacks, states, strict=True))
        for part in stack.parts
    }
    return [
        ({key: tensor[expert] for key, tensor in parts[part][0].items()}, k, parts[part][1])
        for expert in range(outline.experts)
        for part, (_, k) in enumerate(outline.shapes)
    ]
