"""2:4 sparsity. Triton has no sparse MMA, so expanding codes saves traffic but no arithmetic."""

import triton
import triton.language as tl

from qgemm._core import sparsity

CHUNK_BYTES = tl.constexpr(sparsity.CHUNK_BYTES)


@triton.jit
def expand(kept: tl.tensor, meta: tl.tensor, meta_rows: tl.tensor, step: tl.tensor) -> tl.tensor:
    """One step's codes from the half that is `kept`. `meta` points at each row's first byte.

    A byte places the codes of two groups of four. The metadata is padded to whole steps.
    """
    ROWS: tl.constexpr = kept.shape[0]
    STEP: tl.constexpr = 2 * kept.shape[1]
    places = tl.arange(0, STEP // 8)[None, :]
    chunks = (places // CHUNK_BYTES).to(tl.int64) * CHUNK_BYTES
    meta = meta[:, None] + (chunks * meta_rows + places % CHUNK_BYTES)
    pairs = tl.load(meta + tl.cast(step, tl.int64) * (STEP // 8) * meta_rows).to(tl.int32)
    nibbles = tl.reshape(tl.join(pairs & 15, pairs >> 4), (ROWS, STEP // 4))

    bits = kept.to(tl.int16 if kept.dtype.is_standard_floating() else tl.int8, bitcast=True)
    first, second = tl.split(tl.reshape(bits, (ROWS, STEP // 4, 2)))
    low, high, zero = nibbles & 3, nibbles >> 2, tl.zeros_like(first)
    # The first value lies before the second, so each has three places that it can be in.
    at_0 = tl.where(low == 0, first, zero)
    at_1 = tl.where(low == 1, first, tl.where(high == 1, second, zero))
    at_2 = tl.where(low == 2, first, tl.where(high == 2, second, zero))
    at_3 = tl.where(high == 3, second, zero)
    codes = tl.reshape(tl.join(tl.join(at_0, at_2), tl.join(at_1, at_3)), (ROWS, STEP))
    return codes.to(kept.dtype, bitcast=True)
