"""`quant_method: "fp8"`, the layout of DeepSeek's and Qwen's checkpoints."""

from typing import Any

from qgemm._checkpoints.reader import LayerScheme, Reader, block_shapes, require
from qgemm._checkpoints.tensors import State
from qgemm._core.formats import BLOCK

METHODS = ("fp8",)
WRITTEN = LayerScheme("fp8_block")  # the one scheme that is saved in this layout


def read(config: dict[str, Any]) -> Reader:
    """Its lists of 16-bit layers are not read: the dtype of each weight tells the same."""
    require(config, "fmt", None, "e4m3")
    require(config, "expert_dtype", None, "fp8")
    require(config, "weight_block_size", None, *block_shapes(config))
    require(config, "activation_scheme", None, "dynamic", "static")
    block, static = config.get("weight_block_size"), config.get("activation_scheme") == "static"
    layer = LayerScheme(WRITTEN.format if block else "fp8", static)
    return Reader({"Linear": layer}, side=int(block[0]) if block else BLOCK)


def describe(ignore: list[str], side: int) -> dict[str, Any]:
    scheme = {"fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [side, side]}
    return {"quant_method": METHODS[0], **scheme, "modules_to_not_convert": ignore}


def entries(state: State) -> State:
    return {key + "_inv" * (key == "weight_scale"): tensor for key, tensor in state.items()}
