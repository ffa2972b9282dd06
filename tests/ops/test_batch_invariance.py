"""Under `batch_invariant`, a token's bits are the same alone, and at any place in any batch."""

import threading

import pytest
import torch

import qgemm
from qgemm._core import invariance
from qgemm._core.formats import SCHEMES
from tests.support import oracles
from tests.support.mixed_cases import EXPERT_SCHEMES
from tests.support.operands import BF16, E4M3, FP16, FP32, Draw

# Each batch is a run of the largest, so its tokens are at other places, among other tokens.
BATCHES = [1, 2, 3, 5, 8, 16, 17, 40, 64, 100, 128, 200, 300, 512, 1000, 2048, 4100]


def sizes(backend, small, large):
    """The most tokens, and a layer's sizes. Only the native kernels are quick enough for more."""
    if backend.name == "hopper":
        return 8192, *large
    return 600 if backend.device.type == "cuda" and backend.name == "triton" else 19, *small


def verify(run, *by_token):
    most = len(by_token[0])
    with qgemm.batch_invariant(), torch.no_grad():
        whole = run(*by_token)
        assert whole.isfinite().all() and whole.any()
        for count in (each for each in BATCHES if each < most):
            if not by_token[0].is_cuda and count not in (1, 17):
                continue
            rows = slice((most - count) * 2 // 3, (most - count) * 2 // 3 + count)
            oracles.assert_same(run(*(each[rows] for each in by_token)), whole[rows])


@pytest.mark.parametrize("format", SCHEMES)
@pytest.mark.parametrize("dtype", [BF16, pytest.param(FP16, marks=pytest.mark.gpu)])
def test_a_linear_layer(format, dtype, backend):
    most, n, k = sizes(backend, (40, 1280), (1536, 4480))
    torch.manual_seed(0)
    layer = qgemm.nn.Linear.from_float(torch.nn.Linear(k, n).to(backend.device, dtype), format)
    verify(layer, Draw(0).normal(most, k, dtype=dtype).to(backend.device))


@pytest.mark.parametrize("format", EXPERT_SCHEMES)
@pytest.mark.parametrize("activation", ["silu", pytest.param("gelu", marks=pytest.mark.gpu)])
def test_a_moe_layer(format, activation, backend):
    most, hidden, inner = sizes(backend, (128, 32), (2304, 1152))
    draw, device, scheme = Draw(1), backend.device, SCHEMES[format]
    block = (128, 128) if format == "fp8_block" else None
    tokens = "16bit" if scheme.activation is None else "fp8" if format.endswith("a8") else None
    w13, w2 = (
        qgemm.prepack(
            qgemm.quantize(
                draw.normal(6, n, k).to(device) * k**-0.5,
                scheme.weight.name,
                block=block,
            ),
            activations=tokens,
        )
        for n, k in ((2 * inner, hidden), (hidden, inner))
    )
    weights, ids = draw.normal(most, 6, dtype=FP32).to(device).softmax(1).topk(3)

    def layer(x, weights, ids):
        return qgemm.fused_moe(x, w13, w2, None, None, weights, ids, activation=activation)

    verify(layer, draw.normal(most, hidden, dtype=BF16).to(device), weights, ids)


@pytest.mark.parametrize("format", ["fp8", "int8", "fp8_block", "int4"])
def test_an_mlp(format, backend):
    most, hidden, inner = sizes(backend, (256, 144), (2304, 4480))
    draw, device = Draw(4), backend.device
    block = (128, 128) if format == "fp8_block" else None
    w13, w2 = (
        qgemm.prepack(qgemm.quantize(draw.normal(n, k).to(device) * k**-0.5, format, block=block))
        for n, k in ((2 * inner, hidden), (hidden, inner))
    )
    gain, *tokens = (
        draw.normal(*shape, dtype=BF16).to(device) for shape in ((hidden,), *2 * [(most, hidden)])
    )

    def layer(x, residual):
        return qgemm.fused_mlp(x, w13, w2, norm_weight=gain, residual=residual.clone())

    verify(layer, *tokens)


@pytest.mark.parametrize("a_dtype", [E4M3, torch.float8_e5m2])
@pytest.mark.parametrize("fast_accum", [False, True])
def test_float32_results(a_dtype, fast_accum, backend):
    most, n, k = sizes(backend, (40, 1280), (1024, 3200))
    draw, device = Draw(2), backend.device
    b, b_scales = draw.normal(n, k).to(device, E4M3).t(), draw.scales(1, n).to(device)

    def gemm(a, a_scales):
        return qgemm.scaled_mm(a, b, a_scales, b_scales, FP32, fast_accum=fast_accum)

    verify(gemm, draw.normal(most, k).to(device, a_dtype), draw.scales(most, 1).to(device))


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8_e4m3"])
def test_matmul(format, backend):
    most, n, k = sizes(backend, (40, 1280), (1024, 3200))
    draw, device = Draw(3), backend.device
    b = qgemm.quantize(draw.normal(n, k).to(device), format).t()
    verify(lambda a: qgemm.matmul(a, b, FP32), draw.normal(most, k, dtype=BF16).to(device))


def test_the_mlp(backend):
    most, hidden, inner = sizes(backend, (128, 64), (2304, 3200))
    draw, device = Draw(4), backend.device
    w13, w2 = (
        qgemm.quantize(draw.normal(n, k).to(device) * k**-0.5, "fp8")
        for n, k in ((2 * inner, hidden), (hidden, inner))
    )
    gain, x, residual = draw.normal(hidden, dtype=BF16), *draw.normal(2, most, hidden, dtype=BF16)

    def mlp(x, residual):
        return qgemm.fused_mlp(x, w13, w2, norm_weight=gain.to(device), residual=residual.clone())

    verify(mlp, x.to(device), residual.to(device))


def test_addmm_and_reduce(backend):
    most, n, k = sizes(backend, (40, 320), (1024, 640))
    draw, device = Draw(5), backend.device
    b, bias = draw.normal(k, n, dtype=BF16).to(device), draw.normal(n, dtype=BF16).to(device)
    x = draw.normal(most, k, dtype=BF16).to(device)
    verify(lambda a: qgemm.addmm(bias, a, b), x)
    verify(lambda a: qgemm.reduce(a.view(len(a), -1, 2), 1, y_dtype=FP32)[0], x)


def test_it_ends_with_the_last_block_of_any_thread():
    entered, left = threading.Event(), threading.Event()

    def other():
        with qgemm.batch_invariant():
            entered.set()
            left.wait()

    thread = threading.Thread(target=other)
    with qgemm.batch_invariant():
        thread.start()
        entered.wait()
    still_on = invariance.is_on()
    left.set()
    thread.join()
    assert still_on and not invariance.is_on()
