"""The command line's grammar, `qgemm info` and `qgemm bench`."""

import json
import re
import subprocess
import sys

import pytest
import torch

import qgemm
from qgemm._backends import native
from qgemm._cli import bench, main
from qgemm._cli.devices import best_device
from qgemm._cli.plot import plot_times
from qgemm._core.formats import SCHEMES


def test_info_runs_as_a_module_and_names_versions_and_backends():
    output = subprocess.check_output([sys.executable, "-m", "qgemm", "info"], text=True)
    assert re.search(rf"^qgemm +{re.escape(qgemm.__version__)}$", output, re.MULTILINE)
    assert torch.__version__ in output
    assert output.count("backend: ") == 1 + torch.cuda.device_count()


@pytest.mark.parametrize(
    ("has_card", "load_fault", "status"),
    [
        (False, "no library", "not available: no library"),
        (False, None, "not available: there is no Hopper card"),
        (True, None, "not available: the driver is too old"),
    ],
)
def test_info_says_why_hopper_is_missing(monkeypatch, capsys, has_card, load_fault, status):
    monkeypatch.setattr("qgemm._cli.info.all_devices", lambda: [torch.device("cpu")])
    monkeypatch.setattr(native, "is_hopper", lambda device: has_card)
    monkeypatch.setattr(native, "load", lambda: load_fault)
    monkeypatch.setattr(native, "obstacle", lambda device: "the driver is too old")
    assert main(["info"]) == 0
    assert f"Hopper kernels  {status}\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "required"),
        (["serve"], "'serve'"),
        (["compare", "--format", "int4"], "'int4'.*fp8_block"),
        *(
            (["bench", "--shapes", shape], f"'{shape}' is not a shape")
            for shape in ["16,64", "1,2,3,4", "0,64,64", "1,-2,3", "a,b,c", "1,2,99999999999"]
        ),
    ],
)
def test_bad_grammar_gets_one_line(capsys, arguments, cause):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    assert stop.value.code == 2
    assert re.fullmatch(rf"qgemm.*{cause}.*\n", capsys.readouterr().err)


def test_bench_prints_and_saves_the_same_times(tmp_path, capsys):
    report, plot = tmp_path / "times.json", tmp_path / "times.png"
    shapes = ["1,64,128", "5,33,100"]
    assert main(["bench", "--shapes", *shapes, "--json", str(report), "--plot", str(plot)]) == 0

    output, errors = capsys.readouterr()
    assert errors == ""  # no progress bar, since this is not a terminal
    results = json.loads(report.read_text())["results"]
    for shape, result, line in zip(shapes, results, output.splitlines()[-2:], strict=True):
        times = result["microseconds"]
        assert "{m},{n},{k}".format(**result) == shape
        assert min(times["qgemm.scaled_mm"], times["qgemm.linear"], times["torch bf16"]) > 0
        assert line.split()[: 1 + len(times)] == [shape, *(f"{t:.1f}" for t in times.values())]
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("format", SCHEMES)
def test_benchs_contenders_all_compute_the_same_gemm(format):
    torch.manual_seed(0)
    runs, copies = bench.contenders((16, 256, 256), format, best_device())
    assert ("qgemm.scaled_mm" in runs) == format.startswith(("fp8", "int8"))
    expected = runs["torch bf16"](0).float()
    for name, run in runs.items():
        # Each E4M3 operand is within 2^-4 of its value, and the errors are independent.
        assert (run(copies - 1).float() - expected).norm() < 2**-4 * expected.norm(), name


@pytest.mark.parametrize(
    ("option", "name", "cause"),
    [
        ("--json", "absent/times.json", "No such file"),
        ("--json", ".", "directory"),
        ("--plot", "absent/times.png", "No such file"),
        ("--plot", "times.docx", r"\.png"),
    ],
)
def test_a_bad_path_stops_bench_before_it_starts(
    tmp_path, monkeypatch, capsys, option, name, cause
):
    monkeypatch.setattr(bench, "time_runs", lambda *_, **__: pytest.fail("the timing began"))
    assert main(["bench", option, str(tmp_path / name)]) == 1
    assert re.fullmatch(rf"qgemm bench: .*{cause}.*\n", capsys.readouterr().err)


def test_a_shape_too_large_gets_one_line_and_leaves_the_files_as_they_were(tmp_path, capsys):
    old, new = tmp_path / "old.json", tmp_path / "new.png"
    old.write_text("earlier results")
    shape = "2000000000,16,2000000000"
    assert main(["bench", "--shapes", shape, "--json", str(old), "--plot", str(new)]) == 1
    assert re.fullmatch(rf"qgemm bench: cannot run {shape}: .*\n", capsys.readouterr().err)
    assert old.read_text() == "earlier results"
    assert not new.exists()


def test_the_plot_has_a_panel_a_layer_and_a_line_a_contender(tmp_path):
    timings = {
        (16, 64, 32): {"ours": 3.0, "theirs": 5.0},
        (1, 64, 32): {"ours": 2.0},
        (1, 128, 32): {"ours": 4.0},
    }
    figure = plot_times(timings, tmp_path / "times.svg", floor=lambda m, n, k: m * n / k)
    first, second = figure.axes
    assert (first.get_title(), second.get_title()) == ("N = 64, K = 32", "N = 128, K = 32")
    assert (first.get_xscale(), first.get_yscale()) == ("log", "log")
    assert {line.get_label(): line.get_xydata().tolist() for line in first.lines} == {
        "ours": [[1, 2], [16, 3]],
        "theirs": [[16, 5]],
        "floor": [[1, 2], [16, 32]],
    }
