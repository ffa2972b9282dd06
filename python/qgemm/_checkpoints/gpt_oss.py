"""`quant_method: "mxfp4"`, gpt-oss's layout: stacks of experts whose gate and up rows alternate."""

import functools
from typing import Any

import torch
from torch import Tensor

from qgemm._checkpoints.reader import LayerScheme, Reader
from qgemm._checkpoints.tensors import Deferred, Entries, State, Stored
from qgemm._core.checks import FLOATS
from qgemm._core.formats import MX_BLOCK, MX_SCALES
from qgemm.nn import DOWN, GATE_UP

METHOD = "mxfp4"
WRITTEN = LayerScheme("mxfp4")

_FORMAT = WRITTEN.scheme.weight
_BLOCK_BYTES = _FORMAT.width(MX_BLOCK)
_SUFFIXES = {"weight": "blocks", "weight_scale": "scales", "bias": "bias"}


class _Stacks(Reader):
    def is_quantized(self, stored: Stored) -> bool:
        is_stack = any(key.endswith(("_proj_blocks", "_proj_scales")) for key in stored)
        return is_stack or super().is_quantized(stored)

    def stack(self, stored: Stored, count: int, hidden: int, inner: int) -> list[State]:
        gate_up = _read(stored, GATE_UP, count, 2 * inner, hidden)
        down = _read(stored, DOWN, count, hidden, inner)
        parts = (gate_up, slice(0, None, 2)), (gate_up, slice(1, None, 2)), (down, slice(None))
        return [
            {key: tensor[expert, rows] for key, tensor in stack.items()}
            for expert in range(count)
            for stack, rows in parts
        ]


def read(config: dict[str, Any]) -> Reader:
    return _Stacks({"Linear": WRITTEN})


def describe(ignore: list[str]) -> dict[str, Any]:
    return {"quant_method": METHOD, "modules_to_not_convert": ignore}


def entries(projections: list[State]) -> Entries:
    """The stacks that hold each expert's gate, up and down."""
    stacks: Entries = {}
    for name, parts in (
        (GATE_UP, (projections[0::3], projections[1::3])),
        (DOWN, (projections[2::3],)),
    ):
        for key, suffix in _SUFFIXES.items():
            tensors = [[state[key] for state in part] for part in parts]
            make = functools.partial(_interleaved, tensors, key == "weight")
            size = len(parts) * sum(tensor.nbytes for tensor in tensors[0])
            stacks[f"{name}_{suffix}"] = Deferred(size, make)
    return stacks


def _read(stored: Stored, name: str, count: int, n: int, k: int) -> State:
    grid = _FORMAT.scale_shape((count, n, k))
    codes = stored.read([f"{name}_blocks"], [_FORMAT.dtype], [(*grid, _BLOCK_BYTES)])
    return {
        "weight": codes.flatten(2)[..., : _FORMAT.width(k)],
        "weight_scale": stored.read([f"{name}_scales"], MX_SCALES, [grid]).view(torch.uint8),
        "bias": stored.read([f"{name}_bias"], FLOATS, [(count, n)]),
    }


def _interleaved(parts: list[list[Tensor]], in_blocks: bool) -> Tensor:
    experts = [torch.stack(rows, 1).flatten(0, 1).cpu() for rows in zip(*parts, strict=True)]
    stack = torch.stack(experts)
    return stack.unflatten(2, (-1, _BLOCK_BYTES)) if in_blocks else stack
