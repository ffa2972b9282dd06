"""The ops with a norm or a gate in them, and the router."""

from dataclasses import asdict

from qgemm._core.epilogue import GATED_ACTIVATIONS
from tests.stress import dense
from tests.stress.dice import FLOATS, UNTRANSPOSED, Source
from tests.support.fused.fused_cases import Gate, Mlp, Norm, QuantizedLinear
from tests.support.fused.router_cases import Router
from tests.support.fused.vllm_fused_cases import GroupInt8, VllmGate, VllmNorm
from tests.support.operands import BF16, E4M3, FP16, FP32, INT8, blocks


def _dtype(dice):
    return dice.pick(BF16, BF16, FP16, FP16, FP32)


def _rows(dice):
    """The native kernels take rows of whole packets."""
    most = dice.pick((600, 1, 1200), (12, 1, 40000))
    return dice.shape(most, multiples=(1, 1, dice.pick(1, 8, 8, 8)))


def _target(dice):
    format = dice.pick("fp8", "int8", "fp8_block", None)
    return format, _dtype(dice), format in ("fp8", "int8") and dice.chance(0.3)


def norm(dice):
    format, x, static = _target(dice)
    residual, weight = dice.pick(None, None, x, x, x, FP32), dice.pick(x, x, x, *FLOATS)
    case = Norm("norm", format, x, static, residual, weight, addend=dice.chance(0.3))
    return dice.trial(case, _rows(dice))


def gate(dice):
    case = Gate("gate", *_target(dice), dice.pick("silu", "silu", *GATED_ACTIVATIONS))
    return dice.trial(case, _rows(dice))


def quantized_linear(dice):
    case = QuantizedLinear(**asdict(dense.linear_case(dice)) | {"asymmetric": False})
    return dice.trial(case, dice.shape(dense.MOST))


def mlp(dice):
    weight = dice.pick(E4M3, E4M3, INT8)
    scales = dice.pick("channel", "tensor", *["block"][: weight != INT8])
    activation, norms = dice.pick("silu", "silu", *GATED_ACTIVATIONS), dice.chance(0.8)
    case = Mlp("mlp", weight, scales, _dtype(dice), activation, norms, dice.chance(0.6))
    step = dice.pick(1, 16, 16, 16)
    return dice.trial(case, dice.shape((300, 400, 600), multiples=(1, step, step)))


def router(dice):
    x, groups = _dtype(dice), dice.pick(1, 1, 3, 8, 32, 33)
    biases = dice.pick(None, None, *FLOATS), dice.pick(None, *FLOATS)
    choice = groups, dice.form.randint(1, groups), dice.chance(0.7), dice.pick(1.0, 2.5)
    scoring, weight = dice.pick("softmax", "sigmoid"), dice.pick(x, x, x, x, None, FP32)
    case = Router("router", dice.pick(1, 2, 6, 8, 32, 33), scoring, x, weight, *biases, *choice)
    return dice.trial(case, dice.shape((40, 600, 3000), multiples=(1, 1, dice.pick(1, 8, 8, 8))))


def _vllm(op, kind, scalings, **options):
    def draw(dice):
        scaling, chosen = dice.pick(*scalings), {n: dice.pick(*each) for n, each in options.items()}
        if scaling != "static":
            chosen |= {"codes": dice.pick(E4M3, INT8), "bound": dice.pick(None, None, 2.0**-2)}
            chosen["transposed"] = scaling != "token" and dice.chance(0.5)
        case, (m, n, k) = kind("vllm", scaling, _dtype(dice), **chosen), _rows(dice)
        square = case.transposed and m == blocks(k, scaling)
        return dice.trial(case, (m, n, k), {"scale": UNTRANSPOSED} if square else None)

    return Source(op, draw, hopper=8, triton=1, reference=1)


def int8_groups(dice):
    case = GroupInt8("groups", _dtype(dice), dice.pick(128, 128, 64, 512, 100))
    return dice.trial(case, _rows(dice))


SOURCES = [
    Source("_fused_router", router, hopper=20),
    _vllm("rms_norm_static_fp8_quant", VllmNorm, ["static"]),
    _vllm("fused_add_rms_norm_static_fp8_quant", VllmNorm, ["static"], residual=[True]),
    _vllm("rms_norm_dynamic_per_token_quant", VllmNorm, ["token"], residual=[False, True]),
    _vllm("rms_norm_per_block_quant", VllmNorm, [64, 128], residual=[False, True]),
    _vllm("silu_and_mul_quant", VllmGate, ["static"]),
    _vllm("silu_and_mul_per_block_quant", VllmGate, [64, 128]),
    Source("per_token_group_quant_int8", int8_groups, 8, 1, 1),
    Source("_rms_norm_quantize", norm, hopper=25),
    Source("_gate_quantize", gate, hopper=25),
    Source("_quantized_linear", quantized_linear, hopper=20),
    Source("_fused_mlp", mlp, hopper=20),
]
