"""Linear layers of 4-bit weights: compressed-tensors', GPTQ's and AWQ's integers, and NVFP4."""

from typing import Any

from torch import Tensor, nn
from vllm import envs
from vllm.model_executor.kernels.linear import MarlinNvFp4LinearKernel, MPLinearKernel
from vllm.scalar_type import scalar_types

from qgemm._core.checks import HALVES
from qgemm._core.formats import SCHEMES
from qgemm._integrations.vllm import engine, packing
from qgemm._ops import scheme_linear


class QgemmInt4LinearKernel(engine.LinearKernel, MPLinearKernel):
    layers = "INT4 linear layers"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.k = self.config.partition_weight_shape[0]
        self.scheme = packing.int4_scheme(self.config.group_size, self.config.zero_points)
        self.slots = packing.Slots(self.w_q_name, self.w_s_name, "channel_scales")

    @classmethod
    def get_min_capability(cls) -> int:
        return 0  # so that `can_implement` is asked on every card, and logs its reason

    @staticmethod
    def obstacle(config: Any) -> str | None:
        if config.act_type not in HALVES or getattr(envs, "VLLM_MARLIN_INPUT_DTYPE", None):
            return "their activations are quantized"
        if config.out_type not in (None, config.act_type):
            return "their results have another dtype than their activations"
        codes, (k, n) = config.weight_type, config.partition_weight_shape
        reordered = getattr(config, "has_g_idx", False)
        if reason := packing.int4_obstacle(codes.size_bits, config.group_size, k, reordered):
            return reason
        if codes != (scalar_types.uint4 if config.zero_points else scalar_types.uint4b8):
            return f"their weights are {codes}"
        return f"{n} channels are no multiple of 8" if n % 8 else None

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        engine.announce()
        words, scales = (
            each.data if each.output_dim == 0 else each.data.t()
            for each in (getattr(layer, self.w_q_name), getattr(layer, self.w_s_name))
        )
        zero_points = None
        if self.config.zero_points:  # packed along N, which is their first axis
            zero_points = packing.nibbles(getattr(layer, self.w_zp_name).data.t()).t()
        self.slots.store(layer, self.scheme, self.k, packing.int4_parts(words, scales, zero_points))
        packing.release(layer, [self.w_zp_name, getattr(self, "w_gidx_name", None)])

    def apply_weights(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return scheme_linear(x, self.scheme, self.k, self.slots.load(layer), bias)


class QgemmNvFp4LinearKernel(engine.LinearKernel, MarlinNvFp4LinearKernel):
    """As Marlin does, it leaves activations in 16 bits, since Hopper cannot multiply 4."""

    layers = "NVFP4 linear layers"
    scheme = SCHEMES["nvfp4"]
    slots = packing.Slots("weight", "weight_scale", "channel_scales")

    def process_weights_after_loading(self, layer: Any) -> None:
        engine.announce()
        self.k = 2 * layer.weight.shape[1]
        names = "weight", "weight_scale", "weight_global_scale"
        plain = {name: getattr(layer, name).data for name in names}
        self.slots.store(layer, self.scheme, self.k, plain)

    def apply_weights(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return scheme_linear(x, self.scheme, self.k, self.slots.load(layer), bias)
