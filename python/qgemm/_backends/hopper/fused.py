"""The quantizers that start with a norm or a gate. Layouts never decide whether these serve."""

from torch import Tensor

from qgemm._backends.hopper import native
from qgemm._core import checks
from qgemm._core.problems import Glu, Norm, Quantize, SumOrder

_PACKET = 8  # values that a thread loads and stores at once
_ANY_ORDER = SumOrder(0, 0)


def unsupported(problem: Quantize) -> str | None:
    x, k, prologue = problem.x, problem.rows.k, problem.prologue
    others = (prologue.weight, prologue.residual) if isinstance(prologue, Norm) else ()
    if x.dtype not in checks.HALVES or any(t is not None and t.dtype != x.dtype for t in others):
        return "the native norm and gate take tensors of one 16-bit dtype"
    longest = native.limit("norm_row" if others else "gate_row")
    if k % _PACKET or k > longest:
        return f"this native quantizer needs K to be a multiple of {_PACKET}, up to {longest}"
    return native.lacks(prologue.activation, True) if isinstance(prologue, Glu) else None


def run(problem: Quantize) -> None:
    x, (format, codes, scales, *_), rule, static, scale_ub = problem[:5]
    prologue, target, residual, total = problem.prologue, _in_packets(codes), None, None
    steps: tuple[object, ...]
    if isinstance(prologue, Norm):
        residual = prologue.residual
        total = None if residual is None else _in_packets(residual)
        weight, order = _in_packets(prologue.weight[None])[0], prologue.order or _ANY_ORDER
        addend = None if prologue.addend is None else _in_packets(prologue.addend)
        steps = weight, total, addend, prologue.eps, *prologue[3:6], *order, None
    else:
        assert prologue is not None
        roundings = False, prologue.rounds, prologue.rounds
        steps = None, None, None, 0.0, *roundings, *_ANY_ORDER, prologue.activation
    scaling = static, format.block[1] if format.block else 0, rule.least_scale
    native.launch("quantize_fused", target, scales, _in_packets(x), scale_ub, *steps, *scaling)
    for given, written in ((codes, target), (residual, total)):
        if given is not None and written is not None and written is not given:
            given.copy_(written)


def _in_packets(matrix: Tensor) -> Tensor:
    """`matrix`, or a copy of it whose rows start on whole packets."""
    (pitch, step), first = matrix.stride(), matrix.data_ptr() // matrix.itemsize
    if step == 1 and (first | pitch) % _PACKET == 0:
        return matrix
    return matrix.new_empty(matrix.shape).copy_(matrix)
