"""Compiles the Triton kernels for a GPU that is not there, and prints what came out as JSON.

    python -m tests.kernels.triton.compile_triton sm_90 dense --call blocks --dump build/kernels

Each module in `launches/` has `calls()`, a dict of functions that call the public ops on CPU
tensors. Their launches are specialised as real ones are, then compiled and not run. A call whose
name starts with `other_` repeats earlier ones at other sizes, and must compile nothing. This is a
script because Triton either compiles or interprets, for a whole process.
"""

import argparse
import importlib
import json
import re
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

# Triton's backend, architecture and warp size, and the row of traits.
TARGETS = {
    "sm_80": (("cuda", 80, 32), "ampere"),
    "sm_89": (("cuda", 89, 32), "ada"),
    "sm_90": (("cuda", 90, 32), "hopper"),
    "sm_100": (("cuda", 100, 32), "blackwell"),
    "sm_120": (("cuda", 120, 32), "blackwell_rtx"),
    "gfx942": (("hip", "gfx942", 64), "amd"),
}
MODULES = sorted(path.stem for path in Path(__file__).with_name("launches").glob("*.py"))


def unportable(ir):
    """The lines of Triton IR that Ascend's Triton cannot take."""
    constants = set(re.findall(r"(%\S+) = (?:arith\.constant|tt\.splat) ", ir))
    shifts = re.findall(r"(arith\.sh(?:li|r.i) %\S+, (%\S+) : tensor\S+)", ir)
    lacking = (
        r"\bf8E|xf8E",  # FP8 types
        r"arith\.rem.i .*i64",
        r"arith\.(\w+ui|uitofp|cmpi u..,) [^:]*: \S*i(16|32|64)",  # unsigned, past a byte
        r"tt\.atomic_rmw \w+, (relaxed|acquire|release)",
    )
    found = [line.strip() for line in ir.splitlines() if re.search("|".join(lacking), line)]
    return found + [line for line, amount in shifts if amount not in constants]


def summary(kernel):
    assembly = kernel.asm["ptx" if "ptx" in kernel.asm else "amdgcn"]
    instructions = re.findall(r"^\s+(?:@\S+ )?([a-z][\w.:]+)[\s;]", assembly, re.M)
    return {
        "name": kernel.name,
        "hash": kernel.hash,
        "shared": kernel.metadata.shared,
        "instructions": sorted(set(instructions)),
        "unportable": unportable(kernel.asm["ttir"]),
    }


def dump(kernel, stem):
    for stage, code in kernel.asm.items():
        path = Path(f"{stem}.{kernel.name}.{stage}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(code if isinstance(code, bytes) else code.encode())


def compile_calls(target, calls):
    """Yields each call's name and the kernels that it would launch on `target`."""
    import triton
    from triton.backends.compiler import GPUTarget

    from qgemm._backends import dispatch
    from qgemm._backends.triton.runtime import traits

    gpu, row = TARGETS[target]
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget(*gpu),
        )
    )
    run, kernels = triton.JITFunction.run, []

    def compile_only(function, *args, warmup, **options):
        kernels.append(run(function, *args, warmup=True, **options))

    with (
        mock.patch.object(dispatch, "obstacle", lambda name, device: None),
        dispatch.backend("triton"),
        mock.patch.object(traits, "of", lambda device: traits.TABLE[row]),
        mock.patch.object(triton.JITFunction, "run", compile_only),
    ):
        for name, call in calls.items():
            call()
            yield name, kernels.copy()
            kernels.clear()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("module", nargs="?", choices=MODULES, help="by default, every one")
    parser.add_argument("--call", action="append", help="only the calls of this name")
    parser.add_argument("--dump", type=Path, help="a folder for each kernel's IR and assembly")
    options = parser.parse_args()

    report = {}
    for module in [options.module] if options.module else MODULES:
        calls = importlib.import_module(f"{__package__}.launches.{module}").calls()
        calls = {name: call for name, call in calls.items() if name in (options.call or calls)}
        report[module] = {}
        for name, kernels in compile_calls(options.target, calls):
            report[module][name] = [summary(kernel) for kernel in kernels]
            for index, kernel in enumerate(kernels if options.dump else []):
                dump(kernel, options.dump / f"{options.target}.{module}.{name}.{index}")
    print(json.dumps(report))


if __name__ == "__main__":
    main()
