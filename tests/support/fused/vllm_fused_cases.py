"""Cases for vLLM's quantizers with a norm or a gate, and for its INT8 groups.

`arguments_for` gives an op's arguments in its schema's order, so vLLM's own can be called too.
"""

from dataclasses import dataclass

import torch

from tests.support import oracles
from tests.support.cases import OPS, Case, Quantizer
from tests.support.fused import fused_oracles
from tests.support.fused.fused_cases import EPS, checked_sum, started
from tests.support.operands import BF16, E4M3, FP32, INT8, blocks, poisoned

_LEAST = {E4M3: 1 / (448 * 512), INT8: 2.0**-23}


@dataclass(frozen=True)
class VllmFused(Case):
    scaling: str | int = "token"  # or "static", or a group's size
    x: torch.dtype = BF16
    codes: torch.dtype = E4M3
    bound: float | None = None
    transposed: bool = False
    residual: bool = False  # of a norm

    tokens = "input"

    @property
    def group(self):
        return self.scaling if isinstance(self.scaling, int) else None

    @property
    def writes(self):
        names = ("result",) if self.scaling == "static" else ("result", "scale")
        return (*names, "residual") if self.residual else names

    def outputs(self, m, k):
        scale = poisoned(m, blocks(k, self.group) if self.group else 1, dtype=FP32)
        if self.scaling == "static":
            scale = torch.tensor([0.0123])
        elif self.transposed:
            scale = scale.t().contiguous().t()
        arguments = {"result": poisoned(m, k, dtype=self.codes), "scale": scale}
        return arguments | ({"scale_ub": torch.tensor([self.bound])} if self.bound else {})

    def call(self, ops=OPS, **arguments):
        name, given = self.arguments_for(**arguments)
        getattr(ops, name)(*given)
        return tuple(arguments[name] for name in self.writes)

    def check_codes(self, arguments, results, values, bound, by_reciprocal=False):
        if self.scaling == "static":
            return fused_oracles.assert_static(results[0], arguments["scale"], values)
        rule = {"least": _LEAST[self.codes], "bound": bound or torch.inf}
        return fused_oracles.assert_quantized(
            *results[:2], values, self.group, by_reciprocal, **rule
        )


@dataclass(frozen=True)
class VllmNorm(VllmFused):
    def arguments(self, m, n, k, draw):
        arguments = {
            "input": draw.activations(m, k, self.x),
            "weight": draw.normal(k, dtype=self.x),
        }
        if self.residual:
            arguments["start"] = draw.activations(m, k, self.x)
            arguments["residual"] = poisoned(m, k, dtype=self.x)
        return self.outputs(m, k) | arguments

    def arguments_for(self, result, input, weight, scale, scale_ub=None, **others):
        residual, common = started(**others), (weight, scale, EPS)
        if self.scaling == "token":
            return "rms_norm_dynamic_per_token_quant", (result, input, *common, scale_ub, residual)
        if self.group:
            options = scale_ub, residual, self.group, self.transposed
            return "rms_norm_per_block_quant", (result, input, *common, *options)
        if self.residual:
            return "fused_add_rms_norm_static_fp8_quant", (result, input, residual, *common)
        return "rms_norm_static_fp8_quant", (result, input, *common)

    def check(self, arguments, results):
        total, static = (
            checked_sum(arguments["input"], arguments, results),
            self.scaling == "static",
        )
        if self.residual and not static:
            total = arguments["input"].float() + arguments["start"].float()
        roundings = None if static else self.x, self.x
        values = fused_oracles.normalized(total, arguments["weight"], EPS, *roundings)
        self.check_codes(arguments, results, values, self.bound, by_reciprocal=self.codes == INT8)


@dataclass(frozen=True)
class VllmGate(VllmFused):
    scaling: str | int = 128

    def arguments(self, m, n, k, draw):
        return self.outputs(m, k) | {"input": 4 * draw.activations(m, 2 * k, self.x)}

    def arguments_for(self, result, input, scale, scale_ub=None):
        if not self.group:
            return "silu_and_mul_quant", (result, input, scale)
        options = self.group, scale_ub, self.transposed
        return "silu_and_mul_per_block_quant", (result, input, scale, *options)

    def check(self, arguments, results):
        roundings = () if self.group else (self.x, self.x)
        values = fused_oracles.gated(fused_oracles.exactly(arguments["input"]), "silu", *roundings)
        bound = self.bound and self.bound * oracles.LARGEST_CODE[self.codes]
        self.check_codes(arguments, results, values, bound)


@dataclass(frozen=True)
class GroupInt8(Quantizer):
    group_size: int = 128

    writes = ("output_q", "output_s")

    def arguments(self, m, n, k, draw):
        return {
            "input": draw.activations(m, k, self.x),
            "output_q": poisoned(m, k, dtype=INT8),
            "output_s": poisoned(m, blocks(k, self.group_size), dtype=FP32),
        }

    def op(self, input, output_q, output_s, ops=OPS):
        ops.per_token_group_quant_int8(input, output_q, output_s, self.group_size, 1e-10, -128, 127)

    def expected(self, input, **outputs):
        _, scales = oracles.tile_codes(input, INT8, (1, self.group_size), eps=1e-10)
        spread = scales.repeat_interleave(self.group_size, 1)[:, : input.shape[1]]
        return (input.cpu().float() / spread).trunc().nan_to_num(0).to(INT8), scales


BY_VLLM_OP = {
    "rms_norm_static_fp8_quant": VllmNorm("vllm_norm_static", "static"),
    "fused_add_rms_norm_static_fp8_quant": VllmNorm("vllm_add_static", "static", residual=True),
    "rms_norm_dynamic_per_token_quant": VllmNorm("vllm_norm_token", residual=True),
    "rms_norm_per_block_quant": VllmNorm("vllm_norm_block", 128, transposed=True),
    "silu_and_mul_quant": VllmGate("vllm_gate_static", "static"),
    "silu_and_mul_per_block_quant": VllmGate("vllm_gate_block"),
    "per_token_group_quant_int8": GroupInt8("group_int8"),
}
VLLM_FUSED = list(BY_VLLM_OP.values())
VLLM_OPTIONS = [
    VllmNorm("vllm_norm_int8", x=torch.float16, codes=INT8),
    VllmNorm("vllm_norm_bounded", x=FP32, bound=2.0),
    VllmNorm("vllm_norm_64", 64, codes=INT8, residual=True),
    VllmGate("vllm_gate_64", 64, torch.float16, INT8, transposed=True),
    VllmGate("vllm_gate_bounded", bound=2.0**-5),
    VllmGate("vllm_gate_fp16", "static", torch.float16),
    GroupInt8("group_int8_64", FP32, 64),
]
VLLM_NORMS = [case for case in VLLM_FUSED + VLLM_OPTIONS if isinstance(case, VllmNorm)]
