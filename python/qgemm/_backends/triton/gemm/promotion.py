"""Moves FP8 sums out of the tensor cores, which keep few of their bits, before they lose 2%.

Only NVIDIA's cards multiply FP8, so the assembly is PTX.
"""

import triton
import triton.language as tl

from qgemm._backends.triton.runtime.launch import INTERPRETED

# Of K. On an H100, positive terms lose 1.5% over this many, and twice that over twice as many.
INTERVAL = 1024
# Up to this K, what a packed promotion leaves in the accumulators is small beside one interval.
LONGEST_PACKED = 2**16
_INTERPRETED = tl.constexpr(INTERPRETED)


@triton.jit
def _pairs(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The even and the odd columns, which one thread holds side by side."""
    return tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))


@triton.jit
def _pack(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    if _INTERPRETED:
        low = tl.clamp(low, -3e38, 3e38, tl.PropagateNan.ALL).to(tl.int32, bitcast=True)
        high = tl.clamp(high, -3e38, 3e38, tl.PropagateNan.ALL).to(tl.int32, bitcast=True)
        words = (low >> 16) & 0xFFFF | high & -0x10000
    else:
        PTX: tl.constexpr = "cvt.rn.satfinite.bf16x2.f32 $0, $2, $1;"  # an infinity stays behind
        words = tl.inline_asm_elementwise(PTX, "=r,r,r", [low, high], tl.int32, True, 1)
    return words


@triton.jit
def _unpack(words: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    low, high = words << 16, words & -0x10000
    return low.to(tl.float32, bitcast=True), high.to(tl.float32, bitcast=True)


@triton.jit
def nothing_promoted(total: tl.tensor, PACKED: tl.constexpr) -> tl.tensor:
    """A tile that leaves no registers for a second of float32 gets one of PACKED bfloat16."""
    if PACKED:
        promoted = tl.zeros((total.shape[0], total.shape[1] // 2), tl.int32)
    else:
        promoted = tl.zeros_like(total)
    return promoted


@triton.jit
def promote(total: tl.tensor, promoted: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Two tiles with the same sum, which is all in the second, but for what bfloat16 drops."""
    if promoted.dtype == tl.int32:
        even, odd = _pairs(join(total, promoted))
        promoted = _pack(even, odd)
        low, high = _unpack(promoted)
        total = tl.reshape(tl.join(even - low, odd - high), total.shape)
    elif _INTERPRETED:
        total, promoted = tl.zeros_like(total), promoted + total
    else:
        # Outside an asm, the compiler would hoist the zeros out of their branch, onto accumulators
        # that an MMA is still writing.
        PTX: tl.constexpr = "add.f32 $1, $2, $3; mov.b32 $0, 0;"
        total, promoted = tl.inline_asm_elementwise(
            PTX, "=r,=r,r,r", [total, promoted], (tl.float32, tl.float32), True, 1
        )
    return total, promoted


@triton.jit
def join(total: tl.tensor, promoted: tl.tensor) -> tl.tensor:
    if promoted.dtype == tl.int32:
        low, high = _unpack(promoted)
        promoted = tl.reshape(tl.join(low, high), total.shape)
    return total + promoted


@triton.jit
def add_scaled(total: tl.tensor, term: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """In its place among the MMAs: after the next, `term`'s registers would be written again."""
    if _INTERPRETED:
        total += term * scales
    else:
        PTX: tl.constexpr = "fma.rn.f32 $0, $1, $2, $3;"
        total = tl.inline_asm_elementwise(
            PTX, "=f,f,f,f", [term, scales, total], tl.float32, False, 1
        )
    return total
