"""Keeps weights' codes from one forward pass to the next, while `cached_weights` is in force.

An entry is dropped at any sign that its weight may have changed:

    a write that torch counts, or new memory   the stamp differs
    a fused optimizer, which counts none       a hook on every optimizer's step
    `.data`, which has a count of its own      the property is watched
    FSDP2's buffer, or any other alias         the memory has another owner
    a CUDA graph                               `replay` is watched
"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from qgemm._core.operand import Operand
from qgemm.training import _operands
from qgemm.training._recipe import WEIGHT, Recipe


class _Entry(NamedTuple):
    parameter: Tensor  # held, so that no other gets its id
    stamp: tuple[Any, ...]
    codes: tuple[Operand, Operand]


_entries: dict[int, _Entry] = {}
_blocks: list[bool] = []  # for each that is open, whether a graph was being captured as it began
_watching = contextlib.ExitStack()
_lock = threading.Lock()


@contextlib.contextmanager
def cached_weights() -> Iterator[None]:
    """Inside the block, quantize each weight once, and again only after it has changed.

    It serves micro-batches and recomputation, and holds two codes for each value until the weight
    changes or the block ends. It holds for the whole process. No weight may be written inside it
    behind torch's back, as by a collective or a raw pointer, unless by an optimizer's `step`.
    """
    is_captured = _is_capturing()
    with _lock:
        if not _blocks:
            _watch()
        _blocks.append(is_captured)
    try:
        yield
    finally:
        with _lock:
            _blocks.remove(is_captured)
            if not _blocks:
                _watching.close()
            if is_captured or not _blocks:
                _entries.clear()


def codes(weight: Tensor, recipe: Recipe) -> tuple[Operand, Operand] | None:
    """The rows and the columns of `weight`, or None if they are not to be kept."""
    if torch.compiler.is_compiling() or not _blocks:
        return None
    parameter = weight if weight._base is None else weight._base
    if not _is_watched(weight, parameter):
        _entries.pop(id(parameter), None)
        return None
    stream = torch.accelerator.current_stream(weight.device) if not weight.is_cpu else None
    layout = weight.data_ptr(), weight.dtype, weight.shape, weight.stride()
    stamp = (
        weight._version,
        layout,
        recipe,
        stream,
        torch.is_inference_mode_enabled(),
        _is_capturing(),
    )
    entry = _entries.get(id(parameter))
    if entry is None or entry.stamp != stamp:
        entry = _Entry(parameter, stamp, _operands.dual(weight, recipe, WEIGHT))
        _entries[id(parameter)] = entry
    return entry.codes


def _is_watched(weight: Tensor, parameter: Tensor) -> bool:
    """Whether any write to it would be noticed, and nothing records the calls that are made."""
    if type(parameter) is not nn.Parameter or parameter.is_inference() or parameter.is_meta:
        return False
    # A graph must hold its quantizers, unless it holds the whole block.
    if torch._C._len_torch_dispatch_stack() or (_is_capturing() and not any(_blocks)):
        return False
    return _owners(parameter) == _sole_owner() + (weight is not parameter)


def _owners(tensor: Tensor) -> int:
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata)


@functools.cache
def _sole_owner() -> int:
    return _owners(torch.empty(1, device="cpu"))


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _watch() -> None:
    data: Any = Tensor.data
    replay = torch.cuda.CUDAGraph.replay

    def read(parameter: Tensor) -> Tensor:
        _entries.pop(id(parameter), None)
        return data.__get__(parameter)

    def write(parameter: Tensor, values: Tensor) -> None:
        _entries.pop(id(parameter), None)
        data.__set__(parameter, values)

    def watched_replay(graph: torch.cuda.CUDAGraph) -> None:
        _entries.clear()
        replay(graph)

    nn.Parameter.data = property(read, write)  # type: ignore[assignment]
    _watching.callback(delattr, nn.Parameter, "data")
    torch.cuda.CUDAGraph.replay = watched_replay  # type: ignore[assignment, method-assign]
    _watching.callback(setattr, torch.cuda.CUDAGraph, "replay", replay)
    _watching.enter_context(register_optimizer_step_post_hook(lambda *_: _entries.clear()))
