"""Overrides the dense Triton backend's choice of a tiling."""

from unittest import mock


def forced_tiling(index, parts=1):
    """Meanwhile products take the device's `index`th tiling, or its last, in so many parts."""
    from qgemm._backends.triton.gemm import tilings

    def choose(device, m, n, k, sums, decoding):
        return list(tilings.candidates(device, sums, decoding))[: index + 1][-1], parts

    return mock.patch.object(tilings, "choose", choose)
