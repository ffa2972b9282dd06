"""Installing and importing, on machines that lack things."""

import os
import shutil
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import pytest
import torch

from qgemm._backends import native
from tests import ROOT

COMPUTE = """
import torch, qgemm
def compute():
    weight = qgemm.quantize(torch.full((8, 16), 448.0), "fp8")
    result = qgemm.linear(torch.full((2, 16), 448.0), weight.data, weight.scales)
    assert result.eq(16 * 448**2).all()
"""


def python(*arguments, cwd, **environment):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )


@pytest.fixture
def build_without_nvcc(tmp_path):
    """Builds a wheel from a copy of the source, and returns the finished process."""
    source = tmp_path / "source"
    for name in ("python", "third_party"):
        shutil.copytree(
            ROOT / name, source / name, ignore=shutil.ignore_patterns("*.so", "*.egg-info")
        )
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE", "NOTICE"):
        shutil.copy(ROOT / name, source)
    script = f"from setuptools import build_meta; build_meta.build_wheel({str(tmp_path)!r})"
    return lambda wanted: python(
        "-c", script, cwd=source, PATH="", CUDACXX="nvcc", QGEMM_NATIVE=wanted
    )


def test_without_nvcc_the_wheel_is_python_alone_and_works(build_without_nvcc, tmp_path):
    build = build_without_nvcc("")
    assert build.returncode == 0, build.stderr
    assert "there is no nvcc on PATH, so it installs without its Hopper kernels" in build.stderr
    (wheel,) = tmp_path.glob("torch_qgemm-*-py3-none-any.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    assert (tmp_path / "site/qgemm/py.typed").exists()
    licences = {path.name for path in tmp_path.glob("site/*.dist-info/licenses/**/*")}
    assert licences >= {"LICENSE", "NOTICE", "CUTLASS_LICENSE.txt", "PYBIND11_LICENSE.txt"}
    script = COMPUTE + "compute(); print(qgemm.__file__, qgemm._backends.hopper.native.load())"
    run = python("-c", script, cwd=tmp_path, PYTHONPATH=str(tmp_path / "site"))
    assert run.stdout.startswith(str(tmp_path / "site")), run.stderr
    assert "installed without its native library" in run.stdout


def test_asking_for_the_native_library_without_nvcc_fails_in_one_line(build_without_nvcc):
    build = build_without_nvcc("1")
    assert build.returncode != 0
    assert build.stderr.splitlines()[-1] == "QGEMM_NATIVE is 1, but there is no nvcc on PATH."


@pytest.mark.planner
@pytest.mark.parametrize(
    ("library", "exports"), [("libqgemm_ops.so", []), ("_plan.*.so", ["PyInit__plan"])]
)
def test_the_libraries_export_nothing_that_torchs_could_bind_to(library, exports):
    (path,) = native._LIBRARY.parent.glob(library)
    symbols = subprocess.check_output(["nm", "--dynamic", "--defined-only", path], text=True)
    assert [line.split()[-1] for line in symbols.splitlines()] == exports


def test_the_release_build_refuses_a_python_before_it_installs_anything():
    run = subprocess.run([ROOT / "release/build", "3.12", "3.9"], capture_output=True, text=True)
    assert run.returncode == 2
    assert run.stderr == "The Python version is '3.9'. It must be one of 3.10 3.11 3.12 3.13.\n"


def test_it_works_with_no_home_to_write_to_and_after_a_fork(tmp_path):
    script = COMPUTE + (
        "import multiprocessing\n"
        "child = multiprocessing.get_context('fork').Process(target=compute)\n"
        "child.start(); child.join(); compute(); raise SystemExit(child.exitcode)"
    )
    run = python("-c", script, cwd=tmp_path, HOME=os.devnull)
    assert run.returncode == 0, run.stderr


@pytest.mark.hopper
def test_a_child_forked_after_import_can_use_the_card():
    script = COMPUTE + (
        "import multiprocessing\n"
        "def on_the_card():\n"
        "    with torch.device('cuda'), qgemm.backend('hopper'): compute()\n"
        "child = multiprocessing.get_context('fork').Process(target=on_the_card)\n"
        "child.start(); child.join(); raise SystemExit(child.exitcode)"
    )
    run = python("-c", script, cwd=ROOT)
    assert run.returncode == 0, run.stderr


def test_a_hopper_card_under_too_old_a_driver_says_so(monkeypatch):
    cause = "this driver stops at CUDA 11"
    monkeypatch.setattr(native, "is_hopper", lambda device: True)
    monkeypatch.setattr(native, "load", lambda: None)
    monkeypatch.setattr(torch.ops, "qgemm_hopper", SimpleNamespace(driver_obstacle=lambda: cause))
    assert native.obstacle.__wrapped__(torch.device("cuda", 0)) == cause


@pytest.mark.parametrize(
    ("cuda", "cause"), [(None, "is not a CUDA build"), ("13.0", "the native library does not load")]
)
def test_a_library_that_cannot_load_gives_its_cause_in_one_line(tmp_path, monkeypatch, cuda, cause):
    library = tmp_path / "libqgemm_ops.so"
    library.write_bytes(b"made for another torch")
    monkeypatch.setattr(native, "_LIBRARY", library)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    (line,) = native.load.__wrapped__().splitlines()
    assert cause in line
