"""The router. Layouts never decide whether the native kernels serve."""

from qgemm._backends.hopper import layouts, native
from qgemm._core import checks, invariance
from qgemm._core.problems import Kernel, Router


def _unsupported(problem: Router) -> str | None:
    x, weight = problem.x, problem.weight
    experts, choices = native.limit("router_experts"), native.limit("router_choices")
    if problem.experts > experts or max(problem.ids.shape[1], problem.groups) > choices:
        return f"the native router takes {experts} experts, and {choices} choices or groups"
    if weight is None:
        return None
    if x.dtype not in checks.HALVES or weight.dtype != x.dtype or x.shape[1] % 8:
        return "the native router multiplies tensors of one 16-bit dtype, whose H 8 divides"
    if len(x) > native.limit("router_tokens") and not invariance.is_on():
        return "with many tokens, a GEMM of its own is faster"
    return None


def _run(problem: Router) -> None:
    weights, ids, x, weight, *options = problem
    if weight is None:
        x = layouts.readable(x)
    else:
        x, weight = layouts.for_packets(x), layouts.for_packets(weight)
    native.launch("router", weights, ids, x, weight, *options)


ROUTER = Kernel(_run, _unsupported)
