"""The codes, scales and bias of a layer, and what keeps them intact as it is moved and saved."""

import sys
from collections.abc import Callable
from typing import Any, SupportsIndex, TypeVar

import torch
from torch import Tensor, nn

from qgemm._core import checks, parts
from qgemm._core.formats import ALL_SCHEMES, SCHEMES, Scheme
from qgemm._core.operand import Operand
from qgemm.nn._values import Parts, WeightValues, assign, quantized_parts

Self = TypeVar("Self", bound="Weights")

_LARGE_CODE = 127  # every 8-bit format puts a weight's amax on a code at least this large


class Weights(nn.Module):
    """A quantized matrix [N, K], or a stack of them [E, N, K]. It starts as zeros.

    Its buffers are the state dict's tensors. Nothing is derived from them and kept, so whatever
    replaces or fills them is what the next call uses.
    """

    _buffers: Parts  # type: ignore[assignment]
    bias: nn.Parameter

    def __init__(
        self,
        shape: tuple[int, ...],
        bias: bool,
        format: str,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        nn.Module.__init__(self)  # and not `nn.Linear`'s, which would allocate a float weight
        self.format = format
        self._scheme_name = format  # or that of a variant; a name, since layers are pickled
        self._shape = tuple(map(int, shape))
        self._dtype = dtype or torch.get_default_dtype()
        # As parameters, the codes would pass for the model's dtype and reach its optimizer.
        self._buffers.update(parts.zeros(scheme_named(format).weight, shape, device))
        offsets = torch.zeros(shape[:-1], dtype=dtype, device=device)
        self.register_parameter("bias", nn.Parameter(offsets, False) if bias else None)

    @property
    def weight(self) -> Tensor:
        stored = self._buffers["weight"]
        if stored.dtype in checks.FLOATS:
            return self._float_weight()
        if not torch.compiler.is_compiling() and _is_moving_codes(sys._getframe(1)):
            return stored
        if torch.compiler.is_exporting():  # which cannot record the making of a subclass
            return self._operand().dequantize(self._dtype)
        return WeightValues(self._buffers, self._scheme_name, self._shape, self._dtype)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif not isinstance(value, Tensor):
            raise checks.bad_type("weight", value, "a tensor")
        elif value.dtype == ALL_SCHEMES[self._scheme_name].weight.dtype:
            self._buffers[name] = value.detach().contiguous()
        else:
            assign(self._buffers, self._scheme_name, self._shape, value)

    @property
    def power_of_two_scales(self) -> bool:
        """Whether the scales that it finds are rounded up to powers of two, as DeepSeek-V3.1's."""
        return self._scheme_name != self.format

    @power_of_two_scales.setter
    def power_of_two_scales(self, wanted: bool) -> None:
        scheme = SCHEMES[self.format].power_of_two if wanted else SCHEMES[self.format]
        if scheme is None:
            able = " or ".join(repr(name) for name, each in SCHEMES.items() if each.power_of_two)
            raise ValueError(f"format is {self.format!r}. power_of_two_scales needs {able}.")
        self._scheme_name = scheme.name

    def _operand(self) -> Operand:
        """The weight, over the layer's own memory."""
        return parts.operand(ALL_SCHEMES[self._scheme_name].weight, self._shape[-1], self._buffers)

    def _float_weight(self) -> Tensor:
        """What `functional_call` or its kin put in place of the codes, unless it is them, cast."""
        weight, dtype = self._buffers["weight"], ALL_SCHEMES[self._scheme_name].weight.dtype
        if weight.is_meta or not (weight.abs() >= _LARGE_CODE).any():
            return weight
        if torch.equal(weight.to(dtype).to(weight.dtype), weight):
            raise ValueError(
                f"weight holds codes that were cast to {weight.dtype}. A layer of format "
                f"{self.format!r} needs them in {dtype}."
            )
        return weight

    def _apply(self: Self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Let `.to()`, `.half()` and their kin move the buffers, but never cast them."""

        def without_casting_buffers(tensor: Tensor) -> Tensor:
            if any(tensor is buffer for buffer in self._buffers.values()):
                # An empty tensor shows what `fn` does, with no wide copy of a stack of experts.
                sample = fn(tensor.new_empty(0))
                if sample.dtype != tensor.dtype:
                    return tensor.to(sample.device)
            return fn(tensor)

        self._dtype = fn(self._buffers["weight"].new_empty(0, dtype=self._dtype)).dtype
        nn.Module._apply(self, without_casting_buffers, recurse)
        return self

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
        keys = {name: prefix + name for name in self._buffers if prefix + name in state_dict}
        given = {
            name: state_dict[key] for name, key in keys.items() if torch.is_tensor(state_dict[key])
        }
        if list(given) == ["weight"] and given["weight"].dtype in checks.FLOATS:
            values = self._from_float_layout(given["weight"])
            if values.shape != self._shape:
                error_msgs.append(
                    f"{prefix}weight has values of shape {tuple(values.shape)}. The layer's have "
                    f"shape {self._shape}."
                )
                return
            own = self._buffers["weight"]
            given = quantized_parts(
                values if own.is_meta else values.to(own.device), self._scheme_name
            )
        for name, part in given.items():
            dtype = self._buffers[name].dtype
            if (part.dtype, dtype) == (torch.float8_e8m0fnu, torch.uint8):
                part = part.view(dtype)
            if part.dtype != dtype and dtype.itemsize == 1:
                # These are read as bits, and torch would cast them without a word.
                error_msgs.append(
                    f"{prefix}{name} has dtype {part.dtype}. "
                    f"A layer of format {self.format!r} loads {dtype} there."
                )
                return
            state_dict[prefix + name] = part.to(dtype).contiguous()
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _from_float_layout(self, weight: Tensor) -> Tensor:
        """[..., N, K], from a weight as the float layer that this replaced has it."""
        return weight


def scheme_named(format: str) -> Scheme:
    checks.one_of("format", format, tuple(SCHEMES))
    return SCHEMES[format]


def check_sizes(**sizes: SupportsIndex) -> None:
    for name, size in sizes.items():
        if not isinstance(size, SupportsIndex) or int(size) < 0:
            raise ValueError(f"{name} is {size!r}. It must be an integer, 0 or more.")


def _is_moving_codes(caller: Any) -> bool:
    """Whether `caller` is accelerate, about to move the codes or to set them from a state dict.

    It holds a new buffer to the shape of the attribute of that name, casts it to that dtype, and
    has no hook for a module where the two differ. So it alone is given the codes.
    """
    if caller.f_code.co_name != "set_module_tensor_to_device":
        return False
    return getattr(caller.f_locals.get("value"), "dtype", None) not in checks.FLOATS
