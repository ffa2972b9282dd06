"""`quant_method: "gptq"`: `qweight` is [K, N] packed along K, and `qzeros` is packed along N."""

import dataclasses
import re
from typing import Any

from torch import Tensor

from qgemm._checkpoints import packed
from qgemm._checkpoints.reader import LayerScheme, Reader, require
from qgemm._checkpoints.tensors import ZERO_POINT, Matrix, Shape, State, Stored
from qgemm._core.checks import FLOATS
from qgemm._core.formats import SCHEMES, Format

METHODS = ("gptq",)

# These take 1 from all the zero points of a word at once, so that a 0 borrows from the next.
_BY_WORD = re.compile(r"gptqmodel:[0-6]\.")


@dataclasses.dataclass
class GptqReader(Reader):
    less_one: bool = False  # whether zero points are stored so, as in all but GPTQ's version 2
    by_word: bool = False  # whether the ones were taken from whole words

    def is_quantized(self, stored: Stored) -> bool:
        return "qweight" in stored or "qzeros" in stored

    def shape(self, stored: Stored, format: Format) -> Shape:
        words, n = stored.read(["qweight"], packed.WORD).shape
        return n, len(stored["g_idx"]) if "g_idx" in stored else words * 32 // format.element.bits

    def weight(self, stored: Stored, layer: LayerScheme, shape: Shape) -> Matrix:
        format, (n, k) = layer.scheme.weight, shape
        groups = format.scale_shape(shape)[1]
        state = {
            "weight": stored.read(["qweight"], packed.WORD, [self.codes_shape(shape, format)]),
            "weight_scale": stored.read(["scales"], FLOATS, [(groups, n)]).t(),
        }
        if format.zero_points or "qzeros" in stored:
            zeros = stored.read(["qzeros"], packed.WORD, [(groups, packed.words(n, format))])
            if format.zero_points:
                state[ZERO_POINT] = zeros
            # Exporters disagree on the convention, but neither value can mean anything else.
            elif (packed.middle(format) - packed.unpack(zeros, n, format) > 1).any():
                raise ValueError(f"{stored.path('qzeros')} has zero points. config.json has none.")
        if layer.ordered or "g_idx" in stored:
            state |= packed.order(stored, "g_idx", format, k)

        def decode(state: State) -> State:
            state["weight"] = self.codes(state["weight"], shape, format)
            if ZERO_POINT in state:
                words, largest = state[ZERO_POINT], 2 * packed.middle(format) - 1
                if self.less_one and self.by_word:
                    zeros = self.along_n(words + 0xFFFFFFFF // largest, n, format)
                else:
                    zeros = self.along_n(words, n, format) + self.less_one
                state[ZERO_POINT] = zeros.t() & largest
            return packed.from_unsigned(state, format)

        return Matrix(state, k, decode)

    def codes_shape(self, shape: Shape, format: Format) -> Shape:
        return packed.words(shape[1], format), shape[0]

    def codes(self, words: Tensor, shape: Shape, format: Format) -> Tensor:
        """Unsigned values, [N, K]."""
        return packed.unpack(words.t(), shape[1], format)

    def along_n(self, words: Tensor, n: int, format: Format) -> Tensor:
        return packed.unpack(words, n, format)


def read(config: dict[str, Any]) -> Reader:
    for key in ("checkpoint_format", "format"):
        require(config, key, None, "gptq", "gptq_v2")
    require(config, "is_marlin_format", None, False)
    require(config, "pack_dtype", None, "int32")
    # GPTQModel's settings by pattern. Those that start with "-:" are of 16-bit layers.
    targets = {
        f"re:{pattern.removeprefix('+:')}": scheme(config | changes, f"dynamic.{pattern}.")
        for pattern, changes in (config.get("dynamic") or {}).items()
        if not pattern.startswith("-:")
    }
    is_v2 = "gptq_v2" in (config.get("checkpoint_format"), config.get("format"))
    by_word = bool(_BY_WORD.search(str((config.get("meta") or {}).get("quantizer"))))
    return GptqReader(targets | {"Linear": scheme(config)}, less_one=not is_v2, by_word=by_word)


def scheme(settings: dict[str, Any], within: str = "") -> LayerScheme:
    """That of `bits`, `group_size`, `sym` and `desc_act`."""
    require(settings, "bits", 4, 8, within=within)
    require(settings, "sym", None, True, False, within=within)
    asymmetric = settings.get("sym") is False
    base = SCHEMES["w8a16" if settings["bits"] == 8 else "w4a16_asym" if asymmetric else "w4a16"]
    require(settings, "group_size", -1, *base.weight.groups, within=within)
    size = int(settings["group_size"])
    variant = base.with_block(None if size < 0 else (1, size), asymmetric)
    assert variant is not None
    return LayerScheme(variant.name, ordered=bool(settings.get("desc_act")) and size > 0)
