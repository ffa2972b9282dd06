"""The tensor that other code gets as a layer's `weight`. The layer's `forward` makes none."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from qgemm._core import checks, parts
from qgemm._core.formats import ALL_SCHEMES
from qgemm._core.sparsity import bits
from qgemm._ops import quantize_weight

Parts = dict[str, Tensor]
View = tuple[tuple[int, ...], tuple[int, ...], int, torch.dtype]  # sizes, strides, offset, dtype

# These reach for the tensor's memory without going through the dispatcher.
_NEED_MEMORY = (Tensor.apply_, Tensor.map_, Tensor.map2_, Tensor.__dlpack__)


class WeightValues(Tensor):
    """The values of a quantized weight, or a view of them. It has no memory of its own.

    An op that reads it gets a decoded copy. An op that writes to it does so to such a copy, which
    is then quantized into the layer's own tensors.
    """

    weight: Tensor  # the codes
    _is_param = True  # so that it is an instance of `nn.Parameter`
    _is_frozen = True  # unlike a detached view, which may become a parameter in its own right
    _is_hf_initialized = True  # or transformers would fill it with noise as it loads a model

    @staticmethod
    def __new__(
        cls: type["WeightValues"],
        buffers: Parts,
        scheme_name: str,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        view: View | None = None,
    ) -> "WeightValues":
        sizes, strides, offset, dtype = view or (shape, None, None, dtype)
        device = buffers["weight"].device
        return Tensor._make_wrapper_subclass(
            cls, sizes, strides, offset, dtype=dtype, device=device
        )

    def __init__(
        self,
        buffers: Parts,
        scheme_name: str,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        view: View | None = None,
    ) -> None:
        self._buffers, self._whole, self._view = buffers, (scheme_name, shape, dtype), view
        # Attributes, since that is how torch.compile finds a subclass's tensors.
        self._names = [name for name in buffers if name.startswith("weight")]
        for name in self._names:
            setattr(self, name, buffers[name])
        self._last_write: list[Tensor] = []  # shared with its views: as written, and as stored

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return self._names, (*self._whole, self._view)

    @staticmethod
    def __tensor_unflatten__(buffers: Parts, context: Any, *_: Any) -> "WeightValues":
        return WeightValues(buffers, *context)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Having one also turns `nn.TransformerEncoderLayer` from its fused kernel to `forward`."""
        if func in _NEED_MEMORY:
            raise _refusal(func.__name__)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # Collectives write to their arguments without saying so.
        if torch.Tag.inplace_view in func.tags or func.namespace == "c10d":
            raise _refusal(str(func))
        # Under inference mode `to` and `reshape` arrive whole, and may or may not give views.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if func.is_view and isinstance(args[0], cls):
            source = args[0]
            _, shape, dtype = source._whole
            outline = source._select(torch.empty(shape, dtype=dtype, device="meta"))
            return tree_map_only(Tensor, source._viewed_as, func(outline, *args[1:], **kwargs))
        return _run_decoded(func, args, kwargs)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if self._view is not None:
            raise _refusal("Assigning to the data of a view")
        checks.same_device("data", values, "weight", self)
        self._check_current()
        assign(self._buffers, *self._whole[:2], values)
        self.__init__(self._buffers, *self._whole)  # type: ignore[misc]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad" and value and self._is_frozen:
            raise _refusal("requires_grad")
        super().__setattr__(name, value)

    def requires_grad_(self, mode: bool = True) -> "WeightValues":
        self.requires_grad = mode
        return self

    def numpy(self, *, force: bool = False) -> Any:
        array = self.clone().numpy(force=force)
        array.flags.writeable = False  # a write to this copy would be lost
        return array

    def tolist(self) -> Any:
        return self.clone().tolist()

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)

    def __format__(self, spec: str) -> str:
        return format(self.clone(), spec)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"WeightValues({self._select(self._decode())}, scheme={self._whole[0]!r})"

    def _parts(self) -> Parts:
        return {name: getattr(self, name) for name in self._names}

    def _decode(self, dtype: torch.dtype | None = None) -> Tensor:
        scheme_name, shape, own_dtype = self._whole
        operand = parts.operand(ALL_SCHEMES[scheme_name].weight, shape[-1], self._parts())
        return operand.dequantize(dtype or own_dtype).contiguous()

    def _select(self, whole: Tensor) -> Tensor:
        if self._view is None:
            return whole
        sizes, strides, offset, dtype = self._view
        whole = whole if dtype == whole.dtype else whole.view(-1).view(dtype)
        return whole.as_strided(sizes, strides, offset)

    def _viewed_as(self, outline: Tensor) -> "WeightValues":
        view = tuple(outline.shape), outline.stride(), int(outline.storage_offset()), outline.dtype
        is_whole = outline.is_contiguous() and (view[0], view[3]) == self._whole[1:]
        # A view shares its base's version counter, which inference tensors lack.
        with torch.inference_mode(self.is_inference()):
            result = WeightValues(self._parts(), *self._whole, None if is_whole else view)
        result._buffers, result._last_write = self._buffers, self._last_write
        result._is_param = result._is_frozen = False
        return result

    def _check_current(self) -> None:
        if any(self._buffers.get(name) is not part for name, part in self._parts().items()):
            raise RuntimeError(
                "The layer was moved or given new tensors after this weight was read from it, so a "
                "write would be lost. Read its weight again."
            )

    def _begin_write(self) -> Tensor:
        """The values to change. Steps such as `uniform_().erfinv_()` see no rounding between."""
        self._check_current()
        values = self._decode()
        if not self._last_write:
            return values
        written, stored = self._last_write
        return torch.where(values == stored, written, values)

    def _end_write(self, values: Tensor) -> None:
        """In place, since state dicts and CUDA graphs hold the layer's memory."""
        exact = self._decode(torch.float32)
        changed = values != exact.to(values.dtype)
        fresh = quantized_parts(torch.where(changed, values.float(), exact), self._whole[0])
        is_changed = changed.any()  # if not, scales from a checkpoint stay as they are
        for name, part in self._parts().items():
            bits(part).copy_(torch.where(is_changed, bits(fresh[name]), bits(part)))
        self._last_write[:] = values, self._decode()


def quantized_parts(weight: Tensor, scheme_name: str) -> Parts:
    """The parts of a float matrix, or of a stack of them, which is quantized one at a time."""
    scheme = ALL_SCHEMES[scheme_name]
    if weight.dim() == 2:
        packed = parts.pack(scheme.weight, *quantize_weight(weight.detach(), scheme))
        return {name: part.contiguous() for name, part in packed.items()}
    stack = parts.zeros(scheme.weight, weight.shape, weight.device)
    for index, matrix in enumerate(weight):
        for name, part in quantized_parts(matrix, scheme_name).items():
            stack[name][index] = part
    return stack


def assign(buffers: Parts, scheme_name: str, shape: tuple[int, ...], values: Tensor) -> None:
    """Give a layer new parts that hold `values`. The old ones are left to whoever has them."""
    checks.dtype("weight", values, checks.FLOATS)
    if values.shape != shape:
        raise checks.bad_shape("weight", values, f"shape {shape}")
    if not isinstance(values, WeightValues):
        buffers.update(quantized_parts(values, scheme_name))
    elif values._view is None and values._whole[0] == scheme_name:
        buffers.update(values._parts())
    else:
        buffers.update(quantized_parts(values.clone(), scheme_name))


def _run_decoded(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    schema = func._schema.arguments
    given = dict(zip((each.name for each in schema), args, strict=False)) | kwargs
    outputs = [
        given.get(each.name) for each in schema if each.alias_info and each.alias_info.is_write
    ]
    # Views of one weight share one decoded copy, which is found by its codes.
    written = {id(t.weight): t for t in tree_leaves(outputs) if isinstance(t, WeightValues)}
    wholes = {key: target._begin_write() for key, target in written.items()}
    stand_ins: dict[int, tuple[Tensor, WeightValues]] = {}

    def decoded(values: WeightValues) -> Tensor:
        whole = wholes.get(id(values.weight))
        stand_in = values._select(values._decode() if whole is None else whole)
        if whole is not None:
            stand_ins[id(stand_in)] = stand_in, values
        return stand_in

    args, kwargs = tree_map_only(WeightValues, decoded, (args, kwargs))
    result = func(*args, **kwargs)
    for key, target in written.items():
        target._end_write(wholes[key])
    return tree_map(lambda each: stand_ins.get(id(each), (each, each))[1], result)


def _refusal(action: str) -> RuntimeError:
    return RuntimeError(
        f"{action} cannot apply to the weight of a quantized layer, which is stored as codes. "
        "weight.clone() is an ordinary tensor, and the layer's state_dict() has the codes."
    )
