"""The quantized linear layer."""

import torch
from torch import Tensor, nn

import qgemm
from qgemm._core import checks
from qgemm.nn._float_layers import check_weight, is_float_linear, weight_and_bias
from qgemm.nn._formats import FORMATS, layer_format, whole_groups
from qgemm.nn._weights import Weights, check_sizes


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

    _column_sums: Tensor | None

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
        sums = torch.zeros(out_features, dtype=torch.int32, device=device)
        asymmetric = layer_format(format).asymmetric
        self.register_buffer("_column_sums", sums if asymmetric else None, persistent=False)

    @classmethod
    def from_float(cls, linear: nn.Module, format: str = "fp8") -> "Linear":
        """Quantize an `nn.Linear` or a transformers `Conv1D`, which is left as it is.

        Args:
            linear: the layer, in bf16, fp16 or float32. The result is on its device.
            format: `"fp8"`, `"int8"`, `"int8_azp"`, `"fp8_block"`, `"mxfp8_e4m3"`, `"mxfp4"`,
                `"fp8_sparse"` or `"int8_sparse"`. The last two prune the weight to 2:4 first.
        """
        layout = layer_format(format)
        if not is_float_linear(linear):
            raise ValueError(
                f"linear is a {type(linear).__module__}.{type(linear).__name__}. "
                "It must be a torch.nn.Linear or a transformers Conv1D."
            )
        check_weight("linear", linear)
        weight, bias = weight_and_bias(linear)
        state = layout.state(*layout.quantize(weight))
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
        layout = FORMATS[self.format]
        if layout.mx or layout.sparse:
            self._check_input(x)
            return self._mx_product(x) if layout.mx else self._sparse_product(x)
        sums = self._column_sums
        return torch.ops.qgemm._linear(
            x, self.weight, self.weight_scale, self.bias, None, sums is not None, None, None, sums
        )

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, format={self.format!r}"
        )

    def _check_input(self, x: Tensor) -> None:
        checks.dtype("x", x, checks.FLOATS)
        if not x.dim() or x.shape[-1] != self.in_features:
            raise checks.bad_shape("x", x, f"shape (..., {self.in_features})")

    def _mx_product(self, x: Tensor) -> Tensor:
        shape = torch.Size((self.in_features, self.out_features))
        b = qgemm.QuantizedTensor(self.weight.t(), self.weight_scale.t(), self.format, 0, shape)
        a = x.bfloat16() if x.dtype == torch.float32 else x
        return qgemm.matmul(a, b, x.dtype, bias=self.bias)

    def _sparse_product(self, x: Tensor) -> Tensor:
        rows = x.reshape(x.shape[:-1].numel(), self.in_features)
        a = qgemm.quantize(whole_groups(rows), FORMATS[self.format].codes)
        out = x.new_empty(rows.shape[0], self.out_features)
        torch.ops.qgemm.cutlass_scaled_sparse_mm.default(
            out, a.data, self.weight, self.weight_meta, a.scales, self.weight_scale.t(), self.bias
        )
        return out.view(*x.shape[:-1], self.out_features)

    def _follow_codes(self) -> None:
        if self._column_sums is None:
            return
        sums = self.weight.sum(dim=1, dtype=torch.int32)
        if sums.device == self._column_sums.device:
            self._column_sums.copy_(sums)  # a captured graph holds its address
        else:
            self._column_sums = sums
