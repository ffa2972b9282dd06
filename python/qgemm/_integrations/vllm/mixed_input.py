"""Linear layers whose weights are prepacked: those of 4 bits, and weight-only ones of 8."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.utils import replace_parameter
from vllm.scalar_type import scalar_types

from qgemm._core.checks import HALVES
from qgemm._core.formats import BLOCK, ROW_BLOCK, SCHEMES, SQUARE_BLOCK, Scheme
from qgemm._integrations.vllm import engine, packing
from qgemm._ops import scheme_linear

_MarlinFp8: Any = (
    getattr(kernels, "MarlinFp8LinearKernel", None) or kernels.MarlinFP8ScaledMMLinearKernel
)


class _Prepacked(engine.LinearKernel):
    scheme: Scheme
    slots = packing.Slots("weight", "weight_scale", "channel_scales")

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return True, None  # so that `can_implement` is asked on every card, and logs its reason

    def parts(self, layer: Any) -> dict[str, Tensor]:
        """The plain ones, from the layer's parameters."""
        raise NotImplementedError

    def process_weights_after_loading(self, layer: Any) -> None:
        engine.announce()
        parts = self.parts(layer)
        self.k = parts["weight"].shape[1] * 8 // self.scheme.weight.element.bits
        one_scale = packing.can_share_scale(self.scheme, layer.params_dtype)
        self.slots.store(layer, self.scheme, self.k, parts, one_scale)

    def apply_weights(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return scheme_linear(x, self.scheme, self.k, self.slots.load(layer), bias)


def _integers(config: Any) -> packing.Integers:
    reordered = getattr(config, "has_g_idx", False) and config.group_size != packing.WHOLE_ROW
    fields = config.weight_type.size_bits, config.group_size, config.zero_points, reordered
    # VLLM_MARLIN_INPUT_DTYPE too gives tokens that dtype, but names none for the result.
    is_w4a8 = config.act_type == torch.float8_e4m3fn and config.out_type in HALVES
    return packing.Integers(*fields, is_w4a8)


class QgemmIntegerLinearKernel(_Prepacked, kernels.MPLinearKernel):
    """The integers of compressed-tensors, GPTQ and AWQ."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.integers, self.is_dummy = _integers(self.config), engine.has_dummy_weights()
        self.scheme = self.integers.scheme
        self.slots = packing.Slots(self.w_q_name, self.w_s_name, "channel_scales")
        self.order = self.w_gidx_name if self.integers.reordered else None

    @classmethod
    def describe(cls, config: Any) -> str:
        return f"{_integers(config).name} linear layers"

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def obstacle(config: Any) -> str | None:
        integers, (k, n) = _integers(config), config.partition_weight_shape
        if integers.fp8_tokens:
            types = [scalar_types.int4]  # though the codes are stored as uint4b8's are
        elif config.act_type not in HALVES or getattr(envs, "VLLM_MARLIN_INPUT_DTYPE", None):
            return "their activations are quantized"
        elif config.out_type not in (None, config.act_type):
            return "their results have another dtype than their activations"
        elif config.zero_points:
            types = [scalar_types.uint4]
        else:
            types = [scalar_types.uint4b8, scalar_types.uint8b128]
        if reason := integers.obstacle(k, config.full_weight_shape[0]):
            return reason
        if config.weight_type not in types:
            return f"their weights are {config.weight_type}"
        return f"{n} channels are no multiple of 8" if n % 8 else None

    def parts(self, layer: Any) -> dict[str, Tensor]:
        words, scales = (
            each.data if each.output_dim == 0 else each.data.t()
            for each in (getattr(layer, self.w_q_name), getattr(layer, self.w_s_name))
        )
        zero_points = order = None
        if self.config.zero_points:  # packed along N, which is their first axis
            zero_points = packing.nibbles(getattr(layer, self.w_zp_name).data.t()).t()
        if self.order:
            order = self.integers.order(getattr(layer, self.order).data, self.is_dummy)
            replace_parameter(layer, self.order, order)
        unread = None if self.order else getattr(self, "w_gidx_name", None)
        packing.release(layer, [self.w_zp_name, unread])
        return self.integers.parts(words, scales, zero_points, order)

    def apply_weights(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self.order:
            x = x.index_select(-1, getattr(layer, self.order))
        return super().apply_weights(layer, x, bias)


class QgemmNvFp4LinearKernel(_Prepacked, kernels.MarlinNvFp4LinearKernel):
    """As Marlin does, it leaves activations in 16 bits, since Hopper cannot multiply 4."""

    layers = "NVFP4 linear layers"
    scheme = SCHEMES["nvfp4"]

    def parts(self, layer: Any) -> dict[str, Tensor]:
        names = "weight", "weight_scale", "weight_global_scale"
        return {name: getattr(layer, name).data for name in names}


class QgemmMxFp4LinearKernel(_Prepacked, kernels.MarlinMxFp4LinearKernel):
    layers = "MXFP4 linear layers"

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.scheme = packing.mxfp4_scheme(getattr(config, "activation_quant_key", None))

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return cls.can_implement(None)  # 0.26 asks nothing else

    @classmethod
    def _supports_quant_scheme(cls, weight_key: Any, activation_key: Any) -> bool:
        key = None if cls.executed_activation_key(activation_key) else activation_key
        return super()._supports_quant_scheme(weight_key, key)

    @classmethod
    def executed_activation_key(cls, activation_quant_key: Any) -> Any:
        return packing.mxfp4_scheme(activation_quant_key).activation and activation_quant_key

    def parts(self, layer: Any) -> dict[str, Tensor]:
        return {"weight": layer.weight.data, "weight_scale": layer.weight_scale.data}


class QgemmWeightOnlyFp8LinearKernel(_Prepacked, _MarlinFp8):
    layers = "weight-only FP8 linear layers"
    scheme = SCHEMES["w8a16_fp8"]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.block_quant:
            self.scheme = self.scheme.with_block(ROW_BLOCK)  # type: ignore[assignment]
            self.slots = self.slots._replace(records="weight_scale_inv")

    @staticmethod
    def obstacle(config: Any) -> str | None:
        rows, columns = shape = config.weight_quant_key.scale.group_shape
        if shape != SQUARE_BLOCK and (rows > 1 or columns > 1):
            return f"their blocks are {rows} x {columns}"
        return None

    def parts(self, layer: Any) -> dict[str, Tensor]:
        codes, scales = layer.weight.data, getattr(layer, self.slots.records).data
        if not self.block_quant:  # vLLM has transposed the codes
            return {"weight": codes.t(), "weight_scale": scales.reshape(-1, 1)}
        # Each row holds its block's scale, so like Marlin it keeps them in the model's dtype.
        scales = scales.to(self.config.input_dtype).repeat_interleave(BLOCK, 0)
        return {"weight": codes, "weight_scale": scales[: len(codes)]}
