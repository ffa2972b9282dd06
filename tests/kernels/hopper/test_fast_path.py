"""What a call that stays in C++ owes to autograd, to the allocator and to its CUDA context."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import qgemm
from qgemm import _backends
from qgemm._backends import tuning
from qgemm._core.formats import KEYED, SCHEMES
from qgemm._core.prepacked import PREPACKED
from tests.kernels.hopper.test_dispatch import VLLM_CALLS
from tests.support.cases import BY_NAME, each
from tests.support.fused.fused_cases import FUSED
from tests.support.fused.router_cases import ROUTER
from tests.support.fused.vllm_fused_cases import VLLM_FUSED
from tests.support.operands import BF16, FP32, Draw
from tests.support.sparse_cases import CORE_SPARSE, SPARSE_LINEARS

pytestmark = pytest.mark.hopper


@pytest.fixture
def no_python(monkeypatch):
    monkeypatch.setattr(_backends, "select", lambda *_: pytest.fail("the call reached Python"))


@each([*VLLM_CALLS, CORE_SPARSE[0], *VLLM_FUSED, ROUTER, *(c for c in FUSED if c.x != FP32)])
def test_it_raises_the_version_of_what_it_writes_and_of_nothing_else(case, device, no_python):
    arguments = case.build((20, 272, 416), device)
    if "start" in arguments:  # so that the case itself writes nothing
        arguments["residual"] = arguments.pop("start")
    tensors = {name: value for name, value in arguments.items() if torch.is_tensor(value)}
    before = {name: tensor._version for name, tensor in tensors.items()}
    case.call(**arguments)
    changed = {name for name, tensor in tensors.items() if tensor._version != before[name]}
    assert changed == set(case.writes) & set(tensors)


@pytest.mark.parametrize("key", [key for key, tokens in PREPACKED if tokens], ids=str)
def test_w4a8_takes_quantized_tokens_without_python(key, device, monkeypatch):
    format, draw = KEYED[key], Draw()
    x, values = draw.normal(5, 512, dtype=BF16).to(device), draw.normal(48, 512).to(device)
    block = (format.block or (1, 512)) if format.groups else None
    weight = qgemm.prepack(qgemm.quantize(values, format.name, block=block), activations="fp8")
    tokens = qgemm.quantize(x, "fp8")
    monkeypatch.setattr(_backends, "select", lambda *_: pytest.fail("the call reached Python"))
    assert torch.equal(qgemm.linear(tokens, weight), qgemm.linear(x, weight))


def test_a_declined_call_raises_the_very_error_that_python_did(device, monkeypatch):
    error = ArithmeticError("of a kind that C++ knows nothing of")

    def fail(*args):
        raise error

    monkeypatch.setattr("qgemm._ops.library.differentiate", fail)
    weight = qgemm.quantize(torch.ones(16, 16, device=device), "fp8")
    with pytest.raises(ArithmeticError) as raised:
        qgemm.linear(torch.ones(2, 16, device=device, requires_grad=True), weight)
    assert raised.value is error


def test_running_out_of_memory_is_torch_s_own_error(device):
    weight = qgemm.quantize(torch.ones(2**17, 16, device=device), "fp8")
    x = torch.ones(2**20, 16, device=device)  # the result would take 550 GB
    with pytest.raises(torch.OutOfMemoryError, match="out of memory"):
        qgemm.linear(x, weight.data, weight.scales)
    assert qgemm.linear(x[:1], weight.data, weight.scales).round().eq(16).all()


@pytest.mark.parametrize("k", [1, 19, 100, 2050, 4096])
@pytest.mark.parametrize("offset", [0, 1, 4])
@pytest.mark.parametrize("asymmetric", [False, True])
def test_linear_pads_and_sums_a_layer_s_weights_itself(k, offset, asymmetric, device, no_python):
    generator = torch.Generator().manual_seed(k)
    storage = torch.randint(-128, 128, (offset + 37 * k,), generator=generator)
    weight = storage.to(device, torch.int8)[offset:].view(37, k)
    # Rows that span the whole range of codes have a scale of 1, and quantize exactly.
    low, high = (0, 255) if asymmetric else (-127, 127)
    x = torch.randint(low, high, (5, k), generator=generator).to(device, torch.float32)
    x[:, 0] = high
    scales = torch.ones(37, device=device)
    out = torch.ops.qgemm._linear(x, weight, scales, None, None, asymmetric, None, None, None)
    assert torch.equal(out, (x.double() @ weight.double().t()).float())


@each(SPARSE_LINEARS)
@pytest.mark.parametrize("shape", [(1, 4096, 1024), (5, 37, 32), (300, 272, 416)], ids=str)
def test_a_sparse_layer_takes_no_python(case, shape, device, no_python):
    case.verify(case.build(shape, device))


@pytest.mark.parametrize("format", SCHEMES)
def test_a_layer_of_every_format_is_one_call_of_cpp(format, device, request):
    layer = qgemm.nn.Linear.from_float(torch.nn.Linear(512, 256).to(device, BF16), format)
    x = Draw().normal(2, 3, 512, dtype=BF16).to(device)
    with _backends.through_python():
        expected = layer(x)
    request.getfixturevalue("no_python")
    assert torch.equal(layer(x), expected)


def current_context():
    context = ctypes.c_void_p()
    assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)) == 0
    return context.value


def test_a_thread_keeps_its_green_context_and_plans_for_its_sms(device):
    from torch.cuda.green_contexts import GreenContext

    case, all_sms = BY_NAME["fp8"], tuning.device_clusters()[0]
    arguments = case.build((512, 4096, 256), device)
    green = GreenContext.create(num_sms=32, device_id=device.index)
    torch.cuda.synchronize()

    def first_call_of_a_thread():
        torch.cuda.current_stream().synchronize()  # torch wants a context to return to
        green.set_context()
        try:
            before = current_context()
            results = case.call(**arguments)
            torch.cuda.current_stream().synchronize()
            return results, current_context() == before, tuning.device_clusters()[0]
        finally:
            green.pop_context()

    with ThreadPoolExecutor(1) as pool:
        results, kept, sms = pool.submit(first_call_of_a_thread).result()
    case.check(arguments, results)
    assert kept
    assert sms <= 32 < all_sms == tuning.device_clusters()[0]
