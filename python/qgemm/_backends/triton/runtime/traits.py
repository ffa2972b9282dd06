"""What a device can do. Launchers choose paths and tiles by these, and never ask for a vendor."""

import functools
import importlib.util
from typing import NamedTuple

import torch

_KIB = 1024


class Traits(NamedTuple):
    fp8: bool  # Triton has the E4M3 type there, and the tensor cores take it
    descriptors: bool  # tensor descriptors load and store tiles
    shared_memory: int  # bytes that one program may use
    grid_limit: int = 2**31 - 1  # programs in one launch
    processors: int = 64  # SMs or their like; `of` reads the true number where torch tells it
    largest_tile: int = 128 * 256  # elements
    fp8_casts: bool = False  # a cast from float32 to FP8 is one instruction, and rounds once
    ptx: bool = False  # kernels may have inline PTX
    batched_dot: bool = True  # `tl.dot` takes stacks, and gives each warp matrices of its own
    dependent_launch: bool = False  # a kernel may start before the one before it has ended
    tensor_memory: bool = False  # the tensor cores keep their sums in a memory of their own


_FROM_HOPPER = Traits(True, True, 227 * _KIB, fp8_casts=True, ptx=True, dependent_launch=True)
# A row has the least of its family: an A100 has more shared memory than the other Ampere cards.
TABLE = {
    "ampere": Traits(False, False, 99 * _KIB, processors=108, ptx=True),
    "ada": Traits(True, False, 99 * _KIB, processors=128, ptx=True),
    "hopper": _FROM_HOPPER._replace(processors=132),
    "blackwell": _FROM_HOPPER._replace(processors=148, tensor_memory=True),
    "blackwell_rtx": _FROM_HOPPER._replace(shared_memory=99 * _KIB, processors=170),
    # MI300's FP8 is `fnuz`, another format. HIP counts a grid's threads in 32 bits.
    "amd": Traits(False, False, 64 * _KIB, grid_limit=2**22 - 1, processors=304),
    "musa": Traits(False, True, 72 * _KIB, batched_dot=False),
    # Every tile lies in that memory, which has room for three of 32-bit values.
    "ascend": Traits(
        False,
        False,
        96 * _KIB,
        grid_limit=65535,
        processors=24,
        largest_tile=8192,
        batched_dot=False,
    ),
    "other": Traits(False, False, 64 * _KIB, grid_limit=65535),
}

# The interpreter, which is all that runs on a CPU, has every feature.
_ROW_OF_TYPE = {"cpu": "hopper", "musa": "musa", "npu": "ascend"}
_INTERPRETER_PROCESSORS = 4  # it runs one program at a time, but small problems should still split


def row(device: torch.device) -> str:
    """The key of `device` in TABLE."""
    if device.type != "cuda":
        return _ROW_OF_TYPE.get(device.type, "other")
    if torch.version.hip is not None:  # before the capability, since an MI200 reports 9.0
        return "amd"
    major, minor = torch.cuda.get_device_capability(device)
    if major == 8:
        return "ada" if minor == 9 else "ampere"
    return {9: "hopper", 10: "blackwell", 11: "blackwell"}.get(major, "blackwell_rtx")


@functools.cache
def of(device: torch.device) -> Traits:
    traits = TABLE[row(device)]
    if device.type == "cuda":
        processors = torch.cuda.get_device_properties(device).multi_processor_count
        traits = traits._replace(processors=processors)
    elif device.type == "cpu":
        traits = traits._replace(processors=_INTERPRETER_PROCESSORS)
    if importlib.util.find_spec("triton.tools.tensor_descriptor") is None:  # before Triton 3.4
        traits = traits._replace(descriptors=False)
    return traits
