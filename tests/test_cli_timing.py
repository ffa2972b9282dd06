"""The timer behind `qgemm bench` and the benchmarks."""

import pytest
import torch

from qgemm._timing import CaptureError, copies_for, time_runs


@pytest.fixture
def costing(monkeypatch):
    """Makes runs whose calls advance a pretend clock by the given seconds, one after another."""
    elapsed = []
    monkeypatch.setattr("qgemm._timing.time.perf_counter", lambda: sum(elapsed))
    return lambda costs: lambda index: elapsed.append(costs.pop(0))


def test_the_time_is_the_median_for_one_call_without_the_first(costing):
    runs = {"steady": costing([100] + [2] * 6), "erratic": costing([100, 1, 1, 50, 50, 2, 4])}
    assert time_runs(runs, "cpu", launches=2, rounds=3) == {"steady": 2e6, "erratic": 3e6}


def test_runs_take_turns_and_make_whole_passes_over_the_copies():
    calls = []
    runs = {name: lambda index, name=name: calls.append(f"{name}{index}") for name in "ab"}
    time_runs(runs, "cpu", copies=2, launches=3, rounds=2)
    a, b = ["a0", "a1"] * 2, ["b0", "b1"] * 2
    assert calls == ["a0", "b0", *a, *b, *b, *a]


@pytest.mark.gpu
def test_the_copies_outgrow_the_cache():
    weight = torch.empty(4096, 4096, dtype=torch.int8, device="cuda")
    cache_bytes = torch.cuda.get_device_properties(weight.device).L2_cache_size
    assert (copies_for(weight) - 1) * weight.nbytes > cache_bytes


@pytest.mark.gpu
@pytest.mark.parametrize("apart", [False, True])
def test_graphs_time_the_kernels(apart):
    cycles = 400_000  # 130 to 1300 microseconds, at clocks from 3 GHz down to 0.3
    runs = {
        "short": lambda _: torch.cuda._sleep(cycles),
        "long": lambda _: torch.cuda._sleep(3 * cycles),
    }
    times = time_runs(runs, "cuda", apart=apart)
    assert 130 < times["short"] < 1300
    assert times["long"] / times["short"] == pytest.approx(3, rel=0.1)


@pytest.mark.gpu
def test_replays_visit_every_copy_equally_often():
    visits = torch.zeros(3, device="cuda")
    time_runs(
        {"count": lambda index: visits[index].add_(1)}, "cuda", copies=3, launches=4, rounds=5
    )
    replayed = 5 * 2 * 2  # rounds, replays in a round, passes in a replay
    assert visits.tolist() == [1 + replayed, replayed, replayed]


@pytest.mark.gpu
def test_a_sweep_reuses_its_graphs_memory():
    def reserved_after_timing():
        time_runs({"fill": lambda _: torch.ones(2**24, device="cuda")}, "cuda", rounds=1)
        return torch.cuda.memory_reserved()

    first = reserved_after_timing()
    assert max(reserved_after_timing() for _ in range(5)) <= first


@pytest.mark.gpu
def test_a_run_that_waits_for_the_device_is_refused_and_the_next_is_timed():
    x = torch.ones(8, device="cuda")
    with pytest.raises(CaptureError):
        time_runs({"waits": lambda _: x.sum().item()}, "cuda")
    assert time_runs({"sums": lambda _: x.sum()}, "cuda")["sums"] > 0
