"""The quantizer through which diffusers loads and saves."""

from typing import Any

from torch.nn.modules.module import register_module_module_registration_hook

from qgemm._convert import METHOD
from qgemm._integrations.diffusers.projections import quantize_fused_projection
from qgemm._integrations.diffusers.quantizer import Config, Quantizer


def register(registry: Any) -> None:
    registry.AUTO_QUANTIZER_MAPPING[METHOD] = Quantizer
    registry.AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD] = Config
    register_module_module_registration_hook(quantize_fused_projection)  # type: ignore[arg-type]
