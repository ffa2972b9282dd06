"""The planner, through its Python module. tests/cpp checks what must hold of every plan."""

import importlib
import re

import pytest

from tests import ROOT

pytestmark = pytest.mark.planner

H100 = [132, 66, 39, 30, 22, 17, 15, 15]


@pytest.fixture
def planner():
    return importlib.import_module("qgemm._plan")


@pytest.mark.parametrize("shape", [(1, 4096, 4096), (200, 5120, 13824), (1500, 3421, 100)])
@pytest.mark.parametrize("promoted", [False, True])
def test_the_choice_is_the_candidate_with_the_least_estimate(planner, shape, promoted):
    problem, device = planner.Problem(*shape, promoted=promoted), planner.Device(H100)
    plans = planner.candidates(problem, device)
    estimates = planner.estimates(plans, problem, device)
    assert planner.choose(problem, device).pin == plans[estimates.index(min(estimates))].pin


def test_a_plan_s_pin_and_name_single_it_out(planner):
    problem, device = planner.Problem(100, 2048, 2048), planner.Device(H100)
    plans = planner.candidates(problem, device)
    assert len({plan.name for plan in plans}) == len(plans) > 100
    for plan in plans:
        (only,) = planner.candidates(problem, device, planner.Pin(*plan.pin))
        assert str(only) == str(plan)


def test_a_card_without_large_clusters_gets_plans_without_them(planner):
    device = planner.Device([7, 3, 0, 0, 0, 0, 0, 0])
    pins = [plan.pin for plan in planner.candidates(planner.Problem(8, 64, 65536), device)]
    assert {tokens * channels * split for _, tokens, channels, split, _ in pins} == {1, 2}


def test_the_fitted_constants_are_in_the_order_of_their_names():
    fields = re.findall(r"^  double (\w+);", (ROOT / "csrc/plan/cost.h").read_text(), re.M)
    assert re.findall(r", +// (\w+)$", (ROOT / "csrc/plan/costs.inc").read_text(), re.M) == fields


def test_the_catalogue_keeps_the_build_short(planner):
    assert 0 < sum(kernel.cutlass for kernel in planner.CATALOGUE) <= 20
