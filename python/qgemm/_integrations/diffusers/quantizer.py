"""Quantizes a float checkpoint as diffusers loads it, and loads the state dicts that it saved."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from diffusers.quantizers.base import DiffusersQuantizer
from diffusers.quantizers.quantization_config import QuantizationConfigMixin
from torch import Tensor, nn

from qgemm._convert import (
    METHOD,
    Formats,
    choose_layers,
    count_quantized_weights,
    dequantize_layers,
    describe_layers,
    format_patterns,
    replace_layer,
    skip_patterns,
)
from qgemm._core import checks
from qgemm._core.formats import SCHEMES
from qgemm.nn import holds_stacked_experts, is_float_linear, quantize_layer


class Config(QuantizationConfigMixin):
    """`qgemm.hf.QGemmConfig` without transformers. One from a folder has `layers`."""

    def __init__(
        self, format: Formats = "fp8", skip: Iterable[str] = ("lm_head",), fuse: bool = False
    ) -> None:
        self.quant_method: Any = METHOD
        self.format, self.skip = format_patterns(format), skip_patterns(skip)
        self.layers: Any = None  # for each format, the names of those that have it

    @classmethod
    def from_dict(cls, config_dict: Any, *args: Any, **kwargs: Any) -> "Config":
        config = cls(**{key: config_dict[key] for key in ("format", "skip") if key in config_dict})
        config.layers = config_dict.get("layers")
        return config

    def to_dict(self) -> dict[str, Any]:
        asked = {"format": self.format, "skip": list(self.skip)}
        return {
            "quant_method": METHOD.value,
            **(asked if self.layers is None else {"layers": self.layers}),
        }

    to_diff_dict = to_dict


class Quantizer(DiffusersQuantizer):
    is_serializable = is_trainable = is_compileable = use_keep_in_fp32_modules = True
    supports_parallel_loading = False

    def __init__(self, quantization_config: Any, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self._saved = getattr(quantization_config, "layers", None)
        self._model: Any = None  # while it loads
        self._device_map: Any = None
        self._keys: list[str] = []  # of the checkpoint
        self._formats: dict[str, str] = {}  # of the float layers that are yet to be quantized
        self._missing: dict[str, set[str]] = {}  # the keys that each saved layer still waits for
        self._found: dict[str, dict[str, Tensor]] = defaultdict(dict)

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        self._device_map = device_map  # it is called again once "auto" is resolved
        if isinstance(device_map, dict) and "disk" in device_map.values():
            raise ValueError(
                "device_map puts part of the model on disk, where diffusers cannot keep quantized "
                "layers. It must name only devices."
            )

    def maybe_update_loaded_keys(self, loaded_keys: list[str], *args: Any) -> list[str]:
        self._keys = loaded_keys
        return loaded_keys

    def _process_model_before_weight_loading(
        self, model: Any, keep_in_fp32_modules: Iterable[str] | None = None, **kwargs: Any
    ) -> None:
        self._model, config, wide = model, self.quantization_config, {*(keep_in_fp32_modules or ())}
        if self._saved is None:
            skip = (*config.skip, *wide, *(f"{name}.*" for name in wide))  # type: ignore[attr-defined]
            chosen = choose_layers(model, config.format, skip)  # type: ignore[attr-defined]
            self._formats = {names[0]: format for names, format in chosen if len(names) == 1}
            return
        modules: Any = dict(model.named_modules())
        for format, names in self._saved.items():
            checks.one_of("A format in the quantization_config", format, tuple(SCHEMES))
            for name in names:
                if not (
                    is_float_linear(layer := modules.get(name)) or holds_stacked_experts(layer)
                ):
                    raise ValueError(f"The quantization_config names {name}, which is no layer.")
                new = quantize_layer(layer.float() if wide & {*name.split(".")} else layer, format)
                replace_layer(model, name, new)
                self._missing[name] = {f"{name}.{key}" for key in new.state_dict()}
        if lacked := set().union(*self._missing.values()) - set(self._keys):
            raise ValueError(f"The checkpoint has no {min(lacked)}.")

    def maybe_update_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Takes the saved layers' tensors, whose scales diffusers would cast."""
        rest = dict(state_dict)
        for name, keys in list(self._missing.items()):
            found = self._found[name]
            found |= {key.removeprefix(f"{name}."): rest.pop(key) for key in keys if key in rest}
            if len(found) == len(keys):
                self._fill(name, self._found.pop(name))
                del self._missing[name]
        return rest

    def _fill(self, name: str, state: dict[str, Tensor]) -> None:
        layer, places = self._model.get_submodule(name), self._device_map or {"": "cpu"}
        owners = [owner for owner in places if not owner or f"{name}.".startswith(f"{owner}.")]
        dtypes = {key: parameter.dtype for key, parameter in layer.named_parameters()}
        device = places[max(owners, key=len)]
        state = {key: t.to(device, dtypes.get(key, t.dtype), copy=True) for key, t in state.items()}
        try:
            layer.load_state_dict(state, assign=True)
        except RuntimeError as error:
            raise ValueError(f"The checkpoint's {name} does not fit the model. {error}") from error

    def check_if_quantized_param(
        self, model: Any, param_value: Tensor, param_name: str, *args: Any, **kwargs: Any
    ) -> bool:
        return param_name.rpartition(".")[0] in self._formats

    def create_quantized_param(
        self, model: Any, value: Tensor, key: str, device: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Give the float layer this parameter, and replace it once it has them all."""
        name, _, attribute = key.rpartition(".")
        layer = model.get_submodule(name)
        layer._parameters[attribute] = nn.Parameter(value.to(device), False)
        if not any(parameter.is_meta for parameter in layer.parameters()):
            replace_layer(model, name, quantize_layer(layer, self._formats.pop(name)))

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        if lacked := [*self._formats, *self._missing]:
            raise ValueError(f"The checkpoint lacks a tensor of {lacked[0]}.")
        self._model, self._keys = None, []
        model.is_quantized = False  # or diffusers refuses `.half()` and `.to(dtype)`
        count_quantized_weights(model)
        describe_layers(model)

    def dequantize(self, model: Any) -> Any:
        return dequantize_layers(model)

    def remove_quantization_config(self, model: Any) -> None:
        del model.hf_quantizer, model.quantization_method
