"""The linear layer of a checkpoint whose activations were calibrated."""

import torch
from torch import Tensor

from qgemm._core.formats import Scheme
from qgemm.nn._linear import Linear
from qgemm.nn._weights import scheme_named


class StaticLinear(Linear):
    """A `Linear` that quantizes every input with the same scale.

    Attributes:
        input_scale: float32, [1].
        input_zero_point: int32 [1] for a scheme with zero points, and otherwise None.
    """

    input_scale: Tensor
    input_zero_point: Tensor | None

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
        super().__init__(in_features, out_features, bias, format, device=device, dtype=dtype)
        zero = torch.zeros(1, dtype=torch.int32, device=device)
        self.register_buffer("input_scale", torch.ones(1, dtype=torch.float32, device=device))
        self.register_buffer("input_zero_point", zero if scheme_named(format).asymmetric else None)
