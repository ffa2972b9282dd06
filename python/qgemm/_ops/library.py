"""Registers a Python function as an op, with its schema and fake kernel."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("qgemm", "DEF")
_EVERY_DEVICE = "CompositeExplicitAutograd"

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
        parameters = [argument.name for argument in torch._C.parse_schema(schema).arguments]
        checked = _on_one_device(kernel, parameters)
        _LIBRARY.impl(name, checked, _EVERY_DEVICE)
        # One meta tensor among real ones sends a call to the fake kernel, so that checks too.
        torch.library.register_fake(
            f"qgemm::{name}", _on_one_device(fake, parameters), lib=_LIBRARY
        )
        if starts_in_cpp:
            declined = _LIBRARY.define(f"_declined_{schema.removesuffix('()')}str")
            _LIBRARY.impl(declined, _returning_errors(checked), _EVERY_DEVICE)
        return kernel

    return register


def _on_one_device(kernel: Callable[..., Any], parameters: list[str]) -> Callable[..., Any]:
    def checked(*args: Any) -> Any:
        if len({arg.device for arg in args if isinstance(arg, Tensor)}) > 1:
            raise ValueError(_misplaced(dict(zip(parameters, args, strict=False))))
        return kernel(*args)

    return checked


def _misplaced(arguments: dict[str, Any]) -> str:
    devices = {name: arg.device for name, arg in arguments.items() if isinstance(arg, Tensor)}
    usual = max(devices.values(), key=list(devices.values()).count)
    good = next(name for name, device in devices.items() if device == usual)
    bad = next(name for name, device in devices.items() if device != usual)
    return f"{bad} is on device {devices[bad]}. It must be on {usual}, as {good} is."


def _returning_errors(kernel: Callable[..., None]) -> Callable[..., str]:
    """Exceptions cannot cross torch's stable ABI, so C++ gets them as text and throws again."""

    def declined(*args: Any) -> str:
        try:
            kernel(*args)
        except ValueError as error:
            return f"ValueError:{error}"
        except Exception as error:
            return f"RuntimeError:{error}"
        return ""

    return declined
