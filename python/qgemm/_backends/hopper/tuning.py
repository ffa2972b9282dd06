"""Lets tests and sweeps see the planner's view of a card, and overrule its choice."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

ANY = -1


def device_clusters(device: int = 0) -> list[int]:
    """How many clusters of 1 to 8 CTAs fit on the card at once: what `_plan.Device` takes."""
    return torch.ops.qgemm_hopper.device_clusters(device)


def device_rates(device: int = 0) -> list[float]:
    """The card's bandwidth and an SM's tensor rate beside an H100 SXM's: the rest of a `Device`."""
    return torch.ops.qgemm_hopper.device_rates(device)


@contextlib.contextmanager
def pinned(fields: Sequence[int]) -> Iterator[None]:
    """Hold every GEMM in the process to plans that match `fields`, as `_plan.Pin` orders them.

    A field that is `ANY` or left off stays free. A GEMM that no such plan serves is an error.
    """
    torch.ops.qgemm_hopper.pin(fields)
    try:
        yield
    finally:
        torch.ops.qgemm_hopper.pin([])
