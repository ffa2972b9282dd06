"""benchmarks/peers.py, on the CPU at tiny shapes, with no peers but torch and a made-up timer."""

import functools
import importlib
import json
import sys
from types import SimpleNamespace

import pytest
import torch

import qgemm
from qgemm import _backends
from qgemm._cli import timing
from qgemm._core.formats import SCHEMES
from tests import ROOT

BENCHMARKS = ROOT / "benchmarks"
DENSE = ["fp8", "fp8_tensor", "int8", "block", "linear"]
SPARSE = ["sparse_fp8", "sparse_int8", "cusparselt_fp8", "cusparselt_int8"]
QUANTIZE, TRAIN = ["quantize", "quantize_dual"], ["train_fp8", "train_block", "train_mxfp8"]
TRAIN_EXPERTS = ["train_grouped", "train_accumulated", "train_experts"]
MIXED_INPUT = ["w4a16", "w4a16_asym", "w4a8", "nvfp4", "w8a16"]
PREPACKED_MX = ["mxfp4_prepacked", "mxfp8_prepacked"]
WEIGHT_ONLY = {scheme.weight.name for scheme in SCHEMES.values() if scheme.activation is None}
SHAPES = {
    **{suite: {"m": [3], "layers": [[32, 256]]} for suite in MIXED_INPUT + PREPACKED_MX},
    "beside_bf16": {"m": [3], "layers": [[format, 32, 256] for format in sorted(WEIGHT_ONLY)]},
    **{s: {"m": [5], "layers": [[4, 2, 128, 256]]} for s in ("moe_w4a16", "moe_mxfp4_prepacked")},
    **{suite: {"m": [3], "layers": [[32, 256]]} for suite in DENSE},
    **{suite: {"m": [20], "layers": [[16, 32, 256]]} for suite in ("grouped", "grouped_block")},
    **{suite: {"m": [20], "layers": [[16, 2, 144, 80]]} for suite in ("moe", "moe_block")},
    **{suite: {"m": [3], "layers": [[32, 256]]} for suite in SPARSE},
    **{suite: {"m": [3], "layers": [[4, 32, 256, 8]]} for suite in ("masked", "masked_block")},
    **{suite: {"m": [3], "layers": [[32, 256]]} for suite in ("residual", "fp8_result")},
    "mlp": {"m": [3], "layers": [[256, 144]]},
    "cutlass_moe_mm": {"m": [20], "layers": [[16, 32, 256]]},
    "foreach": {"m": [5], "layers": [["fp8", 3, 32, 64]]},
    "moe_mxfp4": {"m": [5], "layers": [[4, 2, 64, 96]]},
    **{suite: {"m": [3], "layers": [[32, 64]]} for suite in ("mxfp4", "mxfp8", "mxfp8_pair")},
    "addmm": {"m": [16], "layers": [["bfloat16", "nt"], ["float16", "tn"]]},
    "reduce": {"m": [2**-6], "layers": [[0, 4, 64, "mask scale mx"], [2, 64, 4, "mask"]]},
    "combine": {"m": [3], "layers": [[8, 16]]},
    **{s: {"m": [2**-4], "layers": [["mxfp4"], ["fp8_block", 128]]} for s in QUANTIZE},
    **{suite: {"m": [20], "layers": [[32, 144]]} for suite in TRAIN},
    **{s: {"m": [20], "layers": [[4, 2, 32, 144]]} for s in TRAIN_EXPERTS},
    "train_torchao": {"m": [32], "layers": [[32, 144]]},
}


def time_runs(runs, device, copies, apart):
    """qgemm takes 2 microseconds and every other contender 3."""
    for run in runs.values():
        run(copies - 1)
    return {name: 2.0 if name == "qgemm" else 3.0 for name in runs}


@pytest.fixture
def race(monkeypatch, tmp_path):
    """Runs the script with some arguments, and returns what it wrote as JSON."""
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.setattr("problems.DEVICE", "cpu")
    monkeypatch.setattr("contest.peak_bytes", lambda run: run(0).nbytes)
    for module in ("dense", "grouped", "masked", "moe", "mixed_input", "mlp", "humming_peer"):
        monkeypatch.setattr(f"suites.{module}.installed", lambda package: None)
    monkeypatch.setattr("suites.experts.torch_has_grouped_kernels", lambda: True)
    monkeypatch.setattr(timing, "time_runs", time_runs)
    monkeypatch.setattr(timing, "copies_for", lambda weight: 2)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "card")
    shapes, results = tmp_path / "shapes.json", tmp_path / "results.json"
    shapes.write_text(json.dumps(SHAPES))

    def run(*arguments):
        files = ["--shapes", str(shapes), "--json", str(results)]
        monkeypatch.setattr(sys, "argv", ["peers.py", *arguments, *files])
        torch.manual_seed(0)
        importlib.import_module("peers").main()
        return json.loads(results.read_text())

    return run


def test_the_dense_suites_run_by_default(race):
    results = race()
    assert list(results) == ["device", *DENSE]
    assert results["int8"] == [
        {"shape": [3, 32, 256], "microseconds": {"qgemm": 2}, "ratio": None},
    ]


@pytest.mark.parametrize(
    "suite",
    [
        *("addmm", "reduce", "combine", "mxfp4", "mxfp8_pair", *TRAIN_EXPERTS, "foreach"),
        *(*SPARSE[:2], *QUANTIZE, *TRAIN, *PREPACKED_MX, "beside_bf16"),
    ],
)
def test_the_ratio_is_the_peers_time_over_qgemms(race, suite):
    assert {row["ratio"] for row in race(suite)[suite]} == {1.5}


def test_the_mlp_and_its_compiled_peer_pass_their_check(race, monkeypatch):
    monkeypatch.setattr(torch, "_scaled_mm", scaled_product)
    assert race("mlp")["mlp"][0]["microseconds"] == {"qgemm": 2, "Inductor + torch": 3}


def scaled_product(a, b, a_scales, b_scales, out_dtype, *_, **options):
    assert (a_scales.numel(), b_scales.numel()) == (len(a), b.shape[1])
    return (a.float() @ b.float() * a_scales * b_scales.flatten()).to(out_dtype)


@pytest.mark.parametrize("suite", ["fp8", "fp8_tensor", "int8"])
def test_sglang_is_given_a_scale_for_each_row_and_channel(race, monkeypatch, suite):
    ops = SimpleNamespace(**{f"{suite.removesuffix('_tensor')}_scaled_mm": scaled_product})
    monkeypatch.setattr(torch.ops, "sgl_kernel", ops)
    monkeypatch.setattr("suites.dense.installed", lambda package: package == "sgl_kernel")
    assert race(suite)[suite][0]["microseconds"]["SGLang"] == 3


def test_a_peer_that_cannot_pack_its_weights_is_left_out(race, monkeypatch, capsys):
    monkeypatch.setattr("suites.humming_peer.installed", lambda package: True)
    monkeypatch.setitem(sys.modules, "humming.schema", None)
    results = race("int8", "nvfp4", "grouped_block")
    assert [results[suite][0]["ratio"] for suite in ("int8", "nvfp4")] == [None, None]
    assert capsys.readouterr().err.count("Humming left out: ModuleNotFoundError") == 3


def test_a_peer_that_cannot_be_imported_is_left_out(race, monkeypatch, tmp_path, capsys):
    (tmp_path / "broken_peer.py").write_text("raise OSError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    assert importlib.import_module("contest").installed("broken_peer") is None
    assert "broken_peer left out: OSError: undefined symbol" in capsys.readouterr().err


def test_bf16_is_no_peer_beside_torchao(race):
    (row,) = race("train_torchao")["train_torchao"]
    assert row["microseconds"]["torch bf16"] == 3
    assert row["ratio"] == (1.5 if "torchao" in row["microseconds"] else None)


def test_an_epilogue_is_allowed_the_time_of_the_bytes_that_it_adds(race):
    results = race("residual", "fp8_result")
    assert results["residual"][0]["ratio"] == pytest.approx((3 + 2 * 3 * 32 / 3e6) / 2, rel=1e-9)
    assert results["fp8_result"][0]["ratio"] == 1.5


@pytest.mark.parametrize("suite", ["masked", "masked_block"])
def test_masked_suites_check_only_the_rows_within_the_counts(race, suite):
    assert race(suite)[suite][0]["microseconds"] == {"qgemm": 2}


@pytest.mark.parametrize("options", [[], ["--skewed"]])
def test_expert_suites_pass_their_check_and_layers_report_error_and_memory(race, options):
    assert race("cutlass_moe_mm", *options)["cutlass_moe_mm"][0]["microseconds"] == {"qgemm": 2}
    results = race("grouped", "grouped_block", "moe", "moe_block", "moe_mxfp4", *options)
    assert "torch bf16" in results["grouped_block"][0]["microseconds"]
    for (row,) in results["moe"], results["moe_block"]:
        assert row["error"]["torch bf16"] < 0.01 < row["error"]["qgemm"]
        assert row["peak_bytes"]["qgemm"] == 20 * 144 * 2
        assert row["ratio"] is None  # 16-bit weights are no peer


@pytest.mark.parametrize("suite", [*MIXED_INPUT, "moe_w4a16", "moe_mxfp4_prepacked"])
def test_mixed_input_suites_pass_their_check_and_count_bf16_as_no_peer(race, suite):
    (row,) = race(suite)[suite]
    assert row["microseconds"]["qgemm"] == 2 and row["ratio"] is None


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["int4", "uint4"])
def test_torchs_int4_kernel_is_given_the_same_weight(race, format):
    x, floats = (torch.randn(rows, 256, device="cuda").bfloat16() for rows in (3, 64))
    weight = qgemm.quantize(floats, format)
    prepare = importlib.import_module("suites.mixed_input_peers").DENSE[format, "16bit"]["torch"]
    expected = x.float() @ weight.dequantize().t()
    assert (prepare(x, weight)() - expected).norm() < 2**-6 * expected.norm()


@pytest.mark.parametrize(("count", "topk", "used"), [(128, 8, 32), (32, 1, 8), (8, 2, 4)])
def test_skewed_routing_sends_half_the_tokens_to_one_expert(race, count, topk, used):
    ids = importlib.import_module("suites.experts").choices(1000, count, topk, skewed=True)
    sizes = ids.flatten().bincount()
    assert 500 in sizes
    assert sizes.count_nonzero() == used


def test_a_forced_backend_holds_while_qgemm_is_called(race, monkeypatch):
    forced = []

    def addmm(*operands):
        forced.extend(block.name for block in _backends.dispatch._blocks)
        return torch.addmm(*operands)

    monkeypatch.setattr(qgemm, "addmm", addmm)
    race("addmm", "--backend", "triton")
    assert set(forced) == {"triton"}


@pytest.mark.parametrize(
    ("options", "message"), [([], "qgemm is wrong"), (["--keep-going"], "These failed.*addmm")]
)
def test_a_wrong_result_fails_the_run(race, monkeypatch, capsys, options, message):
    monkeypatch.setattr(qgemm, "addmm", lambda bias, a, b: a @ b)
    with pytest.raises(SystemExit, match=message):
        race("addmm", "int8", *options)
    assert ("int8 3x32x256" in capsys.readouterr().out) == bool(options)


def test_every_suite_has_shapes(race):
    grids = json.loads((BENCHMARKS / "suites.json").read_text())
    assert set(grids) == set(importlib.import_module("peers").SUITES) == set(SHAPES)
    assert {layer[0] for layer in grids["beside_bf16"]["layers"]} == WEIGHT_ONLY
