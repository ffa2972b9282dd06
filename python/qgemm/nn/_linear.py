"""The quantized linear layer."""

import abc
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from qgemm._core.checks import FLOATS
from qgemm._core.formats import ALL_SCHEMES, Scheme
from qgemm._ops import scheme_linear
from qgemm.nn._float_layers import (
    check_weight,
    is_conv1d,
    is_float_linear,
    only_multiplies,
    take_over,
)
from qgemm.nn._prepacked import Parts, PlainPart, stored
from qgemm.nn._values import ORDER, quantized_parts
from qgemm.nn._weights import Weights, check_sizes, check_width

_FLOATS = frozenset(FLOATS)
_is_any_autocast_enabled = torch._C._is_any_autocast_enabled


class Projected:
    """In place of an input whose products with some `layers` one GEMM has found already."""

    def __init__(self, shape: torch.Size, layers: list[Any], results: Sequence[Tensor]) -> None:
        self.shape, self.layers, self.results = shape, layers, results

    def by(self, layer: nn.Module) -> Tensor:
        return next(y for each, y in zip(self.layers, self.results, strict=True) if each is layer)


class Dense(Weights):
    """All of `Linear` but its being a `torch.nn.Linear`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        format: str | Scheme = "fp8",
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_sizes(in_features=in_features, out_features=out_features)
        Weights.__init__(self, (out_features, in_features), bias, format, device, dtype)
        self.in_features = in_features
        self.out_features = out_features

    def forward(self, x: Tensor) -> Tensor:
        """[..., in_features] to [..., out_features], in the dtype of `x`, or in autocast's."""
        if type(x) is Projected:
            return x.by(self)
        if self._sharding:
            return self._sharding.multiply(self, x)
        own = self._parameters  # `Module.__getattr__` would take as long as all the rest
        bias = own["bias"] if "bias" in own else self.bias  # noqa: SIM401
        return self._multiply(x, self._buffers, self.in_features, bias)

    def _multiply(self, x: Tensor, buffers: Parts, k: int, bias: Tensor | None) -> Tensor:
        parts, codes = buffers, buffers["weight"]
        if type(codes) is PlainPart:
            parts = stored(buffers)
        elif codes.dtype in _FLOATS:
            return functional.linear(x, self._values.oriented(self._float_weight()), bias)
        if _is_any_autocast_enabled():
            x = _autocast(x)
        if ORDER in buffers:
            check_width(x, k)
            x = x.index_select(-1, buffers[ORDER])
        return scheme_linear(x, ALL_SCHEMES[self._scheme_name], k, parts, bias)

    def _empty_float(self) -> nn.Module:
        return nn.Linear(self.in_features, self.out_features, bias=False)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        """torch's `ColwiseParallel` shards whatever this gives, so it alone is given `weight`."""
        parameters = super().named_parameters(*args, **kwargs)
        if sys._getframe(1).f_code.co_name != "_partition_linear_fn":
            return parameters
        return iter([("weight", nn.Parameter(self.weight.clone(), False)), *parameters])

    def register_parameter(self, name: str, param: Any) -> None:
        """torch's parallel styles register a DTensor of the values, by which the codes divide."""
        if name != "weight" or not hasattr(param, "device_mesh"):
            super().register_parameter(name, param)
            return
        from qgemm.nn._sharding import gathered, shard

        if not torch.equal(values := gathered(param), self.weight.to(param.device)):
            self.__setattr__(name, values)  # another rank's
        bias, self._parameters["bias"] = self.bias, None  # the style shards that next
        shard(self, param.device_mesh, param.placements)
        self._parameters["bias"] = bias

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, format={self.format!r}"


class Linear(Dense, nn.Linear, metaclass=abc.ABCMeta):  # type: ignore[override]
    """A `torch.nn.Linear` whose weight is quantized, and frozen.

    It quantizes its input on each call, except under a weight-only format, which multiplies it in
    16 bits. Gradients pass straight through that quantizing.

    `from_float` makes one from a trained layer. The constructor makes one of zeros, to be filled
    by `load_state_dict`; its `dtype` is that of the bias, and the one that `weight` reads as.

    Attributes:
        weight: the values, [out_features, in_features], decoded when an op reads them. A write
            to it is quantized. The codes are `state_dict()["weight"]`.
        weight_scale: the scales, as the state dict has them.
        bias: [out_features], or None. It has a gradient after `requires_grad_()`.
    """

    @classmethod
    def from_float(cls, linear: nn.Module, format: str = "fp8") -> "Linear":
        """Quantize an `nn.Linear` or a transformers `Conv1D`, which is left as it is.

        Args:
            linear: the layer, in bf16, fp16 or float32. The result is on its device, and has its
                forward and backward hooks. That of a `Conv1D` is a `Conv1D` too, and no
                `torch.nn.Linear`: its `weight` is [in_features, out_features].
            format: a scheme's name, such as `"fp8"`. A sparse one prunes the weight to 2:4 first.
        """
        if not is_float_linear(linear):
            raise ValueError(
                f"linear is a {type(linear).__module__}.{type(linear).__name__}. "
                "It must be a torch.nn.Linear or a transformers Conv1D."
            )
        check_weight("linear", linear)
        if not only_multiplies(linear):
            raise ValueError(
                f"linear is a {type(linear).__name__} whose forward does more than multiply by its "
                "weight and add its bias. A quantized layer would do only that."
            )
        source: Any = linear
        kind: Any = cls
        weight, bias = source.weight, source.bias
        if is_conv1d(linear):
            from qgemm.nn._conv1d import Conv1D

            kind, weight = Conv1D, weight.t()
        n, k = weight.shape
        layer: Linear = kind(k, n, False, format, device="meta", dtype=weight.dtype)
        layer._hold(quantized_parts(weight, layer._scheme_name))
        if bias is not None:
            layer.bias = nn.Parameter(bias.detach().clone(), False)
        take_over(layer, linear)
        return layer


def _autocast(x: Tensor) -> Tensor:
    device = x.device.type
    if x.dtype in FLOATS and not x.is_meta and torch.is_autocast_enabled(device):
        return x.to(torch.get_autocast_dtype(device))
    return x
