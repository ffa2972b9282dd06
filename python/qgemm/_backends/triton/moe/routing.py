"""Sorts the router's choices by expert. Choice j of token t has the index t * topk + j."""

import triton
import triton.language as tl
from torch import Tensor

from qgemm._backends.triton.runtime.launch import launch
from qgemm._core.problems import Route
from qgemm._core.sizes import ceil_div

_FEW_CHOICES = 1024
_GROUPS = 128  # that one program describes


def sort_choices(
    offsets: Tensor,
    tokens: Tensor,
    rows: Tensor | None,
    ids: Tensor,
    topk: int,
    experts: Tensor | None = None,
) -> None:
    """Without `rows`, `tokens` gets the choices themselves."""
    few = len(ids) <= _FEW_CHOICES
    launch(
        sorted_rows,
        len(offsets),
        *(ids.contiguous(), len(ids), topk, len(offsets) - 1, offsets, offsets.stride(0)),
        *(tokens, tokens.stride(0), rows, 0 if rows is None else rows.stride(0)),
        *(experts, 0 if experts is None else experts.stride(0)),
        CHOICES=_FEW_CHOICES if few else 4 * _FEW_CHOICES,
        num_warps=8 if few else 16,
    )


def route(problem: Route) -> None:
    first, second, starts, ends, sizes, swap, sort = problem
    if sort is not None:
        sort_choices(*sort)
    launch(
        problem_sizes,
        ceil_div(len(ends), _GROUPS),
        *(first, *first.stride(), second, *second.stride()),
        *(starts, 0 if starts is None else starts.stride(0), ends, ends.stride(0)),
        *(len(ends), *sizes, int(swap)),
        GROUPS=_GROUPS,
    )


@triton.jit(
    do_not_specialize=[
        *("choices", "topk", "count", "offsets_stride", "tokens_stride", "rows_stride"),
        *("experts_stride", "first_program"),
    ],
    do_not_specialize_on_alignment=["ids", "offsets", "tokens", "rows", "experts"],
)
def sorted_rows(
    ids: tl.tensor,
    choices: tl.tensor,
    topk: tl.tensor,
    count: tl.tensor,
    offsets: tl.tensor,
    offsets_stride: tl.tensor,
    tokens: tl.tensor,
    tokens_stride: tl.tensor,
    rows: tl.tensor,
    rows_stride: tl.tensor,
    experts: tl.tensor,
    experts_stride: tl.tensor,
    first_program: tl.tensor,
    CHOICES: tl.constexpr,
) -> None:
    """A stable counting sort, without atomics. Each expert has a program, which counts the choices
    of lower experts and then places its own. Program `count` takes the ids that name no expert.
    """
    expert = first_program + tl.program_id(0)
    lower = tl.zeros((CHOICES,), tl.int32)
    for base in range(0, choices, CHOICES):
        choice = base + tl.arange(0, CHOICES)
        chosen = tl.load(ids + choice, mask=choice < choices, other=-1)
        lower += ((chosen >= 0) & (chosen < expert)).to(tl.int32)
    start = tl.sum(lower)
    tl.store(offsets + expert.to(tl.int64) * offsets_stride, start)

    for base in range(0, choices, CHOICES):
        choice = base + tl.arange(0, CHOICES)
        chosen = tl.load(ids + choice, mask=choice < choices, other=-1)
        if expert < count:
            own = chosen == expert
            row = start + tl.cumsum(own.to(tl.int32), 0) - 1
            start += tl.sum(own.to(tl.int32))
            token = choice if rows is None else choice // topk
            tl.store(tokens + row.to(tl.int64) * tokens_stride, token, mask=own)
            if rows is not None:
                tl.store(rows + choice.to(tl.int64) * rows_stride, row, mask=own)
            if experts is not None:
                tl.store(experts + row.to(tl.int64) * experts_stride, expert, mask=own)
        elif rows is not None:
            stray = (choice < choices) & ((chosen < 0) | (chosen >= count))
            tl.store(rows + choice.to(tl.int64) * rows_stride, choices, mask=stray)
            spare = (choice >= start) & (choice < choices)
            tl.store(tokens + choice.to(tl.int64) * tokens_stride, -1, mask=spare)


@triton.jit
def _write_problems(
    problems: tl.tensor,
    right: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    swap: tl.tensor,
    mask: tl.tensor,
) -> None:
    tl.store(problems + swap * right, m, mask=mask)
    tl.store(problems + (1 - swap) * right, n, mask=mask)
    tl.store(problems + right + right, k, mask=mask)


@triton.jit(
    do_not_specialize=[
        *("first_down", "first_right", "second_down", "second_right", "starts_stride"),
        *("ends_stride", "count", "first_n", "n", "k", "swap", "first_program"),
    ],
    do_not_specialize_on_alignment=["first", "second", "starts", "ends"],
)
def problem_sizes(
    first: tl.tensor,
    first_down: tl.tensor,
    first_right: tl.tensor,
    second: tl.tensor,
    second_down: tl.tensor,
    second_right: tl.tensor,
    starts: tl.tensor,
    starts_stride: tl.tensor,
    ends: tl.tensor,
    ends_stride: tl.tensor,
    count: tl.tensor,
    first_n: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    swap: tl.tensor,
    first_program: tl.tensor,
    GROUPS: tl.constexpr,
) -> None:
    group = (first_program + tl.program_id(0)).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)
    inside = group < count
    m = tl.load(ends + group * ends_stride, mask=inside)
    if starts is not None:
        m -= tl.load(starts + group * starts_stride, mask=inside)
    m = m.to(tl.int32)
    _write_problems(first + group * first_down, first_right, m, first_n, k, swap, inside)
    _write_problems(second + group * second_down, second_right, m, k, n, swap, inside)
