"""Copies of the fused reduction's kernel that call a user's functions.

Older releases of Triton take no tuple of arguments, so a copy has a parameter for each of them.
"""

import functools
import inspect
import itertools
import linecache
from typing import Any, NamedTuple

import triton

from qgemm._backends.triton.reduce import kernel as reduce_kernel
from qgemm._core.problems import Callback

_copies = itertools.count()


class _Signature(NamedTuple):
    fn: Any
    arguments: int
    unspecialised: tuple[int, ...]


def kernel_with(first: Callback | None, second: Callback | None) -> Any:
    """A kernel that takes the `args` of `first` and then of `second`, after its own."""
    return _copy(_signature(first), _signature(second))


def _signature(callback: Callback | None) -> _Signature | None:
    if callback is None:
        return None
    if not callback.is_jitted:
        raise ValueError(
            f"{callback.name} holds a plain function. On the Triton backend it must hold a "
            "@triton.jit function."
        )
    return _Signature(callback.fn, len(callback.args), callback.unspecialised)


@functools.cache
def _copy(first: _Signature | None, second: _Signature | None) -> Any:
    source = inspect.getsource(reduce_kernel.fused_reduce.fn)
    source = source[source.index("def fused_reduce(") :]
    scope, unspecialised = dict(vars(reduce_kernel)), list(reduce_kernel.UNSPECIALISED)
    for place, signature in (("first_callback", first), ("second_callback", second)):
        if signature is None:
            continue
        scope[place] = signature.fn
        names = [f"{place}_{index}" for index in range(signature.arguments)]
        unspecialised += [names[index] for index in signature.unspecialised]
        parameters = list(inspect.signature(signature.fn.fn).parameters.values())[1:]
        declared = "".join(
            f"{name}: tl.constexpr, " if "constexpr" in str(parameter.annotation) else f"{name}, "
            for name, parameter in zip(names, parameters, strict=False)
        )
        source = source.replace("first_program: ", f"{declared}first_program: ")
        source = source.replace(f"{place}(tile", ", ".join([f"{place}(tile", *names]))
    # Triton reads a function's source through `inspect`, which looks in this cache.
    path = f"<qgemm fused_reduce {next(_copies)}>"
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    exec(compile(source, path, "exec"), scope)
    return triton.jit(scope["fused_reduce"], do_not_specialize=unspecialised)
