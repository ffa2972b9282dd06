"""Small GEMMs of unequal sizes: `foreach_scaled_mm` beside a loop of `scaled_mm`."""

import random
from typing import Any

import torch
from torch import Tensor

import qgemm
from contest import Contest, Runs
from problems import gaussian, least_microseconds
from qgemm._cli import timing

STEP = 16  # of N and K


def contest(m: int, format: str, count: int, n: int, k: int) -> Contest:
    """Each problem's sizes are drawn evenly, up to `m`, `n` and `k`."""
    draw = random.Random(0)
    sizes = [
        (draw.randint(1, m), *(draw.randrange(STEP, most + 1, STEP) for most in (n, k)))
        for _ in range(count)
    ]
    tokens = [qgemm.quantize(gaussian(rows, depth), format) for rows, _, depth in sizes]
    weights = [qgemm.quantize(gaussian(*size[1:]), format) for size in sizes]
    a, a_scales = [each.data for each in tokens], [each.scales for each in tokens]
    b_scales = [each.scales.t() for each in weights]
    weight_bytes = sum(each.data.nbytes for each in weights)
    turns = timing.copies_for(a[0].new_empty(weight_bytes))
    copies = [[each.data.clone().t() for each in weights] for _ in range(turns)]

    def joined(results: Any) -> Tensor:
        return torch.cat([each.flatten() for each in results])

    runs: Runs = {
        "qgemm": lambda copy: qgemm.foreach_scaled_mm(a, copies[copy], a_scales, b_scales),
        "loop": lambda copy: list(map(qgemm.scaled_mm, a, copies[copy], a_scales, b_scales)),
    }
    pairs = zip(tokens, weights, strict=True)
    expected = joined([x.dequantize() @ weight.dequantize().t() for x, weight in pairs])
    operations = sum(2 * rows * channels * depth for rows, channels, depth in sizes)
    traffic = sum(each.nbytes for each in a) + weight_bytes + 2 * len(expected)
    label = f"{count} {format} problems up to {m}x{n}x{k}"
    floor = least_microseconds(operations, traffic)
    return Contest(label, floor, runs, expected, turns, decoders=dict.fromkeys(runs, joined))
