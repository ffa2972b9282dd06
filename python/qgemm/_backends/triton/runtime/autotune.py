"""Times the tiles of a problem once, and keeps the winner in memory and on disk."""

import functools
import hashlib
import json
import os
import tempfile
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import triton
import triton.testing
from torch import Tensor

from qgemm._backends.triton.gemm.addmm_tilings import Tiling

_lock = threading.Lock()  # two searches at once would time each other
_winners: dict[tuple[Any, ...], Tiling] = {}


def best(
    problem: tuple[Any, ...],
    tilings: tuple[Tiling, ...],
    run: Callable[[Tensor, Tiling], None],
    out: Tensor,
) -> Tiling | None:
    """The tiling with which `run` fills a tensor like `out` soonest, or None if none may be timed.

    `problem` has the strings and numbers that tell it from others.
    """
    key = (out.device, problem, tilings)
    if key in _winners:
        return _winners[key]
    with _lock:
        description = json.dumps([_device_name(out.device), triton.__version__, problem, tilings])
        path = _folder() / f"{hashlib.sha256(description.encode()).hexdigest()[:32]}.json"
        winner = _winners.get(key) or _read(path, tilings)
        if winner is None:
            if _is_capturing(out.device):
                return None
            # `out` may be an input too, so it must be written only once.
            scratch = out.new_empty_strided(out.shape, out.stride())
            winner = min(
                tilings, key=lambda t: _time(functools.partial(run, scratch, t), out.device)
            )
            _write(path, problem, winner)
        _winners[key] = winner
    return winner


def _time(run: Callable[[], None], device: torch.device) -> float:
    with torch.accelerator.device_index(device.index):
        return triton.testing.do_bench(run, warmup=5, rep=20, return_mode="median")


def _is_capturing(device: torch.device) -> bool:
    module = torch.get_device_module(device)
    if not hasattr(module, "is_current_stream_capturing"):
        return False
    with torch.accelerator.device_index(device.index):
        return module.is_current_stream_capturing()


def _device_name(device: torch.device) -> str:
    return getattr(torch.get_device_module(device), "get_device_name", str)(device)


def _folder() -> Path:
    if folder := os.environ.get("QGEMM_CACHE_DIR"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "qgemm")


def _read(path: Path, tilings: tuple[Tiling, ...]) -> Tiling | None:
    """A file that is missing, damaged or names another tile counts as no result."""
    try:
        tiling = Tiling(**json.loads(path.read_text())["tiling"])
        return tilings[tilings.index(tiling)]
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _write(path: Path, problem: tuple[Any, ...], tiling: Tiling) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            json.dump({"problem": problem, "tiling": tiling._asdict()}, file)
        os.replace(file.name, path)  # so that another process never reads half a file
    except OSError as error:
        warnings.warn(
            f"qgemm cannot keep tuning results in {path.parent} ({error.strerror}), so each "
            "process will search again. Set QGEMM_CACHE_DIR to a folder that can be written.",
            stacklevel=2,
        )
