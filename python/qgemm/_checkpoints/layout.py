"""Puts a model's quantized layers in the layout that other readers can take them in."""

import logging
import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

from torch import Tensor

from qgemm._checkpoints import blocks, compressed_tensors, fp8, gpt_oss
from qgemm._checkpoints.reader import PRODUCER, LayerScheme
from qgemm._checkpoints.tensors import GLOBAL_SCALE, ORDER, State
from qgemm._core.formats import BLOCK, E4M3, MX_BLOCK, SCHEMES, SQUARE_BLOCK
from qgemm.nn import Experts, Linear, StaticLinear

logger = logging.getLogger("qgemm.hf")

# The layers that vLLM joins into one, by its name for that.
_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
}

# The models whose files hold stacks, and whose experts vLLM takes one by one as well. In gpt-oss it
# would pass over them without a word.
_VLLM_STACKS = ("gemma4", "granitemoe", "qwen3_vl_moe")
# The tensors of a `Conv1D` that qgemm saves as [in, out], which is how other readers take them.
CONV1D_TRANSPOSED = ("weight", "weight_scale_inv")


class Placed(NamedTuple):
    """A quantized layer, which may be on the meta device, its names, and its tensors."""

    layer: Linear | Experts
    in_model: str
    in_files: str
    matrices: list[str]  # the files' name for each
    read: Callable[[], Iterable[tuple[State, int]]]  # each one's tensors and K
    # What transformers makes of the matrices: an `nn.Linear` each, a `Conv1D`, a stack of floats,
    # or nothing, since it reads these experts only from a stack.
    read_as: Literal["linear", "conv1d", "stack", "nothing"]

    @property
    def scheme(self) -> LayerScheme:
        return layer_scheme(self.layer)

    @property
    def targets(self) -> list[str]:
        """transformers finds the experts' scheme by a pattern that names them."""
        if not isinstance(self.layer, Experts):
            return [self.in_model, self.in_files]
        in_model = [self.in_model] * (self.read_as == "linear")
        return [*map(_each_expert, dict.fromkeys([self.in_files, *in_model]))]


def layer_scheme(layer: Linear | Experts) -> LayerScheme:
    """`scale_fmt` is apart from it."""
    name = (layer if isinstance(layer, Linear) else layer.down_proj)._scheme_name
    ordered = any(key.endswith(ORDER) for key, _ in layer.named_buffers())
    return LayerScheme(
        layer.format if layer.power_of_two_scales else name,
        isinstance(layer, StaticLinear),
        ordered,
    )


def is_packed(layer: Linear | Experts) -> bool:
    return compressed_tensors.is_packed(layer_scheme(layer).scheme)


def lay_out(
    placed: list[Placed],
    ignore: set[str],
    stacks: list[str],
    kept: dict[str, Any],
    model_type: str,
    multiply: bool,
) -> tuple[Iterator[tuple[str, Tensor]], dict[str, Any]]:
    """The layers' tensors by their names in the files, a layer at a time, and the config.

    `ignore` names the float matrices, and `stacks` the float experts. `kept` is as `Reader` has it,
    and `multiply` as `compressed_tensors.describe` takes it. The config is complete once the
    tensors have run out.
    """
    layers, used = [each.layer for each in placed], {each.scheme for each in placed}
    experts = [layer for layer in layers if isinstance(layer, Experts)]
    common = kept | _scale_format(layers) | {"producer": {"name": PRODUCER}}
    is_whole = experts == layers and _whole_side(layers) >= MX_BLOCK
    if model_type == "gpt_oss" and used == {gpt_oss.WRITTEN} and is_whole:
        return _stacks(placed), gpt_oss.describe(sorted(ignore)) | common

    # transformers reads stacked experts with block scales only in DeepSeek's layout, and a `Conv1D`
    # only if that layout has it decode every weight as it loads.
    kinds = {each.read_as for each in placed}
    decodes = "conv1d" in kinds and used in ({fp8.WRITTEN}, {fp8.BY_ROW})
    as_deepseek = decodes or (kinds - {"linear"} == {"stack"} and used == {fp8.WRITTEN})
    blocked = [each.layer for each in placed if each.scheme.scheme.weight.block == SQUARE_BLOCK]
    side = _whole_side(blocked, inputs_only=not as_deepseek)
    if as_deepseek:
        config = fp8.describe(sorted({*ignore, *stacks}), side if blocked else None, decodes)
        config |= common
        return _entries(placed, ignore, side, config), config

    schemes = {name: each.scheme for each in placed for name in each.targets}
    # vLLM asks for the scheme of each expert, even if the files hold them as one stack.
    ignore = ignore | set(map(_each_expert, stacks))
    config = compressed_tensors.describe(schemes, sorted(ignore), side, multiply) | common
    compressed_tensors.restore_kept(config)
    if obstacle := _obstacle(placed):
        and_vllm = "nothing" in kinds and not model_type.startswith(_VLLM_STACKS)
        cause = f"{'vLLM and ' * and_vllm}transformers cannot read {obstacle}"
        logger.warning("qgemm will load this checkpoint, but %s.", cause)
        cause += ": open this with qgemm.hf.from_pretrained"
        compressed_tensors.stop_transformers(config, cause, and_vllm)
    return _entries(placed, ignore, side, config), config


def _stacks(placed: list[Placed]) -> Iterator[tuple[str, Tensor]]:
    for each in placed:
        states = [state for state, _ in each.read()]
        yield from _under(each.in_files, gpt_oss.entries(states))


def _entries(
    placed: list[Placed], ignore: set[str], side: int, config: dict[str, Any]
) -> Iterator[tuple[str, Tensor]]:
    as_deepseek, global_scales = config["quant_method"] in fp8.METHODS, {}
    for each in placed:
        scheme = each.scheme.scheme
        for name, (state, k) in zip(each.matrices, each.read(), strict=True):
            if scheme.weight.block == SQUARE_BLOCK:
                state["weight_scale"] = blocks.divided(
                    state["weight_scale"], side, len(state["weight"]), k
                )
            if GLOBAL_SCALE in state:
                global_scales[name] = float(state[GLOBAL_SCALE][0])
            state = (
                fp8.entries(state)
                if as_deepseek
                else compressed_tensors.entries(name, state, scheme, k)
            )
            if each.read_as == "conv1d":
                state |= {key: state[key].t() for key in state.keys() & CONV1D_TRANSPOSED}
            yield from _under(name, state)
    if (unfusable := _unfusable(placed, ignore, global_scales)) and not as_deepseek:
        compressed_tensors.stop_vllm(config, unfusable)


def _scale_format(layers: list[Linear | Experts]) -> dict[str, str]:
    """A config has one `scale_fmt`, for all layers that can follow it."""
    rules = {layer.power_of_two_scales for layer in layers if SCHEMES[layer.format].power_of_two}
    if len(rules) > 1:
        raise ValueError(
            "model has layers with and without power_of_two_scales. A checkpoint has one "
            "scale_fmt, so all layers with block scales must agree."
        )
    return {"scale_fmt": "ue8m0"} if any(rules) else {}


def _unfusable(placed: list[Placed], ignore: set[str], scales: dict[str, float]) -> list[str]:
    """vLLM's names for the layers that it would join from different schemes or global scales."""
    layers = dict.fromkeys(ignore) | {each.in_files: each for each in placed}
    joined = {
        f"{parent}.{fused}": [layers[f"{parent}.{part}"] for part in parts]
        for parent in sorted({each.in_files.rpartition(".")[0] for each in placed})
        for fused, parts in _FUSED.items()
        if all(f"{parent}.{part}" in layers for part in parts)
    }
    joined |= {each.targets[0]: [each] for each in placed if isinstance(each.layer, Experts)}
    found = [name for name, parts in joined.items() if not _are_fusable(parts, scales)]
    if found:
        logger.warning(
            "vLLM will refuse this checkpoint: it cannot fuse q, k and v, or gate and up, of "
            "different formats or global scales, as in %s.",
            found[0],
        )
    return found


def _are_fusable(parts: list[Placed | None], scales: dict[str, float]) -> bool:
    if not compressed_tensors.are_alike(each and each.scheme for each in parts):
        return False
    found = [scales.get(name) for each in parts if each for name in each.matrices]
    if parts[0] is not None and isinstance(parts[0].layer, Experts):
        return not parts[0].layer.gated or found[0::3] == found[1::3]
    return len(set(found)) <= 1


def _under(name: str, state: State) -> Iterator[tuple[str, Tensor]]:
    return ((f"{name}.{key}", tensor) for key, tensor in state.items())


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


def _obstacle(placed: list[Placed]) -> str | None:
    """What transformers would fail on or misread."""
    for each in placed:
        if each.read_as == "nothing":
            return f"{each.in_files} in codes, but only as one stack of floats"
        if each.read_as == "conv1d":
            return "quantized Conv1D layers, unless all layers are 'fp8' or all are 'fp8_block'"
    experts = dict.fromkeys(each.scheme for each in placed if each.read_as == "stack")
    for layer in experts:
        format, name = layer.scheme.weight, layer.scheme.base
        if layer == fp8.WRITTEN:
            return f"{name!r} experts beside static scales or layers of another format"
        if format.element is E4M3 and format.block:
            return f"{name!r} experts with scales by group or block"
        if format.zero_points or format.global_scale or layer.ordered:
            return f"{name!r} experts, which have zero points, global scales or an activation order"
        if compressed_tensors.is_packed(layer.scheme) and len(experts) > 1:
            return f"{name!r} experts beside experts of another format"
    for each in placed:
        rows, group = each.scheme.scheme.weight.block or (0, 1)
        if rows == 1 and _whole_side([each.layer], inputs_only=True) % group:
            return f"{each.layer.format!r} layers with an input size that is no multiple of {group}"
    return None
