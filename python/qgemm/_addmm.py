"""The public `addmm`."""

from torch import Tensor

from qgemm._ops.addmm import ADDMM, addmm_into


def addmm(
    bias: Tensor,
    mat1: Tensor,
    mat2: Tensor,
    *,
    beta: float = 1,
    alpha: float = 1,
    out: Tensor | None = None,
) -> Tensor:
    """Compute `beta * bias + alpha * (mat1 @ mat2)` in float32, rounded once. It has gradients.

    Args:
        bias: Any shape that broadcasts to [M, N]. It is not read if `beta` is 0.
        mat1: [M, K]: float16, bfloat16 or float32, which the result is too.
        mat2: [K, N], of the same dtype.
        out: Where to write the result, without gradients. It may be `bias`.
    """
    if out is None:
        return ADDMM(bias, mat1, mat2, beta, alpha)
    return addmm_into(bias, mat1, mat2, beta, alpha, out=out)
