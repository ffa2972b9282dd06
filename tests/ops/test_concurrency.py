"""CUDA graphs, streams, threads and second cards."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import qgemm
from tests import ROOT
from tests.support import graphs, oracles
from tests.support.cases import BY_NAME, CORE, CORE_GEMMS, OPS, each, shapes
from tests.support.epilogue_cases import FEW_EPILOGUES
from tests.support.expert_cases import EXPERTS, FEW_EXPERTS, on_kernels
from tests.support.operands import map_tensors

SMALL, LARGE = (7, 144, 272), (150, 272, 400)
BUSY_CYCLES = 20_000_000  # about 10 ms, far longer than the host needs to queue a call


@pytest.mark.gpu
@each(CORE + FEW_EPILOGUES)
@shapes(SMALL, LARGE)
def test_a_graph_replays_with_new_values(backend, case, shape):
    # The reference backend's cuBLAS cannot start up during a capture.
    case.verify(case.build(shape, backend.device))
    graphs.verify_replays(case, shape, backend.device)


@pytest.mark.gpu
@on_kernels
@each(EXPERTS)
@shapes((1, 144, 272), SMALL, (150, 144, 272))
def test_a_graph_replays_with_new_offsets_and_routing(backend, case, shape):
    graphs.verify_replays(case, shape, backend.device)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("triton", "hopper")]
)
def test_the_very_first_call_can_be_captured(name):
    command = [sys.executable, "-m", graphs.__name__, name]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


@pytest.mark.gpu
@each(CORE + FEW_EPILOGUES + FEW_EXPERTS)
def test_two_streams_each_keep_their_own_order(backend, case):
    case.verify(case.build(SMALL, backend.device))
    wanted = [case.build(SMALL, backend.device, seed) for seed in (1, 2)]
    stale = [case.build(SMALL, backend.device) for _ in wanted]
    torch.cuda.synchronize()
    results = []
    for arguments, values in zip(stale, wanted, strict=True):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(BUSY_CYCLES)
            for name, tensor in values.items():
                arguments[name].copy_(tensor)
            results.append(case.call(**arguments))
    torch.cuda.synchronize()
    for values, result in zip(wanted, results, strict=True):
        case.check(values, result)


def verify_on_two_threads(case, device):
    def work(seed):
        arguments = [case.build(SMALL, device, seed + turn) for turn in range(4)]
        return [(given, case.call(**given)) for given in arguments]

    with ThreadPoolExecutor(2) as pool:
        for calls in pool.map(work, (0, 100)):
            for arguments, results in calls:
                case.check(arguments, results)


@each(CORE + FEW_EPILOGUES + FEW_EXPERTS)
def test_two_threads_get_the_serial_result_on_the_cpu(case):
    verify_on_two_threads(case, "cpu")


@pytest.mark.gpu
@each(CORE + FEW_EPILOGUES + FEW_EXPERTS)
def test_two_threads_get_the_serial_result(backend, case):
    case.verify(case.build(SMALL, backend.device))  # Triton's compiler is not what is tested
    verify_on_two_threads(case, backend.device)


@pytest.mark.gpu
@shapes((7, 2048, 1024), (150, 2048, 1024))
def test_a_weight_written_by_the_kernel_just_before_is_seen(backend, shape):
    gemm, quantizer = BY_NAME["fp8"], BY_NAME["token_fp8"]
    arguments = gemm.build(shape, backend.device)
    codes, scales = arguments["b"].t(), arguments["b_scales"].t()
    weights = [quantizer.build((shape[1], 0, shape[2]), backend.device, seed) for seed in range(4)]
    outs = [torch.empty_like(arguments["out"]) for _ in range(2 * len(weights))]

    def run(outs, between):
        for weight, out in zip(weights, outs, strict=True):
            OPS.dynamic_per_token_scaled_fp8_quant(codes, weight["input"], scales)
            between()
            gemm.call(**arguments | {"out": out})

    serial, queued = outs[: len(weights)], outs[len(weights) :]
    run(serial, torch.cuda.synchronize)
    torch.cuda._sleep(BUSY_CYCLES)  # so that the kernels run back to back
    run(queued, lambda: None)
    oracles.assert_same(torch.stack(queued), torch.stack(serial))


@each(CORE_GEMMS)
def test_the_same_inputs_give_the_same_bits(backend, case):
    arguments = case.build((7, 144, 2048), backend.device, exact=False) | {"out": None}
    first, *others = (qgemm.scaled_mm(**arguments) for _ in range(3))
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.two_gpus
@each(CORE + FEW_EPILOGUES + FEW_EXPERTS)
def test_tensors_may_be_on_a_card_that_is_not_current(backend, case):
    arguments = map_tensors(lambda tensor: tensor.to("cuda:1"), case.build(SMALL, "cpu"))
    case.verify(arguments)
    assert torch.cuda.current_device() == 0
