"""What a device can do. Launchers choose paths and tiles by these, and never ask for a vendor."""

import functools
from typing import NamedTuple

import torch


class Traits(NamedTuple):
    fp8: bool  # Triton has the E4M3 type there, and the tensor cores take it
    descriptors: bool  # tensor descriptors load and store tiles
    shared_memory: int  # bytes that one program may use
    grid_limit: int = 2**31 - 1  # programs in one launch


TABLE = {
    "ampere": Traits(fp8=False, descriptors=False, shared_memory=99 * 1024),
    "ada": Traits(fp8=True, descriptors=False, shared_memory=99 * 1024),
    "hopper": Traits(fp8=True, descriptors=True, shared_memory=227 * 1024),
    "amd": Traits(fp8=False, descriptors=False, shared_memory=64 * 1024),
}


@functools.cache
def of(device: torch.device) -> Traits:
    if device.type != "cuda":
        return TABLE["hopper" if device.type == "cpu" else "amd"]
    if torch.version.hip is not None:
        return TABLE["amd"]
    capability = torch.cuda.get_device_capability(device)
    return TABLE["hopper" if capability == (9, 0) else "ada" if capability >= (8, 9) else "ampere"]
