"""The formats that a layer can take."""

from typing import NamedTuple

import torch


class LayerFormat(NamedTuple):
    codes: str  # the format that `qgemm.quantize` is asked for
    dtype: torch.dtype
    block: tuple[int, int] | None = None  # the weights that share a scale; None is a channel
    asymmetric: bool = False  # whether each token gets a zero point

    def scale_shape(self, out_features: int, in_features: int) -> tuple[int, int]:
        if self.block is None:
            return out_features, 1
        rows, columns = self.block
        return -(-out_features // rows), -(-in_features // columns)


FORMATS = {
    "fp8": LayerFormat("fp8", torch.float8_e4m3fn),
    "int8": LayerFormat("int8", torch.int8),
    "int8_azp": LayerFormat("int8", torch.int8, asymmetric=True),
    "fp8_block": LayerFormat("fp8_block", torch.float8_e4m3fn, block=(128, 128)),
}


def layer_format(name: str) -> LayerFormat:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"format is {name!r}. It must be one of {', '.join(map(repr, FORMATS))}.")
    return FORMATS[name]
