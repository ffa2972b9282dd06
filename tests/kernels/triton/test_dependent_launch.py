"""Kernels that may start before the one whose result they read has ended."""

import pytest
import torch

import qgemm
from tests.kernels.triton.forced_tiling import forced_tiling
from tests.support.operands import BF16, E4M3

pytestmark = [pytest.mark.triton, pytest.mark.gpu]

LINKS, WIDTH = 24, 2048


def check_chain(link, m, dtype, device):
    """Each link shuffles the columns of the last one's result. A graph leaves no gaps."""
    generator = torch.Generator().manual_seed(m)
    order = torch.randperm(WIDTH, generator=generator)
    shuffle = torch.eye(WIDTH)[order].to(dtype).to(device).t()
    first, graph = torch.zeros(m, WIDTH, device=device).to(dtype), torch.cuda.CUDAGraph()
    with qgemm.backend("triton"):
        link(first, shuffle)
        with torch.cuda.graph(graph):
            last = first
            for _ in range(LINKS):
                last = link(last, shuffle)
    for _ in range(5):
        expected = torch.randint(16, (m, WIDTH), generator=generator).float()
        first.copy_(expected.to(dtype))
        graph.replay()
        for _ in range(LINKS):
            expected = expected[:, order]
        assert torch.equal(last.float().cpu(), expected)


@pytest.mark.parametrize(("m", "index", "splits"), [(5, 0, 1), (5, 0, 4), (200, 3, 1)])
def test_a_gemm_waits_for_the_one_before(device, m, index, splits):
    one = torch.ones(1, device=device)
    with forced_tiling(index, splits):
        check_chain(
            lambda a, b: qgemm.scaled_mm(a, b, one, one, E4M3, out_scale=one), m, E4M3, device
        )


@pytest.mark.parametrize("kernel", [None, "pointers"])
def test_addmm_waits_for_the_one_before(device, kernel):
    zero = torch.zeros(WIDTH, dtype=BF16, device=device)
    check_chain(lambda a, b: qgemm.addmm(zero, a, b, kernel=kernel), 200, BF16, device)
