"""Shapes that libraries like this one refuse or get wrong."""

import random

import pytest
import torch

import qgemm
from tests.support.cases import CORE, CORE_GEMMS, CORE_LINEARS, each, shapes
from tests.support.epilogue_cases import BATCH, FEW_EPILOGUES
from tests.support.expert_cases import (
    FEW_EXPERTS,
    GROUPED_BLOCK,
    GROUPED_FP8,
    MASKED_BLOCK,
    MOE_FP8,
    PROBLEMS,
)
from tests.support.operands import is_column_major, map_tensors

MULTIPLYING = CORE_GEMMS + CORE_LINEARS


@each(MULTIPLYING + FEW_EPILOGUES)
@shapes((1, 3420, 128), (5, 16, 100), (5, 192, 256), (67, 33, 131))
def test_awkward_sizes_are_multiplied(backend, case, shape):
    case.verify(case.build(shape, backend.device))


@each(CORE_GEMMS)
@shapes((3, 13653, 16), (3, 576, 2880))
def test_the_ragged_layers_of_real_models_are_multiplied(backend, case, shape):
    case.verify(case.build(shape, backend.device))


@each(CORE + FEW_EPILOGUES)
@shapes((144, 144, 32), (5, 272, 272), (1, 256, 128), (2, 2, 256), (1, 1, 1), (3, 129, 100))
def test_look_alike_sizes_keep_their_axes_apart(backend, case, shape):
    case.verify(case.build(shape, backend.device))


@each(CORE + FEW_EPILOGUES + FEW_EXPERTS)
@shapes((0, 32, 256), (5, 0, 256), (5, 32, 0), (0, 0, 0))
def test_empty_axes_give_an_empty_result_or_the_bias(backend, case, shape):
    case.verify(case.build(shape, backend.device))


@each([*MULTIPLYING, BATCH, MASKED_BLOCK, GROUPED_FP8, PROBLEMS])
@shapes((0, 32, 256), (5, 0, 256))
def test_an_empty_result_launches_nothing(backend, case, shape):
    (call,) = qgemm.explain(case.call, **case.build(shape, backend.device)).calls
    assert call.kernels == []


@each(CORE)
@pytest.mark.parametrize("seed", range(2))
def test_drawn_shapes_and_values(backend, case, seed):
    choose = random.Random(f"{case.name} {seed}")
    # N and K are both aligned or both not, which keeps Triton's specialisations few.
    step = choose.choice((1, 16))
    n, k = (step * choose.randrange(3, 300 // step, 2) for _ in range(2))
    shape = (choose.randint(1, 200), n, k)
    case.verify(case.build(shape, backend.device, seed, exact=choose.random() < 0.5))


def far_apart(tensor):
    """A copy whose third row or matrix starts 2^31 elements in. The gaps are never touched."""
    if is_column_major(tensor):
        return far_apart(tensor.mT).mT
    strides = (2**30, *tensor[0].contiguous().stride())
    rows = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)
    return rows.copy_(tensor)


@each([*CORE, *FEW_EPILOGUES, GROUPED_FP8, MOE_FP8])
def test_rows_may_start_past_2_to_the_31(backend, case, spare_memory):
    arguments = case.build((3, 16, 256), backend.device)
    large = (case.tokens, *case.writes[:1])
    case.verify(arguments | {name: far_apart(arguments[name]) for name in large})


@each([GROUPED_BLOCK.with_sizes((1, 0, 4)), MASKED_BLOCK.with_sizes((1, 0, 4)), BATCH, MOE_FP8])
def test_experts_may_start_past_2_to_the_31(backend, case, spare_memory):
    arguments = case.build((5, 144, 272), backend.device)
    stacks = {"b", "w13", "w2"} & set(arguments)
    case.verify(arguments | {name: far_apart(arguments[name]) for name in stacks})


def repeated(tensor, times):
    if is_column_major(tensor):
        return tensor.t().repeat(times[::-1]).t()
    return tensor.repeat(times)


PERIOD = 384  # whole blocks, and no divisor of 2^31
HUGE = {
    "tokens": ((PERIOD, 16, 1024), (5462, 1)),
    "weight": ((16, PERIOD, 1024), (1, 5462)),
    "out": ((PERIOD, PERIOD, 128), (121, 121)),
}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("case", "huge"),
    [(case, "tokens") for case in CORE]
    + [(case, huge) for case in CORE_GEMMS for huge in ("weight", "out")],
    ids=lambda value: getattr(value, "name", value),
)
def test_the_last_of_2_to_the_31_elements_are_as_right_as_the_first(
    backend, case, huge, spare_memory
):
    """The large problem repeats a small one, so its corners must be the small one's result."""
    (m, n, k), (down, across) = HUGE[huge]
    small = case.build((m, n, k), backend.device)
    taller, wider = (case.build(shape, "cpu") for shape in ((2 * m, n, k), (m, 2 * n, k)))
    large = {}
    for name, tensor in small.items():
        sizes = zip(tensor.shape, taller[name].shape, wider[name].shape, strict=True)
        times = [
            down if tall > size else across if wide > size else 1 for size, tall, wide in sizes
        ]
        large[name] = repeated(tensor, times)
    shapes = [result.shape for result in case.call(**map_tensors(torch.clone, small))]
    pairs = list(zip(case.call(**large), shapes, strict=True))
    case.check(small, [result[:rows, :columns] for result, (rows, columns) in pairs])
    case.check(small, [result[-rows:, -columns:] for result, (rows, columns) in pairs])
