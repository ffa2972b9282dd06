"""Checks that several ops share. Each error names the argument, what came and what would do."""

from collections.abc import Sequence

import torch
from torch import Tensor

HALVES = (torch.bfloat16, torch.float16)
FLOATS = (*HALVES, torch.float32)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
INT8 = (torch.int8,)
INT32 = (torch.int32,)
INDICES = (torch.int32, torch.int64)
FLOAT32 = (torch.float32,)
CODES = FP8 + INT8
OPERANDS = CODES + HALVES


def either(choices: Sequence[object]) -> str:
    """The choices as prose: "x, y or z"."""
    *others, last = (repr(choice) for choice in choices)
    return f"{', '.join(others)} or {last}" if others else last


def one_of(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}. It must be {either(choices)}.")


def tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise bad_type(name, value, "a tensor")


def bad_type(name: str, value: object, wanted: str) -> ValueError:
    given = "is None" if value is None else f"has type {type(value).__name__}"
    return ValueError(f"{name} {given}. It must be {wanted}.")


def dtype(name: str, tensor: Tensor, allowed: Sequence[torch.dtype], when: str = "") -> None:
    if tensor.dtype not in allowed:
        raise ValueError(f"{name} has dtype {tensor.dtype}. It must be {either(allowed)}{when}.")


def kind_of(operand: Tensor) -> tuple[torch.dtype, ...]:
    """The dtypes that `operand` can be multiplied by."""
    return FP8 if operand.dtype in FP8 else (operand.dtype,)


def same_device(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    if tensor.device != other.device:
        raise ValueError(
            f"{name} is on device {tensor.device}. It must be on {other.device}, "
            f"as {other_name} is."
        )


def bad_shape(name: str, tensor: Tensor, wanted: str, **context: Tensor) -> ValueError:
    """The error for a tensor that does not have the `wanted` shape, given those in `context`."""
    given = " and ".join(f"{key} of shape {tuple(value.shape)}" for key, value in context.items())
    subject = f"For {given} it" if given else "It"
    return ValueError(f"{name} has shape {tuple(tensor.shape)}. {subject} must have {wanted}.")


def half_block_scaled(*pair: tuple[str, Tensor, tuple[int, ...]]) -> ValueError:
    """The error for two tensors of scales, each with its name and its shape as block scales."""
    (first, first_scales, first_shape), (second, second_scales, second_shape) = pair
    return ValueError(
        f"{first} has shape {tuple(first_scales.shape)} and {second} {tuple(second_scales.shape)}, "
        f"so only one holds block scales. Either both do, with shapes {first_shape} and "
        f"{second_shape}, or neither."
    )


def scalar(name: str, tensor: Tensor, allowed: Sequence[torch.dtype]) -> Tensor:
    """The one element of `tensor`, with shape [1]."""
    dtype(name, tensor, allowed)
    if tensor.numel() != 1:
        raise bad_shape(name, tensor, "one element")
    return tensor if tensor.dim() == 1 else tensor.view(1)
