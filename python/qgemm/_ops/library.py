"""Registers a Python function as an op, with its schema, fake kernel and gradient."""

import ctypes
import functools
import itertools
import re
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.utils._pytree import tree_leaves, tree_structure, tree_unflatten

from qgemm._core import checks
from qgemm._ops.autograd import NO_GRADIENT, Gradient, differentiate, is_tracked, overwrite

_LIBRARY = torch.library.Library("qgemm", "DEF")
_EVERY_DEVICE = "CompositeExplicitAutograd"
# Under these keys a dispatch mode, a tracer or torch.func would unwrap what autograd tracks.
_UNWRAPPING = ("PythonTLSSnapshot", "FuncTorchDynamicLayerFrontMode")

Kernel = TypeVar("Kernel", bound=Callable[..., Any])


def _returns_nothing(*args: Any) -> None:
    """The fake kernel of an op that only writes to its arguments."""


def op(
    schema: str,
    *,
    fake: Callable[..., Any] = _returns_nothing,
    gradient: Gradient = NO_GRADIENT,
    starts_in_cpp: bool = False,
) -> Callable[[Kernel], Kernel]:
    """Define the op `schema`, and make the decorated function its kernel on every device.

    The native library takes over the CUDA calls of an op that `starts_in_cpp`, and hands those
    that it declines to `_declined_<name>`, which is defined here too. It declines every call
    that autograd tracks.
    """

    def register(kernel: Kernel) -> Kernel:
        name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        overload = getattr(torch.ops.qgemm, name).default
        parameters, tracked = overload._schema.arguments, _tracked(overload, name, gradient)
        guarded = _marking_writes(_guarded(kernel, parameters, tracked), parameters)
        _LIBRARY.impl(name, guarded, _EVERY_DEVICE)
        # One meta tensor among real ones sends a call to the fake kernel, so that checks too.
        torch.library.register_fake(overload, _guarded(fake, parameters, tracked), lib=_LIBRARY)
        _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
        either = _either_of_lists if _lists(parameters) else _either
        for key in _UNWRAPPING:
            usual = torch.library.get_kernel(overload, key)
            _LIBRARY.impl(name, functools.partial(either, tracked, usual), key, with_keyset=True)
        if starts_in_cpp:
            signature = re.sub(r"\bstr\b\??", "int", schema.rpartition("->")[0])
            declined = _LIBRARY.define(f"_declined_{signature}-> str")
            _LIBRARY.impl(declined, _called_from_cpp(guarded, parameters), _EVERY_DEVICE)
            _LIBRARY.impl(declined, torch.library.fallthrough_kernel, "Autograd")
        return kernel

    return register


def decomposed(schema: str, kernel: Callable[..., Any]) -> None:
    """Define an op that autograd, torch.func and torch.compile see as the ops that it calls."""
    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    for key in ("CompositeImplicitAutograd", "FuncTorchDynamicLayerFrontMode"):
        _LIBRARY.impl(schema.partition("(")[0], kernel, key)


def members(arguments: Mapping[str, Any], lists: Collection[str]) -> dict[str, Any]:
    """`arguments`, with each member of those in `lists` under a name of its own, such as a[2]."""
    flat: dict[str, Any] = {}
    for name, value in arguments.items():
        is_list = name in lists
        flat |= {f"{name}[{i}]": each for i, each in enumerate(value)} if is_list else {name: value}
    return flat


def _lists(parameters: Sequence[Any]) -> list[str]:
    """The names of those that are lists of tensors."""
    return [each.name for each in parameters if re.match(r"List\[.*Tensor", str(each.type))]


def _tracked(overload: Any, name: str, gradient: Gradient) -> Callable[..., Any]:
    """The op, for a call that autograd tracks. It comes back to the op with tracking off."""
    parameters, title = overload._schema.arguments, name.strip("_").removesuffix("_out")
    defaults = {each.name: each.default_value for each in parameters}
    writes = [each.name for each in parameters if each.alias_info and each.alias_info.is_write]
    lists = _lists(parameters)

    def tracked(*args: Any) -> Any:
        arguments = defaults | dict(zip(defaults, args, strict=False))
        if any(arguments[key] is not None for key in writes):
            return overwrite(title, functools.partial(overload, *args), arguments, writes)
        return differentiate(title, overload, arguments, gradient)

    def tracked_lists(*args: Any) -> Any:
        given = defaults | dict(zip(defaults, args, strict=False))
        arguments, written = members(given, lists), members({k: given[k] for k in writes}, lists)
        if written:
            return overwrite(title, functools.partial(overload, *args), arguments, written)
        structure = tree_structure([*given.values()])
        return differentiate(
            title, lambda *flat: overload(*tree_unflatten(flat, structure)), arguments, gradient
        )

    return tracked_lists if lists else tracked


def _either(tracked: Callable[..., Any], usual: Any, keys: Any, *args: Any) -> Any:
    return tracked(*args) if is_tracked(args) else usual.call_boxed(keys, *args)


def _either_of_lists(tracked: Callable[..., Any], usual: Any, keys: Any, *args: Any) -> Any:
    return tracked(*args) if is_tracked(tree_leaves(args)) else usual.call_boxed(keys, *args)


def _guarded(
    kernel: Callable[..., Any], parameters: Sequence[Any], tracked: Callable[..., Any]
) -> Callable[..., Any]:
    """`kernel`, with every tensor that it needs, all on one device, and none that is tracked."""
    names = [parameter.name for parameter in parameters]
    is_tensor = ["Tensor" in str(parameter.type) for parameter in parameters]
    needed = [index for index, each in enumerate(parameters) if str(each.type) == "Tensor"]

    def guarded(*args: Any) -> Any:
        devices = [arg.device for arg in itertools.compress(args, is_tensor) if arg is not None]
        if devices and devices.count(devices[0]) < len(devices):
            _refuse_misplaced(dict(zip(names, args, strict=False)))
        for index in needed:
            if args[index] is None:  # torch lets it stand for any tensor
                raise checks.bad_type(names[index], None, "a tensor")
        if is_tracked(args):
            return tracked(*args)
        with torch._C._AutoDispatchBelowAutograd():  # the torch calls inside take less host time
            return kernel(*args)

    def guarded_lists(*args: Any) -> Any:
        flat = members(dict(zip(names, args, strict=False)), lists)
        if len({each.device for each in flat.values() if isinstance(each, Tensor)}) > 1:
            _refuse_misplaced(flat)
        if is_tracked([*flat.values()]):
            return tracked(*args)
        with torch._C._AutoDispatchBelowAutograd():
            return kernel(*args)

    lists = _lists(parameters)
    return guarded_lists if lists else guarded


def _marking_writes(kernel: Callable[..., Any], parameters: Sequence[Any]) -> Callable[..., Any]:
    """Kernels write through pointers, so autograd must be told that a saved tensor has changed."""
    aliases = [parameter.alias_info for parameter in parameters]
    is_written = [alias is not None and alias.is_write for alias in aliases]
    if not any(is_written):
        return kernel
    has_lists = bool(_lists(parameters))

    def marking(*args: Any) -> Any:
        result = kernel(*args)
        written = [arg for arg in itertools.compress(args, is_written) if arg is not None]
        increment_version(tree_leaves(written) if has_lists else written)
        return result

    return marking


def _refuse_misplaced(arguments: dict[str, Any]) -> None:
    """Blame a tensor that is not where most of them are."""
    tensors = {name: arg for name, arg in arguments.items() if isinstance(arg, Tensor)}
    devices = [tensor.device for tensor in tensors.values()]
    usual = max(tensors.items(), key=lambda item: devices.count(item[1].device))
    for name, tensor in tensors.items():
        checks.same_device(name, tensor, *usual)


def _called_from_cpp(kernel: Callable[..., Any], parameters: Sequence[Any]) -> Callable[..., str]:
    """Exceptions cannot cross torch's stable ABI, and each string that does so leaks.

    So C++ passes the address of a string, or 0 for None. It gets an error's text, and raises the
    error itself with `raise_declined` once it is back in Python.
    """
    texts = [index for index, each in enumerate(parameters) if "str" in str(each.type)]

    def declined(*args: Any) -> str:
        values = list(args)
        for index in texts:
            values[index] = ctypes.string_at(args[index]).decode() if args[index] else None
        try:
            result = kernel(*values)
        except Exception as error:
            _declined.error = error
            return repr(error)
        _declined.results = list(result) if isinstance(result, tuple) else [result]
        return ""

    return declined


def raise_declined() -> None:
    raise vars(_declined).pop("error")


# The stable ABI mixes up results of different types, so C++ fetches each with a further call.
_declined = threading.local()
_LIBRARY.define("_declined_result() -> Tensor")
_LIBRARY.impl("_declined_result", lambda: _declined.results.pop(0), _EVERY_DEVICE)


@op("_raise(Tensor grad, str message) -> Tensor", fake=lambda grad, _: grad.new_empty(()))
def _raise(grad: Tensor, message: str) -> Tensor:
    """The backward pass of `autograd.refusal`."""
    raise NotImplementedError(message)
