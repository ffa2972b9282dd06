"""The number formats that `quantize` makes, and the rule that gives each its scales."""

from collections.abc import Sequence

import torch

from qgemm._backends.protocol import BLOCK, Tile
from qgemm._backends.rule import ScaleRule
from qgemm._ops import checks

E4M3 = ScaleRule(-448.0, 448.0)
E5M2 = ScaleRule(-57344.0, 57344.0)
INT8 = ScaleRule(-128.0, 127.0)

FORMATS = {
    "fp8": (torch.float8_e4m3fn, E4M3),
    "fp8_e5m2": (torch.float8_e5m2, E5M2),
    "int8": (torch.int8, INT8),
    "fp8_block": (torch.float8_e4m3fn, E4M3),
}
_BLOCKS = ((1, BLOCK), (BLOCK, BLOCK))


def check_rounding(rounding: str) -> None:
    checks.one_of("rounding", rounding, ("up", "floor"))


def checked_block(
    format: str, rank: int, axis: int | None, block: Sequence[int] | None
) -> Tile | None:
    """Check that `axis` and `block` suit the format and the rank, and return the block in force."""
    checks.one_of("format", format, tuple(FORMATS))
    if axis is not None and not (isinstance(axis, int) and -rank <= axis < rank):
        axes = f"None or from {-rank} to {rank - 1}" if rank else "None"
        raise ValueError(f"axis is {axis!r}. For a tensor of rank {rank} it must be {axes}.")
    if format != "fp8_block":
        if block is not None:
            raise ValueError(f"block is {block!r}. For format {format!r} it must be None.")
        return None
    if axis is None:
        raise ValueError("axis is None. Format 'fp8_block' needs the axis that blocks lie along.")
    if block is None:
        return _BLOCKS[0]
    checks.one_of("block", tuple(block) if isinstance(block, list) else block, _BLOCKS)
    if block[0] > 1 and (rank < 2 or axis % rank < rank - 2):
        raise ValueError(
            f"axis is {axis}, in a tensor of rank {rank}. With block {_BLOCKS[1]} the rank must "
            "be 2 or more, and axis one of the last two."
        )
    return block[0], block[1]
