"""The stored layout of a 2:4 weight [N, K], as docs/formats.md gives it.

It is written once, in torch ops that never wait for the device, so all backends have one layout.
"""

import torch
from torch import Tensor

from qgemm._core import checks, limits
from qgemm._core.sizes import ceil_div, strips

GROUP = 4  # values along K, of which two are kept
CHUNK_BYTES = 8  # of one row in one chunk of the metadata: a nibble for each group in 64 of K

_CHUNK_GROUPS = 2 * CHUNK_BYTES
_CHUNK_MULTIPLE, _ROW_MULTIPLE = 4, 16  # the metadata is padded to whole tiles of the Hopper kernel
_FIRST_TWO = 0b0100  # the nibble of positions 0 and 1


def meta_shape(n: int, k: int) -> tuple[int, int, int]:
    chunks = _CHUNK_MULTIPLE * ceil_div(k, _CHUNK_MULTIPLE * _CHUNK_GROUPS * GROUP)
    return chunks, _ROW_MULTIPLE * ceil_div(n, _ROW_MULTIPLE), CHUNK_BYTES


def check_weight(name: str, weight: Tensor) -> None:
    checks.dtype(name, weight, checks.OPERANDS)
    if weight.dim() != 2 or weight.shape[1] % GROUP:
        raise checks.bad_shape(name, weight, "shape (N, K), where K is a multiple of 4")
    limits.matrix(name, weight.shape)


def compressed_size(bt_nzs: Tensor, bt_meta: Tensor) -> tuple[int, int]:
    """Check the two parts of a compressed weight, and return its N and K."""
    checks.dtype("bt_nzs", bt_nzs, checks.OPERANDS)
    checks.dtype("bt_meta", bt_meta, (torch.uint8,))
    if bt_nzs.dim() != 2 or bt_nzs.shape[1] % 2:
        raise checks.bad_shape("bt_nzs", bt_nzs, "shape (N, K/2), where K is a multiple of 4")
    n, half = bt_nzs.shape
    limits.matrix("bt_nzs, decompressed,", (n, 2 * half))
    shape = meta_shape(n, 2 * half)
    if bt_meta.shape != shape:
        raise checks.bad_shape("bt_meta", bt_meta, f"shape {shape}", bt_nzs=bt_nzs)
    return n, 2 * half


def check_positions(name: str, meta: Tensor, n: int, k: int) -> None:
    """Check the nibbles of an [n, k] weight, if they can be read with no wait for a device."""
    if not meta.is_cpu or torch.compiler.is_compiling():
        return
    for rows in strips(n if k else 0, k):
        pairs = meta[:, rows].transpose(0, 1)
        nibbles = torch.stack((pairs & 15, pairs >> 4), 3).flatten(1)[:, : ceil_div(k, GROUP)]
        if (bad := nibbles & 3 >= nibbles >> 2).any():
            row, group = bad.nonzero()[0].tolist()
            raise ValueError(
                f"{name} has the nibble {int(nibbles[row, group]):#x} for group {group} of row "
                f"{rows.start + row}. Its positions must ascend, as qgemm.sparse.compress gives."
            )


def first_two(kept: Tensor) -> Tensor:
    """The metadata that puts the values `kept` [N, K/2] first in their groups."""
    shape = meta_shape(kept.shape[0], 2 * kept.shape[1])
    return kept.new_full(shape, _FIRST_TWO | _FIRST_TWO << 4, dtype=torch.uint8)


def bits(values: Tensor) -> Tensor:
    """A view as integers, which every device can select and move, as it may not FP8."""
    return values.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[values.itemsize])


def groups(matrix: Tensor) -> Tensor:
    return matrix.unflatten(1, (matrix.shape[1] // GROUP, GROUP))


def is_nonzero(values: Tensor) -> Tensor:
    """NaN is, and -0.0 is not."""
    if not values.is_floating_point():
        return values != 0
    return bits(values) & torch.iinfo(bits(values).dtype).max != 0


def prune(weight: Tensor) -> Tensor:
    """Keep the two largest magnitudes of each group, the earlier of equals, and NaN first."""
    pruned = weight.detach().clone(memory_format=torch.contiguous_format)
    matrix = pruned.view(weight.shape[:-1].numel(), weight.shape[-1])
    for rows in strips(*matrix.shape):
        sizes = groups(matrix[rows].float().abs().nan_to_num_(torch.inf, torch.inf))
        beaten = torch.zeros_like(sizes, dtype=torch.uint8)
        for place in range(GROUP):
            rival = sizes[..., place, None]
            beaten[..., :place] += rival > sizes[..., :place]
            beaten[..., place + 1 :] += rival >= sizes[..., place + 1 :]
        bits(matrix)[rows].masked_fill_(beaten.flatten(1) >= 2, 0)
    return pruned


def compress(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Keep each group's first two non-zeros, and its first zeros in place of those it lacks."""
    n, k = weight.shape
    kept = weight.new_empty(n, k // 2)
    meta = first_two(kept)
    for rows in strips(n if k else 0, k):
        a, b, c, d = groups(is_nonzero(weight[rows])).unbind(2)
        early = (a & b) | ~(c | d)
        first = torch.where(early | a, 0, torch.where(b, 1, 2 * (c & d).byte()))
        second = torch.where(early, 1, 3 - (c & (a | b | ~d)).byte())
        places = torch.stack((first, second), 2).long()
        bits(kept)[rows] = groups(bits(weight[rows])).gather(2, places).flatten(1)

        nibbles = meta.new_full((len(first), len(meta) * _CHUNK_GROUPS), _FIRST_TWO)
        nibbles[:, : k // GROUP] = first | second << 2
        pairs = nibbles[:, 0::2] | nibbles[:, 1::2] << 4
        meta[:, rows] = pairs.unflatten(1, (len(meta), CHUNK_BYTES)).transpose(0, 1)
    return kept, meta


def decompress(kept: Tensor, meta: Tensor) -> Tensor:
    """`meta` may be any slice of rows that starts where `kept` does."""
    n, k = kept.shape[0], 2 * kept.shape[1]
    weight = bits(kept).new_zeros(n, k)
    for rows in strips(n if k else 0, k):
        pairs = meta[:, rows].transpose(0, 1).flatten(1)
        places = torch.stack([pairs >> shift & 3 for shift in (0, 2, 4, 6)], 2).flatten(1)
        shape = len(pairs), k // GROUP, 2
        places = places[:, : k // 2].long().view(shape)
        groups(weight[rows]).scatter_(2, places, bits(kept)[rows].reshape(shape))
    return weight.view(kept.dtype)
