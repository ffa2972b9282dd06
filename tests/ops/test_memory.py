"""Views, the bytes around them, and values that must not spread."""

import pytest
import torch

from tests.support import oracles
from tests.support.cases import BY_NAME, CORE, CORE_GEMMS, CORE_LINEARS, each, shapes
from tests.support.epilogue_cases import FEW_EPILOGUES, TO_FP8
from tests.support.expert_cases import FEW_EXPERTS, GROUPED_FP8, MASKED_FP8, PROBLEMS
from tests.support.operands import (
    E4M3,
    LAYOUTS,
    is_poisoned,
    map_tensors,
    poisoned,
    verify_in_layout,
)

SMALL = (5, 144, 272)


@each(CORE + FEW_EPILOGUES + FEW_EXPERTS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_views_give_the_contiguous_result(backend, case, layout):
    verify_in_layout(case, case.build(SMALL, backend.device), layout, backend.device)


@each(CORE)
@pytest.mark.parametrize("layout", ["dense", "column_slice"])
@shapes((3, 21, 100), (131, 144, 272))
def test_poison_past_ragged_edges_is_neither_read_nor_written(backend, case, layout, shape):
    verify_in_layout(case, case.build(shape, backend.device), layout, backend.device)


@each(CORE_GEMMS + CORE_LINEARS + FEW_EPILOGUES + FEW_EXPERTS)
def test_scales_and_bias_may_have_a_stride_of_zero(backend, case):
    arguments = case.build(SMALL, backend.device)
    for name in [name for name in arguments if name.endswith(("scales", "bias", "azp"))]:
        arguments[name] = arguments[name].flatten()[0].expand(arguments[name].shape)
    case.verify(arguments)


@each(CORE + FEW_EPILOGUES + FEW_EXPERTS)
@pytest.mark.parametrize("stride", [0, 7])
def test_an_axis_of_one_may_have_any_stride(backend, case, stride):
    def restride(tensor):
        pairs = zip(tensor.shape, tensor.stride(), strict=True)
        return tensor.as_strided(tensor.shape, [stride if n == 1 else step for n, step in pairs])

    case.verify(map_tensors(restride, case.build((1, 144, 272), backend.device)))


@each(CORE + FEW_EPILOGUES + FEW_EXPERTS)
def test_inputs_may_require_grad(backend, case):
    arguments = case.build(SMALL, backend.device)
    tracked = {
        name: tensor.detach().requires_grad_()
        for name, tensor in arguments.items()
        if tensor.is_floating_point() and name not in case.writes
    }
    case.check(arguments, [result.detach() for result in case.call(**arguments | tracked)])


@each(CORE + FEW_EPILOGUES + FEW_EXPERTS)
def test_inference_tensors_are_taken(backend, case):
    with torch.inference_mode():
        case.verify(case.build(SMALL, backend.device))


SHARED_SCALE = ("tensor_fp8", "quantize_square")
NO_NAN = ("int8_azp_token",)


@each([case for case in CORE if case.name not in SHARED_SCALE + NO_NAN] + ["linear_int8"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_one_bad_token_spoils_only_its_own_row(backend, case, bad):
    clean = case.call(**case.build(SMALL, backend.device))
    arguments = case.build(SMALL, backend.device)
    tokens = arguments[case.tokens]
    # E4M3 has no infinity.
    tokens[2, 200:201].copy_(torch.tensor([torch.nan if tokens.dtype == E4M3 else bad]))
    results = case.verify(arguments)
    for result, expected in zip(results, clean, strict=True):
        for others in (slice(0, 2), slice(3, None)):
            oracles.assert_same(result[others], expected[others])
    if not case.name.startswith("static"):
        output_or_scales = results[:2][-1]
        assert not output_or_scales[2].isfinite().all()


@each(SHARED_SCALE)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_value_shows_in_the_scale_that_it_shares(backend, case, bad):
    arguments = case.build(SMALL, backend.device)
    arguments[case.tokens][2, 100] = bad
    _, scales = case.verify(arguments)
    assert not scales[0, 0].isfinite()


WRITERS = [case for case in CORE if case.writes] + [GROUPED_FP8, PROBLEMS]


@each([*WRITERS, TO_FP8, MASKED_FP8])
def test_an_output_that_overlaps_another_argument_is_refused(backend, case):
    arguments = case.build(SMALL, backend.device)
    for output in case.writes:
        for other in set(arguments) - {output}:
            buffer = poisoned(2**18, dtype=torch.uint8, device=backend.device)
            shared = {
                name: buffer.view(tensor.dtype).as_strided(tensor.shape, tensor.stride())
                for name, tensor in arguments.items()
                if name in (output, other)
            }
            with pytest.raises(ValueError, match=f"{output} overlaps {other}|{other} overlaps"):
                case.call(**arguments | shared)
            assert is_poisoned(buffer)


@each(WRITERS)
@pytest.mark.parametrize("row_stride", [0, 16])
def test_an_output_that_overlaps_itself_is_refused(backend, case, row_stride):
    arguments, name = case.build(SMALL, backend.device), case.writes[0]
    folded = arguments[name].as_strided(arguments[name].shape, (row_stride, 1))
    with pytest.raises(ValueError, match=f"{name} overlaps itself"):
        case.call(**arguments | {name: folded})
    assert is_poisoned(arguments[name])


def test_column_slices_of_one_buffer_overlap_only_if_they_share_a_byte(backend):
    case = BY_NAME["fp8"]
    arguments = case.build(SMALL, backend.device)
    buffer = poisoned(5, 272 + 2 * 144, dtype=E4M3, device=backend.device)
    arguments["a"] = buffer[:, :272].copy_(arguments["a"])
    case.verify(arguments | {"out": buffer[:, 272:].view(case.out)})
    with pytest.raises(ValueError, match="out overlaps a"):
        case.call(**arguments | {"out": buffer[:, 270:-2].view(case.out)})
