"""Mixed-input weights: from the tensors that vLLM has loaded to prepacked ones, in their place."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.quantization.utils import quant_utils
from vllm.model_executor.utils import replace_parameter

from qgemm._core import prepacked, prepacking
from qgemm._core.formats import SCHEMES, Scheme, pack_nibbles, unpack_nibbles
from qgemm._ops import prepack_parts

WHOLE_ROW = -1  # vLLM's group size for a scale for each channel
K_STEP = 32  # the codes in 16 bytes, on which the kernels' rows start


class Slots(NamedTuple):
    """The parameters that hold a prepacked weight. vLLM reloads and moves only parameters."""

    data: str
    records: str
    channel_scales: str

    def store(
        self,
        layer: nn.Module,
        scheme: Scheme,
        k: int,
        plain: Mapping[str, Tensor],
        one_scale: bool = False,
    ) -> None:
        """With `one_scale`, each matrix has a float32 where each of its channels would."""
        packed = prepack_parts(scheme, k, plain)
        assert packed is not None
        tensors = prepacking.Prepacked(*(packed[name] for name in prepacked.NAMES))
        tensors = prepacking.with_one_scale(tensors) if one_scale else tensors
        for slot, tensor in zip(self, tensors, strict=True):
            replace_parameter(layer, slot, tensor)

    def load(self, layer: nn.Module) -> dict[str, Tensor]:
        data, scales = getattr(layer, self.data), getattr(layer, self.channel_scales)
        if scales.shape[-1] != data.shape[-2]:
            scales = scales.expand(data.shape[:-1])
        records = getattr(layer, self.records)
        return {"packed_data": data, "packed_records": records, "packed_channel_scales": scales}


def can_share_scale(scheme: Scheme, dtype: torch.dtype) -> bool:
    """Whether a matrix's channels can share their float32, which vLLM's kernels lack."""
    is_grouped = scheme.weight.block is not None and not scheme.weight.global_scale
    return is_grouped and not scheme.activation and dtype == torch.bfloat16


def release(layer: nn.Module, names: Sequence[str | None]) -> None:
    """Free the parameters that the layer has of these. Their names stay, for vLLM's loaders."""
    for name in filter(None, names):
        if (parameter := getattr(layer, name, None)) is not None:
            replace_parameter(layer, name, parameter.data.new_empty(0))


class Integers(NamedTuple):
    """Unsigned codes in int32 words, as compressed-tensors, GPTQ and AWQ store them."""

    bits: int
    group: int
    zero_points: bool
    reordered: bool = False  # whether a `g_idx` gives each column's group
    fp8_tokens: bool = False

    @property
    def name(self) -> str:
        return "W4A8" if self.fp8_tokens else "INT4" if self.bits == 4 else f"W{self.bits}A16"

    @property
    def scheme(self) -> Scheme:
        four = "w4a8" if self.fp8_tokens else "w4a16_asym" if self.zero_points else "w4a16"
        block = None if self.group == WHOLE_ROW else (1, self.group)
        scheme = SCHEMES[four if self.bits == 4 else "w8a16"].with_block(block)
        assert scheme is not None
        return scheme

    def obstacle(self, k: int, whole_k: int) -> str | None:
        """For a rank that has `k` of the `whole_k` columns."""
        if self.bits not in (4, 8):
            return f"their weights have {self.bits} bits"
        if self.zero_points and (self.bits == 8 or self.fp8_tokens):
            return "they have zero points"
        if self.reordered and k != whole_k:
            return "in activation order, a rank has only parts of their groups"
        if self.group not in (WHOLE_ROW, *SCHEMES["w4a16"].weight.groups):
            return f"their groups have {self.group} weights"
        if k % max(self.group, K_STEP):
            return f"{k} weights in a row are no multiple of {max(self.group, K_STEP)}"
        return None

    def order(self, g_idx: Tensor, is_dummy: bool) -> Tensor:
        """int32 [..., K]: the columns, sorted into their groups. Dummy weights have any `g_idx`."""
        groups, order = g_idx.sort(stable=True)
        expected = torch.arange(g_idx.shape[-1], device=g_idx.device) // self.group
        if not is_dummy and (groups != expected).any():
            raise ValueError(f"g_idx must give each group {self.group} columns, and does not.")
        return order.int()

    def parts(
        self, words: Tensor, scales: Tensor, zero_points: Tensor | None, order: Tensor | None
    ) -> dict[str, Tensor]:
        """`words` is [..., N, words], `order` [..., K], and the others are [..., N, groups]."""
        codes = words.contiguous().view(torch.uint8)
        if order is not None:
            codes = self._sorted(codes, order)
        if zero_points is not None:
            return {"weight": codes, "weight_scale": scales, "weight_zero_point": zero_points}
        # The middle code stands for zero.
        codes = codes ^ 0x88 if self.bits == 4 else (codes ^ 0x80).view(torch.int8)
        return {"weight": codes, "weight_scale": scales}

    def _sorted(self, codes: Tensor, order: Tensor) -> Tensor:
        if codes.dim() == 3:
            return torch.stack([*map(self._sorted, codes, order)])
        if self.bits == 8:
            return codes[:, order]
        return pack_nibbles(unpack_nibbles(codes, len(order))[:, order])


def mxfp4_scheme(activation_key: Any) -> Scheme:
    """Tokens stay in 16 bits, unless the checkpoint asks for FP8 with a scale for each."""
    return SCHEMES["mxfp4_a8" if activation_key == quant_utils.kFp8DynamicTokenSym else "mxfp4"]


def nibbles(words: Tensor) -> Tensor:
    """Eight values for each int32 of the last axis, from its low bits up."""
    data = words.flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    return unpack_nibbles(data, 2 * data.shape[-1])
