"""Puts qgemm's classes where vLLM looks for a layer's kernel."""

import functools
import sys
from typing import Any

from vllm import envs
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.model_executor.layers.quantization import modelopt
from vllm.platforms import PlatformEnum, current_platform

from qgemm._integrations.vllm import log, mixed_input, w8a8
from qgemm._integrations.vllm.experts import QgemmMoERunner

# The first kernel that can serve a layer gets it, and `register_linear_kernel` only appends.
_LISTS = {
    w8a8.QgemmFp8LinearKernel: linear._POSSIBLE_FP8_KERNELS,
    w8a8.QgemmFp8BlockLinearKernel: linear._POSSIBLE_FP8_BLOCK_KERNELS,
    w8a8.QgemmInt8LinearKernel: linear._POSSIBLE_INT8_KERNELS,
    mixed_input.QgemmIntegerLinearKernel: linear._POSSIBLE_KERNELS,
    mixed_input.QgemmNvFp4LinearKernel: linear._POSSIBLE_NVFP4_KERNELS,
    mixed_input.QgemmMxFp4LinearKernel: linear._POSSIBLE_MXFP4_KERNELS,
    mixed_input.QgemmWeightOnlyFp8LinearKernel: linear._POSSIBLE_WFP8A16_KERNELS,
}
_init_nvfp4 = linear.init_nvfp4_linear_kernel


def join() -> None:
    for kernel, by_platform in _LISTS.items():
        if kernel not in (kernels := by_platform[PlatformEnum.CUDA]):
            kernels.insert(0, kernel)
    _offer_nvfp4()
    if current_platform.get_pass_manager_cls().startswith("vllm."):
        current_platform.get_pass_manager_cls = lambda: f"{__package__}.pass_manager.PassManager"
    if MoERunner.__name__ not in op_registry_oot:
        MoERunner.register_oot(QgemmMoERunner)
    elif op_registry_oot[MoERunner.__name__] is not QgemmMoERunner:
        log.warning("qgemm leaves experts to vLLM: another plugin has replaced their layer.")


def _offer_nvfp4() -> None:
    """For weight-only or batch-invariant NVFP4, vLLM names a kernel and reads no list."""
    for name, module in list(sys.modules.items()):
        names = getattr(module, "__dict__", {}) if name.startswith("vllm.") else {}
        if names.get("init_nvfp4_linear_kernel") is _init_nvfp4:
            names["init_nvfp4_linear_kernel"] = _nvfp4_kernel
    if hasattr(modelopt, "MarlinNvFp4LinearKernel"):  # which 0.26 builds with no selector
        marlin = linear.MarlinNvFp4LinearKernel
        modelopt.MarlinNvFp4LinearKernel = lambda config: _own_nvfp4(True) or marlin(config)


@functools.wraps(_init_nvfp4)
def _nvfp4_kernel(use_a16: bool = False, **options: Any) -> Any:
    own = (use_a16 or envs.VLLM_BATCH_INVARIANT) and _own_nvfp4(use_a16)
    return own or _init_nvfp4(use_a16, **options)


def _own_nvfp4(use_a16: bool) -> mixed_input.QgemmNvFp4LinearKernel | None:
    """qgemm's kernel, unless the user has chosen another, or vLLM wants none."""
    kernel, config = mixed_input.QgemmNvFp4LinearKernel, get_current_vllm_config_or_none()
    if config is None or kernel.__name__ in envs.VLLM_DISABLED_KERNELS:
        return None
    chosen = getattr(config.kernel_config, "linear_backend_per_quant", None) or {}
    backend = chosen.get("nvfp4_w4a16" if use_a16 else "nvfp4_w4a4")
    oracle = getattr(linear, "LinearKernelOracle", None)
    if (backend or config.kernel_config.linear_backend) != "auto" or (
        oracle and oracle.maybe_skip_for_requantization_source()
    ):
        return None
    layer = linear.NvFp4LinearLayerConfig()
    return kernel(layer) if kernel.can_implement(layer)[0] else None
