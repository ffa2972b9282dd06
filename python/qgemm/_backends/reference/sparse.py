"""The 2:4 sparse product, as the dense product of each strip of the weight."""

from torch import Tensor

from qgemm._backends import sparsity
from qgemm._backends.reference.products import scaled_mm
from qgemm._backends.reference.strips import strips


def sparse_mm(
    out: Tensor,
    a: Tensor,
    kept: Tensor,
    meta: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    bias: Tensor | None,
) -> None:
    n = out.shape[1]
    for columns in strips(n, a.shape[1]):
        weight = sparsity.decompress(kept[columns], meta[:, columns])
        vectors = a_scales, b_scales.expand(n)[columns], None if bias is None else bias[columns]
        scaled_mm(out[:, columns], a, weight.t(), *vectors, None, None, None, True)
