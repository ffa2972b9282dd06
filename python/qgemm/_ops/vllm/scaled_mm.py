"""vLLM's two scaled GEMMs."""

from torch import Tensor

from qgemm._core.checks import FLOATS
from qgemm._ops.library import op
from qgemm._ops.scaled_mm import OPERANDS, check_matrix, write


@op(f"cutlass_scaled_mm(Tensor! out, {OPERANDS}, Tensor? bias=None) -> ()", starts_in_cpp=True)
def cutlass_scaled_mm(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    bias: Tensor | None = None,
) -> None:
    check_matrix("a", a, "(M, K)")
    write("cutlass_scaled_mm", FLOATS, out, a, b, a_scales, b_scales, True, bias)


@op(
    f"cutlass_scaled_mm_azp(Tensor! out, {OPERANDS}, Tensor azp_adj, Tensor? azp=None, "
    "Tensor? bias=None) -> ()",
    starts_in_cpp=True,
)
def cutlass_scaled_mm_azp(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    azp_adj: Tensor,
    azp: Tensor | None = None,
    bias: Tensor | None = None,
) -> None:
    check_matrix("a", a, "(M, K)")
    write("cutlass_scaled_mm_azp", FLOATS, out, a, b, a_scales, b_scales, True, bias, azp_adj, azp)
