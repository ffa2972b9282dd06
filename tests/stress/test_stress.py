"""A short stress run, and the faults that a long one must notice."""

import os
import re
import time

import pytest
import torch

from qgemm._backends import reference
from qgemm._core.problems import Gemm, Kernel
from tests.stress import command, plans, pool, runner
from tests.stress import seeds as table
from tests.support.every_op import ops_called, registered_ops
from tests.support.operands import raw

ALL = table.FAMILIES


def assert_pass(seeds):
    assert seeds
    failures = runner.run(seeds)
    assert not failures, "\n".join(map(str, failures))


@pytest.mark.parametrize("family", ALL)
def test_a_cycle_of_the_reference_backend(family):
    count = sum(source.reference for source in ALL[family])
    assert_pass(table.select(0, 3 * count, [family], ["reference"]))


def first_of_each_source(backend):
    lanes = {lane.source: seed for seed, lane in enumerate(table.LANES) if lane.backend == backend}
    return sorted(lanes.values())


@pytest.mark.triton
@pytest.mark.parametrize("seed", first_of_each_source("triton"))
def test_each_op_on_triton(seed):
    assert_pass([seed])


@pytest.mark.hopper
@pytest.mark.parametrize("part", range(4))
def test_a_cycle_of_the_native_kernels(part):
    count = sum(lane.backend == "hopper" for lane in table.LANES)
    seeds = table.select(0, count, ALL, ["hopper"])[part::4]
    for start in range(0, len(seeds), pool.BATCH):
        assert_pass(seeds[start : start + pool.BATCH])
    assert plans.ran


def test_every_op_is_drawn_and_is_the_one_that_is_called():
    seeds = first_of_each_source("reference")
    assert {table.lane_of(seed).source.op for seed in seeds} == registered_ops()
    for seed in seeds:
        trial = table.trial_of(seed)
        assert ops_called(trial.case, trial.arguments) == {table.lane_of(seed).source.op}


def test_a_seed_gives_the_same_trial_again():
    for seed in first_of_each_source("triton"):
        first, again = table.trial_of(seed), table.trial_of(seed)
        assert str(first) == str(again)
        for name, tensor in first.arguments.items():
            assert torch.equal(raw(tensor), raw(again.arguments[name]))


def beside(tensor, step):
    """The element that is `step` from the first."""
    return tensor.as_strided((1,), (1,), tensor.storage_offset() + step)


def past(tensor):
    last = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return beside(tensor, last + 1)


PLANTED = {
    "wrong_element": (lambda out, a: out[-1, -1].add_(1).mul_(1.5), "1 of .* elements are wrong"),
    "past_the_result": (lambda out, a: past(out).zero_(), "around (out|a tensor that the op)"),
    "before_the_result": (lambda out, a: beside(out, -1).zero_(), "the first at byte -"),
    "into_an_input": (lambda out, a: raw(a)[0, 0].add_(1), "1 bytes in or around a "),
    "past_workspace": (lambda out, a: past(out.new_empty(7)).zero_(), "that the op allocated"),
}


def a_plain_gemm(op):
    for seed in table.select(0, 400, ["dense"], ["reference"]):
        trial = table.trial_of(seed)
        if (
            table.lane_of(seed).source.op == op
            and trial.case.name == "gemm"
            and trial.case.a_scales != "block"
            and all(trial.shape)
        ):
            return seed
    raise AssertionError(op)


@pytest.mark.parametrize("op", ["cutlass_scaled_mm", "_scaled_mm"])
@pytest.mark.parametrize(("fault", "message"), PLANTED.values(), ids=PLANTED)
def test_a_planted_fault_is_reported_with_its_seed(monkeypatch, capsys, op, fault, message):
    seed, right = a_plain_gemm(op), reference.KERNELS[Gemm].run
    monkeypatch.setattr(pool, "prepare", lambda: None)  # conftest.py has done so
    assert command.main(["--seeds", str(seed)]) == 0

    def faulty(problem):
        right(problem)
        fault(problem.out, problem.a.data)

    monkeypatch.setitem(reference.KERNELS, Gemm, Kernel(faulty))
    assert command.main(["--seeds", str(seed)]) == 1
    printed = capsys.readouterr().out
    assert re.search(message, printed)
    assert f"Repeat it with: python tests/run_stress.py --seeds {seed}\n" in printed


def test_the_sanitizers_way_checks_results_too(monkeypatch):
    seeds = first_of_each_source("reference")
    assert not runner.run(seeds, exact=True)
    monkeypatch.setitem(reference.KERNELS, Gemm, Kernel(lambda problem: None))
    assert len(runner.run([a_plain_gemm("cutlass_scaled_mm")], exact=True)) == 1


GOOD, BAD = len(table.LANES), 2 * len(table.LANES)


def hangs_and_then_dies(seeds):
    if seeds == [BAD]:
        os._exit(9)
    time.sleep(600 if BAD in seeds else 0)
    return []


def test_a_process_that_hangs_or_dies_is_reported_with_its_seeds():
    outcomes = list(pool.outcomes([GOOD, BAD], 1, 600, 3, run=hangs_and_then_dies))
    assert [seed for done, _, _ in outcomes for seed in done] == [GOOD]
    assert [failure for _, failures, _ in outcomes for failure in failures] == [
        ((GOOD, BAD), "The process hung."),
        ((BAD,), "The process died, with status 9."),
    ]
