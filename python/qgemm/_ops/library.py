"""Registers a Python function as an op, with its schema and fake kernel."""

import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from qgemm._core import checks

_LIBRARY = torch.library.Library("qgemm", "DEF")
_EVERY_DEVICE = "CompositeExplicitAutograd"
# The errors that C++ throws again as what they were. Any other becomes a RuntimeError.
_RETHROWN = (ValueError, torch.OutOfMemoryError, NotImplementedError)

Kernel = TypeVar("Kernel", bound=Callable[..., Any])


def _returns_nothing(*args: Any) -> None:
    """The fake kernel of an op that only writes to its arguments."""


def op(
    schema: str, *, fake: Callable[..., Any] = _returns_nothing, starts_in_cpp: bool = False
) -> Callable[[Kernel], Kernel]:
    """Define the op `schema`, and make the decorated function its kernel on every device.

    The native library takes over the CUDA calls of an op that `starts_in_cpp`, and hands those
    that it declines to `_declined_<name>`, which is defined here too.
    """

    def register(kernel: Kernel) -> Kernel:
        name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        parameters = torch._C.parse_schema(schema).arguments
        guarded = _marking_writes(_guarded(kernel, parameters), parameters)
        _LIBRARY.impl(name, guarded, _EVERY_DEVICE)
        # One meta tensor among real ones sends a call to the fake kernel, so that checks too.
        torch.library.register_fake(f"qgemm::{name}", _guarded(fake, parameters), lib=_LIBRARY)
        if starts_in_cpp:
            declined = _LIBRARY.define(f"_declined_{schema.rpartition('->')[0]}-> str")
            _LIBRARY.impl(declined, _returning_errors(guarded), _EVERY_DEVICE)
        return kernel

    return register


def _guarded(kernel: Callable[..., Any], parameters: Sequence[Any]) -> Callable[..., Any]:
    """`kernel`, with every tensor that it needs, all on one device, and out of autograd's sight."""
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
        # The ops have no gradient. Autograd must not make one up from the torch calls inside.
        with torch._C._AutoDispatchBelowAutograd():
            return kernel(*args)

    return guarded


def _marking_writes(kernel: Callable[..., Any], parameters: Sequence[Any]) -> Callable[..., Any]:
    """Kernels write through pointers, so autograd must be told that a saved tensor has changed."""
    aliases = [parameter.alias_info for parameter in parameters]
    is_written = [alias is not None and alias.is_write for alias in aliases]
    if not any(is_written):
        return kernel

    def marking(*args: Any) -> Any:
        result = kernel(*args)
        increment_version([arg for arg in itertools.compress(args, is_written) if arg is not None])
        return result

    return marking


def _refuse_misplaced(arguments: dict[str, Any]) -> None:
    """Blame a tensor that is not where most of them are."""
    tensors = {name: arg for name, arg in arguments.items() if isinstance(arg, Tensor)}
    devices = [tensor.device for tensor in tensors.values()]
    usual = max(tensors.items(), key=lambda item: devices.count(item[1].device))
    for name, tensor in tensors.items():
        checks.same_device(name, tensor, *usual)


def _returning_errors(kernel: Callable[..., Tensor | None]) -> Callable[..., str]:
    """Exceptions cannot cross torch's stable ABI, so C++ gets them as text and throws again."""

    def declined(*args: Any) -> str:
        try:
            _declined.result = kernel(*args)
        except Exception as error:
            kind = next((each for each in _RETHROWN if isinstance(error, each)), RuntimeError)
            return f"{kind.__name__}:{error}"
        return ""

    return declined


# The stable ABI mixes up results of different types, so C++ fetches a tensor with a second call.
_declined = threading.local()
_LIBRARY.define("_declined_result() -> Tensor")
_LIBRARY.impl("_declined_result", lambda: vars(_declined).pop("result"), _EVERY_DEVICE)
