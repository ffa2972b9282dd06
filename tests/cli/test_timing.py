"""The timer behind `qgemm bench` and the benchmarks."""

import pytest
import torch

from qgemm._cli.timing import CaptureError, copies_for, time_runs


@pytest.fixture
def costing(monkeypatch):
    """Makes runs whose calls advance a pretend clock by the given seconds, one after another."""
    elapsed = []
    monkeypatch.setattr("qgemm._cli.timing.time.perf_counter", lambda: sum(elapsed))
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
def test_graphs_time_the_kernels_and_not_their_launches(apart):
    """Only a lower bound holds on a card that other tests share."""
    cycles, fastest_megahertz = 3_000_000, 3000
    times = time_runs({"spin": lambda _: torch.cuda._sleep(cycles)}, "cuda", apart=apart)
    assert times["spin"] > cycles / fastest_megahertz


@pytest.mark.gpu
def test_a_replay_s_time_is_shared_among_its_calls(monkeypatch):
    monkeypatch.setattr("qgemm._cli.timing._replay_microseconds", lambda graph: 600.0)
    runs = {"fill": lambda _: torch.ones(1, device="cuda")}
    assert time_runs(runs, "cuda", copies=3, launches=4) == {"fill": 100.0}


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
