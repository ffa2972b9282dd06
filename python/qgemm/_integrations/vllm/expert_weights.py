"""How each of vLLM's MoE methods holds its experts once loaded, and how `fused_moe` reads them.

In the names of a layer's parameters, `stack` is "w13" or "w2".
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from vllm.model_executor.utils import replace_parameter

from qgemm._core.epilogue import ExpertGate
from qgemm._core.formats import BLOCK, SCHEMES, SQUARE_BLOCK, Scheme, pack_nibbles
from qgemm._core.sizes import ALIGNMENT, ceil_div
from qgemm._integrations.vllm import packing
from qgemm._ops import fused_moe, scheme_moe

STACKS = ("w13", "w2")


class Weights(Protocol):
    @property
    def name(self) -> str: ...

    def obstacle(self, layer: Any) -> str | None: ...

    def process(self, layer: Any) -> None: ...

    def apply(self, layer: Any, x: Tensor, weights: Tensor, ids: Tensor, gate: str) -> Tensor: ...


def sizes(layer: Any, stack: str) -> tuple[int, int]:
    """N and K, on this rank."""
    hidden, inner = layer.hidden_size, layer.intermediate_size_per_partition
    return (2 * inner, hidden) if stack == "w13" else (hidden, inner)


def _biases(layer: Any) -> dict[str, Any]:
    return {name: getattr(layer, name, None) for name in ("w13_bias", "w2_bias")}


def _by_row(scales: Tensor, n: int) -> Tensor:
    """From a scale for each expert, or one for its gate and one for its up, to [E, N]."""
    scales = scales.view(len(scales), -1)
    return scales.repeat_interleave(n // scales.shape[1], 1)


@dataclass(frozen=True)
class W8A8:
    """The codes stay where they are. Tokens get dynamic scales, whatever the checkpoint has."""

    name: str
    scales: str

    def obstacle(self, layer: Any) -> str | None:
        if layer.w13_weight.dtype not in (torch.float8_e4m3fn, torch.int8):
            return f"their weights are {layer.w13_weight.dtype}"
        block = getattr(layer, "weight_block_size", None)
        for stack in STACKS:
            (n, k), scales = sizes(layer, stack), getattr(layer, f"{stack}_{self.scales}")
            if k % ALIGNMENT:
                return f"{k} weights in a row are no multiple of {ALIGNMENT}"
            grid = ceil_div(n, BLOCK), ceil_div(k, BLOCK)
            is_square = block and tuple(block) == SQUARE_BLOCK and scales.shape[1:] == grid
            if block and not (is_square and layer.intermediate_size_per_partition % BLOCK == 0):
                return "a rank's share of them is not in whole blocks of 128 x 128"
        return None

    def process(self, layer: Any) -> None:
        scales = getattr(layer, f"w13_{self.scales}").data
        if scales.dim() == 2:
            replace_parameter(layer, f"w13_{self.scales}", _by_row(scales, sizes(layer, "w13")[0]))
        for name, parameter in list(layer.named_parameters(recurse=False)):
            if type(parameter) is not torch.nn.Parameter:  # a subclass slows every call
                replace_parameter(layer, name, parameter.data)

    def apply(self, layer: Any, x: Tensor, weights: Tensor, ids: Tensor, gate: str) -> Tensor:
        scales = getattr(layer, f"w13_{self.scales}"), getattr(layer, f"w2_{self.scales}")
        operands = x, layer.w13_weight, layer.w2_weight, *scales, weights, ids
        return fused_moe(*operands, activation=gate, expert_map=layer.expert_map, **_biases(layer))


class _Prepacked:
    scheme: Scheme
    codes: str
    scales: str
    spare: tuple[str, ...] = ()  # the parameters that are not read once it is prepacked

    def plain(self, layer: Any, stack: str) -> dict[str, Tensor]:
        raise NotImplementedError

    def slots(self, stack: str) -> packing.Slots:
        return packing.Slots(
            f"{stack}_{self.codes}", f"{stack}_{self.scales}", f"{stack}_channel_scales"
        )

    def process(self, layer: Any) -> None:
        for stack in STACKS:
            plain = self.plain(layer, stack)
            self.slots(stack).store(layer, self.scheme, sizes(layer, stack)[1], plain)
            packing.release(layer, [f"{stack}_{name}" for name in self.spare])

    def apply(self, layer: Any, x: Tensor, weights: Tensor, ids: Tensor, gate: str) -> Tensor:
        w13, w2 = (self.slots(stack).load(layer) for stack in STACKS)
        operands: Any = x, self.scheme, w13, w2, *_biases(layer).values(), weights, ids
        options: Any = ExpertGate(gate), False, layer.expert_map
        return scheme_moe(*operands, *options)


@dataclass
class Int4(_Prepacked):
    """Words of codes along K, and of zero points along N. Each may be stored transposed."""

    codes: str
    scales: str
    zero_points: str | None
    bits: int
    group: int
    reordered: bool = False

    name = "INT4"
    spare = ("qzeros", "weight_zero_point", "g_idx", "weight_g_idx", "g_idx_sort_indices")

    def __post_init__(self) -> None:
        if packing.int4_obstacle(self.bits, self.group, 0, False) is None:
            self.scheme = packing.int4_scheme(self.group, self.zero_points is not None)

    def obstacle(self, layer: Any) -> str | None:
        ks = (sizes(layer, stack)[1] for stack in STACKS)
        reasons = (packing.int4_obstacle(self.bits, self.group, k, self.reordered) for k in ks)
        return next(filter(None, reasons), None)

    def plain(self, layer: Any, stack: str) -> dict[str, Tensor]:
        def read(name: str) -> Tensor:
            parameter = getattr(layer, f"{stack}_{name}")
            return parameter.data.mT if parameter.is_transposed else parameter.data

        zeros = self.along_n(read(self.zero_points).mT).mT if self.zero_points else None
        return packing.int4_parts(self.words(read(self.codes)), read(self.scales), zeros)

    def words(self, stored: Tensor) -> Tensor:
        return stored

    def along_n(self, words: Tensor) -> Tensor:
        return packing.nibbles(words)


class Awq(Int4):
    """Its codes too are packed along N, with a word's even channels first."""

    def words(self, stored: Tensor) -> Tensor:
        experts = [pack_nibbles(self.along_n(each.t()).t()).contiguous() for each in stored]
        return torch.stack(experts).view(torch.int32)

    def along_n(self, words: Tensor) -> Tensor:
        return packing.nibbles(words).unflatten(-1, (-1, 2, 4)).mT.flatten(-3)


@dataclass
class NvFp4(_Prepacked):
    codes: str
    global_scale: str
    divides: bool  # whether the values are divided by the global scale

    name, scheme, scales = "NVFP4", SCHEMES["nvfp4"], "weight_scale"

    def obstacle(self, layer: Any) -> str | None:
        for stack in STACKS:
            (n, k), scales = sizes(layer, stack), getattr(layer, f"{stack}_{self.scales}")
            if scales.shape[1:] != (n, k // 16) or scales.dtype != torch.float8_e4m3fn:
                return "they do not have an E4M3 scale for each 16 weights"
            if k % packing.K_STEP:
                return f"{k} weights in a row are no multiple of {packing.K_STEP}"
        return None

    def plain(self, layer: Any, stack: str) -> dict[str, Tensor]:
        names = self.codes, self.scales, self.global_scale
        codes, scales, factors = (getattr(layer, f"{stack}_{name}").data for name in names)
        factors = _by_row(factors.reciprocal() if self.divides else factors, codes.shape[1])
        return {"weight": codes, "weight_scale": scales, "weight_global_scale": factors}


def _compressed_int4(method: Any) -> Int4:
    args = method.weight_quant
    zero_points = None if args.symmetric else "weight_zero_point"
    reordered = getattr(args, "actorder", None) == "group"
    group = args.group_size or packing.WHOLE_ROW
    return Int4("weight_packed", "weight_scale", zero_points, args.num_bits, group, reordered)


def _gptq(method: Any) -> Int4:
    config = method.quant_config
    reordered = getattr(config, "desc_act", False)
    return Int4("qweight", "scales", None, config.weight_bits, config.group_size, reordered)


def _awq(method: Any) -> Int4:
    config = method.quant_config
    zero_points = "qzeros" if config.zero_point else None
    return Awq("qweight", "scales", zero_points, config.weight_bits, config.group_size)


def _fp8(method: Any) -> W8A8:
    name = "block FP8" if getattr(method, "block_quant", False) else "FP8"
    return W8A8(name, getattr(method, "weight_scale_name", "weight_scale"))


# By the name of the method's own class, since a subclass may hold its weights otherwise.
BY_METHOD: dict[str, Callable[[Any], Weights]] = {
    "Fp8MoEMethod": _fp8,
    "ModelOptFp8MoEMethod": _fp8,
    "CompressedTensorsW8A8Fp8MoEMethod": _fp8,
    "CompressedTensorsW8A8Int8MoEMethod": lambda _: W8A8("INT8", "weight_scale"),
    "CompressedTensorsWNA16MoEMethod": _compressed_int4,
    "CompressedTensorsWNA16MarlinMoEMethod": _compressed_int4,
    "AutoGPTQMoEMethod": _gptq,
    "AutoAWQMoEMethod": _awq,
    "ModelOptNvFp4FusedMoE": lambda _: NvFp4("weight", "weight_scale_2", False),
    "CompressedTensorsW4A4Nvfp4MoEMethod": lambda _: NvFp4(
        "weight_packed", "weight_global_scale", True
    ),
}
