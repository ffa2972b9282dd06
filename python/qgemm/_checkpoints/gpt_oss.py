"""`quant_method: "mxfp4"`, gpt-oss's layout: stacks of experts whose gate and up rows alternate."""

from typing import Any

import torch

from qgemm._checkpoints.reader import LayerScheme, Reader
from qgemm._checkpoints.tensors import Matrix, State, Stored
from qgemm._core.checks import FLOATS
from qgemm._core.formats import MX_BLOCK, MX_SCALES
from qgemm.nn import DOWN, GATE_UP

METHODS = ("mxfp4",)
WRITTEN = LayerScheme("mxfp4")

_FORMAT = WRITTEN.scheme.weight
_BLOCK_BYTES = _FORMAT.width(MX_BLOCK)
_SUFFIXES = {"weight": "blocks", "weight_scale": "scales", "bias": "bias"}


class _Stacks(Reader):
    def is_quantized(self, stored: Stored) -> bool:
        is_stack = any(key.endswith(("_proj_blocks", "_proj_scales")) for key in stored)
        return is_stack or super().is_quantized(stored)

    def stack(self, stored: Stored, count: int, hidden: int, inner: int) -> list[Matrix]:
        gate_up = _read(stored, GATE_UP, count, 2 * inner, hidden)
        down = _read(stored, DOWN, count, hidden, inner)
        parts = (gate_up, 0, 2, hidden), (gate_up, 1, 2, hidden), (down, 0, 1, inner)
        return [
            Matrix({key: tensor[expert, first::step] for key, tensor in stack.items()}, k)
            for expert in range(count)
            for stack, first, step, k in parts
        ]


def read(config: dict[str, Any]) -> Reader:
    return _Stacks({"Linear": WRITTEN})


def describe(ignore: list[str]) -> dict[str, Any]:
    return {"quant_method": METHODS[0], "modules_to_not_convert": ignore}


def entries(projections: list[State]) -> State:
    """The stacks that hold each expert's gate, up and down."""
    stacks = {}
    for name, firsts in ((GATE_UP, (0, 1)), (DOWN, (2,))):
        experts = list(zip(*(projections[first::3] for first in firsts), strict=True))
        for key, suffix in _SUFFIXES.items():
            rows = [torch.stack([state[key].cpu() for state in each], 1) for each in experts]
            stacks[f"{name}_{suffix}"] = torch.stack(rows).flatten(1, 2)
        stacks[f"{name}_blocks"] = stacks[f"{name}_blocks"].unflatten(2, (-1, _BLOCK_BYTES))
    return stacks


def _read(stored: Stored, name: str, count: int, n: int, k: int) -> State:
    grid = _FORMAT.scale_shape((count, n, k))
    codes = stored.read([f"{name}_blocks"], [_FORMAT.dtype], [(*grid, _BLOCK_BYTES)])
    return {
        "weight": codes.flatten(2)[..., : _FORMAT.width(k)],
        "weight_scale": stored.read([f"{name}_scales"], MX_SCALES, [grid]).view(torch.uint8),
        "bias": stored.read([f"{name}_bias"], FLOATS, [(count, n)]),
    }
