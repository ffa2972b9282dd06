"""A float16 MoE layer whose values pass 65504 on the way to a result that does not."""

import pytest
import torch
from torch.nn.functional import silu

import qgemm

EXPERTS, HIDDEN, INNER = 2, 256, 128


@pytest.mark.parametrize("format", ["fp8", "int8", "fp8_block", "mxfp4"])
@pytest.mark.parametrize("tokens", [1, 2, 40, pytest.param(600, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("w13_size", "w2_size", "router_weight"),
    [(1, 50, 0.01), (30, 1e-4, 1), (1e4, 1e-9, 1)],
    ids=["result", "hidden_units", "gate_and_up"],
)
def test_nothing_overflows_before_the_router_s_weights(
    format, tokens, w13_size, w2_size, router_weight, backend
):
    generator, device = torch.Generator().manual_seed(tokens), backend.device

    def experts(n, k, size):
        values = torch.randn(EXPERTS, n, k, generator=generator).to(device) * size
        if format == "fp8_block":
            return qgemm.quantize(values, format, block=(128, 128))
        return qgemm.quantize(values, format)

    w13, w2 = experts(2 * INNER, HIDDEN, w13_size), experts(HIDDEN, INNER, w2_size)
    x = torch.randn(tokens, HIDDEN, generator=generator).to(device, torch.float16)
    ids = torch.randint(EXPERTS, (tokens, 1), generator=generator).to(device)
    weights = torch.full((tokens, 1), float(router_weight), device=device)

    first, second = (each.dequantize().double()[ids[:, 0]] for each in (w13, w2))
    gate, up = torch.einsum("th,tnh->tn", x.double(), first).chunk(2, 1)
    result = torch.einsum("ti,thi->th", silu(gate) * up, second)
    expected = result * router_weight
    assert max((silu(gate) * up).abs().max(), result.abs().max()) > 65504 > expected.abs().max()

    out = qgemm.fused_moe(x, w13.data, w2.data, w13.scales, w2.scales, weights, ids)
    # E4M3 rounds the tokens and the hidden units by 2.7% each, and the gate's error counts twice.
    assert ((out - expected).norm(dim=1) < 0.12 * expected.norm(dim=1)).all()
