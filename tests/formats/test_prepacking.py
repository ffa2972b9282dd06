"""Hopper's order of weights: where each code goes, and that nothing is lost on the way back."""

import pytest
import torch

from qgemm._core.prepacking import WHOLE_ROW, Layout, pack, unpack

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
LAYOUTS = [
    *(
        (Layout(element, group, False), dtype)
        for element in ("int4", "uint4", "int8", "e4m3")
        for group in (32, 128, WHOLE_ROW)
        for dtype in FLOATS
    ),
    (Layout("int4", 128, True), torch.bfloat16),
    *((Layout("uint4", group, True), torch.float16) for group in (32, WHOLE_ROW)),
    *((Layout("e2m1", 32, fp8_tokens), torch.uint8) for fp8_tokens in (False, True)),
    (Layout("e5m2", 32, False), torch.uint8),
    (Layout("e2m1", 16, False), torch.float8_e4m3fn),
]


def any_bits(shape, dtype, generator):
    *leading, columns = shape
    size = (*leading, columns * dtype.itemsize)
    return torch.randint(256, size, dtype=torch.uint8, generator=generator).view(dtype)


@pytest.mark.parametrize(("layout", "dtype"), LAYOUTS, ids=str)
@pytest.mark.parametrize("shape", [(1, 1), (37, 301), (3, 16, 256)], ids=str)
def test_any_bits_come_back(layout, dtype, shape):
    *rows, k = shape
    generator = torch.Generator().manual_seed(k)
    codes = any_bits((*rows, (k + 1) // 2 if layout.is_4_bit else k), torch.uint8, generator)
    scales = any_bits((*rows, -(-k // (layout.group or k))), dtype, generator)
    zero_points = None
    if layout.element == "uint4":
        zero_points = any_bits(scales.shape, torch.uint8, generator) % 16

    found = unpack(layout, pack(layout, codes, scales, zero_points, torch.ones(1)), k)

    assert torch.equal(found[0], codes)
    torch.testing.assert_close(found[1].double(), scales.double(), rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(found[2], zero_points)


@pytest.mark.parametrize(
    ("layout", "value_at"),
    [
        (Layout("uint4", 32, False), lambda t, j: 8 * (j % 4) + 2 * t + j // 4),
        (Layout("e4m3", 32, False), lambda t, j: 8 * (j // 2) + 2 * t + j % 2),
        (Layout("int4", 32, True), lambda t, j: 16 * (j // 4) + 4 * t + j % 4),
    ],
)
def test_each_thread_finds_its_part_of_wgmmas_operand_in_one_word(layout, value_at):
    bits = 4 if layout.is_4_bit else 8
    count = 128 // bits
    codes = torch.eye(count, dtype=torch.uint8)
    if bits == 4:
        codes = codes[:, ::2] + 16 * codes[:, 1::2]
    words = pack(layout, codes, torch.ones(count, 1)).data.view(torch.int32)
    for t in range(4):
        for j in range(32 // bits):
            assert words[value_at(t, j), t] == 1 << bits * j


def test_a_channels_largest_scale_moves_to_the_top_binade():
    scales = torch.tensor([[0.375, -3.0], [2.0**-20, 0.0], [1.0, torch.inf]], dtype=torch.float16)
    codes = torch.zeros(3, 32, dtype=torch.uint8)
    _, records, channel_scales = pack(Layout("int4", 32, False), codes, scales)
    assert records[:, :2, 0].t().tolist() == [[6144.0, -49152.0], [32768.0, 0.0]]
    assert channel_scales[:2].tolist() == [2.0, 2.0**-20] and channel_scales[2].isnan()
