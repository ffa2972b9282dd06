"""`Reader`: what a checkpoint's config says of its layers, and how their tensors are read."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qgemm._checkpoints import blocks
from qgemm._checkpoints.tensors import GLOBAL_SCALE, Matrix, Shape, State, Stored
from qgemm._convert import Formats, format_patterns
from qgemm._core.checks import FLOATS
from qgemm._core.formats import ALL_SCHEMES, BLOCK, MX_SCALES, SCHEMES, SQUARE_BLOCK, Format, Scheme
from qgemm._core.sizes import ceil_div

PRODUCER = "qgemm"
PACKED = "weight_packed"  # the name of codes that share their bytes, in place of "weight"

_WEIGHT_SCALES = ("weight_scale", "weight_scale_inv")  # both are multipliers
_INPUT_SCALES = ("input_scale", "activation_scale")
_INTEGERS = (torch.int8, torch.int32, torch.int64)
_LOADABLE = (
    "qgemm loads 16-bit checkpoints; compressed-tensors with FP8, INT8, INT4, NVFP4 or MX weights; "
    "quant_method 'fp8' with scales by tensor or 128 x 128 block; 'mxfp4'; 'gptq' and "
    "'auto-round' with 4 or 8 bits, and 'awq' with 4, by channel or in groups of 32, 64 or 128; "
    "and 'modelopt' with NVFP4 or FP8."
)


class LayerScheme(NamedTuple):
    format: str  # a key of ALL_SCHEMES
    static: bool = False  # whether the input's scale is in the checkpoint
    ordered: bool = False  # whether the checkpoint gives each column's group: activation order

    @property
    def scheme(self) -> Scheme:
        return ALL_SCHEMES[self.format]


@dataclasses.dataclass
class Reader:
    """It reads tensors as compressed-tensors names them. A family that differs subclasses it."""

    targets: dict[str, LayerScheme]  # by a layer's name, "re:" and a pattern, or "Linear"
    ignore: Sequence[str] = ()
    side: int = BLOCK  # of a square block of scales in the files
    kept: dict[str, Any] = dataclasses.field(default_factory=dict)  # keys that a save repeats

    def __post_init__(self) -> None:
        self.patterns = checked([target for target in self.targets if target.startswith("re:")])

    def scheme_of(self, stored: Stored, name: str) -> LayerScheme:
        """That of a quantized layer that the model calls `name`. The narrowest target wins."""
        names = stored.name, name
        if not any(matches(name, target) for target in self.ignore for name in names):
            for target in (*names, *self.patterns):
                if target in self.targets and any(matches(name, target) for name in names):
                    return self.targets[target]
            if "Linear" in self.targets:
                return self.targets["Linear"]
        raise ValueError(
            f"{stored.name} is quantized, but config.json ignores it or has no scheme."
        )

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
        return has_codes or any(key in stored for key in (PACKED, *_WEIGHT_SCALES))

    def shape(self, stored: Stored, format: Format) -> Shape:
        """That of a weight that the model splits or joins, and so does not know."""
        n, width = stored.read([self.codes_key(format)], [format.dtype]).shape
        return n, width * format.element.packing

    def weight(self, stored: Stored, layer: LayerScheme, shape: Shape) -> Matrix:
        format, (n, k) = layer.scheme.weight, shape
        codes = stored.read(
            [self.codes_key(format)], [format.dtype], [(n, ceil_div(k, format.element.packing))]
        )
        state = {"weight": codes, "weight_scale": self.scales(stored, format, shape)}
        if format.global_scale:
            state[GLOBAL_SCALE] = self.global_scale(stored).expand(n)
        return Matrix(state, k)

    def codes_key(self, format: Format) -> str:
        return PACKED if format.element.packing > 1 else "weight"

    def global_scale(self, stored: Stored) -> Tensor:
        return stored.read([GLOBAL_SCALE], FLOATS, [(), (1,)]).float().reciprocal()

    def scales(self, stored: Stored, format: Format, shape: Shape) -> Tensor:
        grid = format.scale_shape(shape)
        if format.is_mx:
            return stored.read(_WEIGHT_SCALES[:1], MX_SCALES, [grid]).view(torch.uint8)
        if format.block and format.block_rows == 1:
            dtypes = [format.scale_dtype] if format.global_scale else FLOATS
            return stored.read(_WEIGHT_SCALES[:1], dtypes, [grid])
        allowed = [grid, grid[:1], (), (1,), (1, 1)]
        if is_square := format.block == SQUARE_BLOCK:
            allowed = [format.with_block((self.side, self.side)).scale_shape(shape)]
        scales = stored.read(_WEIGHT_SCALES, FLOATS + MX_SCALES, allowed)
        scales = (scales.view(MX_SCALES[1]) if scales.dtype in MX_SCALES else scales).float()
        if is_square:
            key = next(key for key in _WEIGHT_SCALES if key in stored)
            scales = blocks.merged(stored.path(key), scales, self.side)
        return scales.reshape(-1, grid[1]).expand(grid)

    def inputs(self, stored: Stored, layer: LayerScheme, needed: bool) -> State:
        """Any static scale and zero point of a layer's input. Some layers find their own."""
        if not layer.static:
            return {}
        if not needed:
            stored.used |= stored.keys() & {
                *_INPUT_SCALES,
                "input_zero_point",
                "input_global_scale",
            }
            return {}
        state = {"input_scale": stored.read(_INPUT_SCALES, FLOATS, [(), (1,)])}
        if layer.scheme.asymmetric:
            state["input_zero_point"] = stored.read(["input_zero_point"], _INTEGERS, [(), (1,)])
        return {key: tensor.view(1) for key, tensor in state.items()}

    def stack(self, stored: Stored, count: int, hidden: int, inner: int) -> list[Matrix]:
        """Each expert's gate, up and down in turn, from tensors that hold them all."""
        raise ValueError(f"{stored.name} holds quantized experts as one stack. {_LOADABLE}")


def is_own(config: dict[str, Any]) -> bool:
    """Whether qgemm wrote this `quantization_config`. Release 0.1.0's have the bare name."""
    producer = config.get("producer")
    return (producer.get("name") if isinstance(producer, dict) else producer) == PRODUCER


def block_shapes(config: dict[str, Any]) -> tuple[list[int], ...]:
    """Only in qgemm's own files do smaller blocks repeat the scales of whole ones."""
    return blocks.SHAPES if is_own(config) else blocks.SHAPES[-1:]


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
