"""Whether a token's bits must be the same in any batch, and what backends do to keep them so."""

from collections.abc import Callable

import torch
from torch import Tensor

open_blocks = 0  # of `qgemm.batch_invariant`, in any thread
USUAL_TOKENS = 128  # that tiles are then chosen for, however many there are


def is_on() -> bool:
    return open_blocks > 0


def planned(tokens: int) -> int:
    """The number of tokens that a tiling may depend on."""
    return USUAL_TOKENS if open_blocks else tokens


def by_token(compute: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    """`compute(rows)`. The last bits of torch's own ops depend on shapes and on addresses."""
    if not open_blocks or not len(rows):
        return compute(rows)
    return torch.cat([compute(row.clone()) for row in rows.split(1)])
