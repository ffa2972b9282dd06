"""What a release has saved, every later one opens, and computes the stored result from."""

import functools
import gzip
import io
from pathlib import Path

import pytest
import torch

import qgemm
from qgemm._core.formats import FORMATS, SCHEMES

FILES = sorted(Path(__file__).with_name("stored").glob("*.pt.gz"))


@functools.cache
def opened(path):
    return torch.load(io.BytesIO(gzip.decompress(path.read_bytes())), weights_only=True)


@pytest.fixture(params=FILES, ids=lambda path: path.name)
def stored(request):
    return opened(request.param)


def assert_same_but_for_rounding(result, expected, name, slack=0):
    """One step of bfloat16, and 2^-9 of the largest sum for the tensor cores' own FP8 sums."""
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape), name
    expected = expected.double()
    bound = 2**-7 * expected.abs() + 2**-9 * expected.abs().max() + slack
    assert ((result.cpu() - expected).abs() <= bound).all(), name


def test_every_format_has_a_sample():
    def names(kind):
        return {name for path in FILES for name in opened(path)[kind]}

    assert names("tensor") >= set(FORMATS)
    assert names("linear") >= set(SCHEMES)
    assert names("experts") >= {scheme.experts.name for scheme in SCHEMES.values()}


def weights_rounding(scheme):
    """Hopper rounds a group's code times its scale to the type of the activations."""
    if not (scheme.weight.groups and scheme.weight.block):
        return 0
    return 2**-8 if scheme.activation is None else 2**-4


def test_a_linear_layers_state_dict(stored, backend):
    x = stored["x"].to(backend.device)
    for format, (state, expected) in stored["linear"].items():
        sizes = x.shape[1], expected.shape[1]
        layer = qgemm.nn.Linear(*sizes, True, format, device=x.device, dtype=x.dtype)
        layer.load_state_dict(state)
        slack = 0
        if backend.name == "hopper":
            slack = (
                weights_rounding(SCHEMES[format]) * x.float().abs() @ layer.weight.float().abs().T
            )
        assert_same_but_for_rounding(layer(x), expected, format, torch.as_tensor(slack).cpu())


def test_the_experts_state_dict(stored):
    """On the CPU alone, since backends may quantize the values between the GEMMs otherwise."""
    x = stored["x"]
    for format, (state, expected) in stored["experts"].items():
        count, rows = state["gate_up_proj.bias"].shape
        layer = qgemm.nn.Experts(count, x.shape[1], rows // 2, True, format, dtype=x.dtype)
        layer.load_state_dict(state)
        assert_same_but_for_rounding(layer(x, *stored["routing"]), expected, format)


def test_a_quantized_tensor(stored, backend):
    x = stored["x"].to(backend.device)
    for name, (tensor, first_and_last_rows, expected) in stored["tensor"].items():
        assert torch.equal(tensor.dequantize()[[0, -1]], first_and_last_rows), name
        result = qgemm.matmul(x, tensor.to(x.device).t(), torch.float32)
        assert_same_but_for_rounding(result, expected, name)


def test_a_sparse_weight(stored, backend):
    one = torch.ones(1, device=backend.device)
    for name, (a, bt_nzs, bt_meta, expected) in stored["sparse"].items():
        weight = qgemm.sparse.decompress(bt_nzs, bt_meta)
        torch.testing.assert_close((a.double() @ weight.double().T).float(), expected)
        out = torch.empty_like(expected, device=backend.device)
        operands = (tensor.to(backend.device) for tensor in (a, bt_nzs, bt_meta))
        torch.ops.qgemm.cutlass_scaled_sparse_mm(out, *operands, one, one)
        assert_same_but_for_rounding(out, expected, name)
