"""The codes, scales and bias of a layer, and what keeps them intact as it is moved and saved."""

from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex, TypeVar

import torch
from torch import Tensor, nn

from qgemm._core import checks, parts
from qgemm._core.formats import SCHEMES, Scheme
from qgemm._core.sizes import ALIGNMENT
from qgemm._ops import quantize_weight

Self = TypeVar("Self", bound="Weights")


class Weights(nn.Module):
    """A quantized matrix [N, K], or a stack of them [E, N, K]. It starts as zeros."""

    weight: Tensor
    bias: nn.Parameter | None

    def __init__(
        self,
        shape: Sequence[int],
        bias: bool,
        format: str,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.format = format
        # As parameters, the codes would pass for the model's dtype and reach its optimizer.
        for name, part in parts.zeros(scheme_named(format).weight, shape, device).items():
            self.register_buffer(name, part)
        self.weight = _with_aligned_rows(self.weight)
        offsets = torch.zeros(shape[:-1], dtype=dtype, device=device)
        self.register_parameter("bias", nn.Parameter(offsets, False) if bias else None)

    def extra_repr(self) -> str:
        return f"shape={tuple(self.weight.shape)}, bias={self.bias is not None}"

    def _apply(self: Self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Let `.to()`, `.half()` and their kin move the buffers, but never cast them."""

        def without_casting_buffers(tensor: Tensor) -> Tensor:
            if any(tensor is buffer for buffer in self._buffers.values()):
                # An empty tensor shows what `fn` does, with no wide copy of a stack of experts.
                sample = fn(tensor.new_empty(0))
                if sample.dtype != tensor.dtype:
                    return tensor.to(sample.device)
            return fn(tensor)

        nn.Module._apply(self, without_casting_buffers, recurse)
        self.weight = _with_aligned_rows(self.weight)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars and self.weight.shape[-1] % ALIGNMENT:
            # safetensors refuses a tensor that does not fill its storage.
            dense = self.weight.clone(memory_format=torch.contiguous_format)
            destination[prefix + "weight"] = dense

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        for name, own in self._buffers.items():
            given = state_dict.get(prefix + name)
            if own is None or not isinstance(given, Tensor) or given.dtype == own.dtype:
                continue
            if own.dtype == torch.uint8 and given.dtype == torch.float8_e8m0fnu:
                state_dict[prefix + name] = given.view(own.dtype)
            elif own.itemsize > 1:
                state_dict[prefix + name] = given.to(own.dtype)
            else:
                # These are read as bits, and torch would cast them without a word.
                error_msgs.append(
                    f"{prefix}{name} has dtype {given.dtype}. "
                    f"A layer of format {self.format!r} loads {own.dtype} there."
                )
                return
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        # With assign=True the tensors are the caller's, in whatever layout they came.
        self.weight = _with_aligned_rows(self.weight)


def scheme_named(format: str) -> Scheme:
    checks.one_of("format", format, tuple(SCHEMES))
    return SCHEMES[format]


def quantized_parts(weight: Tensor, scheme: Scheme) -> dict[str, Tensor]:
    return parts.pack(scheme.weight, *quantize_weight(weight, scheme))


def check_sizes(**sizes: SupportsIndex) -> None:
    for name, size in sizes.items():
        if not isinstance(size, SupportsIndex) or int(size) < 0:
            raise ValueError(f"{name} is {size!r}. It must be an integer, 0 or more.")


def _aligned_zeros(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device | str | None
) -> Tensor:
    *outer, columns = shape
    stride = -(-columns // ALIGNMENT) * ALIGNMENT
    return torch.zeros(*outer, stride, dtype=dtype, device=device)[..., :columns]


def _with_aligned_rows(codes: Tensor) -> Tensor:
    """`codes` if the kernels can read them where they lie, or else a copy with padded rows."""
    wanted = _aligned_zeros(codes.shape, codes.dtype, "meta").stride()
    if codes.stride() == wanted and codes.storage_offset() % ALIGNMENT == 0:
        return codes
    return _aligned_zeros(codes.shape, codes.dtype, codes.device).copy_(codes)
