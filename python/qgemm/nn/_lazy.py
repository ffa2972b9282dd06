"""Tensors that stand for something a layer stores in another form."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

View = tuple[tuple[int, ...], tuple[int, ...], int, torch.dtype]  # sizes, strides, offset, dtype

# These reach for the tensor's memory without going through the dispatcher.
_NEED_MEMORY = (Tensor.apply_, Tensor.map_, Tensor.map2_, Tensor.__dlpack__)


class LazyTensor(Tensor):
    """A contiguous tensor, or a view of one, that has no memory of its own.

    An op that reads it gets a decoded copy. An op that writes to it does so to such a copy, which
    is then stored.
    """

    _whole: tuple[tuple[int, ...], torch.dtype]  # the shape and dtype of what is decoded
    _view: View | None

    @classmethod
    def _make(
        cls, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, view: View | None
    ) -> Any:
        sizes, strides, offset, seen = view or (shape, None, None, dtype)
        self = Tensor._make_wrapper_subclass(cls, sizes, strides, offset, dtype=seen, device=device)
        self._whole, self._view = (shape, dtype), view
        return self

    def _decode(self) -> Tensor:
        raise NotImplementedError

    def _store(self, whole: Tensor) -> None:
        raise NotImplementedError

    def _alias(self, view: View | None) -> "LazyTensor":
        raise NotImplementedError

    def _identity(self) -> object:
        """Equal for all views of one tensor."""
        raise NotImplementedError

    def _begin_write(self) -> Tensor:
        return self._decode()

    def _set_data(self, values: Tensor) -> None:
        self.copy_(values)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Having one also turns `nn.TransformerEncoderLayer` from its fused kernel to `forward`."""
        if func in _NEED_MEMORY:
            raise refusal(func.__name__)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # Collectives write to their arguments without saying so.
        if torch.Tag.inplace_view in func.tags or func.namespace == "c10d":
            raise refusal(str(func))
        if func is torch.ops.aten.copy_.default and _takes_codes(*args[:2]):
            raise refusal(f"Copying {args[1].dtype} codes as values")
        # Under inference mode `to` and `reshape` arrive whole, and may or may not give views.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if func.is_view and isinstance(source := args[0], LazyTensor):
            shape, dtype = source._whole
            outline = source._select(torch.empty(shape, dtype=dtype, device="meta"))
            return tree_map_only(Tensor, source._viewed_as, func(outline, *args[1:], **kwargs))
        return _run_decoded(func, args, kwargs)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if self._view is not None or (values.shape, values.device) != (self.shape, self.device):
            raise refusal("Assigning data to a view, or data of another shape or device,")
        self._set_data(values)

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
        return f"{type(self).__name__}({self._select(self._decode())})"

    def _select(self, whole: Tensor) -> Tensor:
        if self._view is None:
            return whole
        sizes, strides, offset, dtype = self._view
        whole = whole if dtype == whole.dtype else whole.view(-1).view(dtype)
        return whole.as_strided(sizes, strides, offset)

    def _viewed_as(self, outline: Tensor) -> "LazyTensor":
        shape, dtype = tuple(outline.shape), outline.dtype
        view = shape, outline.stride(), int(outline.storage_offset()), dtype
        is_whole = outline.is_contiguous() and (shape, dtype) == self._whole
        # A view shares its base's version counter, which inference tensors lack.
        with torch.inference_mode(self.is_inference()):
            return self._alias(None if is_whole else view)


def refusal(action: str) -> RuntimeError:
    return RuntimeError(
        f"{action} cannot apply to this tensor, which a quantized layer stores in another form. "
        "Its clone() is an ordinary tensor, and the layer's state_dict() has the codes."
    )


def _takes_codes(target: Tensor, source: Any) -> bool:
    is_coded = isinstance(source, Tensor) and source.itemsize == 1 and source.dtype != torch.bool
    return is_coded and isinstance(target, LazyTensor) and target.itemsize > 1


def _run_decoded(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    schema = func._schema.arguments
    given = dict(zip((each.name for each in schema), args, strict=False)) | kwargs
    outputs = [
        given.get(each.name) for each in schema if each.alias_info and each.alias_info.is_write
    ]
    # Views of one tensor share one decoded copy.
    written = {t._identity(): t for t in tree_leaves(outputs) if isinstance(t, LazyTensor)}
    wholes = {key: target._begin_write() for key, target in written.items()}
    stand_ins: dict[int, tuple[Tensor, LazyTensor]] = {}

    def decoded(lazy: LazyTensor) -> Tensor:
        whole = wholes.get(lazy._identity())
        stand_in = lazy._select(lazy._decode() if whole is None else whole)
        if whole is not None:
            stand_ins[id(stand_in)] = stand_in, lazy
        return stand_in

    args, kwargs = tree_map_only(LazyTensor, decoded, (args, kwargs))
    result = func(*args, **kwargs)
    for key, target in written.items():
        target._store(wholes[key])
    return tree_map(lambda each: stand_ins.get(id(each), (each, each))[1], result)
