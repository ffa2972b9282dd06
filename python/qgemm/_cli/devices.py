"""The machine's devices, as the commands choose and describe them."""

import torch

from qgemm._backends import choose


def all_devices() -> list[torch.device]:
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [torch.device("cpu"), *(gpus if torch.cuda.is_available() else [])]


def best_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return str(device)


def backend_summary(device: torch.device) -> str:
    name, reason = choose(device)
    return f"{name} ({reason})"
