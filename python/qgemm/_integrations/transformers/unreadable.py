"""Warns of the models that compressed-tensors can describe, but transformers cannot decode."""

import logging
from collections.abc import Collection

from qgemm._checkpoints.blocks import whole_side
from qgemm._core.formats import BLOCK, MX_BLOCK
from qgemm.nn import Experts, Linear
from qgemm.nn._formats import layer_format

logger = logging.getLogger("qgemm.hf")


def warn_if_unreadable(layers: Collection[Linear | Experts]) -> None:
    if obstacle := _obstacle(layers):
        logger.warning(
            "qgemm will load this checkpoint, but transformers cannot read %s.", obstacle
        )


def _obstacle(layers: Collection[Linear | Experts]) -> str | None:
    experts = [layer for layer in layers if isinstance(layer, Experts)]
    linears = [layer for layer in layers if isinstance(layer, Linear)]
    of_experts, of_linears = ({layer.format for layer in kind} for kind in (experts, linears))
    if "fp8_block" in of_experts:
        return "'fp8_block' experts beside static scales or layers of another format"
    if "mxfp4" in of_experts and len(of_experts) > 1:
        return "'mxfp4' experts beside experts of another format"
    # Ragged blocks need `dequantize=True`, which decodes every linear layer by one scheme.
    blocked = (layer for layer in linears if layer.format == "fp8_block")
    if len(of_linears) > 1 and whole_side(blocked) < BLOCK:
        return "ragged 'fp8_block' layers beside linear layers of another format"
    mx = [layer for layer in layers if layer_format(layer.format).mx]
    sides = (m.in_features if isinstance(m, Linear) else whole_side([m]) for m in mx)
    if any(side % MX_BLOCK for side in sides):
        return f"MX layers with an input size that is no multiple of {MX_BLOCK}"
    return None
