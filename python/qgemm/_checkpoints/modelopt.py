"""`quant_method: "modelopt"`, NVIDIA's layout: NVFP4, FP8 or MXFP8 layers, or a mix of them."""

from typing import Any

import torch

from qgemm._checkpoints.reader import LayerScheme, Reader, unsupported
from qgemm._checkpoints.tensors import Stored
from qgemm._core.checks import FLOATS
from qgemm._core.formats import Format

METHODS = ("modelopt", "modelopt_fp4", "modelopt_fp8", "modelopt_mxfp8", "modelopt_mixed")

_NVFP4 = LayerScheme("nvfp4", static=True)  # its input's scale is stored, and goes unused
_SCHEMES = {
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
    "FP8": LayerScheme("fp8", static=True),
    "FP8_PER_CHANNEL_PER_TOKEN": LayerScheme("fp8"),
    "FP8_PB_WO": LayerScheme("fp8_block"),  # whose inputs vLLM quantizes too
    "MXFP8": LayerScheme("mxfp8_e4m3"),
}


class _Reader(Reader):
    def candidates(self, *names: str, kind: str = "Linear") -> list[LayerScheme]:
        """The tensors tell which of the config's schemes it is."""
        return list(self.targets.values())

    def codes_key(self, format: Format) -> str:
        return "weight"

    def global_scale(self, stored: Stored) -> torch.Tensor:
        return stored.read(["weight_scale_2"], FLOATS, [(), (1,)]).float()


def read(config: dict[str, Any]) -> Reader:
    settings = config.get("quantization") or config  # as hf_quant_config.json nests them
    has_fp8_cache = settings.get("kv_cache_quant_algo") == "FP8"
    algorithm = _algorithm(settings, "MIXED_PRECISION", *["NONE"] * has_fp8_cache)
    algorithms = [algorithm] * (algorithm in _SCHEMES)
    if algorithm == "MIXED_PRECISION":
        layers = settings["quantized_layers"].items()
        algorithms = [_algorithm(each, within=f"quantized_layers.{name}.") for name, each in layers]
        if not algorithms:
            raise KeyError("quantized_layers")
    targets = {each: _SCHEMES[each] for each in algorithms}
    return _Reader(targets, kept={"kv_cache_scheme": "static"} if has_fp8_cache else {})


def _algorithm(settings: dict[str, Any], *also: str, within: str = "") -> str:
    found = str(settings.get("quant_algo")).upper()
    if found not in (*_SCHEMES, *also):
        raise unsupported(f"{within}quant_algo", settings.get("quant_algo"))
    return found
