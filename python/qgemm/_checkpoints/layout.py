"""Puts a model's quantized layers in the layout that other readers can take them in."""

import logging
import math
import re
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from qgemm._checkpoints import blocks, compressed_tensors, fp8, gpt_oss
from qgemm._checkpoints.layers import experts_states, linear_state
from qgemm._checkpoints.reader import PRODUCER, LayerScheme
from qgemm._checkpoints.tensors import Entries
from qgemm._core.formats import BLOCK, MX_BLOCK, SCHEMES, SQUARE_BLOCK
from qgemm.nn import Experts, Linear, StaticLinear

logger = logging.getLogger("qgemm.hf")

# The layers that vLLM joins into one, by its name for that.
_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
}


class Placed(NamedTuple):
    """A quantized layer and its names."""

    layer: Linear | Experts
    in_model: str
    in_files: str
    matrices: list[str]  # the files' name for each. It is empty for experts that are one stack.

    @property
    def scheme(self) -> LayerScheme:
        return LayerScheme(self.layer.format, isinstance(self.layer, StaticLinear))

    @property
    def targets(self) -> list[str]:
        """transformers finds the experts' scheme by a pattern that names them."""
        is_experts = isinstance(self.layer, Experts)
        return [_each_expert(self.in_files)] if is_experts else [self.in_model, self.in_files]


def lay_out(
    placed: list[Placed],
    ignore: set[str],
    stacks: list[str],
    kept: dict[str, Any],
    model_type: str,
    multiply: bool,
) -> tuple[Entries, dict[str, Any]]:
    """The layers' tensors by their names in the files, and the `quantization_config`.

    `ignore` names the float matrices, and `stacks` the float experts. `kept` is as `Reader` has it,
    and `multiply` as `compressed_tensors.describe` takes it.
    """
    layers, used = [each.layer for each in placed], {each.scheme for each in placed}
    experts = [layer for layer in layers if isinstance(layer, Experts)]
    common = kept | _scale_format(layers) | {"producer": {"name": PRODUCER}}
    is_whole = experts == layers and _whole_side(layers) >= MX_BLOCK
    if model_type == "gpt_oss" and used == {gpt_oss.WRITTEN} and is_whole:
        tensors: Entries = {}
        for each, layer in zip(placed, experts, strict=True):
            tensors |= _under(each.in_files, gpt_oss.entries(list(experts_states(layer))))
        return tensors, gpt_oss.describe(sorted(ignore)) | common

    # transformers reads experts with block scales only in DeepSeek's layout.
    as_deepseek = bool(experts) and used == {fp8.WRITTEN}
    blocked = [layer for layer in layers if SCHEMES[layer.format].weight.block == SQUARE_BLOCK]
    side = _whole_side(blocked, inputs_only=not as_deepseek)
    tensors = _entries(placed, side, as_deepseek)
    unfusable = _unfusable(placed, ignore)
    if as_deepseek:
        return tensors, fp8.describe(sorted({*ignore, *stacks}), side) | common

    schemes = {name: each.scheme for each in placed for name in each.targets}
    # vLLM asks for the scheme of each expert, even if the files hold them as one stack.
    ignore = ignore | set(map(_each_expert, stacks))
    config = compressed_tensors.describe(schemes, sorted(ignore), side, multiply) | common
    if "kv_cache_scheme" in config:
        config["kv_cache_scheme"] = compressed_tensors.cache_scheme(config["kv_cache_scheme"])
    if unfusable:
        compressed_tensors.stop_vllm(config, unfusable)
    if obstacle := _obstacle(layers):
        logger.warning(
            "qgemm will load this checkpoint, but transformers cannot read %s.", obstacle
        )
        cause = f"transformers cannot read {obstacle}: open this with qgemm.hf.from_pretrained"
        compressed_tensors.stop_transformers(config, cause)
    return tensors, config


def _entries(placed: list[Placed], side: int, as_deepseek: bool) -> Entries:
    tensors: Entries = {}
    for each in placed:
        if not each.matrices:
            raise ValueError(
                f"The model's files hold {each.in_files} as one stack, which compressed-tensors "
                "has no layout for. To save it, quantize with 'experts' in skip; or, for gpt-oss, "
                "quantize the experts alone, to 'mxfp4'."
            )
        layer, format = each.layer, each.scheme.scheme.weight
        states: Any = experts_states(layer) if isinstance(layer, Experts) else [linear_state(layer)]
        for name, state in zip(each.matrices, states, strict=True):
            if format.block == SQUARE_BLOCK:
                state["weight_scale"] = blocks.divided(state, side)
            written = (
                fp8.entries(state) if as_deepseek else compressed_tensors.entries(state, format)
            )
            tensors |= _under(name, written)
    return tensors


def _scale_format(layers: list[Linear | Experts]) -> dict[str, str]:
    """A config has one `scale_fmt`, for all layers that can follow it."""
    rules = {layer.power_of_two_scales for layer in layers if SCHEMES[layer.format].power_of_two}
    if len(rules) > 1:
        raise ValueError(
            "model has layers with and without power_of_two_scales. A checkpoint has one "
            "scale_fmt, so all layers with block scales must agree."
        )
    return {"scale_fmt": "ue8m0"} if any(rules) else {}


def _unfusable(placed: list[Placed], ignore: set[str]) -> list[str]:
    """vLLM's names for the layers that it would join from different schemes."""
    schemes = dict.fromkeys(ignore) | {each.in_files: each.scheme for each in placed}
    found = []
    for parent in sorted({each.in_files.rpartition(".")[0] for each in placed}):
        for fused, parts in _FUSED.items():
            names = [f"{parent}.{part}" for part in parts]
            if all(map(schemes.__contains__, names)) and not compressed_tensors.are_alike(
                map(schemes.get, names)
            ):
                found.append(f"{parent}.{fused}")
    if found:
        logger.warning(
            "vLLM will refuse this checkpoint: it cannot fuse q, k and v, or gate and up, of "
            "different formats, as in %s.",
            found[0],
        )
    return found


def _under(name: str, entries: Entries) -> Entries:
    return {f"{name}.{key}": entry for key, entry in entries.items()}


def _each_expert(stack: str) -> str:
    return rf"re:{re.escape(stack)}\.\d+\.\w+$"


def _whole_side(layers: Iterable[Linear | Experts], inputs_only: bool = False) -> int:
    """The side of the largest square block that divides `BLOCK` and the sizes of every weight."""
    sizes = [BLOCK]
    for layer in layers:
        if isinstance(layer, Experts):
            sizes += layer.hidden_size, layer.intermediate_size
        else:
            sizes += layer.in_features, BLOCK if inputs_only else layer.out_features
    return math.gcd(*sizes)


def _obstacle(layers: Collection[Linear | Experts]) -> str | None:
    experts = {layer.format for layer in layers if isinstance(layer, Experts)}
    for name in sorted(experts):
        if SCHEMES[name].weight.block == SQUARE_BLOCK:
            return f"{name!r} experts beside static scales or layers of another format"
        if SCHEMES[name].weight.element.packing > 1 and len(experts) > 1:
            return f"{name!r} experts beside experts of another format"
    mx = [layer for layer in layers if SCHEMES[layer.format].weight.is_mx]
    if _whole_side(mx, inputs_only=True) % MX_BLOCK:
        return f"MX layers with an input size that is no multiple of {MX_BLOCK}"
    return None
