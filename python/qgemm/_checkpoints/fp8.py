"""`quant_method: "fp8"`, the layout of DeepSeek's and Qwen's checkpoints, and its near kin."""

from typing import Any

import torch

from qgemm._checkpoints.reader import LayerScheme, Reader, in_tiles, own_side, require, tile_of
from qgemm._checkpoints.tensors import Matrix, Shape, State, Stored
from qgemm._core.formats import BLOCK, MX_BLOCK, Format

METHODS = ("fp8", "mxfp8", "fbgemm_fp8", "w8a8_fp8", "w8a8_int8", "blockwise_int8")
WRITTEN, BY_ROW = LayerScheme("fp8_block"), LayerScheme("fp8")  # those saved in this layout

_MXFP8, _MXFP4 = LayerScheme("mxfp8_e4m3"), LayerScheme("mxfp4")


class _Reader(Reader):
    def codes_key(self, format: Format) -> str:
        return "weight"

    def weight(self, stored: Stored, layer: LayerScheme, shape: Shape) -> Matrix:
        stored.used |= stored.keys() & {"input_scale_ub"}  # FBGEMM's cap on a token's amax
        if layer == _MXFP4 and getattr(stored.get("weight"), "dtype", None) == torch.int8:
            stored["weight"] = stored["weight"].view(torch.uint8)  # as DeepSeek-V4 has its pairs
        return super().weight(stored, layer, shape)


def read(config: dict[str, Any]) -> Reader:
    """Its lists of 16-bit layers are not read: the dtype of each weight tells the same."""
    require(config, "fmt", None, "e4m3")
    require(config, "activation_scheme", None, "dynamic", "static")
    method, side = config["quant_method"], own_side(config, [config.get("weight_block_size")])
    static = config.get("activation_scheme") == "static"
    by_row = LayerScheme("int8" if method.endswith("int8") else "fp8", static)
    default = (1, MX_BLOCK) if method == "mxfp8" else None
    tile = tile_of(config, "weight_block_size") or default
    layers = [in_tiles(by_row, tile if side == BLOCK else (BLOCK, BLOCK))] if tile else []
    # Single layers, such as embeddings, may have one scale where the others have blocks.
    layers = [*[_MXFP8] * (tile == (1, MX_BLOCK)), *layers, by_row]
    targets = {"Linear": layers[0]}
    if config.get("expert_dtype") == "fp4":
        targets[r"re:.*\.experts\."] = _MXFP4
    by_output = method == "fbgemm_fp8"
    return _Reader(targets, side=side, others=layers[1:], scales_by_output=by_output)


def describe(ignore: list[str], side: int | None, decodes: bool) -> dict[str, Any]:
    """If it `decodes`, transformers makes floats of every weight, by the shape of its scales."""
    block, options = side and [side, side], {"dequantize": True} if decodes else {}
    scheme = {"fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": block}
    return {"quant_method": METHODS[0], **scheme, "modules_to_not_convert": ignore, **options}


def entries(state: State) -> State:
    return {key + "_inv" * (key == "weight_scale"): tensor for key, tensor in state.items()}
