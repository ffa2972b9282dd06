"""The limits in docs/limits.md. Tensors here repeat one element, so their size costs nothing."""

import re

import pytest
import torch

import qgemm
from qgemm import training
from tests.support.cases import OPS
from tests.support.operands import BF16, E4M3, FP32, INT8

SIZE, EXPERTS, INT8_K, SHIFTED_K = 2**31 - 2**16, 2**16, 131071, 65793
ROOT = 2**19  # of the most elements
INT32, UINT8 = torch.int32, torch.uint8


def repeating(device):
    def tensor(dtype, *shape):
        return torch.ones((), device=device).to(dtype).expand(shape)

    return tensor


# Each builder takes `t`, which makes a tensor, and sizes. It returns a function and its arguments.


def scaled_mm(t, m, n, k, dtype=E4M3):
    return qgemm.scaled_mm, t(dtype, m, k), t(dtype, k, n), t(FP32, 1), t(FP32, 1)


def cutlass_scaled_mm(t, m, n, k, dtype=E4M3):
    return OPS.cutlass_scaled_mm, t(BF16, m, n), *scaled_mm(t, m, n, k, dtype)[1:]


def cutlass_scaled_mm_azp(t, m, n, k):
    return OPS.cutlass_scaled_mm_azp, *cutlass_scaled_mm(t, m, n, k, INT8)[1:], t(INT32, n)


def linear(t, m, n, k, dtype=E4M3):
    return qgemm.linear, t(BF16, m, k), t(dtype, n, k), t(FP32, 1)


def matmul(t, m, n, k, dtype=E4M3):
    def side(*shape):
        format = "int8" if dtype == INT8 else "fp8"
        return qgemm.QuantizedTensor(t(dtype, *shape), t(FP32, 1), format, None, shape)

    return qgemm.matmul, side(m, k), side(k, n)


def addmm(t, m, n, k):
    return qgemm.addmm, t(BF16), t(BF16, m, k), t(BF16, k, n)


def addmm_out(t, m, n, k):
    return lambda out, *rest: qgemm.addmm(*rest, out=out), t(BF16, m, n), *addmm(t, m, n, k)[1:]


def sparse_mm(t, m, n, k, dtype=E4M3):
    k += -k % 4
    meta = t(UINT8, 4 * -(-k // 256), n + -n % 16, 8)
    operands = t(dtype, m, k), t(dtype, n, k // 2), meta, t(FP32, 1), t(FP32, 1)
    return OPS.cutlass_scaled_sparse_mm, t(BF16, m, n), *operands


def grouped_mm(t, m, n, k, dtype=E4M3, e=1):
    def call(offsets, *operands):
        return qgemm.grouped_mm(*operands, offsets=offsets)

    return call, t(INT32, e), t(dtype, m, k), t(dtype, e, k, n), t(FP32, 1), t(FP32, e)


def cutlass_moe_mm(t, m, n, k, e=1):
    operands = t(BF16, m, n), t(E4M3, m, k), t(E4M3, e, n, k), t(FP32, 1), t(FP32, e)
    return OPS.cutlass_moe_mm, *operands, t(INT32, e), t(INT32, e, 3), *[t(torch.int64, e)] * 3


def general_gemm(t, m, n, k):
    return training.general_gemm, t(FP32, m, k), t(BF16, k, n), "LN", "RN", BF16


def general_gemm_add(t, m, n, k):
    return training.general_gemm_add, t(FP32, m, n), t(BF16, k, m), t(BF16, k, n), "LT", "RN", FP32


def training_layer(t, m, n, k):
    return training.MXFP8MatMul.apply, t(BF16, m, k), t(BF16, n, k)


def grouped_forward(t, m, n, k, e=1):
    return training.general_grouped_gemm, t(BF16, e, n, k), t(BF16, m, k), t(INT32, e)


def grouped_gradient(t, m, n, k, e=1):
    def call(*operands):
        return training.general_grouped_gemm(*operands, layout="NT", group_type=2)

    return call, t(BF16, k, n), t(BF16, k, m), t(INT32, e)


def fused_moe(t, tokens=1, topk=1, e=1, h=16, i=16, dtype=E4M3, known=1):
    def call(expert_map, *rest):
        return qgemm.fused_moe(*rest, expert_map=expert_map)

    weights = t(dtype, e, 2 * i, h), t(dtype, e, h, i), t(FP32, e), t(FP32, e)
    routing = t(FP32, tokens, topk), t(INT32, tokens, topk)
    return call, t(INT32, known), t(BF16, tokens, h), *weights, *routing


def sort(t, tokens=1, topk=1, e=1):
    sizes, order = [t(INT32, e, 3)] * 2, [t(INT32, tokens * topk)] * 2
    ids, offsets = t(INT32, tokens, topk), t(INT32, e + 1)
    return OPS.get_cutlass_moe_mm_data, ids, offsets, *sizes, *order, e, 16, 16


def from_offsets(t, e):
    op = OPS.get_cutlass_moe_mm_problem_sizes_from_expert_offsets
    return op, t(INT32, e + 1), *[t(INT32, e, 3)] * 2, 16, 16, False


def batched(t, e, rows=1):
    tensors = t(INT32, e), *[t(INT32, e, 3)] * 2, t(INT32, e)
    return OPS.get_cutlass_batched_moe_mm_data, *tensors, e, rows, 16, 16


def per_group(t, m, k, size=128):
    outputs = t(E4M3, m, k), t(FP32, m, -(-k // size))
    return OPS.per_token_group_fp8_quant, t(BF16, m, k), *outputs, size, 0.0, -448.0, 448.0, False


def quantizer(op, dtype):
    return lambda t, m, k: (getattr(OPS, op), t(dtype, m, k), t(BF16, m, k), t(FP32, 1))


def of_matrix(function, *rest):
    return lambda t, m, k: (function, t(BF16, m, k + -k % 4), *rest)


def norm(t, m, k):
    return qgemm.rms_norm_quantize, t(BF16, m, k), t(BF16, k), "fp8"


def mlp(t, m, h, i=16, n=16, dtype=E4M3):
    weights = t(dtype, 2 * i, h), t(dtype, n, i), t(FP32, 1), t(FP32, 1)
    return qgemm.fused_mlp, t(BF16, m, h), *weights


def router(t, m, k, e=None):
    return qgemm.fused_router, t(BF16, m, k), e and t(BF16, e, k), 1


def reduce(t, *shape):
    return qgemm.reduce, t(BF16, *shape), 1


# The names that an error gives to each GEMM's left and right operand.
GEMMS = {
    **dict.fromkeys((scaled_mm, cutlass_scaled_mm, cutlass_scaled_mm_azp), ("a", "b")),
    **dict.fromkeys((matmul, grouped_mm), ("a", "b")),
    **dict.fromkeys((linear, training_layer), ("x", "weight")),
    **dict.fromkeys((addmm, addmm_out), ("mat1", "mat2")),
    **dict.fromkeys((general_gemm, general_gemm_add), ("A", "B")),
    **dict.fromkeys((grouped_forward, grouped_gradient), ("A", "B")),
    sparse_mm: ("a", "bt_nzs"),
    cutlass_moe_mm: ("a_tensors", "b_tensors"),
}
OF_ONE_MATRIX = {
    **{
        op: (quantizer(op, INT8 if "int8" in op else E4M3), "input")
        for op in (
            *("static_scaled_fp8_quant", "static_scaled_int8_quant", "dynamic_scaled_fp8_quant"),
            *("dynamic_per_token_scaled_fp8_quant", "dynamic_scaled_int8_quant"),
        )
    },
    "per_token_group_fp8_quant": (per_group, "input"),
    "quantize": (of_matrix(qgemm.quantize, "mxfp4"), "x"),
    "rms_norm_quantize": (norm, "x"),
    "gate_quantize": (of_matrix(qgemm.gate_quantize, "fp8"), "x"),
    "fused_router": (router, "x"),
    "quantize_dual": (of_matrix(qgemm.quantize_dual, "fp8"), "x"),
    "cutlass_sparse_compress": (of_matrix(OPS.cutlass_sparse_compress), "a"),
    "compress": (of_matrix(qgemm.sparse.compress), "weight"),
    "prune": (of_matrix(qgemm.sparse.prune), "weight"),
    "reduce": (lambda t, m, k: reduce(t, m, 1, k), "x"),
}


def assert_refused(call, *words):
    """The error has each of `words`, and nothing larger than some groups' ends was allocated."""
    function, *arguments = call
    with (
        torch.autograd.profiler.profile(profile_memory=True) as profile,
        pytest.raises(ValueError) as error,
    ):
        function(*arguments)
    for word in words:
        assert re.search(rf"(?<!\w){re.escape(str(word))}(?!\w)", str(error.value)), error.value
    for event in profile.function_events:
        assert max(event.cpu_memory_usage, event.device_memory_usage) <= 2**14, event.name


@pytest.mark.parametrize("gemm", GEMMS, ids=lambda gemm: gemm.__name__)
def test_a_gemm_past_a_limit_is_refused(backend, gemm):
    t, (left, right), past = repeating(backend.device), GEMMS[gemm], SIZE + 4
    assert_refused(gemm(t, past, 16, 32), left, past, "2^31 - 2^16")
    assert_refused(gemm(t, 16, past, 32), right, past, "2^31 - 2^16")
    assert_refused(gemm(t, 16, 48, past), past, "2^31 - 2^16")
    assert_refused(gemm(t, ROOT + 1, 16, ROOT), left, ROOT + 1, "2^38")
    assert_refused(gemm(t, 16, ROOT + 1, ROOT), right, ROOT + 1, "2^38")
    assert_refused(gemm(t, ROOT, ROOT + 1, 32), left, right, ROOT, ROOT + 1, "2^38")


def test_an_mlp_or_a_router_past_a_limit_is_refused(backend):
    t = repeating(backend.device)
    assert_refused(mlp(t, SIZE + 1, 16), "x", "2^31 - 2^16")
    assert_refused(mlp(t, ROOT + 1, 16, i=ROOT // 2), "w13", "2^38")
    assert_refused(mlp(t, ROOT + 1, 16, n=ROOT), "w2", "2^38")
    assert_refused(mlp(t, 1, 16, i=INT8_K + 1, dtype=INT8), "w2", INT8_K)
    assert_refused(router(t, 1, 16, EXPERTS + 1), "weight", EXPERTS)


@pytest.mark.parametrize("name", OF_ONE_MATRIX)
def test_a_matrix_past_a_limit_is_refused(backend, name):
    t, (build, argument) = repeating(backend.device), OF_ONE_MATRIX[name]
    assert_refused(build(t, SIZE + 1, 4), argument, SIZE + 1, "2^31 - 2^16")
    assert_refused(build(t, 1, SIZE + 4), argument, SIZE + 4, "2^31 - 2^16")
    assert_refused(build(t, ROOT + 1, ROOT), argument, ROOT + 1, "2^38")


@pytest.mark.parametrize("gemm", [scaled_mm, linear, matmul, sparse_mm, grouped_mm])
def test_an_int8_sum_that_could_overflow_is_refused(backend, gemm):
    assert_refused(gemm(repeating(backend.device), 1, 16, INT8_K + 1, INT8), INT8_K + 1, INT8_K)


MANY = EXPERTS + 1
OTHERS = [
    (lambda t: cutlass_scaled_mm_azp(t, 1, 16, SHIFTED_K + 1), "a", SHIFTED_K + 1, SHIFTED_K),
    (lambda t: fused_moe(t, h=INT8_K + 1, dtype=INT8), "w13", INT8_K + 1, INT8_K),
    (lambda t: fused_moe(t, i=INT8_K + 1, dtype=INT8), "w2", INT8_K + 1, INT8_K),
    (lambda t: grouped_mm(t, 1, 16, 16, e=MANY), "b", MANY, EXPERTS),
    (lambda t: cutlass_moe_mm(t, 1, 16, 16, MANY), "b_tensors", MANY, EXPERTS),
    (lambda t: grouped_forward(t, 1, 16, 16, MANY), "group_split", MANY, EXPERTS),
    (lambda t: grouped_gradient(t, 16, 16, 1, MANY), "group_split", MANY, EXPERTS),
    (lambda t: fused_moe(t, e=MANY), "w13", MANY, EXPERTS),
    (lambda t: fused_moe(t, known=MANY), "expert_map", MANY, EXPERTS),
    (lambda t: sort(t, e=MANY), "num_experts", MANY, EXPERTS),
    (lambda t: from_offsets(t, MANY), "expert_first_token_offset", MANY, EXPERTS),
    (lambda t: batched(t, MANY), "num_local_experts", MANY, EXPERTS),
    (lambda t: batched(t, 2, SIZE // 2 + 1), "padded_m", SIZE // 2 + 1, SIZE // 2),
    (lambda t: grouped_mm(t, 1, 2**21, 1, e=1024), "b", 2**21, "2^31 - 2^16"),
    (lambda t: grouped_mm(t, 1, 2**14, 2**14, e=1025), "b", 1025, "2^38"),
    (lambda t: grouped_gradient(t, 2**14, 2**14, 1, 1025), "A", "B", 1025, "2^38"),
    (lambda t: sort(t, 2**28, 8), "topk_ids", 2**28, "2^31 - 2^16"),
    (lambda t: fused_moe(t, 2**28, 8), "topk_ids", 2**28, "2^31 - 2^16"),
    (lambda t: fused_moe(t, SIZE + 1, 0), "x", SIZE + 1, "2^31 - 2^16"),
    (lambda t: fused_moe(t, 2**20, 8, i=2**14 + 1), "topk_ids", "w13", 2**23, "2^38"),
    (lambda t: fused_moe(t, 2**20, 8, h=2**15 + 1), "topk_ids", "w2", 2**23, "2^38"),
    (lambda t: per_group(t, 2**20, 2**12, size=2), "output_s", 2**11, "2^31 - 2^16"),
    (lambda t: (qgemm.quantize, t(BF16, 2**16, 2**15, 1), "fp8"), "x", 2**15, "2^31 - 2^16"),
    (lambda t: (qgemm.quantize_dual, t(BF16, 2**16, 1, 2**15), "fp8"), "x", 2**15, "2^31 - 2^16"),
    (lambda t: reduce(t, 1, SIZE + 1, 1), "x", SIZE + 1, "2^31 - 2^16"),
    (lambda t: reduce(t, ROOT, 0, ROOT + 1), "x", ROOT + 1, "2^38"),
]


@pytest.mark.parametrize("case", OTHERS, ids=lambda case: f"{case[1]}-{case[-1]}")
def test_each_other_limit_is_named(backend, case):
    build, *words = case
    assert_refused(build(repeating(backend.device)), *words)


@pytest.mark.hopper
def test_the_native_quantizer_declines_too_many_scales(device):
    """Its outputs must be real, or it would decline them for overlapping themselves."""
    m, k = 2**15, 2**16
    x = torch.ones(k, dtype=BF16, device=device).expand(m, k)
    outputs = [torch.empty(m, k, dtype=dtype, device=device) for dtype in (E4M3, FP32)]
    with pytest.raises(ValueError, match=r"^output_s has shape .* 2\^31 - 2\^16 elements"):
        OPS.per_token_group_fp8_quant(x, *outputs, 1, 0.0, -448.0, 448.0, False)
    del outputs
    torch.cuda.empty_cache()


@pytest.mark.parametrize("gemm", [scaled_mm, linear, matmul, addmm, grouped_mm])
@pytest.mark.parametrize(("m", "n", "k"), [(SIZE, 0, 128), (0, SIZE, 128), (128, 0, SIZE)])
def test_a_gemm_at_the_limits_is_taken(backend, gemm, m, n, k):
    """SIZE x 128 is within 2^23 of the most elements. The result is empty, so there is no work."""
    function, *arguments = gemm(repeating(backend.device), m, n, k)
    assert function(*arguments).shape == (m, n)


def test_the_last_of_the_most_experts_is_reached(backend):
    weights = torch.zeros(EXPERTS, 32, 16, dtype=BF16, device=backend.device)
    weights[-1] = 8
    x, ids = weights.new_full((1, 16), 0.25), torch.tensor([[EXPERTS - 1]], device=backend.device)
    y = qgemm.fused_moe(x, weights, weights[:, :16], None, None, x.new_ones(1, 1), ids)
    assert y.tolist() == [[32 * 32 * 8 * 16] * 16]  # SiLU leaves 32 as it is

    ends = torch.zeros(EXPERTS, dtype=INT32, device=backend.device)
    ends[-1] = 1
    assert qgemm.grouped_mm(x, weights.mT, offsets=ends).tolist() == [[32] * 32]


@pytest.mark.parametrize(
    "build",
    [
        lambda t, m: reduce(t, m, 3, 16),
        lambda t, m: (training.general_gemm, t(BF16, m, 32), t(BF16, 32, 16), "LN", "RN", BF16),
        lambda t, m: training_layer(t, m, 16, 32),
        lambda t, m: addmm(t, m, 16, 32),
    ],
    ids=["reduce", "general_gemm", "training_layer", "addmm"],
)
def test_the_checks_put_no_guard_on_m(build):
    """A guard would bound M, so a call past the limit would compile again. Meta ops run nothing."""
    torch.compiler.reset()
    function, *arguments = build(repeating("meta"), 5)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="eager")
    compiled(*arguments)
    with torch.compiler.set_stance("fail_on_recompile"):
        result = compiled(*build(repeating("meta"), SIZE + 1)[1:])
    assert (result[0] if isinstance(result, tuple) else result).shape == (SIZE + 1, 16)
