"""Puts a model's quantized layers in the layout that other readers can take them in."""

import logging
import math
import re
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from qgemm._checkpoints import compressed_tensors, fp8, gpt_oss
from qgemm._checkpoints.layers import experts_states, linear_state
from qgemm._checkpoints.reader import LayerScheme
from qgemm._checkpoints.tensors import Entries
from qgemm._core.formats import BLOCK, MX_BLOCK, SCHEMES, SQUARE_BLOCK
from qgemm.nn import Experts, Linear, StaticLinear

logger = logging.getLogger("qgemm.hf")


class Placed(NamedTuple):
    """A quantized layer and its names."""

    layer: Linear | Experts
    in_model: str
    in_files: str
    matrices: list[str]  # the files' name for each. It is empty for experts that are one stack.

    @property
    def scheme(self) -> LayerScheme:
        return LayerScheme(self.layer.format, isinstance(self.layer, StaticLinear))


def lay_out(
    placed: list[Placed], ignore: set[str], stacks: list[str], model_type: str, multiply: bool
) -> tuple[Entries, dict[str, Any]]:
    """The layers' tensors by their names in the files, and the `quantization_config`.

    `ignore` names the float matrices, and `stacks` the float experts. `multiply` is as for
    `compressed_tensors.describe`.
    """
    layers, used = [each.layer for each in placed], {each.scheme for each in placed}
    experts = [layer for layer in layers if isinstance(layer, Experts)]
    side, tensors, schemes = _whole_side(layers), {}, {}
    if (
        model_type == "gpt_oss"
        and used == {gpt_oss.WRITTEN}
        and experts == layers
        and side >= MX_BLOCK
    ):
        for each, layer in zip(placed, experts, strict=True):
            tensors |= _under(each.in_files, gpt_oss.entries(list(experts_states(layer))))
        return tensors, gpt_oss.describe(sorted(ignore))

    # transformers reads experts with block scales only in DeepSeek's layout.
    as_deepseek = bool(experts) and used == {fp8.WRITTEN}
    for each in placed:
        if not each.matrices:
            raise ValueError(
                f"The files of {model_type} hold {each.in_files} as one stack, which "
                "compressed-tensors has no layout for. To save it, quantize with 'experts' in "
                "skip; or, for gpt-oss, quantize the experts alone, to 'mxfp4'."
            )
        if isinstance(each.layer, Experts):
            states, schemes[_each_expert(each.in_files)] = (
                list(experts_states(each.layer)),
                each.scheme,
            )
        else:
            states = [linear_state(each.layer)]
            schemes[each.in_model] = schemes[each.in_files] = each.scheme
        for name, state in zip(each.matrices, states, strict=True):
            if as_deepseek:
                tensors |= _under(name, fp8.entries(state, side))
            else:
                tensors |= _under(
                    name, compressed_tensors.entries(state, each.scheme.scheme.weight)
                )
    if as_deepseek:
        return tensors, fp8.describe(sorted({*ignore, *stacks}), side)
    if obstacle := _obstacle(layers):
        logger.warning(
            "qgemm will load this checkpoint, but transformers cannot read %s.", obstacle
        )
    # vLLM asks for the scheme of each expert, even if the files hold them as one stack.
    ignore = ignore | set(map(_each_expert, stacks))
    return tensors, compressed_tensors.describe(schemes, sorted(ignore), multiply)


def _under(name: str, entries: Entries) -> Entries:
    return {f"{name}.{key}": entry for key, entry in entries.items()}


def _each_expert(stack: str) -> str:
    return rf"re:{re.escape(stack)}\.\d+\.\w+$"


def _whole_side(layers: Iterable[Linear | Experts]) -> int:
    """The side of the largest square block that divides both `BLOCK` and every weight."""
    return math.gcd(BLOCK, *(size for layer in layers for size in _sizes(layer)))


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
    if len(blocked) < len(linears) and _whole_side(blocked) < BLOCK:
        return f"ragged {blocked[0].format!r} layers beside linear layers of another format"
    mx = [layer for layer in layers if SCHEMES[layer.format].weight.is_mx]
    sides = (m.in_features if isinstance(m, Linear) else _whole_side([m]) for m in mx)
    if any(side % MX_BLOCK for side in sides):
        return f"MX layers with an input size that is no multiple of {MX_BLOCK}"
    return None


def _sizes(layer: Linear | Experts) -> tuple[int, int]:
    if isinstance(layer, Experts):
        return layer.hidden_size, layer.intermediate_size
    return layer.in_features, layer.out_features
