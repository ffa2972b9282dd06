"""Finds the models that compressed-tensors can describe, but transformers cannot decode."""

import logging
import math
from collections.abc import Collection, Iterable

from qgemm._core.formats import BLOCK, MX_BLOCK, SCHEMES, SQUARE_BLOCK
from qgemm.nn import Experts, Linear

logger = logging.getLogger("qgemm.hf")


def whole_side(layers: Iterable[Linear | Experts]) -> int:
    """The side of the largest square block that divides both `BLOCK` and every weight."""
    return math.gcd(BLOCK, *(size for layer in layers for size in _sizes(layer)))


def warn_if_unreadable(layers: Collection[Linear | Experts]) -> None:
    if obstacle := _obstacle(layers):
        logger.warning(
            "qgemm will load this checkpoint, but transformers cannot read %s.", obstacle
        )


def _obstacle(layers: Collection[Linear | Experts]) -> str | None:
    experts = {layer.format for layer in layers if isinstance(layer, Experts)}
    for name in sorted(experts):
        if SCHEMES[name].weight.block == SQUARE_BLOCK:
            return f"{name!r} experts beside static scales or layers of another format"
        if SCHEMES[name].weight.element.packing > 1 and len(experts) > 1:
            return f"{name!r} experts beside experts of another format"
    # Ragged blocks need `dequantize=True`, which decodes every linear layer by one scheme.
    linears = [layer for layer in layers if isinstance(layer, Linear)]
    blocked = [layer for layer in linears if SCHEMES[layer.format].weight.block == SQUARE_BLOCK]
    if len(blocked) < len(linears) and whole_side(blocked) < BLOCK:
        return f"ragged {blocked[0].format!r} layers beside linear layers of another format"
    mx = [layer for layer in layers if SCHEMES[layer.format].weight.is_mx]
    sides = (m.in_features if isinstance(m, Linear) else whole_side([m]) for m in mx)
    if any(side % MX_BLOCK for side in sides):
        return f"MX layers with an input size that is no multiple of {MX_BLOCK}"
    return None


def _sizes(layer: Linear | Experts) -> tuple[int, int]:
    if isinstance(layer, Experts):
        return layer.hidden_size, layer.intermediate_size
    return layer.in_features, layer.out_features
