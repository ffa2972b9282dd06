"""transformers' rotary embedding takes ten launches, more than all of a fused layer's GEMMs do.

Attention calls it by a global name. So a copy of attention's `forward` gets globals of its own, in
which that name is a function of four launches. Other users of the class see no change.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor

_NAME = "apply_rotary_pos_emb"


class _Globals(dict[str, Any]):
    """Its `own` names, and behind them a module's as they are at each look-up."""

    def __init__(self, module: dict[str, Any], own: dict[str, Any]) -> None:
        super().__init__(own)
        self.module = module

    def __missing__(self, name: str) -> Any:
        return self.module[name]


@functools.cache
def attention_forward(forward: Any) -> Callable[..., Any]:
    """One that computes what `forward` does. It is `forward`, if that rotates in another way."""
    inner = inspect.unwrap(forward)
    theirs = getattr(inner, "__globals__", {}).get(_NAME)
    if theirs is None or not _rotates_halves(theirs):
        return forward

    def rotate(*args: Any, **kwargs: Any) -> Any:
        now = inner.__globals__[_NAME]  # which another library may have replaced since
        is_usual = now is theirs and not kwargs and len(args) == 4 and _fit(*args)
        return _rotated(*args) if is_usual else now(*args, **kwargs)

    return _with_globals(forward, _Globals(inner.__globals__, {_NAME: rotate}))


def _fit(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> bool:
    if not (q.dtype == k.dtype == cos.dtype == sin.dtype and q.dim() == k.dim() == 4):
        return False
    return cos.shape[1:] == sin.shape[1:] == q.shape[2:] == k.shape[2:] and not q.shape[3] % 2


def _rotated(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """`q` and `k` are [batch, heads, tokens, size], and the others [batch or 1, tokens, size]."""
    both = torch.cat((q.transpose(1, 2), k.transpose(1, 2)), 2)
    out = both * cos.unsqueeze(2)
    (x1, x2), (sin1, sin2) = both.chunk(2, 3), sin.unsqueeze(2).chunk(2, 3)
    first, second = out.chunk(2, 3)
    first.addcmul_(x2, sin1, value=-1)
    second.addcmul_(x1, sin2)
    return out.transpose(1, 2).split_with_sizes((q.shape[1], k.shape[1]), 1)


def _rotates_halves(function: Any) -> bool:
    draw = functools.partial(torch.randn, generator=torch.Generator(), dtype=torch.float64)
    with torch.no_grad(), torch.device("cpu"), contextlib.suppress(Exception):
        inputs = draw(2, 4, 3, 8), draw(2, 2, 3, 8), draw(2, 3, 8), draw(2, 3, 8)
        pairs = zip(function(*inputs), _rotated(*inputs), strict=True)
        return all(a.shape == b.shape and torch.allclose(a, b, atol=1e-5) for a, b in pairs)
    return False  # one that wants other arguments may have failed in any way


def _with_globals(function: Any, names: dict[str, Any]) -> Any:
    """A copy that reads `names`, inside copies of its decorators."""
    if not isinstance(function, FunctionType):
        return function
    closure = function.__closure__
    if (inner := getattr(function, "__wrapped__", None)) is not None:
        own, names = CellType(_with_globals(inner, names)), function.__globals__
        closure = closure and tuple(own if c.cell_contents is inner else c for c in closure)
    copy = FunctionType(function.__code__, names, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
