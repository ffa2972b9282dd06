"""Puts qgemm's classes where vLLM looks for a layer's kernel."""

from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.platforms import PlatformEnum, current_platform

from qgemm._integrations.vllm import log, w4a16, w8a8
from qgemm._integrations.vllm.experts import QgemmMoERunner

# The first kernel that can serve a layer gets it, and `register_linear_kernel` only appends.
_LISTS = {
    w8a8.QgemmFp8LinearKernel: linear._POSSIBLE_FP8_KERNELS,
    w8a8.QgemmFp8BlockLinearKernel: linear._POSSIBLE_FP8_BLOCK_KERNELS,
    w8a8.QgemmInt8LinearKernel: linear._POSSIBLE_INT8_KERNELS,
    w4a16.QgemmInt4LinearKernel: linear._POSSIBLE_KERNELS,
    w4a16.QgemmNvFp4LinearKernel: linear._POSSIBLE_NVFP4_KERNELS,
}


def join() -> None:
    for kernel, by_platform in _LISTS.items():
        if kernel not in (kernels := by_platform[PlatformEnum.CUDA]):
            kernels.insert(0, kernel)
    if current_platform.get_pass_manager_cls().startswith("vllm."):
        current_platform.get_pass_manager_cls = lambda: f"{__package__}.pass_manager.PassManager"
    if MoERunner.__name__ not in op_registry_oot:
        MoERunner.register_oot(QgemmMoERunner)
    elif op_registry_oot[MoERunner.__name__] is not QgemmMoERunner:
        log.warning("qgemm leaves experts to vLLM: another plugin has replaced their layer.")
