"""What each op must stand: huge tensors, streams and threads, long service, and a full card."""

import contextlib
import ctypes
import gc
import itertools
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from qgemm import _backends
from tests.ops import test_compile
from tests.ops.test_concurrency import BUSY_CYCLES
from tests.support.cases import each
from tests.support.every_op import BY_OP, QUERIES, SMALL, ops_called, registered_ops
from tests.support.expert_cases import on_kernels
from tests.support.operands import is_column_major, map_results, map_tensors
from tests.support.routing_cases import Routing

each_op = each(BY_OP.values())


def test_every_op_has_a_case_that_calls_it():
    assert {*BY_OP, *QUERIES} == registered_ops()
    for op, case in BY_OP.items():
        assert ops_called(case, case.build(SMALL, "cpu")) == {op}


# The other ops serve `quantize`, `matmul` and training, whose operands are not plain tensors.
@pytest.mark.parametrize("op", [op for op in BY_OP if not re.search("^_quant|matmul|gradient", op)])
def test_none_for_a_tensor_that_an_op_needs_is_named(op):
    case = BY_OP[op]
    arguments = case.build((5, 16, 48), "cpu")
    with test_compile._LastCall() as mode:
        case.call(**arguments)
    function, args = mode.call
    for index, parameter in enumerate(function._schema.arguments):
        if str(parameter.type) == "Tensor":
            given = [arg.clone().zero_() if torch.is_tensor(arg) else arg for arg in args]
            given[index] = None
            versions = [arg._version for arg in given if torch.is_tensor(arg)]
            with pytest.raises(ValueError, match=f"^{parameter.name} is None. It must be a tensor"):
                function(*given)
            assert versions == [arg._version for arg in given if torch.is_tensor(arg)]


@each(case for op, case in BY_OP.items() if op != "addmm")  # which follows it, as torch's does
def test_autocast_to_another_dtype_changes_nothing(backend, case):
    arguments = case.build((5, 16, 48), backend.device)
    with torch.autocast(backend.device.type, torch.float16):
        results = case.call(**arguments)
    case.check(arguments, results)


@each(case for case in BY_OP.values() if case.writes)
def test_overwriting_a_saved_tensor_fails_its_backward_pass(backend, case):
    arguments = case.build((5, 16, 48), backend.device)
    anchor = torch.zeros((), requires_grad=True)
    losses = [_Saves.apply(anchor, arguments[name]) for name in case.writes]
    case.call(**arguments)
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


class _Saves(torch.autograd.Function):
    """Keeps a tensor of any dtype for its backward pass."""

    @staticmethod
    def forward(ctx, anchor, tensor):
        ctx.save_for_backward(tensor)
        return anchor.clone()

    @staticmethod
    def backward(ctx, grad):
        assert ctx.saved_tensors
        return grad, None


def spread(tensor):
    """A copy whose last row starts past 2^31 elements. The gaps are never touched."""
    if is_column_major(tensor):
        return spread(tensor.mT).mT
    pitch = 256 * (2**23 // (len(tensor) - 1) + 1)
    strides = (pitch, *tensor[0].contiguous().stride())
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


@each_op
def test_tokens_and_outputs_may_reach_past_2_to_the_31(backend, case, spare_memory):
    for name in (case.tokens, *case.writes[:1]):
        arguments = case.build((5, 16, 48), backend.device)
        case.verify(arguments | {name: spread(arguments[name])})
        torch.cuda.empty_cache()


@pytest.mark.parametrize("name", ["input", "result"])
def test_a_quantizers_columns_may_reach_past_2_to_the_31(backend, name, spare_memory):
    case = BY_OP["dynamic_per_token_scaled_fp8_quant"]
    arguments = case.build((5, 16, 48), backend.device)
    case.verify(arguments | {name: spread(arguments[name].t().contiguous()).t()})


PERIOD = 384  # tokens: whole blocks, and no divisor of 2^31


def lengthened(case, small, shape, elements):
    """`small` after more than `elements` elements of tokens, which join its first group.

    They repeat its own, or are zero where groups of them are summed or share a scale.
    """
    twice, large = case.build((2 * PERIOD, *shape[1:]), "cpu"), {}
    periods = elements // (twice[case.tokens].numel() - small[case.tokens].numel()) + 1
    for name, tensor in small.items():
        more = [grown - size for grown, size in zip(twice[name].shape, tensor.shape, strict=True)]
        if not any(more):
            large[name] = tensor.clone()
            continue
        axis = more.index(max(more))
        rows = tensor.movedim(axis, 0)
        sizes = list(tensor.shape)
        sizes[axis] += periods * more[axis]
        if is_column_major(tensor):
            large[name] = tensor.new_empty(sizes[::-1]).t()
        else:
            large[name] = tensor.new_empty(sizes)
        head, tail = large[name].movedim(axis, 0).split([periods * more[axis], len(rows)])
        tail.copy_(rows)
        if "ends" in small:
            head.zero_()
        else:
            head.unflatten(0, (periods, -1)).copy_(rows)
    for name in {"ends", "offsets", "counts"} & set(large):
        large[name] += periods * PERIOD
    if "problem_sizes" in large:
        large["expert_offsets"][1:] += periods * PERIOD
        large["problem_sizes"][0, 0] += periods * PERIOD
    return large


def verify_the_last_tokens(case, shape, device, elements):
    small = case.build(shape, device)
    large = lengthened(case, small, shape, elements)
    assert large[case.tokens].numel() > elements
    alone = case.call(**small)
    pairs = zip(tensors_in(case.call(**large)), tensors_in(alone), strict=True)
    tails = (whole[tuple(slice(-size, None) for size in part.shape)] for whole, part in pairs)
    case.check(small, map_results(lambda _: next(tails), alone))


def tensors_in(results):
    parts = ([each] if torch.is_tensor(each) else [each.data, each.scales] for each in results)
    return list(itertools.chain(*parts))


# The ops that describe groups refuse so many choices.
each_op_on_tokens = each(case for case in BY_OP.values() if not isinstance(case, Routing))


@each_op_on_tokens
def test_the_last_tokens_give_what_they_give_alone(case):
    verify_the_last_tokens(case, (PERIOD, 16, 144), "cpu", 2**16)


@pytest.mark.gpu
@each_op_on_tokens
def test_the_last_of_2_to_the_31_elements_give_what_they_give_alone(device, case, spare_memory):
    verify_the_last_tokens(case, (PERIOD, 144, 1024), device, 2**31)


@pytest.mark.gpu
@on_kernels
@each_op
def test_four_threads_on_two_streams_get_the_serial_result(backend, case):
    threads, turns, device = 4, 3, backend.device
    case.verify(case.build(SMALL, device))  # Triton's compiler is not what is tested
    seeds = range(1, 1 + threads * turns)
    calls = [(case.build(SMALL, device), case.build(SMALL, device, seed)) for seed in seeds]
    streams, barrier = [torch.cuda.Stream(), torch.cuda.Stream()], threading.Barrier(threads)
    torch.cuda.synchronize()

    def work(thread):
        """A kernel that starts early, or on another stream, finds stale values."""
        results = []
        with torch.cuda.stream(streams[thread % 2]):
            barrier.wait(60)
            torch.cuda._sleep(BUSY_CYCLES)
            for stale, values in calls[thread::threads]:
                for name, tensor in values.items():
                    stale[name].copy_(tensor)
                results.append((values, case.call(**stale)))
        return results

    with ThreadPoolExecutor(threads) as pool:
        done = list(pool.map(work, range(threads)))
    torch.cuda.synchronize()
    for values, results in itertools.chain(*done):
        case.check(values, results)


class _HeapCounts(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_uint * 10),)  # glibc's `struct mallinfo`


LIBC = ctypes.CDLL(None)
LIBC.mallinfo.restype = _HeapCounts


def memory_in_use():
    """Bytes on the card, bytes from malloc, and Python's blocks."""
    gc.collect()
    sys._clear_type_cache()  # it keeps up to 4096 of the names that C code looks up
    on_card = 0
    if torch.cuda.is_available():
        torch.cuda.synchronize()
        on_card = torch.cuda.memory_allocated() + torch.cuda.memory_reserved()
    counts = LIBC.mallinfo().counts
    return on_card, counts[4] + counts[7], sys.getallocatedblocks()


def assert_no_growth(call, calls, rounds=4):
    """A leak shows in every round, and a cache that fills in only some."""
    each_round, readings = -(-calls // rounds), []
    gc.freeze()  # so that collecting is quick
    try:
        readings.append(memory_in_use())
        for _ in range(rounds):
            for turn in range(each_round):
                # Some ops start in C++, and hand what they decline to Python.
                with _backends.through_python() if turn % 2 else contextlib.nullcontext():
                    call()
            readings.append(memory_in_use())
    finally:
        gc.unfreeze()
    card, heap, objects = torch.tensor(readings).diff(dim=0).t()
    assert not card[1:].gt(0).any(), f"the card's bytes grew by {card.tolist()}"
    # malloc's least chunk is 32 bytes, and every other call takes each route.
    assert heap.min() < 8 * each_round, f"the heap's bytes grew by {heap.tolist()}"
    assert objects.min() < each_round / 4, f"Python's blocks grew by {objects.tolist()}"


@pytest.mark.gpu
@each_op
def test_memory_does_not_grow_from_call_to_call(device, case, request):
    arguments = case.build(SMALL, device)
    case.verify(arguments)
    calls = -(-request.config.getoption("--calls") // len(BY_OP))
    assert_no_growth(lambda: case.call(**arguments), calls)
    case.verify(arguments)


@pytest.mark.parametrize(
    ("leak", "message"),
    [(lambda: LIBC.malloc(8) and None, "heap"), (object, "Python's blocks")],
    ids=["native", "python"],
)
def test_a_small_leak_would_be_seen(leak, message):
    kept, places = [None] * 400, itertools.count()
    with pytest.raises(AssertionError, match=message):
        assert_no_growth(lambda: kept.__setitem__(next(places), leak()), len(kept))


@contextlib.contextmanager
def no_memory_left(device):
    """Lets this process take no more of the card, and uses up the blocks that it has."""
    held = []
    gc.disable()  # garbage must not free a block meanwhile
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-9, device)
    try:
        for power in range(30, 8, -1):
            with contextlib.suppress(torch.OutOfMemoryError):
                while True:
                    held.append(torch.empty(2**power, dtype=torch.uint8, device=device))
        yield
    finally:
        held.clear()
        gc.enable()
        torch.cuda.set_per_process_memory_fraction(1.0, device)


@pytest.mark.gpu
@on_kernels
@each_op
def test_the_call_after_running_out_of_memory_works(backend, case):
    def allocations():
        return torch.cuda.memory_stats()["allocation.all.allocated"]

    arguments = case.build(SMALL, backend.device)
    fresh, before = map_tensors(torch.clone, arguments), allocations()
    case.call(**fresh)
    outcome = pytest.raises(torch.OutOfMemoryError)
    if allocations() == before:  # an op that takes no memory must not notice
        outcome = contextlib.nullcontext()
    with no_memory_left(backend.device), outcome:
        case.call(**arguments)
    case.verify(arguments)
