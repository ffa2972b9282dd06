"""The tensor that other code gets as a layer's `weight`. The layer's `forward` makes none."""

from typing import Any

import torch
from torch import Tensor

from qgemm._core import checks, parts
from qgemm._core.formats import ALL_SCHEMES
from qgemm._core.sparsity import bits
from qgemm._ops import plain_parts, quantize_weight
from qgemm.nn._lazy import LazyTensor, View, refusal
from qgemm.nn._prepacked import Parts, fill, prepack, stored

# int32 [..., K], if GPTQ's activation order sorted the columns: the weight's column in each place.
ORDER = "weight_order"


class WeightValues(LazyTensor):
    """The values of a quantized weight. A write is quantized into the layer's own tensors."""

    _is_param = True  # so that it is an instance of `nn.Parameter`
    _is_frozen = True  # unlike a detached view, which may become a parameter in its own right
    _is_hf_initialized = True  # or transformers would fill it with noise as it loads a model
    is_transposed = False

    @staticmethod
    def __new__(
        cls: type["WeightValues"],
        buffers: Parts,
        tensors: Parts,
        scheme_name: str,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        view: View | None = None,
    ) -> "WeightValues":
        self: WeightValues = cls._make(shape, dtype, next(iter(tensors.values())).device, view)
        return self

    def __init__(self, buffers: Parts, tensors: Parts, scheme_name: str, *_: Any) -> None:
        """`tensors` is `weight_tensors(buffers)`, or was when the layer's `weight` was read."""
        self._buffers, self._scheme_name = buffers, scheme_name
        # Attributes, since that is how torch.compile finds a subclass's tensors.
        self._names = list(tensors)
        for name, tensor in tensors.items():
            setattr(self, name, tensor)
        self._last_write: list[Tensor] = []  # shared with its views: as written, and as stored

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return self._names, (self._scheme_name, *self._whole, self._view)

    @classmethod
    def __tensor_unflatten__(cls, tensors: Parts, context: Any, *_: Any) -> "WeightValues":
        return cls(tensors, tensors, *context)

    @classmethod
    def oriented(cls, weight: Tensor) -> Tensor:
        """From the layout of the codes to that of the values, or back."""
        return weight.mT if cls.is_transposed else weight

    @classmethod
    def assign(cls, buffers: Parts, name: str, shape: tuple[int, ...], values: Tensor) -> None:
        """Give a layer of scheme `name` new parts. The old ones are left to whoever has them."""
        checks.dtype("weight", values, checks.FLOATS)
        if values.shape != shape:
            raise checks.bad_shape("weight", values, f"shape {shape}")
        k = shape[-2 if cls.is_transposed else -1]
        if not isinstance(values, WeightValues):
            new = quantized_parts(cls.oriented(values), name)
        elif (type(values), values._view, values._scheme_name) != (cls, None, name):
            new = quantized_parts(cls.oriented(values.clone()), name)
        elif values._is_of(buffers):  # as after `+=`
            return
        else:
            tensors = values._tensors()
            new = dict(plain_parts(ALL_SCHEMES[name], k, tensors))
            if ORDER in tensors:
                new[ORDER] = tensors[ORDER]
        buffers.pop(ORDER, None)
        buffers.update(new)
        prepack(buffers, name, k)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad" and value and self._is_frozen:
            raise refusal("requires_grad")
        super().__setattr__(name, value)

    def requires_grad_(self, mode: bool = True) -> "WeightValues":
        self.requires_grad = mode
        return self

    def _tensors(self) -> Parts:
        return {name: getattr(self, name) for name in self._names}

    def _decode(self) -> Tensor:
        shape, dtype = self._whole
        k = shape[-2 if self.is_transposed else -1]
        return self.oriented(dequantized(self._tensors(), self._scheme_name, k, dtype)).contiguous()

    def _alias(self, view: View | None) -> "WeightValues":
        alias = type(self)(self._buffers, self._tensors(), self._scheme_name, *self._whole, view)
        alias._last_write = self._last_write
        alias._is_param = alias._is_frozen = False
        return alias

    def _identity(self) -> object:
        return id(getattr(self, self._names[0]))

    def _is_of(self, buffers: Parts) -> bool:
        theirs = weight_tensors(buffers)
        return all(theirs.get(name) is tensor for name, tensor in self._tensors().items())

    def _check_current(self) -> None:
        if not self._is_of(self._buffers):
            raise RuntimeError(
                "The layer was moved or given new tensors after this weight was read from it, so a "
                "write would be lost. Read its weight again."
            )

    def _set_data(self, values: Tensor) -> None:
        self._check_current()
        self.assign(self._buffers, self._scheme_name, self._whole[0], values)
        WeightValues.__init__(self, self._buffers, weight_tensors(self._buffers), self._scheme_name)

    def _begin_write(self) -> Tensor:
        """Steps such as `uniform_().erfinv_()` see no rounding between them."""
        self._check_current()
        values = self._decode()
        if not self._last_write:
            return values
        written, rounded = self._last_write
        return torch.where(values == rounded, written, values)

    def _store(self, written: Tensor) -> None:
        whole = self.oriented(written)
        tensors, name, k = self._tensors(), self._scheme_name, whole.shape[-1]
        old = plain_parts(ALL_SCHEMES[name], k, tensors)
        exact = dequantized(tensors, name, k, torch.float32)
        changed = whole != exact.to(whole.dtype)
        values, scale_dtype = torch.where(changed, whole.float(), exact), old["weight_scale"].dtype
        if scale_dtype in checks.FLOATS:  # a group's scale takes the dtype of its values
            values = values.to(scale_dtype)
        is_changed = changed.any()  # if not, scales from a checkpoint stay as they are
        new = {
            key: torch.where(is_changed, bits(part), bits(old[key])).view(part.dtype)
            for key, part in quantized_parts(values, name, tensors.get(ORDER)).items()
        }
        fill(tensors, name, k, new)
        self._last_write[:] = written, self._decode()


class TransposedValues(WeightValues):
    """[K, N], of codes that are [N, K]."""

    is_transposed = True


def weight_tensors(buffers: Parts) -> Parts:
    """All that the values depend on, plain or prepacked."""
    own = stored(buffers) if "weight" in buffers else buffers  # which torch.compile unflattened
    tensors = {name: tensor for name, tensor in own.items() if not name.startswith("input_")}
    return {**tensors, ORDER: buffers[ORDER]} if ORDER in buffers else tensors


def dequantized(tensors: Parts, scheme_name: str, k: int, dtype: torch.dtype) -> Tensor:
    scheme = ALL_SCHEMES[scheme_name]
    values = parts.operand(scheme.weight, k, plain_parts(scheme, k, tensors)).dequantize(dtype)
    if ORDER in tensors:
        values = _columns(values, tensors[ORDER].argsort())
    return values.contiguous()


def quantized_parts(weight: Tensor, scheme_name: str, order: Tensor | None = None) -> Parts:
    """The parts of a float matrix, or of a stack of them, which is quantized one at a time."""
    scheme = ALL_SCHEMES[scheme_name]
    weight = weight.detach() if order is None else _columns(weight.detach(), order)
    if weight.dim() == 2:
        packed = parts.pack(scheme.weight, *quantize_weight(weight, scheme))
        return {name: part.contiguous() for name, part in packed.items()}
    stack = parts.zeros(scheme.weight, weight.shape, weight.device, weight.dtype)
    for index, matrix in enumerate(weight):
        for name, part in quantized_parts(matrix, scheme_name).items():
            stack[name][index] = part
    return stack


def _columns(matrices: Tensor, order: Tensor) -> Tensor:
    return matrices.gather(-1, order.long().unsqueeze(-2).expand(matrices.shape))
