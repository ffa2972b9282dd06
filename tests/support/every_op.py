"""A case, as cases.py describes them, for each op that takes tensors."""

import re
from dataclasses import dataclass

import torch
from torch.overrides import TorchFunctionMode

import qgemm
from qgemm import _ops
from qgemm._core.formats import FORMATS, SCHEMES
from tests.support import format_oracles, oracles
from tests.support.addmm_cases import Addmm
from tests.support.cases import BY_NAME, CORE_GEMMS, CORE_LINEARS, OPS, Case, Gemm
from tests.support.epilogue_cases import FEW_EPILOGUES
from tests.support.expert_cases import (
    GROUPED_BLOCK,
    GROUPED_INT8,
    MASKED_BLOCK,
    MOE_BLOCK,
    MOE_FP8,
    PROBLEMS,
    Grouped,
    Masked,
)
from tests.support.foreach_cases import FOREACH_FP8, NEW_FOREACH
from tests.support.format_cases import (
    BLOCK_GRADIENT,
    DUAL_BLOCK,
    DUAL_HIFLOAT8,
    DUAL_MXFP4,
    MXFP4_WEIGHTS,
    MXFP8_GRADIENT,
    Matmul,
)
from tests.support.fused.fused_cases import GATE, MLP, NORM, QUANTIZED_LINEAR
from tests.support.fused.router_cases import ROUTER
from tests.support.fused.vllm_fused_cases import BY_VLLM_OP
from tests.support.gradient_cases import (
    GateQuantizer,
    GroupedGradient,
    GroupedMatmul,
    GroupQuantizer,
)
from tests.support.mixed_cases import PACKED_UINT4
from tests.support.operands import BF16, E4M3, E5M2, FP32
from tests.support.routing_cases import BatchedSizes, SizesFromOffsets, Sorting
from tests.support.sparse_cases import SPARSE_FP8, SPARSE_INT8, SPARSE_LINEARS, Compression

SMALL = (7, 144, 272)


@dataclass(frozen=True)
class NewAddmm(Case):
    """Small integers, so that the float32 result is exact."""

    tokens = "mat1"
    writes = ()

    def arguments(self, m, n, k, draw):
        shapes = {"bias": (n,), "mat1": (m, k), "mat2": (k, n)}
        return {name: draw.integers(-4, 4, *shape).to(BF16) for name, shape in shapes.items()}

    def call(self, **arguments):
        return (qgemm.addmm(**arguments, beta=2, alpha=0.5),)

    def check(self, arguments, results):
        bias, mat1, mat2 = (tensor.double() for tensor in arguments.values())
        oracles.assert_rounded_once(results[0], 2 * bias + mat1 @ mat2 / 2, 0)


@dataclass(frozen=True)
class Combine(Case):
    """`reduce` over three experts, with small integers again."""

    x: torch.dtype = E4M3

    tokens = "x"
    writes = ()

    def arguments(self, m, n, k, draw):
        return {
            "x": draw.codes(3 * m, n, self.x).view(m, 3, n),
            "mask": draw.integers(0, 3, m, 3, 1).bool(),
            "scale": draw.integers(1, 9, m, 3, 1).float(),
        }

    def call(self, **arguments):
        return qgemm.reduce(**arguments, dim=1, y_dtype=FP32)[:1]

    def check(self, arguments, results):
        x, mask, scale = (tensor.double() for tensor in arguments.values())
        oracles.assert_rounded_once(results[0], (x * mask * scale).sum(1), 0)


@dataclass(frozen=True)
class ReduceOp(Combine):
    def call(self, **arguments):
        return OPS.reduce(**arguments, dim=1, y_dtype=FP32)[:1]


@dataclass(frozen=True)
class ScaledMm(Gemm):
    """`qgemm.scaled_mm` whatever the options, into `out` or, with no `writes`, a new tensor."""

    writes: tuple[str, ...] = ("out",)

    def arguments(self, m, n, k, draw):
        return _without_unwritten_out(self, super().arguments(m, n, k, draw))

    def call(self, **arguments):
        options = {"activation": self.activation, "fast_accum": self.fast_accum}
        return (qgemm.scaled_mm(**arguments, out_dtype=self.out, **options),)


@dataclass(frozen=True)
class NewGrouped(Grouped):
    writes = ()

    def arguments(self, m, n, k, draw):
        return _without_unwritten_out(self, super().arguments(m, n, k, draw))

    def call(self, **arguments):
        return super().call(**arguments, out_dtype=self.out)


@dataclass(frozen=True)
class NewMatmul(Matmul):
    writes = ()

    def arguments(self, m, n, k, draw):
        return _without_unwritten_out(self, super().arguments(m, n, k, draw))

    def call(self, bias, **parts):
        return (qgemm.matmul(*self.operands(**parts), self.out, bias=bias),)


@dataclass(frozen=True)
class WeightOnlyLinear(NewMatmul):
    """A layer's op, whose scheme is named as its weight's format is."""

    out: torch.dtype = BF16

    def call(self, a, b, b_scales, bias):
        parts = {"weight": b, "weight_scale": b_scales}
        return (_ops.scheme_linear(a, SCHEMES[self.b], a.shape[-1], parts, bias),)


@dataclass(frozen=True)
class DecodedGemm(Matmul):
    """The op under gradients. In float32, where MX values are exact."""

    writes = ()

    def arguments(self, m, n, k, draw):
        given = super().arguments(m, n, k, draw)
        return {"a": given["a"].float(), "b": given["b"], "b_scales": given["b_scales"]}

    def call(self, a, b, b_scales):
        return (
            OPS._decoded_gemm(
                a, b, b_scales, *[None] * 3, FORMATS[self.b].key, a.shape[1], None, True
            ),
        )

    def check(self, arguments, results):
        expected = format_oracles.gemm(*self.operands(**arguments))
        oracles.assert_rounded_once(results[0].cpu(), *expected)


def _without_unwritten_out(case, arguments):
    return {name: t for name, t in arguments.items() if name != "out" or name in case.writes}


def registered_ops():
    """The name of each op under `torch.ops.qgemm`, but C++'s ways to Python and `_raise`."""
    names = re.findall(r"^qgemm::(\w+)", "\n".join(torch._C._dispatch_get_all_op_names()), re.M)
    return {name for name in names if not name.startswith(("_declined", "_raise"))}


def ops_called(case, arguments):
    """The names of the ops that the case's call starts in."""
    with _Recorder() as recorder:
        case.call(**arguments)
    return recorder.names


class _Recorder(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if str(function).startswith("qgemm."):
            self.names.add(str(function).split(".")[1])
        return function(*args, **kwargs or {})


# They take no tensor.
QUERIES = (
    "cutlass_scaled_mm_supports_fp8",
    "cutlass_scaled_mm_supports_block_fp8",
    "cutlass_group_gemm_supported",
    "cutlass_sparse_scaled_mm_supported",
)
BY_OP = {
    "cutlass_scaled_mm": BY_NAME["fp8"],
    "cutlass_scaled_mm_azp": BY_NAME["int8_azp_token"],
    "_scaled_mm": ScaledMm("new_block", a_scales="block", bias=BF16, writes=()),
    "_scaled_mm_out": BY_NAME["fp8_promoted"],
    "_foreach_scaled_mm": NEW_FOREACH,
    "_foreach_scaled_mm_out": FOREACH_FP8,
    "_linear": BY_NAME["linear_fp8"],
    "_scheme_linear": WeightOnlyLinear("weight_only_linear"),
    "_sparse_linear": SPARSE_LINEARS[0],
    "_prepacked_linear": PACKED_UINT4,
    "_quantized_linear": QUANTIZED_LINEAR,
    "_rms_norm_quantize": NORM,
    "_gate_quantize": GATE,
    "_fused_mlp": MLP,
    "_fused_router": ROUTER,
    "static_scaled_fp8_quant": BY_NAME["static_fp8"],
    "static_scaled_int8_quant": BY_NAME["static_int8_azp"],
    "dynamic_scaled_fp8_quant": BY_NAME["tensor_fp8"],
    "dynamic_per_token_scaled_fp8_quant": BY_NAME["token_fp8"],
    "dynamic_scaled_int8_quant": BY_NAME["token_int8_azp"],
    "per_token_group_fp8_quant": BY_NAME["group_fp8"],
    **BY_VLLM_OP,
    "_quantize": BY_NAME["quantize_square"],
    "_quantize_dual": DUAL_BLOCK,
    "_matmul": NewMatmul("new_mxfp4_weights", out=BF16),
    "_matmul_out": MXFP8_GRADIENT,
    "_grouped_mm": NewGrouped("new_grouped_fp8"),
    "_grouped_mm_out": GROUPED_BLOCK,
    "_masked_mm": Masked("new_masked_fp8", writes=()),
    "_masked_mm_out": MASKED_BLOCK,
    "cutlass_moe_mm": PROBLEMS,
    "_fused_moe": MOE_FP8,
    "get_cutlass_moe_mm_data": Sorting("sorting"),
    "get_cutlass_moe_mm_problem_sizes_from_expert_offsets": SizesFromOffsets("sizes_from_offsets"),
    "get_cutlass_batched_moe_mm_data": BatchedSizes("batched_sizes"),
    "cutlass_sparse_compress": Compression("compression"),
    "cutlass_scaled_sparse_mm": SPARSE_FP8,
    "addmm": NewAddmm("addmm"),
    "_addmm_out": Addmm("addmm_out"),
    "reduce": ReduceOp("reduce_op"),
    "_reduce_out": Combine("reduce_e4m3"),
    "_quantize_groups": GroupQuantizer("quantize_groups"),
    "_quantize_gate": GateQuantizer("quantize_gate", gradient=True),
    "_gemm": GroupedMatmul("grouped_matmul"),
    "_decoded_gemm": DecodedGemm("decoded_gemm"),
    "_wgrad": GroupedGradient("grouped_gradient"),
    "_wgrad_add": GroupedGradient("gradient_add", "bf16", "bf16", writes=("out",)),
}

# Those whose kernels or tiles depend on the device's traits.
BY_TRAITS = [
    *(*CORE_GEMMS, BY_NAME["e4m3_e5m2"]),
    *(GROUPED_INT8, GROUPED_BLOCK, MOE_FP8),
    *(*FEW_EPILOGUES, MASKED_BLOCK),
    *(NewAddmm("addmm"), Combine("reduce_e4m3"), Combine("reduce_e5m2", E5M2)),
    *(DUAL_BLOCK, MXFP8_GRADIENT, BLOCK_GRADIENT, SPARSE_FP8),
]
_OTHER_KERNELS = [
    *(*CORE_LINEARS, MOE_BLOCK),
    *(DUAL_MXFP4, DUAL_HIFLOAT8, MXFP4_WEIGHTS, SPARSE_INT8),
]
EVERY_OP = list(dict.fromkeys([*BY_TRAITS, *BY_OP.values(), *_OTHER_KERNELS]))
