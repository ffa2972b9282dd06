"""`quant_method: "modelopt"`, NVIDIA's layout: NVFP4 layers, FP8 ones by tensor, or both."""

from typing import Any

import torch

from qgemm._checkpoints.reader import LayerScheme, Reader, require
from qgemm._checkpoints.tensors import Stored
from qgemm._core.checks import FLOATS
from qgemm._core.formats import Format

METHODS = ("modelopt", "modelopt_fp4")

_NVFP4 = LayerScheme("nvfp4", static=True)  # its input's scale is stored, and goes unused
_SCHEMES = {"NVFP4": _NVFP4, "W4A16_NVFP4": _NVFP4, "FP8": LayerScheme("fp8", static=True)}


class _Reader(Reader):
    def scheme_of(self, stored: Stored, name: str) -> LayerScheme:
        """The dtype of the codes tells which of the config's schemes it is."""
        dtype, layers = getattr(stored.get("weight"), "dtype", None), self.targets.values()
        return max(layers, key=lambda layer: layer.scheme.weight.dtype == dtype)

    def codes_key(self, format: Format) -> str:
        return "weight"

    def global_scale(self, stored: Stored) -> torch.Tensor:
        return stored.read(["weight_scale_2"], FLOATS, [(), (1,)]).float()


def read(config: dict[str, Any]) -> Reader:
    settings = config.get("quantization") or config  # as hf_quant_config.json nests them
    require(settings, "quant_algo", *_SCHEMES, "MIXED_PRECISION")
    is_mixed, targets = settings["quant_algo"] not in _SCHEMES, {}
    for name, layer in settings["quantized_layers"].items() if is_mixed else [("", settings)]:
        within = f"quantized_layers.{name}." * is_mixed
        require(layer, "quant_algo", *_SCHEMES, within=within)
        targets[layer["quant_algo"]] = _SCHEMES[layer["quant_algo"]]
    if not targets:
        raise KeyError("quantized_layers")
    has_fp8_cache = settings.get("kv_cache_quant_algo") == "FP8"
    return _Reader(targets, kept={"kv_cache_scheme": "static"} if has_fp8_cache else {})
