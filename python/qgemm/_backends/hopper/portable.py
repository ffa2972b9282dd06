"""Hands on the calls that no native kernel serves."""

import torch

from qgemm import _backends, _trace


def backend(reason: str) -> "_backends.Backend":
    """Triton, or the reference backend where Triton is missing. `explain` then gives `reason`."""
    device = torch.device("cuda", torch.cuda.current_device())
    name = "reference" if _backends.obstacle("triton", device) else "triton"
    if _trace.state.calls:
        call = _trace.state.calls[-1]
        call.backend, call.reason = name, reason
    return _backends.named(name)
