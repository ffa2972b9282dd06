"""vLLM's quantizers with a norm or a gate, and its INT8 groups."""

import pytest
import torch

from tests.ops.test_compile import opcheck
from tests.support import oracles
from tests.support.cases import OPS, each, shapes
from tests.support.fused.vllm_fused_cases import VLLM_FUSED, VLLM_OPTIONS, VllmGate, VllmNorm
from tests.support.operands import INT8, LAYOUTS, is_poisoned, map_tensors, verify_in_layout

SMALL = (5, 0, 272)


@each(VLLM_FUSED + VLLM_OPTIONS)
@shapes((1, 0, 64), (3, 0, 101), (2, 0, 4608), (0, 0, 128), (3, 0, 0))
def test_any_size_matches_the_oracle(backend, case, shape):
    verify_in_layout(case, case.build(shape, backend.device), "dense", backend.device)


@each(VLLM_FUSED)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_views_give_the_contiguous_result(backend, case, layout):
    verify_in_layout(case, case.build(SMALL, backend.device), layout, backend.device)


@each(VLLM_FUSED)
def test_tokens_may_have_leading_axes(backend, case):
    arguments = case.build((6, 0, 272), backend.device)
    case.call(**map_tensors(lambda t: t.unflatten(0, (2, 3)) if t.dim() == 2 else t, arguments))
    case.check(arguments, [arguments[name] for name in case.writes])


@each([VllmNorm("norm", 128, transposed=True), VllmGate("gate", transposed=True)])
@shapes((1, 0, 384), (3, 0, 384), (5, 0, 384), (5, 0, 128))
def test_transposed_scales_may_come_as_their_memory(backend, case, shape):
    arguments = case.build(shape, backend.device)
    codes, scales = case.call(**arguments | {"scale": arguments["scale"].t()})
    case.check(arguments, (codes, scales.t()))


@each(VLLM_FUSED)
def test_each_bad_tensor_is_named_and_nothing_is_written(backend, case):
    arguments = case.build(SMALL, backend.device)
    arguments.pop("start", None)
    for name, tensor in arguments.items():
        known = {"result": "(result|out)", "scale": "scales?"}.get(name, name)
        for wrong in (tensor.to(torch.int16), tensor.new_zeros(3, 3), tensor.to("meta")):
            with pytest.raises(ValueError, match=rf"\b{known} (has|is|of) "):
                case.call(**arguments | {name: wrong})
    assert all(is_poisoned(arguments[name]) for name in case.writes)


def test_a_bad_option_is_named(device):
    case = VllmGate("gate", 100)
    with pytest.raises(ValueError, match=r"^group_size is 100. It must be 64 or 128"):
        case.call(**case.build(SMALL, device))
    tensors = VLLM_FUSED[-1].build(SMALL, device).values()
    for name, options in (
        ("eps", (-1, -128, 127)),
        ("int8_min", (0, -100, 127)),
        ("int8_max", (0, -128, 128)),
    ):
        with pytest.raises(ValueError, match=f"^{name} is"):
            OPS.per_token_group_quant_int8(*tensors, 128, *options)


@each([VllmNorm("norm", codes=INT8, residual=True), VllmGate("gate", codes=INT8), VLLM_FUSED[-1]])
def test_schemas_declare_what_is_written(device, case):
    arguments = case.build(SMALL, device)
    if "start" in arguments:
        arguments["residual"] = arguments.pop("start")
    opcheck(case.call, **arguments)


@each(VLLM_FUSED)
def test_they_compile(device, case):
    torch.compiler.reset()
    compiled = torch.compile(case.call, fullgraph=True, dynamic=True, backend="aot_eager")
    results = (call(**case.build(SMALL, device)) for call in (compiled, case.call))
    for pair in zip(*results, strict=True):
        oracles.assert_same(*pair)
