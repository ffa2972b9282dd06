"""Builds the native library with CMake where there is an nvcc, and else installs Python alone.

QGEMM_NATIVE=0 skips the native library. QGEMM_NATIVE=1 makes a missing nvcc an error.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
BUILD = ROOT / "build" / "native"
JOB_BYTES = 4 * 2**30  # nvcc's peak, on a stock kernel

# An isolated build hides the target environment from `import`, but its files are still there.
TARGET_TORCH = Path(sysconfig.get_path("platlib"), "torch")
HAS_TORCH_HEADERS = (TARGET_TORCH / "include/torch/csrc/stable/c/shim.h").exists()


def find_nvcc() -> str | None:
    wanted = os.environ.get("QGEMM_NATIVE")
    nvcc = shutil.which(os.environ.get("CUDACXX", "nvcc")) if wanted != "0" else None
    if not nvcc and wanted == "1":
        sys.exit("QGEMM_NATIVE is 1, but there is no nvcc on PATH.")
    if not nvcc:
        cause = "QGEMM_NATIVE is 0" if wanted == "0" else "there is no nvcc on PATH"
        print(f"qgemm: {cause}, so it installs without its Hopper kernels.", file=sys.stderr)
    return nvcc


def build_requirements() -> list[str]:
    cutlass = (ROOT / "third_party/cutlass.txt").read_text().strip()
    torch = [] if HAS_TORCH_HEADERS else ["torch>=2.10"]
    return ["cmake>=3.26", "ninja", "pybind11>=2.12", cutlass, *torch]


def parallel_jobs() -> str:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    jobs = max(1, min(len(os.sched_getaffinity(0)), memory // JOB_BYTES))
    return os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", str(jobs))


class BuildWithCMake(build_ext):
    def run(self) -> None:
        prefix = Path(self.get_ext_fullpath("qgemm._plan")).resolve().parents[1]
        options = [f"-DCMAKE_CUDA_COMPILER={NVCC}", f"-DPython_EXECUTABLE={sys.executable}"]
        options.append("-DQGEMM_PYTHON=ON")
        if HAS_TORCH_HEADERS:
            options.append(f"-DQGEMM_TORCH_DIR={TARGET_TORCH}")
        # --fresh, since the last build's tools may have gone with its isolated environment.
        for arguments in (
            ["--fresh", "-G", "Ninja", "-S", str(ROOT), "-B", str(BUILD), *options],
            ["--build", str(BUILD), "--parallel", parallel_jobs()],
            ["--install", str(BUILD), "--component", "python", "--prefix", str(prefix), "--strip"],
        ):
            subprocess.run(["cmake", *arguments], check=True)


if NVCC := find_nvcc():
    setup(
        ext_modules=[Extension("qgemm._plan", sources=[])],
        cmdclass={"build_ext": BuildWithCMake},
        setup_requires=build_requirements(),
    )
else:
    setup()
