"""Sums that between them take every compile-time branch, with each kind of tile."""

import torch

import qgemm
from tests.support.operands import BF16, E4M3, E5M2, FP16
from tests.support.reduce_callbacks import gated, shifted
from tests.support.reduce_cases import FNUZ


def combine(tokens):
    mask, weights = torch.empty(tokens, 8, 1, dtype=torch.bool), torch.empty(tokens, 8, 1)
    return qgemm.reduce(torch.empty(tokens, 8, 7168, dtype=BF16), 1, mask, weights)


def calls():
    x, one = torch.empty(64, 4, 4096, dtype=BF16), torch.ones(1)
    codes, scales = torch.empty_like(x, dtype=E4M3), torch.empty(64, 4, 128, dtype=torch.uint8)
    flex = qgemm.OutFlexData(None, one, torch.zeros(1), torch.zeros(1, dtype=torch.int32))
    batches = qgemm.OutFlexData(None, torch.ones(4), torch.zeros(4), torch.zeros(4).int())
    first = qgemm.FnSpecs("gated", gated, ("offset", "limit"), reduction_n=2)
    second = qgemm.FnSpecs("shifted", shifted, ("shift",), ("shift",))
    return {
        "combine": lambda: combine(64),
        "other_rows": lambda: [combine(tokens) for tokens in (1, 2, 16, 129)],
        "mx": lambda: qgemm.reduce(codes, 1, x_mxscale=scales),
        "last_axis": lambda: qgemm.reduce(x, 2, torch.empty_like(x, dtype=torch.bool), x),
        "in_parts": lambda: qgemm.reduce(x.view(1024, 4, 256), 0),
        "flexpoint": lambda: qgemm.reduce(
            codes.view(E5M2), 0, None, None, None, qgemm.InFlexData(scale=one), FP16, flex, True
        ),
        "batches": lambda: qgemm.reduce(
            codes.view(FNUZ), 1, x_flex=qgemm.InFlexData(scale=torch.ones(4)), y_flex=batches
        ),
        "callbacks": lambda: qgemm.reduce(
            x,
            1,
            y_dtype=E5M2,
            postprocess_fn1=qgemm.PostprocessFn(first, (0.5, 7.0)),
            postprocess_fn2=qgemm.PostprocessFn(second, (one,)),
        ),
    }
