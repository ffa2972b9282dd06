"""Times several ways to do one piece of work, side by side.

On a GPU each run is captured many times over in one CUDA graph, so that Python's overhead is not
counted. Its calls go round copies of the weights, so that none finds its weights in L2, as in a
model. The graphs are replayed in turn, so that a drifting clock speed affects them all alike.
"""

import contextlib
import functools
import math
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Mapping

import torch

Run = Callable[[int], object]  # takes the index of the copy of the weights to read
Shape = tuple[int, int, int]  # M, N, K
Timings = Mapping[Shape, Mapping[str, float]]  # microseconds, by shape and then by contender

ROUNDS = 9
# A pass over this many times the L2 cache's size leaves none of its start in the cache.
L2_MULTIPLE = 4
MOST_COPIES = 512
# A graph this long dwarfs the events' resolution, yet is too short to make the card throttle.
GRAPH_MICROSECONDS = 2000


class CaptureError(RuntimeError):
    """A run works when it is called, but a CUDA graph cannot hold it."""


def copies_for(weight: torch.Tensor) -> int:
    """How many copies of `weight` it takes for each to leave L2 before its next turn."""
    if not weight.is_cuda:
        return 1
    cache_bytes = torch.cuda.get_device_properties(weight.device).L2_cache_size
    return min(MOST_COPIES, math.ceil(L2_MULTIPLE * cache_bytes / max(weight.nbytes, 1)))


def time_runs(
    runs: Mapping[str, Run],
    device: torch.device | str,
    *,
    copies: int = 1,
    launches: int | None = None,
    rounds: int = ROUNDS,
    apart: bool = False,
) -> dict[str, float]:
    """Each run's median microseconds a call: by graph replay on a GPU, else by the wall clock.

    Args:
        runs: the contenders, by name. Each is called once, untimed, before anything else.
        device: where they run.
        copies: how many copies of the weights the calls go round; see `copies_for`.
        launches: calls in a round, rounded up to a multiple of `copies`. The default fills
            about `GRAPH_MICROSECONDS`.
        rounds: how many times each run is timed.
        apart: on a GPU, follow each call with a tiny ordinary kernel, whose time is counted.
            Dependent launch then cannot overlap one call with the next.
    """
    device = torch.device(device)
    if device.type != "cuda":
        return time_eagerly(runs, device, copies=copies, launches=launches or 1, rounds=rounds)

    with torch.cuda.device(device):
        stream, anchor = _capture_context(torch.cuda.current_device())
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            # Compiling, and cuBLAS's workspace for this stream, must not fall inside a capture.
            for run in runs.values():
                run(0)
            calls = _whole_passes(launches or _launches_to_fill_graph(runs, device), copies)
            spacer = torch.empty(1, device=device) if apart else None
            timers = {}
            for name, run in runs.items():
                graph = _capture(_repeated(run, calls, copies, spacer), anchor.pool())
                timers[name] = functools.partial(_replay_microseconds, graph)
            return _medians(timers, rounds, calls)


def time_eagerly(
    runs: Mapping[str, Run],
    device: torch.device | str,
    *,
    copies: int = 1,
    launches: int = 1,
    rounds: int = ROUNDS,
) -> dict[str, float]:
    """As `time_runs`, but by the wall clock on any device, so Python's overhead counts."""
    for run in runs.values():
        run(0)
    calls = _whole_passes(launches, copies)
    timers = {
        name: functools.partial(wall_microseconds, _repeated(run, calls, copies), device)
        for name, run in runs.items()
    }
    return _medians(timers, rounds, calls)


def wall_microseconds(work: Callable[[], object], device: torch.device | str) -> float:
    """The time of one call of `work`, until the device has finished it."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    work()
    synchronize(device)
    return 1e6 * (time.perf_counter() - start)


def _medians(
    timers: Mapping[str, Callable[[], float]], rounds: int, calls: int
) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in timers}
    order = list(timers)
    for _ in range(rounds):
        for name in order:
            samples[name].append(timers[name]())
        order.reverse()  # so that no run always inherits the heat of the same neighbour
    return {name: statistics.median(times) / calls for name, times in samples.items()}


def _whole_passes(launches: int, copies: int) -> int:
    return math.ceil(launches / copies) * copies


def _launches_to_fill_graph(runs: Mapping[str, Run], device: torch.device) -> int:
    times = [wall_microseconds(functools.partial(run, 0), device) for run in runs.values()]
    return math.ceil(GRAPH_MICROSECONDS / min(times, default=GRAPH_MICROSECONDS))


def _repeated(
    run: Run, calls: int, copies: int, spacer: torch.Tensor | None = None
) -> Callable[[], None]:
    def work() -> None:
        for call in range(calls):
            run(call % copies)
            if spacer is not None:
                spacer.fill_(1)

    return work


@functools.cache
def _capture_context(device_index: int) -> tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]:
    """The stream of every capture on a device, and a graph that keeps their memory pool alive.

    A dead graph's own pool is released only by `empty_cache`, so a sweep would fill the card with
    them. Graphs can share a pool since they replay one at a time and nobody reads their outputs.
    """
    stream = torch.cuda.Stream(device_index)
    with torch.cuda.stream(stream):
        return stream, _capture(lambda: torch.ones(1, device=f"cuda:{device_index}"), None)


def _capture(
    work: Callable[[], object], pool: "torch.cuda._POOL_HANDLE | None"
) -> torch.cuda.CUDAGraph:
    # `torch.cuda.graph` would empty the allocator's cache each time, which is most of a sweep.
    graph = torch.cuda.CUDAGraph()
    try:
        # In a stricter mode, the garbage collector freeing an old graph would spoil the capture.
        graph.capture_begin(pool=pool, capture_error_mode="relaxed")
        try:
            with _refusing_to_synchronize():
                work()
        finally:
            graph.capture_end()
    except RuntimeError as error:
        raise CaptureError(str(error)) from error
    return graph


@contextlib.contextmanager
def _refusing_to_synchronize() -> Iterator[None]:
    """Have torch refuse a wait before CUDA does: CUDA's refusal leaves a capture unable to end."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)


def _replay_microseconds(graph: torch.cuda.CUDAGraph) -> float:
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    graph.replay()  # keeps the card busy while the host launches the replay that counts
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return 1e3 * start.elapsed_time(end)
