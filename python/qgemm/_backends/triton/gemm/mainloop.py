"""The loop over K of the dense and the grouped GEMM, for every pair of formats.

A format reaches it as the constants that `formats.constants` makes:

    DECODE         turns stored codes into values; None if the tensor cores take them as they are
    DECODE_SCALES  the same for block scales that join the values; None if they multiply each
                   step's product, in float32
    PACKING        values along K for each stored element
    BLOCK_ROWS     the rows, and the values along K, that share a block scale. Both are 0 for scales
    BLOCK_K        of whole rows, which are the epilogue's.

MMA names the element that the tensor cores multiply in.
"""

import triton
import triton.language as tl

from qgemm._backends.triton.formats.nibbles import token_planes
from qgemm._backends.triton.formats.sparse import expand
from qgemm._backends.triton.gemm.promotion import join, nothing_promoted, promote


@triton.jit
def load_codes(
    codes: tl.tensor,
    first: tl.tensor,
    inside: tl.tensor,
    right: tl.tensor,
    width: tl.tensor,
    step: tl.tensor,
    STORED: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    """The STORED elements of each row in one step, with zeros past the edges.

    `codes` is a descriptor and the tile starts at its row `first`. Or `first` is None, and `codes`
    points at each row, whose `width` elements lie `right` apart. Without the mask `inside`, every
    row can be read. With it, K has a mask only if it is RAGGED.
    """
    start = step * STORED
    if first is not None:
        tile = codes.load([first, start])
    else:
        places = tl.arange(0, STORED)[None, :]
        mask = places < width - start if inside is None else inside[:, None]
        if RAGGED and inside is not None:
            mask = mask & (places < width - start)
        addresses = codes[:, None] + places.to(tl.int64) * right + tl.cast(start, tl.int64) * right
        tile = tl.load(addresses, mask=mask, other=0.0)
    return tile


@triton.jit
def load_blocks(
    blocks: tl.tensor,
    offsets: tl.tensor,
    right: tl.tensor,
    k: tl.tensor,
    step: tl.tensor,
    WANTED: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """One step's scales or zero points, [rows, blocks]; or 0 if they are not WANTED."""
    if not WANTED:
        loaded = tl.zeros((), tl.int32)
    else:
        if STEP >= BLOCK_K:
            block = step * (STEP // BLOCK_K) + tl.arange(0, STEP // BLOCK_K)[None, :]
        else:
            block = step // (BLOCK_K // STEP) + tl.arange(0, 1)[None, :]
        addresses = (blocks + offsets)[:, None] + block.to(tl.int64) * right
        loaded = tl.load(addresses, mask=block * BLOCK_K < k, other=0.0)
    return loaded


@triton.jit
def _in_blocks(tile: tl.tensor, blocks: tl.tensor) -> tl.tensor:
    COUNT: tl.constexpr = blocks.shape[1]
    return tl.reshape(tile.to(tl.float32), (tile.shape[0], COUNT, tile.shape[1] // COUNT))


@triton.jit
def decode_tile(
    tile: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    DECODE: tl.constexpr,
    DECODE_SCALES: tl.constexpr,
    MMA: tl.constexpr,
) -> tl.tensor:
    if DECODE is not None:
        tile = DECODE.value.decode(tile)
        if zero_points is not None:
            blocks = _in_blocks(tile, zero_points) - zero_points.to(tl.float32)[:, :, None]
            tile = tl.reshape(blocks, tile.shape)
        if DECODE_SCALES is not None:
            blocks = _in_blocks(tile, scales) * DECODE_SCALES.value.decode(scales)[:, :, None]
            tile = tl.reshape(blocks, tile.shape)
        tile = tile.to(tl.float32).to(tl.bfloat16) if MMA == "bfloat16" else tile.to(tl.float16)
    return tile


@triton.jit
def _halves(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Two bfloat16 tiles whose sum is the float16 `tile`, exactly."""
    wide = tile.to(tl.float32)
    high = wide.to(tl.bfloat16)
    low = tl.where(tl.abs(wide) < float("inf"), wide - high.to(tl.float32), 0.0)
    return high, low.to(tl.bfloat16)


@triton.jit
def mma(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total` + `left` @ `right`.T, with no operand rounded."""
    if left.dtype.is_fp16() & right.dtype.is_bf16():  # Triton 3.2 cannot compile `and` here
        left, rest = _halves(left)
        total = tl.dot(rest, tl.trans(right), total)
    if left.dtype.is_bf16() & right.dtype.is_fp16():
        right, rest = _halves(right)
        total = tl.dot(left, tl.trans(rest), total)
    PRECISION: tl.constexpr = "ieee" if left.dtype == tl.float32 else None
    return tl.dot(left, tl.trans(right), total, input_precision=PRECISION, out_dtype=total.dtype)


@triton.jit
def mainloop(
    a: tl.tensor,
    a_first: tl.tensor,
    in_a: tl.tensor,
    a_width: tl.tensor,
    a_blocks: tl.tensor,
    a_offsets: tl.tensor,
    a_blocks_right: tl.tensor,
    b: tl.tensor,
    b_first: tl.tensor,
    in_b: tl.tensor,
    b_width: tl.tensor,
    b_blocks: tl.tensor,
    b_offsets: tl.tensor,
    b_blocks_right: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    k: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    SWAPPED: tl.constexpr,
    RAGGED: tl.constexpr,
    MMA: tl.constexpr,
    PROMOTE: tl.constexpr,
    A_DECODE: tl.constexpr = None,
    A_DECODE_SCALES: tl.constexpr = None,
    A_PACKING: tl.constexpr = 1,
    A_BLOCK_K: tl.constexpr = 0,
    B_DECODE: tl.constexpr = None,
    B_DECODE_SCALES: tl.constexpr = None,
    B_PACKING: tl.constexpr = 1,
    B_BLOCK_K: tl.constexpr = 0,
    B_IN_ONE_BLOCK: tl.constexpr = False,
    PLANES: tl.constexpr = None,
    b_zero_points: tl.tensor = None,
    b_right: tl.tensor = 1,
    up_offset: tl.tensor = None,
    meta: tl.tensor = None,
    meta_rows: tl.tensor = None,
) -> tl.tensor:
    """The accumulators of a tile, over the steps of K from `begin` to `end`.

    `load_codes` describes each operand. A row's first block scale is at its entry of `offsets` in
    `blocks`, and B's zero points lie as its scales do. With B_IN_ONE_BLOCK, one scale of B serves
    the tile and joins A's, or one serves its even columns and that at `up_offset` its odd ones.

    SWAPPED accumulates the transpose: B then fills the tensor cores' rows, so that a few tokens
    waste nothing, and it is the operand that Hopper can take from registers once it is decoded.
    With PLANES, "ptx" or "portable", it is decoded as `formats.nibbles` says.
    Every PROMOTE steps, unless that is 0, the sum leaves the tensor cores to be added in float32.
    """
    # The axes that spread a vector over the rows, and one over the columns, across the tile.
    PER_ROW: tl.constexpr = 0 if SWAPPED else 1
    PER_COLUMN: tl.constexpr = 1 - PER_ROW
    A_AFTER: tl.constexpr = A_BLOCK_K != 0 and A_DECODE_SCALES is None
    B_AFTER: tl.constexpr = B_BLOCK_K != 0 and B_DECODE_SCALES is None
    TOTAL: tl.constexpr = tl.int32 if MMA == "int8" else tl.float32
    total = tl.zeros((COLUMNS if SWAPPED else ROWS, ROWS if SWAPPED else COLUMNS), TOTAL)
    promoted = nothing_promoted(total)

    # What is too narrow for the compiler's pipeline is loaded a step ahead.
    A_AHEAD: tl.constexpr = A_DECODE_SCALES is not None
    B_AHEAD: tl.constexpr = B_DECODE_SCALES is not None if PLANES is None else B_AFTER
    ZEROS: tl.constexpr = b_zero_points is not None
    a_next = load_blocks(a_blocks, a_offsets, a_blocks_right, k, begin, A_AHEAD, A_BLOCK_K, STEP)
    b_next = load_blocks(b_blocks, b_offsets, b_blocks_right, k, begin, B_AHEAD, B_BLOCK_K, STEP)
    if PLANES is not None:
        b, b_width = b.to(tl.pointer_type(tl.int16)), b_width // 2
    STORED: tl.constexpr = STEP // B_PACKING if PLANES is None else STEP // 4
    BLOCKS: tl.constexpr = STEP // B_BLOCK_K if B_DECODE_SCALES is not None else 1
    # `getattr` unwraps a STAGES of None for Triton 3.2. Then only the codes are loaded ahead.
    for step in tl.range(begin, end, num_stages=getattr(STAGES, "value", STAGES)):
        a_now, b_now, on = a_next, b_next, step + 1
        a_next = load_blocks(a_blocks, a_offsets, a_blocks_right, k, on, A_AHEAD, A_BLOCK_K, STEP)
        b_next = load_blocks(b_blocks, b_offsets, b_blocks_right, k, on, B_AHEAD, B_BLOCK_K, STEP)
        zeros = load_blocks(
            b_zero_points, b_offsets, b_blocks_right, k, step, ZEROS, B_BLOCK_K, STEP
        )
        x = load_codes(a, a_first, in_a, 1, a_width, step, STEP // A_PACKING, RAGGED)
        y = load_codes(b, b_first, in_b, b_right, b_width, step, STORED, RAGGED)
        if meta is not None:
            y = expand(y, meta, meta_rows, step)
        x = decode_tile(x, a_now, None, A_DECODE, A_DECODE_SCALES, MMA)
        if PLANES is None:
            y = decode_tile(y, b_now, zeros if ZEROS else None, B_DECODE, B_DECODE_SCALES, MMA)
            if SWAPPED:
                x, y = y, x

        if PLANES is not None:
            x0, x1, x2, x3 = token_planes(x)
            joined = zeros
            if B_DECODE_SCALES is not None:  # loaded ahead, they would spoil the planes' layout
                joined = load_blocks(
                    b_blocks, b_offsets, b_blocks_right, k, step, True, B_BLOCK_K, STEP
                )
                joined = B_DECODE_SCALES.value.decode(joined).to(tl.float32)
                joined = tl.broadcast_to(joined[:, :, None], (COLUMNS, BLOCKS, B_BLOCK_K // 4))
                joined = tl.reshape(joined, (COLUMNS, STORED))
            term = tl.zeros_like(total) if B_AFTER else total
            for j in tl.static_range(4):
                tokens = x0 if j == 0 else x1 if j == 1 else x2 if j == 2 else x3
                weights = B_DECODE.value.plane(y, joined, j, MMA == "float16", PLANES == "ptx")
                term = mma(weights, tokens, term) if SWAPPED else mma(tokens, weights, term)
            if B_AFTER:
                total += term * (b_now if SWAPPED else tl.trans(b_now)).to(tl.float32)
            else:
                total = term
        elif A_AFTER or B_AFTER:
            if A_AFTER:
                a_column = tl.cast(step // (A_BLOCK_K // STEP), tl.int64) * a_blocks_right
                a_scale = tl.load(a_blocks + a_offsets + a_column).to(tl.float32)
            if B_AFTER:
                b_column = tl.cast(step // (B_BLOCK_K // STEP), tl.int64) * b_blocks_right
                b_scale = tl.load(b_blocks + b_offsets + b_column).to(tl.float32)
            term = mma(x, y, tl.zeros_like(total))
            if B_IN_ONE_BLOCK:
                scales = tl.expand_dims(a_scale * b_scale, PER_ROW)
                if up_offset is not None:
                    of_up = a_scale * tl.load(b_blocks + up_offset + b_column)
                    is_up = tl.expand_dims(tl.arange(0, COLUMNS) % 2 == 1, PER_COLUMN)
                    scales = tl.where(is_up, tl.expand_dims(of_up, PER_ROW), scales)
                term *= scales
            else:
                if B_AFTER:
                    term *= tl.expand_dims(b_scale, PER_COLUMN)
                if A_AFTER:
                    term *= tl.expand_dims(a_scale, PER_ROW)
            total += term
        elif PROMOTE == 1:
            # Without the limit, the compiler folds this addition back into the dot.
            total += tl.dot(x, tl.trans(y), max_num_imprecise_acc=STEP)
        else:
            total = mma(x, y, total)
        if PROMOTE > 1:  # noqa: SIM102 (the first test is made at compile time)
            if (step - begin) % PROMOTE == PROMOTE - 1:
                total, promoted = promote(total, promoted)
    if PROMOTE > 1:
        total = join(total, promoted)
    return tl.trans(total) if SWAPPED else total
