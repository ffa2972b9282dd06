"""`addmm`: its checks, its gradients, and what it does under autocast."""

from typing import Any

import torch
from torch import Tensor

from qgemm import _backends
from qgemm._core import checks, limits
from qgemm._core.epilogue import Epilogue
from qgemm._core.formats import UNSCALED
from qgemm._core.operand import Operand
from qgemm._core.problems import ADDMM_KERNELS, Addmm, Gemm
from qgemm._ops import outputs
from qgemm._ops.autograd import Call, Gradient, Wanted
from qgemm._ops.library import decomposed, op

# Inductor cannot call an op that has an argument named `kernel`.
_INPUTS = "Tensor bias, Tensor mat1, Tensor mat2, Scalar beta=1, Scalar alpha=1, str? loads=None"
_VALUES = checks.FLOATS + checks.FP8


def addmm(
    bias: Tensor,
    mat1: Tensor,
    mat2: Tensor,
    *,
    beta: float = 1,
    alpha: float = 1,
    out: Tensor | None = None,
    kernel: str | None = None,
) -> Tensor:
    """Compute `beta * bias + alpha * (mat1 @ mat2)` in float32, rounded once. It has gradients.

    Args:
        bias: Any shape that broadcasts to [M, N]. It is not read if `beta` is 0.
        mat1: [M, K]: float16, bfloat16 or float32, which the result is too. Or FP8, which has no
            gradient: the result then has the dtype of `out`, or else of `bias`, and FP8 saturates.
        mat2: [K, N], of the same dtype. The two kinds of FP8 may be mixed.
        out: Where to write the result, without gradients. It may be `bias`.
        kernel: "descriptors" or "pointers": the Triton kernel to run, whatever the layouts.
    """
    if out is None:
        return ADDMM(bias, mat1, mat2, beta, alpha, kernel)
    return addmm_into(bias, mat1, mat2, beta, alpha, kernel, out=out)


def _like_result(bias: Tensor, mat1: Tensor) -> Tensor:
    """The argument whose dtype the result has."""
    return bias if mat1.dtype in checks.FP8 else mat1


def _empty_result(bias: Tensor, mat1: Tensor, mat2: Tensor, *_: Any) -> Tensor:
    return _like_result(bias, mat1).new_empty(_checked_shape(bias, mat1, mat2))


def _floats(call: Call) -> list[str]:
    return [
        name for name in ("bias", "mat1", "mat2") if getattr(call, name).dtype not in checks.FP8
    ]


def _backward(call: Call, grad: Tensor, wanted: Wanted) -> dict[str, Tensor]:
    found, unread, scalars = {}, grad.new_empty(()), (0, call.alpha, call.loads)
    if "bias" in wanted:  # in float32: a sum may not fit the dtype of `grad`, yet fit the bias's
        axes = [axis for axis, size in enumerate((1, 1, *wanted["bias"])[-2:]) if size == 1]
        total = grad.sum(axes, dtype=torch.float32) if axes else grad
        found["bias"] = total if call.beta == 1 else total.float() * call.beta
    # A traced call is recorded before autocast has cast its operands.
    if "mat1" in wanted:
        found["mat1"] = ADDMM(unread, grad, call.mat2.to(grad.dtype).t(), *scalars)
    if "mat2" in wanted:
        found["mat2"] = ADDMM(unread, call.mat1.to(grad.dtype).t(), grad, *scalars)
    return found


def _unread(call: Call, wanted: Wanted) -> list[str]:
    pairs = ("mat1", "mat2"), ("mat2", "mat1")
    return ["bias", *(name for name, other in pairs if other not in wanted)]


def _jvp(call: Call, tangents: Call) -> Tensor:
    if call.mat1.dtype in checks.FP8 and (tangents.bias is None or call.bias.dtype in checks.FP8):
        raise NotImplementedError("addmm has no derivative for an FP8 tensor. Detach it.")
    total, beta = (
        (call.bias.new_empty(()), 0) if tangents.bias is None else (tangents.bias, call.beta)
    )
    pairs = (tangents.mat1, call.mat2), (call.mat1, tangents.mat2)
    terms = [(a, b) for a, b in pairs if a is not None and b is not None]
    for a, b in terms or [(call.mat1[:, :0], call.mat2[:0])]:
        total, beta = ADDMM(total, a, b, beta, call.alpha, call.loads), 1
    return total


_GRADIENT = Gradient(_floats, _backward, _unread, _jvp)


@op(f"addmm({_INPUTS}) -> Tensor", fake=_empty_result, gradient=_GRADIENT)
def _addmm(bias: Tensor, mat1: Tensor, mat2: Tensor, *options: Any) -> Tensor:
    shape = _checked_shape(bias, mat1, mat2)
    limits.gemm("mat1", mat1.shape, "mat2", mat2.shape)
    out = _like_result(bias, mat1).new_empty(shape)
    _run(out, bias, mat1, mat2, *options)
    return out


@op(f"_addmm_out(Tensor(a!) out, {_INPUTS}) -> ()")
def _addmm_out(out: Tensor, bias: Tensor, mat1: Tensor, mat2: Tensor, *options: Any) -> None:
    shape = _checked_shape(bias, mat1, mat2)
    limits.gemm("mat1", mat1.shape, "mat2", mat2.shape)
    if mat1.dtype in checks.FP8:
        checks.dtype("out", out, _VALUES)
    else:
        checks.dtype("out", out, (mat1.dtype,), ", as mat1 is")
    if out.shape != shape:
        raise checks.bad_shape("out", out, f"shape {shape}", mat1=mat1, mat2=mat2)
    other = None if _is_same(out, bias.expand(shape)) else bias
    outputs.check_writable({"out": out}, bias=other, mat1=mat1, mat2=mat2)
    _run(out, bias, mat1, mat2, *options)


ADDMM = torch.ops.qgemm.addmm.default
_ADDMM_OUT = torch.ops.qgemm._addmm_out.default


def addmm_into(
    bias: Tensor,
    mat1: Tensor,
    mat2: Tensor,
    beta: float = 1,
    alpha: float = 1,
    kernel: str | None = None,
    *,
    out: Tensor,
) -> Tensor:
    if torch.is_grad_enabled():
        for name, tensor in (("bias", bias), ("mat1", mat1), ("mat2", mat2), ("out", out)):
            if getattr(tensor, "requires_grad", False):
                raise ValueError(
                    f"{name} requires grad, but a call with out has no gradients. Leave out "
                    "unset, or call under torch.no_grad()."
                )
    _ADDMM_OUT(out, bias, mat1, mat2, beta, alpha, kernel)
    return out


def _checked_shape(bias: Tensor, mat1: Tensor, mat2: Tensor) -> tuple[int, int]:
    checks.dtype("mat1", mat1, _VALUES)
    checks.dtype("mat2", mat2, checks.kind_of(mat1), ", as mat1 is")
    checks.dtype("bias", bias, _VALUES if mat1.dtype in checks.FP8 else checks.FLOATS)
    if mat1.dim() != 2:
        raise checks.bad_shape("mat1", mat1, "rank 2: (M, K)")
    m, k = mat1.shape
    if mat2.dim() != 2 or mat2.shape[0] != k:
        raise checks.bad_shape("mat2", mat2, f"shape ({k}, N)", mat1=mat1)
    n = mat2.shape[1]
    sizes = zip(reversed(bias.shape), (n, m), strict=False)
    if bias.dim() > 2 or any(size != 1 and size != full for size, full in sizes):
        raise checks.bad_shape("bias", bias, f"a shape that broadcasts to ({m}, {n})")
    return m, n


def _is_same(out: Tensor, bias: Tensor) -> bool:
    """Whether two matrices of one shape have each element in the same bytes."""
    axes = zip(out.shape, out.stride(), bias.stride(), strict=True)
    return (out.data_ptr(), out.dtype) == (bias.data_ptr(), bias.dtype) and all(
        size == 1 or first == second for size, first, second in axes
    )


def _run(
    out: Tensor,
    bias: Tensor,
    mat1: Tensor,
    mat2: Tensor,
    beta: float = 1,
    alpha: float = 1,
    kernel: str | None = None,
) -> None:
    checks.one_of("kernel", kernel, (None, *ADDMM_KERNELS))
    for name, value in (("beta", beta), ("alpha", alpha)):
        if isinstance(value, complex):
            raise ValueError(f"{name} is {value}. It must be a real number.")
    dispatcher = _backends.select("addmm", out.device)
    if out.numel():
        a, b = (Operand(UNSCALED[t.dtype], t, None, mat1.shape[1]) for t in (mat1, mat2.t()))
        addend = (bias.half() if bias.dtype in checks.FP8 else bias).expand(out.shape)
        epilogue = Epilogue(residual=addend, alpha=float(alpha), beta=float(beta))
        dispatcher.run(Addmm(Gemm(out, a, b, epilogue), kernel))


def _autocast(bias: Tensor, mat1: Tensor, mat2: Tensor, *options: Any) -> Tensor:
    kind = mat1.device.type
    dtype = torch.get_autocast_dtype(kind)
    tensors = (t.to(dtype) if t.dtype in checks.FLOATS else t for t in (bias, mat1, mat2))
    with torch._C._DisableAutocast():
        return ADDMM(*tensors, *options)


_LIBRARY = torch.library.Library("qgemm", "FRAGMENT")
for _key in ("AutocastCPU", "AutocastCUDA", "AutocastPrivateUse1"):
    _LIBRARY.impl("addmm", _autocast, _key)
# torch.compile takes no op that returns its argument, so this one is its decomposition.
decomposed(f"addmm.out({_INPUTS}, *, Tensor(a!) out) -> Tensor(a!)", addmm_into)
