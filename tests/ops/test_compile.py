"""The ops under torch.compile, which sees their schemas and fake kernels but no backend."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import qgemm
from tests.support.cases import BY_NAME, CORE, each
from tests.support.epilogue_cases import FEW_EPILOGUES
from tests.support.expert_cases import (
    EXPERTS,
    GROUPED_INT8,
    MASKED_BLOCK,
    MOE_BLOCK,
    MOE_FP8,
    PROBLEMS,
)
from tests.support.operands import E4M3


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@each(
    [
        *(*CORE, *FEW_EPILOGUES, "fp8_gelu", "token_int8"),
        *(GROUPED_INT8, MASKED_BLOCK, PROBLEMS, MOE_FP8, MOE_BLOCK),
    ]
)
def test_one_graph_serves_every_m_but_1(device, case):
    compiled = torch.compile(case.call, fullgraph=True, dynamic=True, backend="aot_eager")
    for m in (131, 200, 300, 1):
        arguments = case.build((m, 144, 272), device)
        stance = "default" if m in (131, 1) else "fail_on_recompile"
        with torch.compiler.set_stance(stance):
            case.check(arguments, compiled(**arguments))


@pytest.mark.gpu
def test_inductor_gives_the_eager_result(device):
    linear, gemm, quantizer = (BY_NAME[name] for name in ("linear_fp8", "fp8", "token_fp8"))

    def three_ops(first, second, third):
        return linear.call(**first), gemm.call(**second), quantizer.call(**third)

    arguments = [case.build((7, 144, 272), device) for case in (linear, gemm, quantizer)]
    results = torch.compile(three_ops, fullgraph=True)(*arguments)
    for case, given, result in zip((linear, gemm, quantizer), arguments, results, strict=True):
        case.check(given, result)


class _LastCall(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "qgemm":
            self.call = op, args
        return op(*args, **kwargs or {})


def opcheck(function, **arguments):
    with _LastCall() as mode:
        results = function(**arguments)
    op, args = mode.call
    checks = ["test_autograd_registration", "test_faketensor"]
    # torch's schema test needs arithmetic that FP8 lacks.
    if not any(getattr(value, "dtype", None) == E4M3 for value in (*args, *results)):
        checks.append("test_schema")
    assert set(torch.library.opcheck(op, args, test_utils=checks).values()) == {"SUCCESS"}


@each([*CORE, *FEW_EPILOGUES, *EXPERTS, "int8", "int8_gelu_tanh", "quantize_int8_tensor"])
def test_schema_and_fake_kernel_match_the_op(device, case):
    opcheck(case.call, **case.build((7, 144, 272), device))


def test_the_gemm_that_allocates_matches_its_fake_kernel(device):
    arguments = BY_NAME["int8"].build((7, 144, 272), device) | {"out": None}
    opcheck(qgemm.scaled_mm, **arguments)
    opcheck(qgemm.grouped_mm, **GROUPED_INT8.build((7, 144, 272), device) | {"out": None})
