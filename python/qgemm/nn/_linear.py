"""The quantized linear layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import qgemm
from qgemm.nn._formats import layer_format

ROW_ALIGNMENT = 16  # bytes: TMA rows must start on a multiple of it


class Linear(nn.Module):
    """A linear layer for inference, with 8-bit weights, that quantizes its input on each call.

    `from_float` makes one from a trained layer. The constructor makes one of zeros, to be filled
    by `load_state_dict`; its `dtype` is that of the bias.

    Attributes:
        weight: the codes, [out_features, in_features].
        weight_scale: float32 multipliers, [out_features, 1] or one for each 128 x 128 block.
        bias: [out_features], or None.
    """

    weight: Tensor
    weight_scale: Tensor
    bias: nn.Parameter | None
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
        super().__init__()
        layout = layer_format(format)
        self.in_features = in_features
        self.out_features = out_features
        self.format = format

        # As parameters, the codes would pass for the model's dtype and reach its optimizer.
        codes = torch.zeros(out_features, in_features, dtype=layout.dtype, device=device)
        scale_shape = layout.scale_shape(out_features, in_features)
        scales = torch.ones(scale_shape, dtype=torch.float32, device=device)
        sums = torch.zeros(out_features, dtype=torch.int32, device=device)
        self.register_buffer("weight", _with_aligned_rows(codes))
        self.register_buffer("weight_scale", scales)
        self.register_buffer("_column_sums", sums if layout.asymmetric else None, persistent=False)
        offsets = torch.zeros(out_features, dtype=dtype, device=device)
        self.register_parameter("bias", nn.Parameter(offsets, False) if bias else None)

    @classmethod
    def from_float(cls, linear: nn.Module, format: str = "fp8") -> "Linear":
        """Quantize an `nn.Linear` or a transformers `Conv1D`, which is left as it is.

        Args:
            linear: the layer, in bf16, fp16 or float32. The result is on its device.
            format: `"fp8"`, `"int8"`, `"int8_azp"` or `"fp8_block"`.
        """
        layout = layer_format(format)
        if not is_float_linear(linear):
            raise ValueError(
                f"linear is a {type(linear).__module__}.{type(linear).__name__}. "
                "It must be a torch.nn.Linear or a transformers Conv1D."
            )
        weight, bias = _weight_and_bias(linear)
        quantized = qgemm.quantize(weight, layout.codes, block=layout.block)
        state = {"weight": quantized.data, "weight_scale": quantized.scales}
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
        sums = self._column_sums
        return torch.ops.qgemm._linear(
            x, self.weight, self.weight_scale, self.bias, None, sums is not None, None, None, sums
        )

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, format={self.format!r}"
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Linear":
        """Let `.to()`, `.half()` and their kin move the buffers, but never cast them."""

        def without_casting_buffers(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            is_buffer = any(tensor is buffer for buffer in self._buffers.values())
            was_cast = result.dtype != tensor.dtype
            return tensor.to(result.device) if is_buffer and was_cast else result

        super()._apply(without_casting_buffers, recurse)
        self.weight = _with_aligned_rows(self.weight)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars and self.weight.stride(0) != self.in_features:
            # safetensors refuses a tensor that does not fill its storage.
            dense = self.weight.clone(memory_format=torch.contiguous_format)
            destination[prefix + "weight"] = dense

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
        codes = state_dict.get(prefix + "weight")
        if isinstance(codes, Tensor) and codes.dtype != self.weight.dtype:
            # torch would cast them without a word, and the scales would not fit the result.
            error_msgs.append(
                f"{prefix}weight has dtype {codes.dtype}. "
                f"A layer of format {self.format!r} loads {self.weight.dtype} codes."
            )
            return
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        # With assign=True the tensors are the caller's, in whatever layout they came.
        self.weight = _with_aligned_rows(self.weight)
        self.weight_scale = self.weight_scale.float().contiguous()
        self._update_column_sums()

    def _update_column_sums(self) -> None:
        if self._column_sums is None:
            return
        sums = self.weight.sum(dim=1, dtype=torch.int32)
        if sums.device == self._column_sums.device:
            self._column_sums.copy_(sums)  # a captured graph holds its address
        else:
            self._column_sums = sums


def is_float_linear(module: object) -> bool:
    return isinstance(module, nn.Linear) or _is_conv1d(module)


def _is_conv1d(module: object) -> bool:
    # By name, since importing transformers takes seconds and it may not be installed.
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def _weight_and_bias(linear: Any) -> tuple[Tensor, Tensor | None]:
    """The weight as [out_features, in_features], which Conv1D stores transposed."""
    weight = linear.weight.detach()
    bias = None if linear.bias is None else linear.bias.detach()
    return weight.t() if _is_conv1d(linear) else weight, bias


def _with_aligned_rows(codes: Tensor) -> Tensor:
    """`codes` if the kernels can read them where they lie, or else a copy with padded rows."""
    rows, columns = codes.shape
    stride = -(-columns // ROW_ALIGNMENT) * ROW_ALIGNMENT
    if codes.stride() == (stride, 1) and codes.storage_offset() % ROW_ALIGNMENT == 0:
        return codes
    return codes.new_zeros(rows, stride)[:, :columns].copy_(codes)
