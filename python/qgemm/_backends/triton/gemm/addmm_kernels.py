"""`addmm`'s kernels. A matrix's `down` and `right` are its strides to the next row and column."""

import triton
import triton.language as tl

from qgemm._backends.triton.formats.encode import encode
from qgemm._backends.triton.gemm.epilogue import epilogue, store_tile
from qgemm._backends.triton.gemm.raster import tile_of
from qgemm._backends.triton.reduce.kernel import in_grains
from qgemm._backends.triton.runtime.dependent_launch import let_next_start, wait_for_previous


@triton.jit
def _step(
    a: tl.tensor,
    b: tl.tensor,
    total: tl.tensor,
    A_DECODER: tl.constexpr,
    B_DECODER: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """`total` + `a` @ `b`. FP8 has decoders, unless the tensor cores are to take its codes."""
    if A_DECODER is not None:
        total = tl.dot(A_DECODER.value.decode(a), B_DECODER.value.decode(b), total)
    elif a.dtype.is_fp8():
        # The tensor cores keep few bits of an FP8 sum, so each step's is added in float32.
        total += tl.dot(a, b, max_num_imprecise_acc=a.shape[1])
    else:
        total = tl.dot(a, b, total, input_precision=PRECISION)
    return total


@triton.jit
def _finish(
    total: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    bias: tl.tensor,
    bias_down: tl.tensor,
    bias_right: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    FRACTION_BITS: tl.constexpr,
) -> tl.tensor:
    """alpha * `total` + beta * `bias`, or with FRACTION_BITS, the bytes of that in FP8.

    The bias has None for each stride that would be 0.
    """
    values = epilogue(
        total, rows, columns, rows < m, columns < n,
        residual=bias, residual_down=bias_down, residual_right=bias_right, alpha=alpha, beta=beta,
    )  # fmt: skip
    if FRACTION_BITS != 0:
        LARGEST: tl.constexpr = 448.0 if FRACTION_BITS == 3 else 57344.0
        values = encode(values, 0.0, -LARGEST, LARGEST, FRACTION_BITS)
    return values


@triton.jit
def _half(tile: tl.tensor, RIGHT: tl.constexpr) -> tl.tensor:
    halves = tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2))
    left, right = tl.split(tl.permute(halves, (0, 2, 1)))
    return right if RIGHT else left


@triton.jit(do_not_specialize=["m", "down", "across", "steps", "programs", "first_program"])
def addmm_by_descriptors(
    bias: tl.tensor,
    bias_down: tl.tensor,
    bias_right: tl.tensor,
    out: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    beta: tl.tensor,
    alpha: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    steps: tl.tensor,
    programs: tl.tensor,
    first_program: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    A_TRANSPOSED: tl.constexpr,
    B_TRANSPOSED: tl.constexpr,
    WIDTH: tl.constexpr,
    A_DECODER: tl.constexpr,
    B_DECODER: tl.constexpr,
    PRECISION: tl.constexpr,
    FRACTION_BITS: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
) -> None:
    """Each program takes tile after tile, and loads for the next while it stores the last.

    `out`, `a` and `b` are descriptors, the last two perhaps of the TRANSPOSED operand. A tile is
    stored WIDTH columns at a time, which is all, a half or a quarter of it.
    """
    tl.assume(steps > 0)
    program = first_program + tl.program_id(0)
    wait_for_previous(tile_of(program, down, across)[1], DEPENDENT)
    let_next_start(DEPENDENT)
    # With a count of its own, the store does not tie the loads to the tile that it writes.
    stored = program - programs
    for tile in tl.range(program, down * across, programs, flatten=True):
        tile_row, tile_column = tile_of(tile, down, across)
        top, left = tile_row * ROWS, tile_column * COLUMNS
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(steps):
            start = step * STEP
            a_tile = a.load([start, top]).T if A_TRANSPOSED else a.load([top, start])
            b_tile = b.load([left, start]).T if B_TRANSPOSED else b.load([start, left])
            total = _step(a_tile, b_tile, total, A_DECODER, B_DECODER, PRECISION)

        stored += programs
        out_row, out_column = tile_of(stored, down, across)
        out_top, out_left = out_row * ROWS, out_column * COLUMNS
        rows = out_top.to(tl.int64) + tl.arange(0, ROWS)
        for index in tl.static_range(COLUMNS // WIDTH):
            half = _half(total, index // 2) if COLUMNS == 4 * WIDTH else total
            part = _half(half, index % 2) if COLUMNS > WIDTH else half
            columns = out_left.to(tl.int64) + index * WIDTH + tl.arange(0, WIDTH)
            values = _finish(
                part, alpha, beta, bias, bias_down, bias_right, rows, columns, m, n, FRACTION_BITS
            )
            out.store([out_top, out_left + index * WIDTH], values.to(out.dtype))


@triton.jit
def _load_step(
    matrix: tl.tensor,
    outer_stride: tl.tensor,
    inner_stride: tl.tensor,
    outer: tl.tensor,
    inner: tl.tensor,
    size: tl.tensor,
    k: tl.tensor,
    start: tl.tensor,
    ALONG: tl.constexpr,
    GRAIN: tl.constexpr,
) -> tl.tensor:
    """A tile from `start` of K on. `inner` counts along K, and `outer` along the other axis.

    The stride ALONG one axis is 1. GRAIN divides that axis's size and the other stride.
    """
    if ALONG == "inner":
        inner_stride, outer_stride, k = 1, in_grains(outer_stride, GRAIN), in_grains(k, GRAIN)
    if ALONG == "outer":
        outer_stride, inner_stride, size = 1, in_grains(inner_stride, GRAIN), in_grains(size, GRAIN)
    offsets = outer * outer_stride + inner.to(tl.int64) * inner_stride
    inside = (outer < size) & (inner < k - start)
    return tl.load(matrix + start.to(tl.int64) * inner_stride + offsets, mask=inside, other=0.0)


@triton.jit(
    do_not_specialize=[
        *("a_down", "a_right", "b_down", "b_right"),
        *("m", "k", "down", "across", "steps", "first_program"),
    ]
)
def addmm_by_pointers(
    bias: tl.tensor,
    bias_down: tl.tensor,
    bias_right: tl.tensor,
    out: tl.tensor,
    out_down: tl.tensor,
    out_right: tl.tensor,
    a: tl.tensor,
    a_down: tl.tensor,
    a_right: tl.tensor,
    b: tl.tensor,
    b_down: tl.tensor,
    b_right: tl.tensor,
    k: tl.tensor,
    beta: tl.tensor,
    alpha: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    steps: tl.tensor,
    first_program: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    A_ALONG: tl.constexpr,
    A_GRAIN: tl.constexpr,
    B_ALONG: tl.constexpr,
    B_GRAIN: tl.constexpr,
    A_DECODER: tl.constexpr,
    B_DECODER: tl.constexpr,
    PRECISION: tl.constexpr,
    FRACTION_BITS: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
) -> None:
    """A program computes one tile."""
    tile_row, tile_column = tile_of(first_program + tl.program_id(0), down, across)
    rows = tile_row.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tile_column.to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    inner = tl.arange(0, STEP)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    wait_for_previous(tile_row | tile_column, DEPENDENT)
    for step in range(steps):
        start = step * STEP
        a_tile = _load_step(
            a, a_down, a_right, rows[:, None], inner[None, :], m, k, start, A_ALONG, A_GRAIN
        )
        b_tile = _load_step(
            b, b_right, b_down, columns[None, :], inner[:, None], n, k, start, B_ALONG, B_GRAIN
        )
        total = _step(a_tile, b_tile, total, A_DECODER, B_DECODER, PRECISION)
    let_next_start(DEPENDENT)
    values = _finish(
        total, alpha, beta, bias, bias_down, bias_right, rows, columns, m, n, FRACTION_BITS
    )
    store_tile(values, rows, columns, rows < m, columns < n, out, out_down, out_right)
