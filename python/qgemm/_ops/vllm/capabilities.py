"""The ops that tell a caller whether a card can run a GEMM."""

from qgemm._backends import OLDEST_CAPABILITY
from qgemm._ops.library import op


def _is_served(cuda_device_capability: int) -> bool:
    return cuda_device_capability >= OLDEST_CAPABILITY


for _name in (
    "cutlass_scaled_mm_supports_fp8",
    "cutlass_scaled_mm_supports_block_fp8",
    "cutlass_group_gemm_supported",
    "cutlass_sparse_scaled_mm_supported",
):
    op(f"{_name}(int cuda_device_capability) -> bool", fake=_is_served)(_is_served)
