"""The loop over K of the dense and the grouped GEMM, for every pair of formats.

A format reaches it as a `formats.Decoder`. MMA names the element that the tensor cores multiply in.
"""

import triton
import triton.language as tl

from qgemm._backends.triton.formats.nibbles import multiply
from qgemm._backends.triton.formats.sparse import expand
from qgemm._backends.triton.gemm.promotion import add_scaled, join, nothing_promoted, promote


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
    DECODER: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """One step's scales or zero points, [rows, blocks]; or 0 if they are not WANTED."""
    BLOCK_K: tl.constexpr = DECODER.value.block_k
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
def _in_blocks(tile: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    return tl.reshape(tile, (tile.shape[0], COUNT, tile.shape[1] // COUNT))


@triton.jit
def _in_slices(tile: tl.tensor, SLICES: tl.constexpr) -> tl.tensor:
    return tl.permute(_in_blocks(tile, SLICES), (1, 0, 2))


@triton.jit
def decode_tile(
    tile: tl.tensor, scales: tl.tensor, zeros: tl.tensor, DECODER: tl.constexpr, MMA: tl.constexpr
) -> tl.tensor:
    if DECODER.value.decode is not None:
        TYPE: tl.constexpr = tl.bfloat16 if MMA == "bfloat16" else tl.float16
        SHRINK: tl.constexpr = 1.0 / DECODER.value.headroom
        PTX: tl.constexpr = DECODER.value.ptx
        if PTX:
            tile = DECODER.value.decode(tile, TYPE)
        else:
            tile = DECODER.value.decode(tile).to(tl.float32)
        if zeros is not None:
            zeros = zeros.to(tl.float32) * (SHRINK if PTX else 1.0)
            zeros = zeros.to(tile.dtype)[:, :, None]
            tile = tl.reshape(_in_blocks(tile, zeros.shape[1]) - zeros, tile.shape)
        if DECODER.value.decode_scales is not None:
            scales = DECODER.value.decode_scales(scales).to(tl.float32) * SHRINK
            scales = scales.to(tile.dtype)[:, :, None]
            tile = tl.reshape(multiply(_in_blocks(tile, scales.shape[1]), scales), tile.shape)
        elif not PTX:
            tile *= SHRINK
        tile = tile.to(TYPE)
    return tile


@triton.jit
def _halves(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Two bfloat16 tiles whose sum is the float16 `tile`, exactly."""
    wide = tile.to(tl.float32)
    high = wide.to(tl.bfloat16)
    low = tl.where(tl.abs(wide) < float("inf"), wide - high.to(tl.float32), 0.0)
    return high, low.to(tl.bfloat16)


@triton.jit
def _transposed(tile: tl.tensor) -> tl.tensor:
    return tl.trans(tile) if len(tile.shape) == 2 else tl.permute(tile, (0, 2, 1))


@triton.jit
def mma(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total` + `left` @ `right`.T, with no operand rounded."""
    if left.dtype.is_fp16() & right.dtype.is_bf16():  # Triton 3.2 cannot compile `and` here
        left, rest = _halves(left)
        total = tl.dot(rest, _transposed(right), total)
    if left.dtype.is_bf16() & right.dtype.is_fp16():
        right, rest = _halves(right)
        total = tl.dot(left, _transposed(rest), total)
    PRECISION: tl.constexpr = "ieee" if left.dtype == tl.float32 else None
    right = _transposed(right)
    return tl.dot(left, right, total, input_precision=PRECISION, out_dtype=total.dtype)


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
    A: tl.constexpr,
    B: tl.constexpr,
    B_IN_ONE_BLOCK: tl.constexpr = False,
    SLICES: tl.constexpr = 1,
    b_zeros: tl.tensor = None,
    b_right: tl.tensor = 1,
    up_offset: tl.tensor = None,
    meta: tl.tensor = None,
    meta_rows: tl.tensor = None,
    PACKED: tl.constexpr = False,
) -> tl.tensor:
    """The accumulators of a tile, over the steps of K from `begin` to `end`.

    `load_codes` describes each operand. A row's first block scale is at its entry of `offsets` in
    `blocks`, and B's zero points lie as its scales do. With B_IN_ONE_BLOCK, one scale of B serves
    the tile and joins A's, or one serves its even columns and that at `up_offset` its odd ones.

    SWAPPED accumulates the transpose: B then fills the tensor cores' rows, so that a few tokens
    waste nothing, and it is the operand that Hopper can take from registers once it is decoded.
    With SLICES, the warps share out each step's K, not the tile, so that none loads the tokens that
    another does. A slice lies in one block of B, and has its own accumulators until the end.
    Every PROMOTE steps, unless that is 0, the sum leaves the tensor cores to be added in float32.
    """
    # The axes that spread a vector over the rows, and one over the columns, across the tile.
    PER_ROW: tl.constexpr = 0 if SWAPPED else 1
    PER_COLUMN: tl.constexpr = 1 - PER_ROW
    # Block scales either join the values, or multiply each step's product AFTER it, in float32.
    A_FOLDS: tl.constexpr = A.value.decode_scales is not None
    B_FOLDS: tl.constexpr = B.value.decode_scales is not None
    A_BLOCK: tl.constexpr = A.value.block_k
    B_BLOCK: tl.constexpr = B.value.block_k
    A_AFTER: tl.constexpr = A_BLOCK != 0 and not A_FOLDS
    B_AFTER: tl.constexpr = B_BLOCK != 0 and not B_FOLDS
    TOTAL: tl.constexpr = tl.int32 if MMA == "int8" else tl.float32
    total = tl.zeros((COLUMNS if SWAPPED else ROWS, ROWS if SWAPPED else COLUMNS), TOTAL)
    if SLICES > 1:
        total = tl.zeros((SLICES, total.shape[0], total.shape[1]), TOTAL)
    promoted = nothing_promoted(total, PACKED)

    # What is too narrow for the compiler's pipeline is loaded a step ahead.
    B_AHEAD: tl.constexpr = B_FOLDS or (SLICES > 1 and B_AFTER)
    ZEROS: tl.constexpr = b_zeros is not None
    a_next = load_blocks(a_blocks, a_offsets, a_blocks_right, k, begin, A_FOLDS, A, STEP)
    b_next = load_blocks(b_blocks, b_offsets, b_blocks_right, k, begin, B_AHEAD, B, STEP)
    z_next = load_blocks(b_zeros, b_offsets, b_blocks_right, k, begin, ZEROS, B, STEP)
    # `getattr` unwraps a STAGES of None for Triton 3.2. Then only the codes are loaded ahead.
    for step in tl.range(begin, end, num_stages=getattr(STAGES, "value", STAGES)):
        a_now, b_now, zeros, on = a_next, b_next, z_next, step + 1
        a_next = load_blocks(a_blocks, a_offsets, a_blocks_right, k, on, A_FOLDS, A, STEP)
        b_next = load_blocks(b_blocks, b_offsets, b_blocks_right, k, on, B_AHEAD, B, STEP)
        z_next = load_blocks(b_zeros, b_offsets, b_blocks_right, k, on, ZEROS, B, STEP)
        x = load_codes(a, a_first, in_a, 1, a_width, step, STEP // A.value.packing, RAGGED)
        y = load_codes(b, b_first, in_b, b_right, b_width, step, STEP // B.value.packing, RAGGED)
        if meta is not None:
            y = expand(y, meta, meta_rows, step)
        x = decode_tile(x, a_now, None, A, MMA)
        y = decode_tile(y, b_now, zeros if ZEROS else None, B, MMA)
        if SLICES > 1:
            x, y = _in_slices(x, SLICES), _in_slices(y, SLICES)
        if SWAPPED:
            x, y = y, x

        if SLICES > 1 and B_AFTER:
            scales = tl.expand_dims(tl.trans(b_now).to(tl.float32), 1 + PER_COLUMN)
            total += mma(x, y, tl.zeros_like(total)) * scales
        elif A_AFTER or B_AFTER:
            if A_AFTER:
                a_column = tl.cast(step // (A_BLOCK // STEP), tl.int64) * a_blocks_right
                a_scale = tl.load(a_blocks + a_offsets + a_column).to(tl.float32)
            if B_AFTER:
                b_column = tl.cast(step // (B_BLOCK // STEP), tl.int64) * b_blocks_right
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
            if tl.where(on < end, (step - begin) % PROMOTE, 0) == PROMOTE - 1:  # `join` follows
                total, promoted = promote(total, promoted)
    if PROMOTE > 1:
        total = join(total, promoted)
    if SLICES > 1:
        total = tl.sum(total, 0)
    return tl.trans(total) if SWAPPED else total


@triton.jit
def _scales(blocks: tl.tensor, right: tl.tensor, block: tl.tensor, count: tl.tensor) -> tl.tensor:
    addresses = blocks + tl.cast(block, tl.int64) * right
    return tl.load(addresses, mask=block < count, other=0.0).to(tl.float32)


@triton.jit
def _product(x: tl.tensor, y: tl.tensor, SWAPPED: tl.constexpr) -> tl.tensor:
    return tl.dot(y, tl.trans(x)) if SWAPPED else tl.dot(x, tl.trans(y))


@triton.jit
def paired_mainloop(
    a: tl.tensor,
    top: tl.tensor,
    a_blocks: tl.tensor,
    a_right: tl.tensor,
    b: tl.tensor,
    left: tl.tensor,
    b_blocks: tl.tensor,
    b_right: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    k: tl.tensor,
    COLUMNS: tl.constexpr,
    SWAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """`mainloop` for descriptors of FP8 in blocks, two a step, so that the tensor cores wait less.

    `a_blocks` points at each row's first scale, and `b_blocks` at the tile's. Triton waits for a
    product at once, unless only the next step uses it. So a step's second is scaled there.
    """
    PER_ROW: tl.constexpr = 0 if SWAPPED else 1
    ROWS: tl.constexpr = a_blocks.shape[0]
    total = tl.zeros((COLUMNS if SWAPPED else ROWS, ROWS if SWAPPED else COLUMNS), tl.float32)
    last, scales = tl.zeros_like(total), tl.zeros((ROWS,), tl.float32)
    blocks = tl.cdiv(k, BLOCK)
    a_one = _scales(a_blocks, a_right, 2 * begin, blocks)
    b_one = _scales(b_blocks, b_right, 2 * begin, blocks)
    a_two = _scales(a_blocks, a_right, 2 * begin + 1, blocks)
    b_two = _scales(b_blocks, b_right, 2 * begin + 1, blocks)
    for step in range(begin, end):
        start, one, two = step * (2 * BLOCK), a_one * b_one, a_two * b_two
        a_one = _scales(a_blocks, a_right, 2 * step + 2, blocks)
        b_one = _scales(b_blocks, b_right, 2 * step + 2, blocks)
        a_two = _scales(a_blocks, a_right, 2 * step + 3, blocks)
        b_two = _scales(b_blocks, b_right, 2 * step + 3, blocks)
        x, y = a.load([top, start]), b.load([left, start])
        x_two, y_two = a.load([top, start + BLOCK]), b.load([left, start + BLOCK])
        first = _product(x, y, SWAPPED)
        total = add_scaled(total, last, tl.expand_dims(scales, PER_ROW))
        last, scales = _product(x_two, y_two, SWAPPED), two
        total = add_scaled(total, first, tl.expand_dims(one, PER_ROW))
    total += last * tl.expand_dims(scales, PER_ROW)
    return tl.trans(total) if SWAPPED else total
