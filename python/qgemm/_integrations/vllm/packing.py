"""4-bit weights: from the tensors that vLLM has loaded to prepacked ones, held in their place."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from vllm.model_executor.utils import replace_parameter

from qgemm._core import prepacked
from qgemm._core.formats import SCHEMES, Scheme, unpack_nibbles
from qgemm._ops import prepack_parts

WHOLE_ROW = -1  # vLLM's group size for a scale for each channel
K_STEP = 32  # the codes in 16 bytes, on which the kernels' rows start


class Slots(NamedTuple):
    """The parameters that hold a prepacked weight. vLLM reloads and moves only parameters."""

    data: str
    records: str
    channel_scales: str

    def store(self, layer: nn.Module, scheme: Scheme, k: int, plain: Mapping[str, Tensor]) -> None:
        packed = prepack_parts(scheme, k, plain)
        assert packed is not None
        for slot, name in zip(self, prepacked.NAMES, strict=True):
            replace_parameter(layer, slot, packed[name])

    def load(self, layer: nn.Module) -> dict[str, Tensor]:
        return {
            "packed_data": getattr(layer, self.data),
            "packed_records": getattr(layer, self.records),
            "packed_channel_scales": getattr(layer, self.channel_scales),
        }


def release(layer: nn.Module, names: Sequence[str | None]) -> None:
    """Free the parameters that the layer has of these. Their names stay, for vLLM's loaders."""
    for name in filter(None, names):
        if (parameter := getattr(layer, name, None)) is not None:
            replace_parameter(layer, name, parameter.data.new_empty(0))


def int4_obstacle(bits: int, group: int, k: int, reordered: bool) -> str | None:
    if bits != 4:
        return f"their weights have {bits} bits"
    if reordered:
        return "their columns are in activation order"
    if group not in (WHOLE_ROW, *SCHEMES["w4a16"].weight.groups):
        return f"their groups have {group} weights"
    if k % max(group, K_STEP):
        return f"{k} weights in a row are no multiple of {max(group, K_STEP)}"
    return None


def int4_scheme(group: int, zero_points: bool) -> Scheme:
    base = SCHEMES["w4a16_asym" if zero_points else "w4a16"]
    scheme = base.with_block(None if group == WHOLE_ROW else (1, group))
    assert scheme is not None
    return scheme


def int4_parts(words: Tensor, scales: Tensor, zero_points: Tensor | None) -> dict[str, Tensor]:
    """`words` [..., N, K / 8] has unsigned codes. The others are [..., N, groups]."""
    codes = words.contiguous().view(torch.uint8)
    if zero_points is None:  # then 8 stands for zero
        return {"weight": codes ^ 0x88, "weight_scale": scales}
    return {"weight": codes, "weight_scale": scales, "weight_zero_point": zero_points}


def nibbles(words: Tensor) -> Tensor:
    """Eight values for each int32 of the last axis, from its low bits up."""
    data = words.flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    return unpack_nibbles(data, 2 * data.shape[-1])
