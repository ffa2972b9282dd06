"""How each of vLLM's MoE methods holds its experts once loaded, and how `fused_moe` reads them.

In the names of a layer's parameters, `stack` is "w13" or "w2".
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.utils import replace_parameter

from qgemm._core.epilogue import ExpertGate
from qgemm._core.formats import BLOCK, SCHEMES, SQUARE_BLOCK, Scheme, pack_nibbles
from qgemm._core.sizes import ALIGNMENT, ceil_div
from qgemm._integrations.vllm import engine, packing
from qgemm._ops import fused_moe, scheme_moe

STACKS = ("w13", "w2")


class Weights:
    name: str  # for the log
    interleaved = False  # whether gate and up rows alternate
    pads_with_zeros = False  # whether what vLLM adds to the sizes changes no result

    def obstacle(self, layer: Any) -> str | None:
        raise NotImplementedError

    def process(self, layer: Any) -> None:
        raise NotImplementedError

    def apply(
        self, layer: Any, x: Tensor, weights: Tensor, ids: Tensor, gate: ExpertGate
    ) -> Tensor:
        raise NotImplementedError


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


@dataclass
class W8A8(Weights):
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

    def apply(
        self, layer: Any, x: Tensor, weights: Tensor, ids: Tensor, gate: ExpertGate
    ) -> Tensor:
        scales = getattr(layer, f"w13_{self.scales}"), getattr(layer, f"w2_{self.scales}")
        operands = x, layer.w13_weight, layer.w2_weight, *scales, weights, ids
        options = gate._asdict() | _biases(layer) | {"expert_map": layer.expert_map}
        return fused_moe(*operands, weighted_inputs=layer.apply_router_weight_on_input, **options)


class _Prepacked(Weights):
    scheme: Scheme
    codes: str
    scales: str
    spare: tuple[str, ...] = ()  # the parameters that are not read once it is prepacked

    def plain(self, layer: Any, stack: str) -> dict[str, Tensor]:
        raise NotImplementedError

    def row_order(self, layer: Any) -> Tensor | None:
        """[E, 2I], if the rows of w13 must move: the one that goes in each place."""
        return None

    def has_one_scale(self, layer: Any, stack: str) -> bool:
        return packing.can_share_scale(self.scheme, layer.params_dtype)

    def slots(self, stack: str) -> packing.Slots:
        return packing.Slots(
            f"{stack}_{self.codes}", f"{stack}_{self.scales}", f"{stack}_channel_scales"
        )

    def process(self, layer: Any) -> None:
        rows = self.row_order(layer)
        if rows is not None and getattr(layer, "w13_bias", None) is not None:
            replace_parameter(layer, "w13_bias", _rows_of(layer.w13_bias.data, rows))
        for stack in STACKS:
            plain, k = self.plain(layer, stack), sizes(layer, stack)[1]
            if rows is not None and stack == "w13":
                plain = {name: _rows_of(part, rows) for name, part in plain.items()}
            self.slots(stack).store(layer, self.scheme, k, plain, self.has_one_scale(layer, stack))
            packing.release(layer, [f"{stack}_{name}" for name in self.spare])

    def apply(
        self, layer: Any, x: Tensor, weights: Tensor, ids: Tensor, gate: ExpertGate
    ) -> Tensor:
        w13, w2 = (self.slots(stack).load(layer) for stack in STACKS)
        operands: Any = x, self.scheme, w13, w2, *_biases(layer).values(), weights, ids
        options: Any = gate, layer.apply_router_weight_on_input, layer.expert_map
        return scheme_moe(*operands, *options)


def _rows_of(stack: Tensor, rows: Tensor) -> Tensor:
    return stack[torch.arange(len(stack), device=stack.device)[:, None], rows]


@dataclass
class Integer(_Prepacked):
    """Words of codes along K, and of zero points along N. Each may be stored transposed."""

    codes: str
    scales: str
    zero_points: str
    g_idx: str
    integers: packing.Integers

    def __post_init__(self) -> None:
        self.name, self.is_dummy = self.integers.name, engine.has_dummy_weights()
        self.spare = self.zero_points, self.g_idx, "g_idx_sort_indices", "weight_chan_scale"
        if self.integers.obstacle(0, 0) is None:
            self.scheme = self.integers.scheme

    def obstacle(self, layer: Any) -> str | None:
        ks = (sizes(layer, stack)[1] for stack in STACKS)
        whole_ks = layer.hidden_size, layer.moe_config.intermediate_size
        return next(filter(None, map(self.integers.obstacle, ks, whole_ks)), None)

    def order(self, layer: Any, stack: str) -> Tensor | None:
        if not self.integers.reordered:
            return None
        return self.integers.order(getattr(layer, f"{stack}_{self.g_idx}").data, self.is_dummy)

    def row_order(self, layer: Any) -> Tensor | None:
        """The hidden units then come out in the order of the columns of w2."""
        order = self.order(layer, "w2")
        return None if order is None else torch.cat((order, order + order.shape[1]), 1)

    def plain(self, layer: Any, stack: str) -> dict[str, Tensor]:
        def read(name: str) -> Tensor:
            parameter = getattr(layer, f"{stack}_{name}")
            is_transposed = getattr(parameter, "is_transposed", False)
            return parameter.data.mT if is_transposed else parameter.data

        zeros = self.along_n(read(self.zero_points).mT).mT if self.integers.zero_points else None
        words = self.words(read(self.codes))
        return self.integers.parts(words, read(self.scales), zeros, self.order(layer, stack))

    def process(self, layer: Any) -> None:
        order = self.order(layer, "w13")
        super().process(layer)
        if order is not None:
            replace_parameter(layer, "w13_order", order)

    def apply(
        self, layer: Any, x: Tensor, weights: Tensor, ids: Tensor, gate: ExpertGate
    ) -> Tensor:
        if not self.integers.reordered:
            return super().apply(layer, x, weights, ids, gate)
        # Each expert has its own order of columns, so each choice becomes a token. One that names
        # no local expert adds nothing, in whatever order.
        local = ids if layer.expert_map is None else layer.expert_map[ids]
        choices = x.gather(1, layer.w13_order[local].flatten(1)).view(-1, x.shape[1])
        out = super().apply(layer, choices, weights.reshape(-1, 1), ids.reshape(-1, 1), gate)
        return out.view(*ids.shape, x.shape[1]).sum(1)

    def words(self, stored: Tensor) -> Tensor:
        return stored

    def along_n(self, words: Tensor) -> Tensor:
        return packing.nibbles(words)


class Awq(Integer):
    """Its codes too are packed along N, with a word's even channels first."""

    def obstacle(self, layer: Any) -> str | None:
        bits = self.integers.bits
        return super().obstacle(layer) if bits == 4 else f"their weights have {bits} bits"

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

    def has_one_scale(self, layer: Any, stack: str) -> bool:
        return stack == "w2"  # gate and up have a global scale each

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


@dataclass
class MxFp4(_Prepacked):
    codes: str
    scheme: Scheme
    interleaved: bool = False

    name, scales, pads_with_zeros = "MXFP4", "weight_scale", True

    def obstacle(self, layer: Any) -> str | None:
        if odd := [k for _, k in (sizes(layer, stack) for stack in STACKS) if k % packing.K_STEP]:
            return f"{odd[0]} weights in a row are no multiple of {packing.K_STEP}"
        return None

    def row_order(self, layer: Any) -> Tensor | None:
        if not self.interleaved:
            return None
        scales = layer.w13_weight_scale
        return torch.arange(scales.shape[1], device=scales.device).view(-1, 2).t().reshape(1, -1)

    def plain(self, layer: Any, stack: str) -> dict[str, Tensor]:
        codes, scales = (getattr(layer, f"{stack}_{name}") for name in (self.codes, self.scales))
        return {"weight": codes.data, "weight_scale": scales.data}


def _compressed_integer(method: Any, fp8_tokens: bool = False) -> Integer:
    args = method.weight_quant
    group = args.group_size or packing.WHOLE_ROW
    reordered = getattr(args, "actorder", None) == "group" and group != packing.WHOLE_ROW
    integers = packing.Integers(args.num_bits, group, not args.symmetric, reordered, fp8_tokens)
    return Integer("weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx", integers)


def _gptq(method: Any) -> Integer:
    config = method.quant_config
    reordered = config.desc_act and config.group_size != packing.WHOLE_ROW
    integers = packing.Integers(config.weight_bits, config.group_size, False, reordered)
    return Integer("qweight", "scales", "qzeros", "g_idx", integers)


def _awq(method: Any) -> Integer:
    config = method.quant_config
    integers = packing.Integers(config.weight_bits, config.group_size, config.zero_point)
    return Awq("qweight", "scales", "qzeros", "g_idx", integers)


def _mxfp4(codes: str, method: Any, interleaved: bool = False) -> MxFp4:
    return MxFp4(codes, packing.mxfp4_scheme(getattr(method, "activation_key", None)), interleaved)


def _fp8(method: Any) -> W8A8:
    name = "block FP8" if getattr(method, "block_quant", False) else "FP8"
    return W8A8(name, getattr(method, "weight_scale_name", "weight_scale"))


# By the name of the method's own class, since a subclass may hold its weights otherwise.
BY_METHOD: dict[str, Callable[[Any], Weights]] = {
    "Fp8MoEMethod": _fp8,
    "ModelOptFp8MoEMethod": _fp8,
    "CompressedTensorsW8A8Fp8MoEMethod": _fp8,
    "CompressedTensorsW8A8Int8MoEMethod": lambda _: W8A8("INT8", "weight_scale"),
    "CompressedTensorsWNA16MoEMethod": _compressed_integer,
    "CompressedTensorsWNA16MarlinMoEMethod": _compressed_integer,
    "CompressedTensorsW4A8Fp8MoEMethod": partial(_compressed_integer, fp8_tokens=True),
    "AutoGPTQMoEMethod": _gptq,
    "AutoAWQMoEMethod": _awq,
    "GptOssMxfp4MoEMethod": partial(_mxfp4, "weight", interleaved=True),
    "Mxfp4MoEMethod": partial(_mxfp4, "weight"),
    "PackedMxfp4MoEMethod": partial(_mxfp4, "weight_packed"),
    "CompressedTensorsW4A4Mxfp4MoEMethod": partial(_mxfp4, "weight_packed"),
    "CompressedTensorsW4A8Mxfp4MoEMethod": partial(_mxfp4, "weight_packed"),
    "ModelOptNvFp4FusedMoE": lambda _: NvFp4("weight", "weight_scale_2", False),
    "CompressedTensorsW4A4Nvfp4MoEMethod": lambda _: NvFp4(
        "weight_packed", "weight_global_scale", True
    ),
}
