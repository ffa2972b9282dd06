"""`qgemm info`: what is installed, and which backend serves each device."""

import argparse
import importlib.metadata
import platform

import torch

import qgemm
from qgemm._backends import native
from qgemm._cli.devices import all_devices, backend_summary, device_name


def run(arguments: argparse.Namespace) -> None:
    devices = all_devices()
    facts = {
        "qgemm": qgemm.__version__,
        "Python": platform.python_version(),
        "torch": torch.__version__,
        "CUDA": torch.version.cuda or "not in this build of torch",
        "Triton": _version("triton"),
        "transformers": _version("transformers"),
        "Hopper kernels": _hopper_status(devices),
    }
    for name, value in facts.items():
        print(f"{name:<16}{value}")
    for device in devices:
        print(f"\n{device_name(device)}{_hardware(device)}")
        print(f"  backend: {backend_summary(device)}")


def _version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _hopper_status(devices: list[torch.device]) -> str:
    obstacles = [native.obstacle(device) for device in devices if native.is_hopper(device)]
    if None in obstacles:
        return "available"
    cause = obstacles[0] if obstacles else native.load() or "there is no Hopper card"
    return f"not available: {cause}"


def _hardware(device: torch.device) -> str:
    if device.type != "cuda":
        return f": {platform.machine()}, {torch.get_num_threads()} threads"
    card = torch.cuda.get_device_properties(device)
    return (
        f": compute capability {card.major}.{card.minor}, {card.multi_processor_count} SMs, "
        f"{card.total_memory / 2**30:.0f} GiB"
    )
