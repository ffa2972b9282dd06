"""The quantized linear layer."""

import torch
from torch import Tensor, nn

from qgemm._core.formats import SCHEMES
from qgemm._ops import scheme_linear
from qgemm.nn._float_layers import check_weight, is_float_linear, weight_and_bias
from qgemm.nn._weights import Weights, check_sizes, quantized_parts, scheme_named


class Linear(Weights):
    """A linear layer for inference, with quantized weights.

    It quantizes its input on each call, except under the MX formats, which multiply it in 16 bits.

    `from_float` makes one from a trained layer. The constructor makes one of zeros, to be filled
    by `load_state_dict`; its `dtype` is that of the bias.

    Attributes:
        weight: the codes, [out_features, in_features]. "mxfp4" packs two in a byte, and the sparse
            formats keep two of each four, so their rows are half as long.
        weight_scale: float32 multipliers, [out_features, 1] or one for each 128 x 128 block; or
            MX's bytes, one for each 32 values of a row.
        weight_meta: for the sparse formats, where the kept codes lie; otherwise None.
        bias: [out_features], or None.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        format: str = "fp8",
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_sizes(in_features=in_features, out_features=out_features)
        super().__init__((out_features, in_features), bias, format, device, dtype)
        self.in_features = in_features
        self.out_features = out_features

    @classmethod
    def from_float(cls, linear: nn.Module, format: str = "fp8") -> "Linear":
        """Quantize an `nn.Linear` or a transformers `Conv1D`, which is left as it is.

        Args:
            linear: the layer, in bf16, fp16 or float32. The result is on its device.
            format: `"fp8"`, `"int8"`, `"int8_azp"`, `"fp8_block"`, `"mxfp8_e4m3"`, `"mxfp4"`,
                `"fp8_sparse"` or `"int8_sparse"`. The last two prune the weight to 2:4 first.
        """
        scheme = scheme_named(format)
        if not is_float_linear(linear):
            raise ValueError(
                f"linear is a {type(linear).__module__}.{type(linear).__name__}. "
                "It must be a torch.nn.Linear or a transformers Conv1D."
            )
        check_weight("linear", linear)
        weight, bias = weight_and_bias(linear)
        state = quantized_parts(weight, scheme)
        if bias is not None:
            state["bias"] = bias.clone()

        out_features, in_features = weight.shape
        layer = cls(in_features, out_features, bias is not None, format, device="meta")
        layer.load_state_dict(state, assign=True)
        return layer.train(linear.training)

    def forward(self, x: Tensor) -> Tensor:
        """[..., in_features] to [..., out_features], in the dtype of `x`. It has no gradient."""
        if x.requires_grad:
            x = x.detach()
        return scheme_linear(x, SCHEMES[self.format], self.in_features, self._buffers, self.bias)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, format={self.format!r}"
        )
