"""Dense GEMMs of operands that the caller has quantized, or has left as they are."""

import math
from typing import Any

import torch
from torch import Tensor

from qgemm import _ops
from qgemm._core import checks, limits
from qgemm._core.formats import ROW_BLOCK, format_named
from qgemm._core.quantized import QuantizedTensor

Matrix = Tensor | QuantizedTensor
Given = Matrix | tuple[QuantizedTensor, QuantizedTensor]


def general_gemm(
    A: Given,
    B: Given,
    usage_a: str,
    usage_b: str,
    out_dtype: torch.dtype,
    bias: Tensor | None = None,
) -> Tensor:
    """op(A) @ op(B) + `bias`, rounded once to `out_dtype`.

    Args:
        A: A tensor, a `QuantizedTensor`, or the pair from `quantize_dual`.
        B: The same. If both are tensors, axes before the last two broadcast as in `torch.matmul`.
        usage_a: "LN" for `A` as it is, or "LT" for its transpose.
        usage_b: "RN" or "RT".
        out_dtype: bfloat16, float16 or float32.
        bias: [N], of any float dtype.
    """
    checks.one_of("out_dtype", out_dtype, checks.FLOATS)
    are_plain = isinstance(A, Tensor) and isinstance(B, Tensor)
    a, b = _oriented(A, B, usage_a, usage_b, ("A", "B"), batches=are_plain)
    if bias is not None:
        checks.tensor("bias", bias)
        checks.same_device("bias", bias, "A", _codes(a))
    if isinstance(a, Tensor) and isinstance(b, Tensor) and b.dim() > 2:
        return _batched_gemm(a, b, _ops.bias_vector(bias, b.shape[-1]), out_dtype)
    if _has_float32(a, b):
        return _float32_gemm(a, b, _ops.bias_vector(bias, b.shape[1])).to(out_dtype)
    return _ops.matmul(a, b, out_dtype, bias=bias)


def general_gemm_add(
    main_grad: Tensor, A: Given, B: Given, usage_a: str, usage_b: str, out_dtype: torch.dtype
) -> None:
    """Add op(A) @ op(B) to `main_grad`, which keeps its dtype: `out_dtype` is ignored."""
    _add(main_grad, A, B, usage_a, usage_b, ("A", "B"))


def matmul_add(main_grad: Tensor, inp: Given, grad_out: Given) -> None:
    """`main_grad += grad_out.T @ inp`. The leading axes of a plain tensor are all tokens."""
    a, b = (
        matrix.flatten(0, -2) if isinstance(matrix, Tensor) and matrix.dim() > 2 else matrix
        for matrix in (grad_out, inp)
    )
    _add(main_grad, a, b, "LT", "RN", ("grad_out", "inp"))


def _add(
    main_grad: Tensor, A: Given, B: Given, usage_a: str, usage_b: str, names: tuple[str, str]
) -> None:
    a, b = _oriented(A, B, usage_a, usage_b, names)
    checks.tensor("main_grad", main_grad)
    checks.dtype("main_grad", main_grad, checks.FLOATS)
    checks.same_device("main_grad", main_grad, names[0], _codes(a))
    shape = (*a.shape[:-1], b.shape[1])
    if main_grad.shape != shape:
        raise checks.bad_shape("main_grad", main_grad, f"shape {shape}, that of the result")
    if not b.shape[0]:
        return
    main_grad = main_grad.detach() if main_grad.is_leaf and main_grad.requires_grad else main_grad
    if _has_float32(a, b):
        main_grad.copy_(_float32_gemm(a, b, main_grad))
    elif usage_a + usage_b == "LTRN" and _suits_wgrad(a, b):
        left, right = (
            _ops.as_operand("A", _ops.fields("A", a), -1),
            _ops.as_operand("B", _ops.fields("B", b), 0),
        )
        _ops.wgrad_add(main_grad[None], left, right, b.shape[0], None)
    else:
        _ops.matmul(a, b, out=main_grad, accumulate=True)


def _oriented(
    A: Given, B: Given, usage_a: str, usage_b: str, names: tuple[str, str], batches: bool = False
) -> tuple[Matrix, Matrix]:
    checks.one_of("usage_a", usage_a, ("LN", "LT"))
    checks.one_of("usage_b", usage_b, ("RN", "RT"))
    left, right = names
    a, b = _matrix(left, A, usage_a, batches), _matrix(right, B, usage_b, batches)
    checks.same_device(right, _codes(b), left, _codes(a))
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(
            f"Under usage {usage_a!r} {left} has shape {tuple(a.shape)}, and under {usage_b!r} "
            f"{right} has shape {tuple(b.shape)}. {right} must have as many rows as {left} has "
            "columns."
        )
    if not torch.compiler.is_compiling():
        limits.gemm(left, a.shape, right, b.shape[-2:])
    return a, b


def _matrix(name: str, given: Any, usage: str, batches: bool) -> Matrix:
    if isinstance(given, tuple | list) and [type(each) for each in given] == [QuantizedTensor] * 2:
        given = given[0 if usage in ("LN", "RT") else 1]
    if isinstance(given, Tensor):
        checks.dtype(name, given, checks.FLOATS)
    elif not isinstance(given, QuantizedTensor):
        raise checks.bad_type(name, given, "a tensor, a QuantizedTensor or quantize_dual's pair")
    rank = len(given.shape)
    if not (rank == 2 or (usage == "LN" and rank) or (batches and rank > 2)):
        raise ValueError(f"{name} has shape {tuple(given.shape)}. It must have rank 2.")
    axis = -1 if usage in ("LN", "RT") else -2
    if isinstance(given, QuantizedTensor) and not _can_contract(given, axis):
        raise ValueError(
            f"{name} is quantized along axis {given.axis}. Under usage {usage!r} it must be "
            f"quantized along axis {axis}."
        )
    if usage[1] == "N":
        return given
    return given.mT if isinstance(given, Tensor) else given.t()


def _codes(matrix: Matrix) -> Tensor:
    return matrix if isinstance(matrix, Tensor) else matrix.data


def _can_contract(matrix: QuantizedTensor, axis: int) -> bool:
    format = format_named(matrix.format, matrix.block)
    either_way = format.granularity == "tensor" or format.block_rows > 1
    return either_way or matrix.axis is None or (matrix.axis - axis) % len(matrix.shape) == 0


def _has_float32(a: Matrix, b: Matrix) -> bool:
    return any(isinstance(matrix, Tensor) and matrix.dtype == torch.float32 for matrix in (a, b))


def _float32_gemm(a: Matrix, b: Matrix, addend: Tensor | None) -> Tensor:
    x, y = (
        matrix.float() if isinstance(matrix, Tensor) else matrix.dequantize() for matrix in (a, b)
    )
    rows = x[None] if x.dim() == 1 else x.flatten(0, -2)
    if addend is None:
        addend = x.new_zeros(())
    elif addend.dim() > 2:
        addend = addend.flatten(0, -2)
    with torch.autocast(x.device.type, enabled=False):
        return _ops.addmm(addend.float(), rows, y).view(*x.shape[:-1], y.shape[1])


def _batched_gemm(a: Tensor, b: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Each pair of matrices is a group, unless one of them needs float32."""
    sizes = zip(a.shape[-3::-1], b.shape[-3::-1], strict=False)
    if any(mine != other and mine != 1 and other != 1 for mine, other in sizes):
        raise ValueError(
            f"A has the batch axes {tuple(a.shape[:-2])}, and B has {tuple(b.shape[:-2])}. They "
            "must broadcast."
        )
    if a.dim() == 1:
        return _batched_gemm(a[None], b, bias, dtype).squeeze(-2)
    batch, (m, k), n = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2:], b.shape[-1]
    count = math.prod(batch)
    if a.dtype != b.dtype or a.dtype == torch.float32 or not 0 < count <= limits.MOST_EXPERTS:
        with torch.autocast(a.device.type, enabled=False):
            result = a.float() @ b.float()
        return (result if bias is None else result + bias).to(dtype)
    rows = a.expand(*batch, m, k).reshape(count * m, k)
    stack = b.expand(*batch, k, n).reshape(count, k, n)
    offsets = m * torch.arange(1, count + 1, device=a.device)
    bias = None if bias is None else bias.float().expand(count, n)
    result = _ops.grouped_mm(rows, stack, offsets=offsets, bias=bias, out_dtype=dtype)
    return result.view(*batch, m, n)


def _suits_wgrad(a: Matrix, b: Matrix) -> bool:
    """Whether a weight gradient's own kernels serve the pair better than `matmul`'s do."""
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return isinstance(a, Tensor) and isinstance(b, Tensor) and a.dtype == b.dtype
    return a.block == b.block == ROW_BLOCK
