"""bfloat16 tokens at either end of their range, under scales that bring the result back."""

import pytest
import torch
from torch.nn.functional import silu

import qgemm
from tests.support import format_oracles

WEIGHTS = {
    "int4": ("int4", (1, 128)),
    "uint4": ("uint4", (1, 32)),
    "int4_row": ("int4", (1, 256)),
    "nvfp4": ("nvfp4", None),
    "mxfp4": ("mxfp4", None),
    "mxfp8": ("mxfp8_e5m2", None),
    "int8": ("int8", None),
    "fp8": ("fp8", None),
    "fp8_e5m2": ("fp8_e5m2", None),
    "fp8_block": ("fp8_block", (128, 128)),
}
each_weight = pytest.mark.parametrize("kind", WEIGHTS)
each_size = pytest.mark.parametrize(
    ("x_size", "size"), [(2.0**127, 2.0**-60), (2.0**-110, 2.0**60)]
)


def prepacked(kind, values, device):
    format, block = WEIGHTS[kind]
    weight = qgemm.quantize(values.to(device), format, block=block)
    return qgemm.prepack(weight, activations="16bit"), weight.to("cpu")


def draw(*shape):
    """Of one sign, so that sums grow as fast as they can."""
    return 0.5 + torch.rand(shape, generator=torch.Generator().manual_seed(sum(shape))) / 2


@each_weight
@each_size
@pytest.mark.parametrize("tokens", [2, pytest.param(600, marks=pytest.mark.gpu)])
def test_linear(kind, x_size, size, tokens, backend):
    packed, weight = prepacked(kind, draw(max(tokens, 24), 256) * size, backend.device)
    x = (draw(tokens, 256) * x_size).bfloat16()
    expected = x.double() @ format_oracles.values(weight).t()
    result = qgemm.linear(x.to(backend.device), packed).cpu()
    torch.testing.assert_close(result.double(), expected, rtol=2**-7, atol=0)


@each_weight
@pytest.mark.parametrize("tokens", [1, pytest.param(40, marks=pytest.mark.gpu)])
def test_a_moe_layer(kind, tokens, backend):
    device, x = backend.device, (draw(tokens, 256) * 2.0**127).bfloat16()
    w13, first = prepacked(kind, draw(1, 512, 256) * 2.0**-75, device)
    w2, second = prepacked(kind, draw(1, 256, 256) * 2.0**-60, device)
    gate, up = (x.double() @ first.dequantize()[0].double().t()).chunk(2, 1)
    expected = (silu(gate) * up) @ second.dequantize()[0].double().t()
    ids = torch.zeros(tokens, 1, dtype=torch.int32, device=device)
    result = qgemm.fused_moe(x.to(device), w13, w2, None, None, ids + 1.0, ids).cpu()
    torch.testing.assert_close(result.double(), expected, rtol=2**-5, atol=0)
