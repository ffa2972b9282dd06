"""`scaled_mm`'s row bias and residual, its FP8 and int32 results, and its batches of weights."""

import random
from dataclasses import replace

import pytest
import torch

import qgemm
from tests.support import oracles
from tests.support.cases import OPS, each, shapes
from tests.support.epilogue_cases import (
    BATCH,
    BATCH_BLOCK,
    EPILOGUES,
    FEW_EPILOGUES,
    INT32,
    RESIDUAL,
    TO_FP8,
    TO_INT32,
    UNSCALED,
    Fused,
)
from tests.support.expert_cases import on_kernels
from tests.support.operands import (
    BF16,
    E4M3,
    E5M2,
    FP16,
    FP32,
    INT8,
    is_poisoned,
    place,
    poisoned,
    raw,
    verify_in_layout,
)

SMALL = (7, 144, 272)
LARGE = pytest.param((150, 272, 400), marks=pytest.mark.gpu)


@each(EPILOGUES)
@pytest.mark.parametrize("shape", [SMALL, LARGE], ids=str)
def test_each_epilogue_follows_its_formula(backend, case, shape):
    case.verify(case.build(shape, backend.device))


@each([RESIDUAL, *FEW_EPILOGUES, BATCH_BLOCK])
@pytest.mark.parametrize("seed", range(2))
def test_drawn_shapes_and_values(backend, case, seed):
    choose = random.Random(f"{case.name} {seed}")
    n, k = ((1, 16)[seed] * choose.randrange(3, (300, 19)[seed], 2) for _ in range(2))
    case.verify(case.build((choose.randint(1, 200), n, k), backend.device, seed, exact=False))


@each([RESIDUAL, TO_FP8, TO_INT32])
def test_a_long_k_with_few_tiles_has_one_epilogue(backend, case):
    """Kernels split such a K."""
    case.verify(case.build((3, 48, 8192), backend.device))


@pytest.mark.gpu
@on_kernels
@each([RESIDUAL, *FEW_EPILOGUES, BATCH_BLOCK])
@shapes((1290, 2064, 1152), (40, 9008, 512))
def test_more_tiles_than_processors(backend, case, shape):
    case.verify(case.build(shape, backend.device))


@each([RESIDUAL, TO_FP8, BATCH])
@pytest.mark.parametrize("layout", ["dense", "column_slice"])
@shapes((3, 21, 100), (70, 137, 144))
def test_poison_past_ragged_edges_is_neither_read_nor_written(backend, case, layout, shape):
    verify_in_layout(case, case.build(shape, backend.device), layout, backend.device)


@each([RESIDUAL, BATCH])
@pytest.mark.parametrize("layout", ["dense", "transposed"])
def test_the_residual_may_be_out(backend, case, layout):
    arguments = case.build(SMALL, backend.device)
    out = place(arguments["residual"], layout)
    case.check(arguments, case.call(**arguments | {"out": out, "residual": out[...]}))


def test_a_residual_that_only_partly_is_out_is_refused(backend):
    arguments = RESIDUAL.build((144, 144, 32), backend.device)
    buffer = poisoned(145, 144, dtype=BF16, device=backend.device)
    for residual in (buffer[1:], buffer[:-1].t(), buffer[:-1].view(FP16)):
        with pytest.raises(ValueError, match=r"^out overlaps residual"):
            RESIDUAL.call(**arguments | {"out": buffer[:-1], "residual": residual})
    assert is_poisoned(buffer)


def test_the_residual_is_added_before_the_one_rounding(backend):
    case = Fused("cancelling", residual=FP32)
    arguments = case.build(SMALL, backend.device)
    value, _ = oracles.gemm(*(arguments[name] for name in ("a", "b", "a_scales", "b_scales")))
    case.verify(arguments | {"residual": -value.float()})


@each([RESIDUAL, BATCH])
def test_a_residual_may_repeat_a_row_or_a_column(backend, case):
    arguments = case.build(SMALL, backend.device)
    residual = arguments["residual"]
    for part in (residual[..., :1, :], residual[..., :1]):
        case.verify(arguments | {"residual": part.expand_as(residual)})


def test_leading_axes_flatten_into_m(backend):
    arguments = RESIDUAL.build((6, 144, 272), backend.device)
    (expected,) = RESIDUAL.verify(arguments)
    per_row = ("a", "a_scales", "row_bias", "residual")
    split = arguments | {name: arguments[name].unflatten(0, (2, 3)) for name in per_row}
    oracles.assert_same(qgemm.scaled_mm(**split | {"out": None}), expected.view(2, 3, -1))

    out = split["residual"].transpose(0, 1).contiguous().transpose(0, 1)  # no view is a matrix
    assert qgemm.scaled_mm(**split | {"out": out, "residual": out}) is out
    oracles.assert_same(out, expected.view(2, 3, -1))


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
@pytest.mark.parametrize("scale", [1.0, -0.25, None])
def test_an_fp8_result_rounds_to_even_and_saturates(backend, dtype, scale):
    """Every bfloat16 goes in as the residual of a product that is zero."""
    values = torch.arange(-(2**15), 2**15).short().view(BF16).view(256, 256)
    a, out_scale = torch.zeros(256, 16).to(E4M3), torch.tensor([[scale or 1.0]])
    options = {"out_scale": out_scale.to(backend.device)} if scale else {}
    a, residual = a.to(backend.device), values.to(backend.device)
    result = qgemm.scaled_mm(a, a.t(), out_dtype=dtype, residual=residual, **options)
    expected = oracles.static_codes(values, out_scale, dtype)
    torch.testing.assert_close(
        result.cpu().float(), expected.float(), rtol=0, atol=0, equal_nan=True
    )


def test_the_cases_with_an_fp8_result_saturate_a_few_elements():
    for case in (case for case in EPILOGUES if case.out in (E4M3, E5M2)):
        (result,) = case.call(**case.build((50, 144, 272), "cpu"))
        saturated = result.float().abs() == oracles.LARGEST_CODE[case.out]
        assert 0 < saturated.float().mean() < 0.5, case.name


@each([TO_FP8, BATCH])
def test_a_nan_spoils_only_its_own_row_or_element(backend, case):
    arguments = case.build(SMALL, backend.device)
    raw(arguments["a"])[..., 2, 200] = 0x7F
    arguments["residual"][..., 4, 9] = torch.nan
    arguments["row_bias"][..., 5] = torch.nan
    (result,) = case.verify(arguments)
    assert result.float().isnan().sum() == (2 * 144 + 1) * (case.batch or 1)


@each([TO_INT32, replace(TO_INT32, name="batch_int32", batch=2)])
def test_an_int32_result_is_exact_where_float32_is_not(backend, case):
    k = 131071 if backend.device.type == "cuda" else 4099
    arguments = case.build((3, 16, k), backend.device)
    arguments["a"].fill_(127)
    arguments["b"].fill_(-127)
    (result,) = case.call(**arguments)
    assert (result.long() == -127 * 127 * k).all()


@pytest.mark.parametrize(
    ("name", "shared", "form"),
    [
        *(("a_scales", False, form) for form in (lambda t: t[..., 0], lambda t: t[:, :1])),
        *(("a_scales", True, form) for form in (lambda t: t[0], lambda t: t[0, :, 0])),
        ("a_scales", True, lambda t: t[0, 0, 0]),
        *(("b_scales", False, form) for form in (lambda t: t[:, 0], lambda t: t.mT)),
        ("b_scales", False, lambda t: t[..., :1]),
        *(("b_scales", True, form) for form in (lambda t: t[:1], lambda t: t[0, 0])),
        ("bias", False, lambda t: t[:, None]),
        ("bias", True, lambda t: t[0]),
        ("row_bias", False, lambda t: t[..., None]),
        ("row_bias", True, lambda t: t[0]),
        ("b", True, lambda t: t[:1].expand_as(t)),
        ("a", True, lambda t: t[:1].expand_as(t)),
    ],
)
def test_other_forms_in_a_batch_mean_the_same(backend, name, shared, form):
    """B, M and N are equal, so that only the position of an axis can tell which it is."""
    arguments = BATCH.build((3, 3, 48), backend.device)
    given, whole = form(arguments[name]), arguments[name]
    if given.dim() == 0 or given.shape == (3, 1, 1):
        whole = given.expand_as(whole)
    elif shared:
        whole = whole[:1].expand_as(whole)
    BATCH.check(arguments | {name: whole}, BATCH.call(**arguments | {name: given}))


@each([BATCH, BATCH_BLOCK])
@pytest.mark.parametrize("count", [0, 1, pytest.param(1031, marks=pytest.mark.gpu)])
def test_a_batch_of_any_length(backend, case, count):
    case = replace(case, batch=count)
    case.verify(case.build((2, 16, 144), backend.device))


def test_a_batch_promotes_long_sums_on_request(backend):
    case = Fused("promoted", fast_accum=False, batch=2)
    arguments = case.build((3, 16, 8192), backend.device, exact=False)
    for name in "ab":
        raw(arguments[name]).bitwise_and_(0x7F)
    case.verify(arguments)


@pytest.mark.parametrize(
    ("sizes", "dtype", "message"),
    [
        ((2**16, 2**15, 1, 1), E4M3, r"a has shape.*at most 2\^31 - 2\^16 rows"),
        ((2**16, 1, 2**15, 1), E4M3, r"b has shape.*at most 2\^31 - 2\^16 rows"),
        ((2**9, 2**15, 2**15, 1), E4M3, r"a and b give a result.*at most 2\^38"),
        ((2, 1, 1, 131072), INT8, "a has K = 131072"),
    ],
)
@pytest.mark.parametrize("masked", [False, True])
def test_a_batch_past_a_limit_is_refused(device, sizes, dtype, message, masked):
    (count, m, n, k), one = sizes, torch.ones((), device=device)
    operands = one.to(dtype).expand(count, m, k), one.to(dtype).expand(count, k, n), one
    with pytest.raises(ValueError, match=f"^{message}"):
        if masked:
            qgemm.grouped_mm(*operands, one.expand(count), counts=one.int().expand(count))
        else:
            qgemm.scaled_mm(*operands, one)


@each([RESIDUAL, TO_FP8, BATCH])
def test_batch_invariance_gives_a_row_the_same_bits_alone(backend, case):
    m = 600 if backend.device.type == "cuda" else 19
    given = case.build((m, 48, 1280), backend.device, exact=False) | {"out": None}
    axis, by_row = 1 if case.batch else 0, ("a", "a_scales", "row_bias", "residual")
    with qgemm.batch_invariant():
        (whole,) = case.call(**given)
        (alone,) = case.call(**given | {name: given[name].narrow(axis, 17, 1) for name in by_row})
    oracles.assert_same(alone, whole.narrow(axis, 17, 1))


def new(*shape, dtype=FP32):
    return torch.ones(shape).to(dtype)


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        (RESIDUAL, {"row_bias": new(144)}, r"row_bias has shape \(144,\).*\(7,\) or \(7, 1\)"),
        (RESIDUAL, {"row_bias": new(1)}, "row_bias has shape"),
        (RESIDUAL, {"residual": new(144)}, r"residual has shape \(144,\).*\(7, 144\)"),
        (RESIDUAL, {"residual": new(144, 7)}, "residual has shape"),
        (RESIDUAL, {"out_scale": new(1)}, "out_scale is given, and the result has dtype"),
        (TO_FP8, {"out_scale": new(7)}, "out_scale has shape.*one element"),
        (TO_FP8, {"b_scales": None}, r"b_scales is None. Beside block scales.*\(3, 2\)"),
        (TO_FP8, {"a_scales": None}, r"a_scales is None. Beside block scales.*\(7, 3\)"),
        (TO_INT32, {"a_scales": new(1)}, "a_scales is given. It must be None when .* int32"),
        (TO_INT32, {"b_scales": new(1)}, "b_scales is given"),
        (TO_INT32, {"bias": new(144)}, "bias is given"),
        (TO_INT32, {"row_bias": new(7)}, "row_bias is given"),
        (TO_INT32, {"residual": new(7, 144)}, "residual is given"),
        (TO_INT32, {"out_scale": new(1)}, "out_scale is given"),
        (replace(TO_INT32, activation="relu"), {}, "activation is given"),
        (Fused("fp8", **UNSCALED, out=INT32), {}, "a has dtype .* when the result is int32"),
        (BATCH, {"b": new(2, 272, 144, dtype=E4M3)}, r"b has shape.*\(3, 272, N\) for a batch"),
        (BATCH, {"a": new(7, 272, dtype=E4M3)}, r"b has shape.*shape \(272, N\)\.$"),
        (BATCH, {"a_scales": new(3)}, r"a_scales has shape.*\(3, 7, 1\) for per-token"),
        (BATCH, {"b_scales": new(3, 1)}, r"b_scales has shape.*\(3, 1, 144\) for per-channel"),
        (BATCH, {"bias": new(2, 144)}, r"bias has shape.*\(144,\) or \(3, 144\)"),
        (BATCH, {"row_bias": new(21)}, r"row_bias has shape.*\(3, 7\)"),
        (BATCH, {"residual": new(21, 144)}, "residual has shape"),
        (BATCH_BLOCK, {"b_scales": new(3, 2)}, "b_scales has shape"),
    ],
)
def test_a_bad_argument_is_named(case, changes, message):
    arguments = case.build(SMALL, "cpu")
    with pytest.raises(ValueError, match=f"^{message}"):
        case.call(**arguments | changes)
    assert is_poisoned(arguments["out"])


@pytest.mark.parametrize("dtype", [E4M3, INT32])
def test_vllms_op_keeps_to_its_own_results(device, dtype):
    arguments = Fused("plain", INT8, INT8).build(SMALL, device)
    out = poisoned(7, 144, dtype=dtype, device=device)
    with pytest.raises(ValueError, match=r"^out has dtype"):
        OPS.cutlass_scaled_mm(**arguments | {"out": out})


@pytest.mark.parametrize(
    "backend_name", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)]
)
def test_a_compiled_call_may_add_to_out(device, backend_name):
    def accumulate(out, residual, **rest):
        return qgemm.scaled_mm(**rest, out=residual, residual=residual)

    arguments = RESIDUAL.build(SMALL, device)
    given = arguments | {"residual": arguments["residual"].clone()}
    torch.compile(accumulate, fullgraph=True, backend=backend_name)(**given)
    RESIDUAL.check(arguments, [given["residual"]])
