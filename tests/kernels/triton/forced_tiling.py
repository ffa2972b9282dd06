"""Overrides the dense Triton backend's choice of a tiling."""

from unittest import mock

COMMON = [(16, 64), (64, 64), (64, 128), (128, 128), (128, 256)]


def place(tiling):
    """The tiles that every device has come first."""
    return COMMON.index(tiling[:2]) if tiling[:2] in COMMON else len(COMMON)


def forced_tiling(index, parts=1):
    """Meanwhile products take the device's `index`th tiling, or its last, in so many parts."""
    from qgemm._backends.triton.gemm import tilings

    def choose(device, m, n, k, sums, decoding):
        return sorted(tilings.candidates(device, sums, decoding), key=place)[: index + 1][-1], parts

    def for_sparse(device, m, n, k, a):
        return tilings.sparse_candidates(device, a)[: index + 1][-1], parts

    return mock.patch.multiple(tilings, choose=choose, for_sparse=for_sparse)
