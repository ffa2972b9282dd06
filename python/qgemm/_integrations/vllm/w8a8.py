"""FP8 and INT8 linear layers.

Each kernel extends vLLM's CUTLASS one, so the weights stay as that holds them. With a dynamic scale
for each token a layer is one op, which `fusions` may join to what comes before it.
"""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers.quantization.utils import quant_utils

from qgemm._core.formats import ROW_BLOCK, SQUARE_BLOCK
from qgemm._core.sizes import ALIGNMENT
from qgemm._integrations.vllm import engine
from qgemm._ops import linear


def _either(name: str, older: str) -> Any:
    return getattr(kernels, name, None) or getattr(kernels, older)


_Fp8: Any = _either("CutlassFp8LinearKernel", "CutlassFP8ScaledMMLinearKernel")
_Fp8Block: Any = _either("CutlassFp8BlockLinearKernel", "CutlassFp8BlockScaledMMKernel")
_Int8: Any = _either("CutlassInt8LinearKernel", "CutlassInt8ScaledMMLinearKernel")


class QgemmFp8LinearKernel(engine.LinearKernel, _Fp8):
    layers = "FP8 linear layers"

    @staticmethod
    def obstacle(config: Any) -> str | None:
        if any(size % ALIGNMENT for size in config.weight_shape):
            return f"a weight's sizes are not multiples of {ALIGNMENT}"
        return None

    def input_quant_key(self) -> Any:
        """Only a static quantizer is left for vLLM to fuse."""
        key = self.config.activation_quant_key
        return key if key == quant_utils.kFp8StaticTensorSym else None

    def apply_weights(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        weight, scales, _, upper_bound = self._get_layer_params(layer)
        per_token = self.config.activation_quant_key == quant_utils.kFp8DynamicTokenSym
        if per_token and upper_bound is None and self.config.out_dtype in (None, x.dtype):
            return linear(x, weight.t(), scales, bias)
        return super().apply_weights(layer, x, bias)

    def apply_scaled_mm(self, *, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor, **rest: Any) -> Any:
        out = A.new_empty((A.shape[0], B.shape[1]), dtype=rest["out_dtype"])
        torch.ops.qgemm.cutlass_scaled_mm(out, A, B, As, Bs, rest["bias"])
        return out.view(*rest["output_shape"])


class QgemmFp8BlockLinearKernel(engine.LinearKernel, _Fp8Block):
    layers = "block FP8 linear layers"

    @staticmethod
    def obstacle(config: Any) -> str | None:
        tokens, weights = config.activation_quant_key.scale, config.weight_quant_key.scale
        if tokens.static or (tokens.group_shape, weights.group_shape) != (ROW_BLOCK, SQUARE_BLOCK):
            return "their blocks are not 128 x 128, under a dynamic scale for 128 of a token"
        return QgemmFp8LinearKernel.obstacle(config)

    def input_quant_key(self) -> None:
        return None

    def apply_weights(
        self, layer: nn.Module, x: Tensor, bias: Tensor | None = None, **_: Any
    ) -> Tensor:
        stored = self._get_layer_params(layer)
        scales = stored.weight_scale if stored.weight_scale_inv is None else stored.weight_scale_inv
        return linear(x, stored.weight, scales, bias).to(self.config.out_dtype)


class QgemmInt8LinearKernel(engine.LinearKernel, _Int8):
    layers = "INT8 linear layers"

    def input_quant_key(self) -> None:
        return None

    def apply_weights(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        weight, scales, scale, zero_point, sums = self._get_layer_params(layer)
        ops = torch.ops.qgemm
        if not self.config.is_static_input_scheme:
            sums = None if sums is None else sums.view(-1)
            return ops._linear(
                x, weight.t(), scales, bias, None, sums is not None, None, None, sums
            )
        rows = x.reshape(-1, x.shape[-1])
        codes = rows.new_empty(rows.shape, dtype=torch.int8)
        out = rows.new_empty((rows.shape[0], weight.shape[1]))
        ops.static_scaled_int8_quant(codes, rows, scale, zero_point)
        if sums is None:
            ops.cutlass_scaled_mm(out, codes, weight, scale, scales, bias)
        else:  # vLLM has multiplied the sums by the zero point
            ops.cutlass_scaled_mm_azp(out, codes, weight, scale, scales, sums, None, bias)
        return out.view(*x.shape[:-1], weight.shape[1])
