"""Every extended kernel in the catalogue, forced in turn. ctest covers each one's schedules."""

from dataclasses import replace

import pytest

import qgemm
from qgemm._backends import tuning
from tests.kernels.hopper.test_dense import CATALOGUE, CODES, EXTENDED
from tests.support.epilogue_cases import ADDENDS, Fused
from tests.support.operands import BF16, E4M3, FP32, INT8, verify_in_layout

pytestmark = pytest.mark.hopper

OWN = [index for index in EXTENDED if not CATALOGUE[index].cutlass] or [0]
TREES = [index for index in EXTENDED if CATALOGUE[index].cutlass] or [0]


def case_for(index, **options):
    kernel = CATALOGUE[index]
    a, b = CODES[kernel.operands.name]
    return Fused(
        "every input",
        a,
        b,
        a_scales="block" if kernel.tile.promoted else "token",
        zero_points="token" if a == INT8 else None,
        batch=2 if kernel.tile.grouped else None,
        **ADDENDS | options,
    )


@pytest.mark.parametrize("index", OWN, ids="kernel{:03}".format)
def test_each_kernel_takes_every_input_in_any_layout(index, device):
    tile, case = CATALOGUE[index].tile, case_for(index, activation="silu")
    with tuning.pinned([index]):
        for out, spare, layout in (
            (BF16, 16, "dense"),
            (E4M3, 16, "dense"),
            (E4M3, 9, "column_slice"),
        ):
            each = replace(case, out=out)
            arguments = each.build((tile.tokens + 3, tile.channels + 128 + spare, 400), device)
            verify_in_layout(each, arguments, layout, device)
        (call,) = qgemm.explain(each.verify, arguments).calls
    assert f" #{index}: " in call.kernels[0]


@pytest.mark.parametrize("batch", [None, 3])
@pytest.mark.parametrize("index", TREES, ids="kernel{:03}".format)
def test_each_tree_takes_every_input(index, batch, device):
    out = {"bfloat16": BF16, "float8_e4m3fn": E4M3, "float32": FP32}[CATALOGUE[index].output.name]
    addends = dict.fromkeys(ADDENDS, FP32 if out == FP32 else BF16)
    case = replace(case_for(index, out=out, **addends), batch=batch)
    with tuning.pinned([index]):
        arguments = case.build((131, 272, 400), device, exact=False)
        (call,) = qgemm.explain(case.verify, arguments).calls
    assert call.kernels[0].startswith(f"cutlass_gemm #{index}: ")
