"""`Reader`: what a checkpoint's config says of its layers, and how their tensors are read."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from qgemm._checkpoints import blocks, tiles
from qgemm._checkpoints.tensors import GLOBAL_SCALE, Matrix, Shape, State, Stored
from qgemm._convert import Formats, format_patterns
from qgemm._core.checks import FLOATS
from qgemm._core.formats import ALL_SCHEMES, BLOCK, MX_SCALES, SCHEMES, SQUARE_BLOCK, Format, Scheme
from qgemm._core.sizes import ceil_div

Result = TypeVar("Result")

PRODUCER = "qgemm"
PACKED = "weight_packed"  # the name of codes that share their bytes, in place of "weight"

# All are multipliers. Only the first two mean a weight's scale in any module that has them.
WEIGHT_SCALES = ("weight_scale", "weight_scale_inv", "scale", "scale_weight", "qscale_weight")
INPUT_SCALES = ("input_scale", "activation_scale", "scale_input", "qscale_act")
_CLIPPING = 16  # no calibration clips a weight by so much, and codes are thousands of times it
_INTEGERS = (torch.int8, torch.int32, torch.int64)
_LOADABLE = (
    "qgemm loads 16-bit checkpoints; compressed-tensors with FP8, INT8, INT4, NVFP4 or MX weights; "
    "quant_method 'fp8', 'mxfp8', 'fbgemm_fp8' and 'quark' with E4M3 or INT8; 'mxfp4'; 'gptq' and "
    "'auto-round' with 4 or 8 bits, and 'awq' with 4, by channel or in groups of 32, 64 or 128; "
    "and 'modelopt' with NVFP4, FP8 or MXFP8."
)


class LayerScheme(NamedTuple):
    format: str  # a key of ALL_SCHEMES
    static: bool = False  # whether the input's scale is in the checkpoint
    ordered: bool = False  # whether the checkpoint gives each column's group: activation order
    source: Format | None = None  # the weight's in the files, if no kernel has its tiles

    @property
    def scheme(self) -> Scheme:
        return ALL_SCHEMES[self.format]

    @property
    def stored(self) -> Format:
        return self.source or self.scheme.weight


@dataclasses.dataclass
class Reader:
    """It reads tensors as compressed-tensors names them. A family that differs subclasses it."""

    # By a layer's name or class, "re:" and a pattern, or "Linear" for all. Empty if the weights
    # are 16-bit, and only attention or its cache is quantized.
    targets: dict[str, LayerScheme]
    ignore: Sequence[str] = ()
    side: int = BLOCK  # of the blocks in qgemm's own files, which repeat the scales of whole ones
    kept: dict[str, Any] = dataclasses.field(default_factory=dict)  # keys that a save repeats
    others: Sequence[LayerScheme] = ()  # for a layer whose tensors do not fit its targets
    rounded: bool = False  # whether weights may be floats that are yet to be divided by the scales
    scales_by_output: bool = False  # whether a stack's [E, n, 1] scales are so, whatever its axes
    is_own: bool = False
    rounded_experts: Sequence[str] = ()  # targets that are saved as their values, with no scales

    def __post_init__(self) -> None:
        self.patterns = checked([target for target in self.targets if target.startswith("re:")])
        self._ignored = set(self.ignore)
        self._ignored_patterns = [target for target in self.ignore if target.startswith("re:")]

    def candidates(self, *names: str, kind: str = "Linear") -> list[LayerScheme]:
        """The schemes of the layer that has these `names` and class, narrowest target first."""

        def matching(patterns: list[str]) -> list[str]:
            return [each for each in patterns if any(matches(name, each) for name in names)]

        targets = (*names, *matching(self.patterns), kind, "Linear")
        found = [self.targets[target] for target in targets if target in self.targets]
        if not found or self._ignored.intersection(names) or matching(self._ignored_patterns):
            raise ValueError(
                f"{names[0]} is quantized, but config.json ignores it or has no scheme."
            )
        return list(dict.fromkeys([*found, *self.others]))

    def scheme_of(self, stored: Stored, name: str, kind: str, shape: Shape | None) -> LayerScheme:
        """Where targets overlap, the tensors tell which was meant."""
        first, *more = candidates = self.candidates(stored.name, name, kind=kind)

        def attempt(layer: LayerScheme) -> LayerScheme:
            trial = Stored(stored.name)
            trial.update(stored)
            self.weight(trial, layer, shape or self.shape(trial, layer.stored))
            self.inputs(trial, layer, needed=layer.scheme.activation is not None)
            trial.used.add("bias")
            if trial.unexplained():
                raise ValueError
            return layer

        try:
            return first_fit(candidates, attempt) if more else first
        except ValueError:
            return first  # reading by it names what is wrong

    def loaded_as(self, format: Formats, name: str) -> "Reader":
        """This reader, if `format` is among its own, or differs from one only in sparsity."""
        own = sorted({layer.scheme.base for layer in self.targets.values()})
        if set(format_patterns(format).values()) <= {*own, None}:
            return self
        twins = {
            target: layer._replace(format=format)
            for target, layer in self.targets.items()
            if isinstance(format, str)
            and layer.scheme.weight.name == SCHEMES[format].weight.name
            and layer.scheme.activation is SCHEMES[format].activation
        }
        if not twins:
            raise ValueError(f"format is {format!r}, but {name} is quantized already, to {own}.")
        return dataclasses.replace(self, targets=self.targets | twins)

    def is_quantized(self, stored: Stored) -> bool:
        has_codes = "weight" in stored and stored["weight"].itemsize == 1
        return has_codes or any(key in stored for key in (PACKED, *WEIGHT_SCALES[:2]))

    def is_rounded(self, weight: Tensor | None) -> bool:
        return self.rounded and weight is not None and weight.dtype in FLOATS

    def shape(self, stored: Stored, format: Format) -> Shape:
        """That of a weight that the model splits or joins, and so does not know."""
        if self.is_rounded(stored.get("weight")):
            n, k = stored.read(["weight"], FLOATS).shape
            return n, k
        n, width = stored.read([self.codes_key(format)], [format.dtype]).shape
        return n, width * format.element.packing

    def weight(self, stored: Stored, layer: LayerScheme, shape: Shape) -> Matrix:
        format, (n, k) = layer.stored, shape
        if self.is_rounded(stored.get("weight")):
            if format.zero_points or format.global_scale or layer.ordered:
                raise ValueError(
                    f"{stored.path('weight')} is in floats, under a scheme with zero points, "
                    "a global scale or an activation order. Such a weight must be compressed."
                )
            codes = stored.read(["weight"], FLOATS, [shape])
        else:
            width = ceil_div(k, format.element.packing)
            codes = stored.read([self.codes_key(format)], [format.dtype], [(n, width)])
        state = {"weight": codes, "weight_scale": self.scales(stored, format, shape)}
        if format.global_scale:
            state[GLOBAL_SCALE] = self.global_scale(stored).expand(n)
        return self.matrix(stored.path("weight"), layer, state, k)

    def matrix(self, path: str, layer: LayerScheme, state: State, k: int) -> Matrix:
        is_rounded, format = self.is_rounded(state["weight"]), layer.stored
        if is_rounded and not format.is_mx:
            reach = _CLIPPING * format.element.largest * state["weight_scale"].abs().max()
            if state["weight"][0].abs().max() > reach:
                raise ValueError(
                    f"{path} is in floats, far beyond the range of its scales. If those are its "
                    f"codes, they must be stored in {format.dtype}."
                )
        return Matrix(state, k, functools.partial(_decoded, layer, is_rounded))

    def codes_key(self, format: Format) -> str:
        return PACKED if format.element.packing > 1 else "weight"

    def global_scale(self, stored: Stored) -> Tensor:
        return stored.read([GLOBAL_SCALE], FLOATS, [(), (1,)]).float().reciprocal()

    def scales(self, stored: Stored, format: Format, shape: Shape) -> Tensor:
        grid = format.scale_shape(shape)
        if format.is_mx:
            return as_held(stored.read(WEIGHT_SCALES, MX_SCALES, [grid]), format)
        if format.global_scale:
            return stored.read(WEIGHT_SCALES[:1], [format.scale_dtype], [grid])
        allowed = [grid, grid[:1], (), (1,), (1, 1)]
        is_divided = format.block == SQUARE_BLOCK and self.side < BLOCK
        if format.block:
            found = format.with_block((self.side, self.side) if is_divided else None)
            rows, columns = found.scale_shape(shape)
            allowed = [(rows, columns), (rows, 1, columns, 1)]  # the latter is ModelOpt's
        scales = as_held(stored.read(WEIGHT_SCALES, FLOATS + MX_SCALES, allowed), format)
        if is_divided:
            key = next(key for key in WEIGHT_SCALES if key in stored)
            scales = blocks.merged(stored.path(key), scales.view(allowed[0]), self.side)
        return scales.reshape(-1, grid[1]).expand(grid)

    def inputs(self, stored: Stored, layer: LayerScheme, needed: bool) -> State:
        """Any static scale and zero point of a layer's input. Some layers find their own."""
        if not layer.static:
            return {}
        if not needed:
            stored.used |= stored.keys() & {
                *INPUT_SCALES,
                "input_zero_point",
                "input_global_scale",
            }
            return {}
        state = {"input_scale": stored.read(INPUT_SCALES, FLOATS, [(), (1,)])}
        if layer.scheme.asymmetric:
            state["input_zero_point"] = stored.read(["input_zero_point"], _INTEGERS, [(), (1,)])
        return {key: tensor.view(1) for key, tensor in state.items()}

    def stack(self, stored: Stored, count: int, hidden: int, inner: int) -> list[Matrix]:
        """Each expert's gate, up and down in turn, from gpt-oss's blocks."""
        raise ValueError(f"{stored.name} holds experts in MXFP4, but quant_method is not 'mxfp4'.")


def _decoded(layer: LayerScheme, is_rounded: bool, state: State) -> State:
    if is_rounded:
        format, scales = layer.stored, state["weight_scale"]
        scales = scales if format.is_mx else scales.masked_fill(scales == 0, 1)
        state["weight"] = format.encode(state["weight"].float(), scales, None, format.rule, False)
    return tiles.restated(state, layer.source, layer.scheme) if layer.source else state


def as_held(scales: Tensor, format: Format) -> Tensor:
    """Scales in the dtype that a layer has them in. MX's stay bytes, and groups' keep theirs."""
    if format.is_mx:
        return scales.view(torch.uint8)
    if scales.dtype in MX_SCALES:
        return scales.view(MX_SCALES[1]).float()
    return scales if format.block and format.groups else scales.float()


def first_fit(layers: Iterable[LayerScheme], attempt: Callable[[LayerScheme], Result]) -> Result:
    """The result of the first that `attempt` takes, or else the error of the first."""
    errors = []
    for layer in layers:
        try:
            return attempt(layer)
        except ValueError as error:
            errors.append(error)
    raise errors[0]


def in_tiles(layer: LayerScheme, tile: Shape) -> LayerScheme:
    """The 8-bit `layer` with a scale for each `tile` of its weight."""
    source = layer.scheme.weight.with_block(tile)
    scheme = tiles.scheme_for([source], layer.scheme.activation is not None)
    is_native = (scheme.weight.element, scheme.weight.block) == (source.element, tile)
    return layer._replace(format=scheme.name, source=None if is_native else source)


def tile_of(section: dict[str, Any], key: str, within: str = "") -> Shape | None:
    """A block's shape as `[128, 128]` or `"128x128"`, or a group's length."""
    if (value := section.get(key)) is None:
        return None
    sides = [1, value] if isinstance(value, int) else value
    sides = value.split("x") if isinstance(value, str) else sides
    if len(sides) != 2 or not all(str(side).isdecimal() and int(side) for side in sides):
        raise unsupported(within + key, value)
    return int(sides[0]), int(sides[1])


def is_own(config: dict[str, Any]) -> bool:
    """Whether qgemm wrote this `quantization_config`. Release 0.1.0's have the bare name."""
    producer = config.get("producer")
    return (producer.get("name") if isinstance(producer, dict) else producer) == PRODUCER


def own_side(config: dict[str, Any], shapes: Iterable[Any]) -> int:
    """Only in qgemm's own files do smaller blocks repeat the scales of whole ones."""
    smaller = (shape[0] for shape in shapes if shape in blocks.SHAPES and is_own(config))
    return int(next(smaller, BLOCK))


def matches(name: str, target: str) -> bool:
    return bool(re.match(target[3:], name)) if target.startswith("re:") else name == target


def checked(targets: list[str]) -> list[str]:
    if not isinstance(targets, list):
        raise TypeError(f"{targets!r} is not a list")
    for target in targets:
        matches("", target)  # a bad pattern fails here, before any weight is read
    return targets


def require(section: dict[str, Any], key: str, *allowed: object, within: str = "") -> None:
    if section.get(key) not in allowed:
        raise unsupported(within + key, section.get(key))


def unsupported(key: str, value: object) -> ValueError:
    found = f"no {key}" if value is None else f"{key} {value!r:.80}"
    return ValueError(f"config.json has {found}. {_LOADABLE}")
