"""The codes, scales and bias of a layer, and what keeps them intact as it is moved and saved."""

import sys
from collections.abc import Callable
from typing import Any, SupportsIndex, TypeVar

import torch
from torch import Tensor, nn

from qgemm._core import checks, parts, sparsity
from qgemm._core.formats import ALL_SCHEMES, SCHEMES, Scheme
from qgemm.nn._prepacked import Parts, PlainPart, fill, plain, prepack, prepacked_in
from qgemm.nn._values import (
    ORDER,
    WeightValues,
    dequantized,
    quantized_parts,
    weight_tensors,
)

Self = TypeVar("Self", bound="Weights")

_LARGE_CODE = 127  # every 8-bit format puts a weight's amax on a code at least this large


class Weights(nn.Module):
    """A quantized matrix [N, K], or a stack of them [E, N, K]. It starts as zeros.

    Its buffers are the state dict's tensors, or stand for them if the weight is prepacked. Nothing
    else is derived and kept, so whatever replaces or fills them is what the next call uses.
    """

    _buffers: Parts  # type: ignore[assignment]
    _values = WeightValues  # the class of `weight`
    _sharding: Any = None  # a `Sharding`, if the buffers are DTensors
    bias: nn.Parameter

    def __init__(
        self,
        shape: tuple[int, ...],
        bias: bool,
        format: str | Scheme,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        nn.Module.__init__(self)  # and not `nn.Linear`'s, which would allocate a float weight
        scheme = scheme_named(format)
        self.format = scheme.base
        self._scheme_name = scheme.name  # a name, since layers are pickled
        self._shape = tuple(map(int, shape))
        self._dtype = dtype or torch.get_default_dtype()
        # As parameters, the codes would pass for the model's dtype and reach its optimizer.
        self._hold(parts.zeros(scheme.weight, shape, device, self._dtype))
        offsets = torch.zeros(shape[:-1], dtype=dtype, device=device)
        self.register_parameter("bias", nn.Parameter(offsets, False) if bias else None)

    @property
    def weight(self) -> Tensor:
        if self._sharding:
            return self._sharding.values(self)
        stored = self._buffers["weight"]
        if stored.dtype in checks.FLOATS:
            return self._float_weight()
        if not torch.compiler.is_compiling() and _is_moving_codes(sys._getframe(1)):
            return stored
        tensors, name = weight_tensors(self._buffers), self._scheme_name
        # Export cannot record the making of a subclass. To torch 2.11's compiler, `is_exporting()`
        # is always true.
        if torch.compiler._is_exporting_flag:
            return self._values.oriented(dequantized(tensors, name, self._shape[-1], self._dtype))
        # A graph has no way to hold a prepacked layer's buffers, nor any need to.
        owner = tensors if torch.compiler.is_compiling() else self._buffers
        return self._values(owner, tensors, name, self._weight_shape(), self._dtype)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif not isinstance(value, Tensor):
            raise checks.bad_type("weight", value, "a tensor")
        elif self._sharding:
            value = self._sharding.whole_state({name: value.clone()})[name]
            with self._sharding.as_whole(self):
                self.__setattr__(name, value)
        elif value.dtype == ALL_SCHEMES[self._scheme_name].weight.dtype:
            self._buffers[name] = value.detach().contiguous()
        else:
            self._values.assign(self._buffers, self._scheme_name, self._weight_shape(), value)

    @property
    def power_of_two_scales(self) -> bool:
        """Whether the scales that it finds are rounded up to powers of two, as DeepSeek-V3.1's."""
        return ALL_SCHEMES[self._scheme_name].weight.rule.power_of_two

    @power_of_two_scales.setter
    def power_of_two_scales(self, wanted: bool) -> None:
        if wanted == self.power_of_two_scales:
            return
        scheme = SCHEMES[self.format].power_of_two if wanted else SCHEMES[self.format]
        if scheme is None:
            able = " or ".join(repr(name) for name, each in SCHEMES.items() if each.power_of_two)
            raise ValueError(f"format is {self.format!r}. power_of_two_scales needs {able}.")
        self._scheme_name = scheme.name

    def _weight_shape(self) -> tuple[int, ...]:
        return self._shape[::-1] if self._values.is_transposed else self._shape

    def _hold(self, parts: Parts) -> None:
        """Make plain `parts` the layer's own, and prepack them if their device wants that."""
        self._buffers.update(parts)
        prepack(self._buffers, self._scheme_name, self._shape[-1])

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
        if self._sharding:
            with self._sharding.as_local(self):
                return self._apply(fn, recurse)

        def without_casting_buffers(tensor: Tensor) -> Tensor:
            if isinstance(tensor, PlainPart):
                return tensor
            if any(tensor is buffer for buffer in self._buffers.values()):
                # An empty tensor shows what `fn` does, with no wide copy of a stack of experts.
                sample = fn(tensor.new_empty(0))
                if sample.dtype != tensor.dtype:
                    return tensor.to(sample.device)
            return fn(tensor)

        device = self._buffers["weight"].device
        sample = fn(torch.empty(0, dtype=self._dtype, device=device))
        self._dtype = sample.dtype
        if sample.device != device:
            self._buffers.update(plain(self._buffers))
        nn.Module._apply(self, without_casting_buffers, recurse)
        self._hold({})
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._sharding:
            copies = self._sharding.state(self._buffers)
            destination.update({prefix + name: part for name, part in copies.items()})
        elif any(isinstance(buffer, PlainPart) for buffer in self._buffers.values()):
            destination.update({prefix + name: t for name, t in plain(self._buffers).items()})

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
        if sharding := self._sharding:
            lists = missing_keys, unexpected_keys, error_msgs
            with sharding.as_whole(self):
                whole = sharding.whole_state(state_dict)
                self._load_from_state_dict(whole, prefix, local_metadata, strict, *lists)
            return
        buffers, is_assigned = self._buffers, local_metadata.get("assign_to_params_buffers")
        try:
            given = self._loadable(state_dict, prefix)
        except ValueError as error:
            error_msgs.append(str(error))
            return
        state_dict.update({prefix + name: part for name, part in given.items()})
        before, source = dict(buffers), prepacked_in(buffers)
        buffers.update(plain(buffers))
        if "weight" in given and ORDER not in given:
            buffers.pop(ORDER, None)
        in_place = not is_assigned
        for name, part in given.items():
            if name not in buffers:
                buffers[name] = torch.empty_like(part, device=buffers["weight"].device)
            elif buffers[name].dtype != part.dtype:  # group scales keep their precision
                buffers[name], in_place = buffers[name].to(part.dtype), False
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        if source and in_place:
            fill(source.tensors, source.scheme_name, source.k, plain(buffers))
            buffers.update({name: before[name] for name in source.names})
        elif source or is_assigned:
            self._hold({})

    def _loadable(self, state_dict: dict[str, Any], prefix: str) -> Parts:
        """What `state_dict` has for the buffers, in the dtypes that they are to have."""
        found = {name: state_dict.get(prefix + name) for name in (*self._buffers, ORDER)}
        given = {name: part for name, part in found.items() if isinstance(part, Tensor)}
        if list(given) == ["weight"] and given["weight"].dtype in checks.FLOATS:
            values, own = given["weight"], self._buffers["weight"]
            if values.shape != self._weight_shape():
                raise checks.bad_shape(f"{prefix}weight", values, f"shape {self._weight_shape()}")
            values = self._values.oriented(values)
            given = quantized_parts(
                values if own.is_meta else values.to(own.device), self._scheme_name
            )
        format = ALL_SCHEMES[self._scheme_name].weight
        for name, part in given.items():
            if name == ORDER:
                given[name] = _checked_order(prefix + name, part, self._shape)
                continue
            shape, dtype = self._buffers[name].shape, self._buffers[name].dtype
            if name == "weight_scale" and part.dtype in checks.FLOATS:
                dtype = parts.scale_dtype(format, part.dtype)
            if (part.dtype, dtype) == (torch.float8_e8m0fnu, torch.uint8):
                part = part.view(dtype)
            if part.dtype != dtype and (dtype.itemsize == 1 or part.dtype == torch.uint8):
                # These are read as bits, and torch would cast them without a word.
                raise ValueError(
                    f"{prefix}{name} has dtype {part.dtype}. "
                    f"A layer of format {self.format!r} loads {dtype} there."
                )
            if part.shape != shape:
                raise ValueError(
                    f"size mismatch for {prefix}{name}: it has shape {tuple(part.shape)}. "
                    f"A layer of format {self.format!r} loads {tuple(shape)} there."
                )
            if name == "weight_meta" and not part.is_meta:
                sparsity.check_positions(prefix + name, part.cpu(), *self._shape)
            part = part.clone() if isinstance(part, PlainPart) else part
            given[name] = part.to(dtype).contiguous()
        return given


def scheme_named(format: str | Scheme) -> Scheme:
    """A checkpoint's loader gives the scheme itself, which may be a variant."""
    if isinstance(format, Scheme):
        return format
    checks.one_of("format", format, tuple(SCHEMES))
    return SCHEMES[format]


def check_sizes(**sizes: SupportsIndex) -> None:
    for name, size in sizes.items():
        if not isinstance(size, SupportsIndex) or int(size) < 0:
            raise ValueError(f"{name} is {size!r}. It must be an integer, 0 or more.")


def check_width(x: Tensor, k: int) -> None:
    """Reordering the columns of `x` would hide their count from the op."""
    if not x.dim() or x.shape[-1] != k:
        raise checks.bad_shape("x", x, f"shape (..., {k})")


def _checked_order(name: str, order: Tensor, shape: tuple[int, ...]) -> Tensor:
    *stack, _, k = shape
    if order.shape != (*stack, k):
        raise checks.bad_shape(name, order, f"shape {(*stack, k)}")
    if not order.is_meta and (order.sort().values != torch.arange(k, device=order.device)).any():
        raise ValueError(f"{name} is not a permutation. It must hold each of 0 to {k - 1} once.")
    return order.int().contiguous()


def _is_moving_codes(caller: Any) -> bool:
    """Whether `caller` is accelerate, about to move the codes or to set them from a state dict.

    It holds a new buffer to the shape of the attribute of that name, casts it to that dtype, and
    has no hook for a module where the two differ. So it alone is given the codes.
    """
    if caller.f_code.co_name != "set_module_tensor_to_device":
        return False
    return getattr(caller.f_locals.get("value"), "dtype", None) not in checks.FLOATS
