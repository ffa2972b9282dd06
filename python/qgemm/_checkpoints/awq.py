"""`quant_method: "awq"`: as GPTQ, but `qweight` too is packed along N, even columns first."""

from typing import Any

from torch import Tensor

from qgemm._checkpoints import gptq, packed
from qgemm._checkpoints.reader import Reader, require
from qgemm._checkpoints.tensors import Shape, Stored
from qgemm._core.formats import Format

METHODS = ("awq",)


class AwqReader(gptq.GptqReader):
    def shape(self, stored: Stored, format: Format) -> Shape:
        k, words = stored.read(["qweight"], packed.WORD).shape
        return words * 32 // format.element.bits, k

    def codes_shape(self, shape: Shape, format: Format) -> Shape:
        return shape[1], packed.words(shape[0], format)

    def codes(self, words: Tensor, shape: Shape, format: Format) -> Tensor:
        return self.along_n(words, shape[0], format).t().contiguous()

    def along_n(self, words: Tensor, n: int, format: Format) -> Tensor:
        values = packed.unpack(words, 8 * words.shape[1], format)
        return values.unflatten(1, (-1, 2, 4)).transpose(2, 3).flatten(1)[:, :n]


def read(config: dict[str, Any]) -> Reader:
    for key in ("version", "format"):
        require(config, key, None, "gemm", "GEMM")
    settings = {
        "bits": config.get("bits", config.get("w_bit")),
        "group_size": config.get("group_size", config.get("q_group_size")),
        "sym": not config.get("zero_point", True),
    }
    require(settings, "bits", 4)
    return AwqReader({"Linear": gptq.scheme(settings)})
