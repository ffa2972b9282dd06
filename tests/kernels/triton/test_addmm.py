"""What only `addmm`'s Triton kernels have: tiles, their search, TF32 and MUSA's variable."""

import contextlib
import importlib
import json
import os

import pytest
import torch

import qgemm
from tests.support.addmm_cases import ADDMM, ADDMM_FLOAT32, Addmm
from tests.support.operands import BF16, E4M3, FP32

pytestmark = pytest.mark.triton

SHAPE = (40, 72, 136)


def module(name):
    return importlib.import_module(f"qgemm._backends.triton.{name}")


@pytest.fixture(autouse=True)
def on_triton():
    with qgemm.backend("triton"):
        yield


@pytest.fixture
def launches(monkeypatch):
    """Each launch's constants, and what MUSA's variable was during it."""
    seen, launch = [], module("runtime.launch").launch

    def recorded(*args, **constants):
        seen.append(constants | {"sqmma": os.environ.get("MUSA_ENABLE_SQMMA")})
        launch(*args, **constants)

    monkeypatch.setattr(module("runtime.launch"), "launch", recorded)
    return seen


# The second has rows that no descriptor can take.
@pytest.mark.parametrize(("dtype", "k"), [(BF16, 264), (BF16, 132), (FP32, 40)], ids=str)
@pytest.mark.parametrize("half", [0, 1])
def test_every_tile_gives_the_product(monkeypatch, device, dtype, k, half):
    tiles, traits = module("gemm.addmm_tilings"), module("runtime.traits")
    # With two processors, each program of the descriptor kernel takes several tiles.
    own = traits.of(device)._replace(processors=2)
    monkeypatch.setattr(traits, "of", lambda device: own)
    case = Addmm("tiles", dtype, bias=("n", "mn")[half])
    for tiling in tiles.candidates(own, dtype.itemsize, own.descriptors and k == 264, 2 * half)[
        half::2
    ]:
        monkeypatch.setattr(tiles, "likely_best", lambda *_, tiling=tiling: tiling)
        case.verify(case.build((tiling.rows + 9, 2 * tiling.columns - 16, k), device))


@pytest.mark.parametrize("kernel", ["descriptors", "pointers"])
@pytest.mark.parametrize(("row", "layout"), [("hopper", "rc"), ("ampere", "rc"), ("musa", "cr")])
def test_every_tile_of_fp8_gives_the_product(monkeypatch, device, row, layout, kernel):
    tiles, traits = module("gemm.addmm_tilings"), module("runtime.traits")
    own, given = traits.of(device), traits.TABLE[row]
    given = given._replace(
        fp8=given.fp8 and own.fp8,
        descriptors=given.descriptors and own.descriptors,
        dependent_launch=own.dependent_launch,
    )
    given = given._replace(shared_memory=min(given.shared_memory, own.shared_memory), processors=2)
    monkeypatch.setattr(traits, "of", lambda device: given)
    case, described = Addmm("tiles", E4M3, layout, kernel=kernel, out=BF16), kernel != "pointers"
    if described and not given.descriptors:
        with pytest.raises(ValueError, match=r"^kernel is 'descriptors', but"):
            case.call(**case.build(SHAPE, device))
        return
    for tiling in tiles.candidates(given, 1, described, 0, 2, not given.fp8):
        monkeypatch.setattr(tiles, "likely_best", lambda *_, tiling=tiling: tiling)
        case.verify(case.build((tiling.rows + 16, 2 * tiling.columns - 16, 272), device))


def test_the_heuristic_fills_the_processors_before_it_takes_large_tiles():
    tiles, hopper = module("gemm.addmm_tilings"), module("runtime.traits").TABLE["hopper"]
    picks = [
        tiles.likely_best(tiles.candidates(hopper, 2, True, 0), size, size, 132)[:2]
        for size in (256, 1024, 8192)
    ]
    assert picks == [(64, 32), (64, 128), (128, 256)]


def test_only_a_long_and_nearly_empty_last_wave_gets_a_launch_of_its_own():
    tiles, hopper = module("gemm.addmm_tilings"), module("runtime.traits").TABLE["hopper"]
    tilings = tiles.candidates(hopper, 2, True, 0)
    shapes = ((2900, 3072, 4096), (2900, 3072, 256), (4096, 4096, 4096), (100, 3072, 4096))
    assert [tiles.first_rows(tilings, *shape, 132) for shape in shapes] == [2816, 2900, 4096, 100]


@pytest.mark.parametrize(("bias", "layout"), [("n", "rc"), ("mn", "cr")])
@pytest.mark.parametrize("m", [65, 88])
def test_rows_cut_between_two_launches_give_the_product(
    monkeypatch, device, launches, bias, layout, m
):
    monkeypatch.setattr(module("gemm.addmm_tilings"), "first_rows", lambda *_: 64)
    case = Addmm("cut", BF16, layout, bias=bias)
    case.verify(case.build((m, 72, 136), device))
    assert len(launches) == 2


@pytest.mark.gpu
def test_new_alpha_and_beta_compile_nothing(monkeypatch, device):
    import triton

    ADDMM.verify(ADDMM.build(SHAPE, device))
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **_: pytest.fail("compiled"))
    for beta, alpha in ((0, 1), (1, 16), (16, 0), (0.3, -1.5)):
        case = Addmm("scalars", beta=beta, alpha=alpha)
        case.verify(case.build(SHAPE, device))


def test_float32_takes_tf32_only_if_torch_allows_it(device, launches):
    settings = torch.backends.cuda.matmul
    ADDMM_FLOAT32.verify(ADDMM_FLOAT32.build(SHAPE, device, exact=False))
    before, settings.fp32_precision = settings.fp32_precision, "tf32"
    try:
        ADDMM_FLOAT32.verify(ADDMM_FLOAT32.build(SHAPE, device))
    finally:
        settings.fp32_precision = before
    assert [each["PRECISION"] for each in launches] == ["ieee", None]


@pytest.mark.parametrize("callers", [None, "0", "1"])
def test_sqmma_is_set_only_while_musa_may_compile(monkeypatch, device, launches, callers):
    monkeypatch.delenv("MUSA_ENABLE_SQMMA", raising=False)
    if callers is not None:
        monkeypatch.setenv("MUSA_ENABLE_SQMMA", callers)
    ADDMM.verify(ADDMM.build(SHAPE, device))
    monkeypatch.setattr(module("runtime.traits"), "row", lambda device: "musa")
    monkeypatch.setattr(module("runtime.sqmma"), "_compiled", set())
    for case in (ADDMM, ADDMM, ADDMM_FLOAT32, ADDMM_FLOAT32):
        case.verify(case.build(SHAPE, device))
    assert [each["sqmma"] for each in launches] == [callers, "1", callers, None, callers]

    monkeypatch.setattr(module("runtime.launch"), "launch", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ADDMM.verify(ADDMM.build((5, 7, 9), device))
    assert os.environ.get("MUSA_ENABLE_SQMMA") == callers


@pytest.fixture
def tuning(monkeypatch, tmp_path):
    """A search among two tiles, with nothing remembered."""
    tiles, candidates = module("gemm.addmm_tilings"), module("gemm.addmm_tilings").candidates
    monkeypatch.setattr(tiles, "candidates", lambda *args: candidates(*args)[:2])
    monkeypatch.setattr(module("runtime.autotune"), "_winners", {})
    monkeypatch.setenv("QGEMM_AUTOTUNE", "1")
    monkeypatch.setenv("QGEMM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def timed(monkeypatch, tuning, launches):
    """The launches that were timed. The clock favours what the heuristic does not: larger tiles."""
    seen = []

    def time(run, device):
        run()
        seen.append(launches[-1])
        return -launches[-1]["ROWS"] * launches[-1]["COLUMNS"]

    monkeypatch.setattr(module("runtime.autotune"), "_time", time)
    return seen


def test_nothing_is_searched_unless_asked(monkeypatch, device, tuning, timed):
    monkeypatch.delenv("QGEMM_AUTOTUNE")
    ADDMM.verify(ADDMM.build(SHAPE, device))
    assert not timed
    assert not tuning.exists()


def test_one_search_serves_a_bucket_of_m_and_the_next_process(device, tuning, timed, launches):
    for m in (40, 33, 64):
        ADDMM.verify(ADDMM.build((m, *SHAPE[1:]), device))
        module("runtime.autotune")._winners.clear()
        assert len(timed) == 2
        assert launches[-1] == timed[0]
    ADDMM.verify(ADDMM.build((65, *SHAPE[1:]), device))
    assert len(timed) == 4
    assert len(list(tuning.iterdir())) == 2


def test_a_search_adds_to_an_out_that_is_the_bias_only_once(device, timed):
    case = Addmm("in_place", bias="mn")
    arguments = case.build(SHAPE, device)
    out = arguments["out"].copy_(arguments["bias"])
    case.check(arguments, case.call(**arguments | {"bias": out}))
    assert timed


@pytest.mark.parametrize("text", ["", "[]", '{"tiling": {"rows": 3}}', None])
def test_a_damaged_result_is_searched_again(device, tuning, timed, text):
    ADDMM.verify(ADDMM.build(SHAPE, device))
    (path,) = tuning.iterdir()
    good = json.loads(path.read_text())
    path.write_text(json.dumps({"tiling": good["tiling"] | {"rows": 3}}) if text is None else text)
    module("runtime.autotune")._winners.clear()
    ADDMM.verify(ADDMM.build(SHAPE, device))
    assert len(timed) == 4
    assert json.loads(path.read_text()) == good


def test_a_cache_that_cannot_be_written_costs_one_warning(device, tuning, timed):
    tuning.touch()
    with pytest.warns(UserWarning, match="QGEMM_CACHE_DIR") as warnings:
        for _ in range(2):
            ADDMM.verify(ADDMM.build(SHAPE, device))
    assert sum("qgemm cannot" in str(each.message) for each in warnings) == 1
    assert len(timed) == 2


def test_a_search_waits_until_no_graph_is_being_captured(monkeypatch, device, timed):
    arguments = ADDMM.build(SHAPE, device)
    with contextlib.ExitStack() as capture:
        if device.type == "cuda":
            capture.enter_context(torch.cuda.graph(torch.cuda.CUDAGraph()))
        else:
            patch = capture.enter_context(monkeypatch.context())
            patch.setattr(module("runtime.autotune"), "_is_capturing", lambda device: True)
        ADDMM.call(**arguments)
    assert not timed
    ADDMM.verify(arguments)
    assert timed


@pytest.mark.gpu
def test_a_search_runs_on_the_cards_clock(device, tuning):
    ADDMM.verify(ADDMM.build(SHAPE, device))
    assert len(list(tuning.iterdir())) == 1
