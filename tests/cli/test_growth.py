"""benchmarks/growth.py, on small problems and with a clock and a gauge of the test's own."""

import importlib
import sys

import pytest

from qgemm._cli import timing
from tests.cli.test_benchmarks import BENCHMARKS


@pytest.fixture
def growth(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.setattr("problems.DEVICE", "cpu")
    module = importlib.import_module("growth")
    for name, size in {"M": 3, "N": 32, "K": 64, "INNER": 32}.items():
        monkeypatch.setattr(module, name, size)
    monkeypatch.setattr(timing, "wall_microseconds", lambda work, device: 1e5)
    yield module
    module.experts.stack.cache_clear()


@pytest.mark.parametrize(
    ("times", "workspace", "last_line"),
    [
        ((2, 22), (5, 55), "Every target is met."),
        ((2, 23), (0, 0), "Missed: fp8, int8,"),
        ((2, 20), (0, 64), "Missed: fp8, int8,"),
    ],
)
def test_each_family_runs_and_is_judged(growth, monkeypatch, capsys, times, workspace, last_line):
    times, workspace = (iter(pair * len(growth.FAMILIES)) for pair in (times, workspace))
    monkeypatch.setattr(
        timing, "time_runs", lambda runs, _, copies: dict.fromkeys(runs, next(times))
    )
    monkeypatch.setattr(
        growth, "peak_bytes", lambda run: growth.result_bytes(run(0)) + next(workspace)
    )
    monkeypatch.setattr(sys, "argv", ["growth.py"])
    assert growth.main() == last_line.startswith("Missed")
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines[3:-1]] == list(growth.FAMILIES)
    assert lines[-1].startswith(last_line)
