"""Layers that hold float weights, and multiply under the recipe in force."""

import math
from collections.abc import Iterator
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn
from torch.nn import functional

from qgemm._core import checks
from qgemm.training import _autograd, _splits
from qgemm.training._recipe import Recipe, effective

_DEFAULT = Recipe()


class MXFP8MatMul:
    """`x @ weight.T` and its gradients, under the recipe in force or else the default one."""

    @staticmethod
    def apply(x: Tensor, weight: Tensor, need_grad: bool = True) -> Tensor:
        """[..., K] by [N, K] gives [..., N], in the dtype of `x`.

        With `need_grad`, only quantized copies are kept for the backward pass. Without it the
        originals are, and a backward pass quantizes them, to the same gradients.
        """
        checks.tensor("x", x)
        checks.tensor("weight", weight)
        recipe = effective(None)
        recipe = _DEFAULT if recipe is None else recipe
        return _autograd.linear(x, weight, None, None, recipe, need_grad)


class Layer(nn.Module):
    """A module whose GEMMs follow a recipe."""

    _recipe: Recipe | None = None  # the one that `convert` bound

    def _project(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, offsets: Tensor | None = None
    ) -> Tensor:
        recipe = effective(self._recipe)
        if recipe is None and offsets is None:
            return functional.linear(x, weight, bias)
        checks.tensor("x", x)
        if is_distributed(x) or is_distributed(weight):
            from qgemm.training import _tensor_parallel

            return _tensor_parallel.project(_project, x, weight, bias, offsets, recipe)
        return _project(x, weight, bias, offsets, recipe)

    def _weight_names(self) -> tuple[str, ...]:
        return ("weight",)


class Linear(nn.Linear, Layer):
    """`torch.nn.Linear`, whose three GEMMs are quantized while a recipe is in force."""

    def forward(self, input: Tensor) -> Tensor:
        return self._project(input, self.weight, self.bias)


class GroupedLinear(Layer):
    """A linear layer for each group of rows, such as the experts of a mixture.

    Attributes:
        weight: [num_gemms, out_features, in_features].
        bias: [num_gemms, out_features], or None.
    """

    def __init__(
        self,
        num_gemms: int,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if num_gemms < 1:
            raise ValueError(f"num_gemms is {num_gemms}. It must be 1 or more.")
        self.num_gemms, self.in_features, self.out_features = num_gemms, in_features, out_features
        weight = torch.empty(num_gemms, out_features, in_features, device=device, dtype=dtype)
        self.weight = nn.Parameter(weight)
        self.bias = nn.Parameter(weight.new_empty(num_gemms, out_features)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Each group starts as a `torch.nn.Linear` does."""
        bound = max(self.in_features, 1) ** -0.5
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                nn.init.uniform_(parameter, -bound, bound)

    def forward(self, x: Tensor, group_split: _splits.Split) -> Tensor:
        """`x` is [T, in_features], sorted by group, and `group_split` counts each group's rows."""
        checks.tensor("x", x)
        offsets = _splits.group_ends(group_split, 1, math.prod(x.shape[:-1]))
        _splits.check_count(offsets, self.num_gemms, "the layer has")
        return self._project(x, self.weight, self.bias, _splits.on_device_of(x, offsets))

    def extra_repr(self) -> str:
        return (
            f"num_gemms={self.num_gemms}, in_features={self.in_features}, "
            f"out_features={self.out_features}, bias={self.bias is not None}"
        )


def trainable_layers(model: nn.Module, skip: tuple[str, ...]) -> Iterator[Layer]:
    """But for those whose path from some ancestor matches a pattern in `skip`."""
    for name, layer in model.named_modules():
        parts = name.split(".") if name else []
        paths = (".".join(parts[depth:]) for depth in range(len(parts)))
        if isinstance(layer, Layer) and not any(fnmatchcase(p, s) for p in paths for s in skip):
            yield layer


def is_distributed(tensor: Tensor) -> bool:
    """Whether it is a DTensor, whose module takes long to import."""
    return hasattr(type(tensor), "device_mesh")


def _project(
    x: Tensor, weight: Tensor, bias: Tensor | None, offsets: Tensor | None, recipe: Recipe | None
) -> Tensor:
    weight = lowered(weight) if recipe is None else weight
    return _autograd.linear(lowered(x), weight, bias, offsets, recipe)


def lowered(x: Tensor) -> Tensor:
    """`x`, in the dtype that `torch.autocast` would give the operand of torch's own layer."""
    device = x.device.type
    if x.dtype in checks.FLOATS and not x.is_meta and torch.is_autocast_enabled(device):
        return x.to(torch.get_autocast_dtype(device))
    return x
