"""qgemm's quantizer for transformers' `from_pretrained`.

The float model stays on the meta device, and each layer is replaced as its tensors come up. So no
more than one layer's weights ever exist in 16 bits.
"""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.integrations.accelerate import get_device
from transformers.modeling_utils import load_state_dict
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from qgemm._checkpoints import (
    Reader,
    read_tensors,
)
from qgemm._convert import (
    METHOD,
    Formats,
    count_quantized_weights,
    dequantize_layers,
    format_patterns,
    fuse_layers,
    replace_layer,
    skip_patterns,
)
from qgemm._core.formats import SCHEMES
from qgemm._integrations.transformers.names import Names
from qgemm._integrations.transformers.offloading import Offloaded, is_offloaded
from qgemm._integrations.transformers.plan import Plan
from qgemm.nn import Experts, Linear, is_sharded, parallel, quantize_layer


class Request(NamedTuple):
    """What `qgemm.hf.from_pretrained` tells the quantizer beside its config."""

    reader: Reader | None  # None for a 16-bit checkpoint
    device: torch.device | None  # in place of a `device_map`, which needs accelerate


@register_quantization_config(METHOD)
class QGemmConfig(QuantizationConfigMixin):
    """As the `quantization_config` of transformers' `from_pretrained`, it quantizes as it loads.

    Args:
        format: any that `qgemm.nn.quantize_model` takes, or a mapping from patterns to formats.
        skip: patterns for layers to leave in floats, as that function takes them.
        fuse: as that function's.
    """

    def __init__(
        self, format: Formats = "fp8", skip: Iterable[str] = ("lm_head",), fuse: bool = False
    ) -> None:
        patterns = format_patterns(format)
        self.quant_method: Any = METHOD
        self.format = format if isinstance(format, str) else patterns
        self.skip, self.fuse = skip_patterns(skip), fuse
        self._request: Request | None = None

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        settings = {key: value for key, value in config_dict.items() if key != "quant_method"}
        return super().from_dict(settings, *args, **kwargs)

    def to_dict(self) -> dict[str, Any]:
        settings = {"quant_method": METHOD.value, "format": self.format, "skip": list(self.skip)}
        return settings | ({"fuse": True} if self.fuse else {})


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    quantization_config: QGemmConfig
    is_compileable = is_trainable = True

    def __init__(self, quantization_config: QGemmConfig, **kwargs: Any) -> None:
        # Only so does transformers read a tensor when it is needed, and not all of them ahead.
        super().__init__(quantization_config, **kwargs | {"pre_quantized": False})
        self._request, quantization_config._request = quantization_config._request, None
        self._plan: Any = None  # while the model loads
        self._offloaded: list[Offloaded] = []
        # What the checkpoint had that qgemm does not use, for the next save.
        self.kept_tensors: dict[str, Tensor] = {}
        self.kept_settings: dict[str, Any] = {}

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return False  # by transformers' own method, which `redirect_saves` bypasses

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        self._device_map = device_map  # it is called again once "auto" is resolved

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        _check_distribution(getattr(model.config, "distributed_config", None))
        self._opened = model, kwargs.get("checkpoint_files") or []

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        (model, paths), config = vars(self).pop("_opened"), self.quantization_config
        tensors = read_tensors(path for path in paths if path.endswith(".safetensors"))
        for path in (path for path in paths if path.endswith(".bin")):
            tensors |= load_state_dict(path)  # which maps it too
        names, reader = Names(model, weight_conversions), self._request and self._request.reader
        self._plan = plan = Plan(names, tensors, reader, config.format, config.skip)
        if self._request is not None:
            plan.check_complete()
        plan.check_values()
        self.kept_tensors, self.kept_settings = plan.cache_scales, reader.kept if reader else {}
        claims = {names.renamed(path): key for path, key in plan.claims.items()}
        return [_Build(self, claims), *weight_conversions]

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return self._plan is not None and self._plan.owners.get(param_name) in self._plan.schemes

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        if not self.param_needs_quantization(model, param_name) or param_name.endswith("bias"):
            return param.element_size()
        format = self._plan.schemes[self._plan.owners[param_name]].weight
        return float(format.element.bits / 8 * (5 / 8 if format.sparse else 1))  # with its metadata

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize(self)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        # Of the layers that one tensor is split into, transformers asks only about the first.
        for name in list(self._plan.schemes):
            self.quantize_if_loaded(name, {})
        while self._offloaded:
            self._offloaded.pop().install(model)
        self._plan = self._request = None
        count_quantized_weights(model)
        if self.quantization_config.fuse:
            fuse_layers(model)
        # With these set, transformers refuses `.half()`, and some models take another path.
        model.is_quantized = False
        for module in model.modules():
            getattr(getattr(module, "config", None), "__dict__", {}).pop("_is_quantized", None)
        if not any(isinstance(module, Linear | Experts) for module in model.modules()):
            self.remove_quantization_config(model)  # so that transformers saves it

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        return dequantize_layers(model).to(dtype)

    def build(self, key: str, missing: set[str]) -> dict[str, Tensor]:
        """Run the plan's builder for `key`, and return the tensors for transformers to set."""
        built = self._plan.builders.pop(key)(self._device(key))
        if not isinstance(built, Linear | Experts):
            return {key: _own_shard(self._plan.model, key, t) for key, t in built.items()}
        if self.kept_settings.get("scale_fmt") == "ue8m0" and SCHEMES[built.format].power_of_two:
            built.power_of_two_scales = True
        name = self._plan.owners[key]
        missing.difference_update(self._plan.names.tensors_of(name))
        return self._replace(name, built)

    def quantize_if_loaded(self, name: str, parameters: dict[str, Tensor]) -> dict[str, Tensor]:
        """Give the float layer `name` these `parameters`, and replace it once it has them all."""
        model = self._plan.model
        for key, tensor in parameters.items():
            owner, _, attribute = key.rpartition(".")
            tensor, hollow = tensor.to(self._device(key)), model.get_parameter(key)
            if isinstance(hollow, DTensor):  # transformers has read only this rank's shard
                layout: Any = {"shape": hollow.shape, "stride": hollow.stride()}
                tensor = DTensor.from_local(tensor, hollow.device_mesh, hollow.placements, **layout)
            tensor = _loaded(nn.Parameter(tensor, requires_grad=False))
            setattr(model.get_submodule(owner), attribute, tensor)
        tensors = map(model.get_parameter, self._plan.names.tensors_of(name))
        if not all(hasattr(t, "_is_hf_initialized") and not t.is_meta for t in tensors):
            return {}
        layer = model.get_submodule(name)
        layer = parallel().whole_layer(layer) if is_sharded(layer) else layer
        return self._replace(name, quantize_layer(layer, self._plan.schemes[name].name))

    def _replace(self, name: str, layer: nn.Module) -> dict[str, Tensor]:
        """Return the tensors for transformers to offload."""
        model, (first, *_) = self._plan.model, self._plan.names.tensors_of(name)
        del self._plan.schemes[name]
        if is_offloaded(self._device_map, place := get_device(self._device_map, first)):
            for key in self._plan.names.tensors_of(name):
                owner, _, attribute = key.rpartition(".")
                hollow = nn.Parameter(self._plan.names.state[key], requires_grad=False)
                setattr(model.get_submodule(owner), attribute, _loaded(hollow))
            self._offloaded.append(offloaded := Offloaded(name, first, layer, place == "disk"))
            return offloaded.take_for_disk()
        floats = model.get_submodule(name)
        if isinstance(layer, Experts) and is_sharded(floats) and not parallel().can_shard(floats):
            raise ValueError(
                f"The plan cuts {name} in a way that quantized experts cannot follow. Give each "
                "rank whole experts, by ep_size, or put them in skip."
            )
        replace_layer(model, name, layer)
        for part in itertools.chain(layer.modules(), layer.parameters(), layer.buffers()):
            if not getattr(part, "is_meta", False):  # a norm that is yet to be loaded
                _loaded(part)
        return {}

    def _device(self, key: str) -> Any:
        chosen = self._request and self._request.device
        return chosen or get_device(self._device_map, key, valid_torch_device=True)


class _Quantize(ConversionOps):
    """Takes a float layer's tensors once transformers has converted them."""

    def __init__(self, quantizer: Quantizer) -> None:
        self.quantizer = quantizer

    def convert(self, input_dict: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        others = {}
        for key, value in input_dict.items():
            if not self.quantizer.param_needs_quantization(kwargs["model"], key):
                others[key] = value
                continue
            tensor = value[0] if isinstance(value, list) else value
            others |= self.quantizer.quantize_if_loaded(
                self.quantizer._plan.owners[key], {key: tensor}
            )
            kwargs["missing_keys"].discard(key)
        return others


class _Build(WeightConverter):
    """Stands for the tensors that the plan claims. It finds them by name, as they are too many."""

    def __init__(self, quantizer: Quantizer, claims: dict[str, str]) -> None:
        super().__init__(METHOD, METHOD, operations=[_Quantize(quantizer)])
        self.quantizer, self.claims = quantizer, claims

    def __deepcopy__(self, memo: Any) -> "_Build":
        return self  # transformers copies a converter for each tensor

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return (
            (self.claims[source_key], METHOD) if source_key in self.claims else (source_key, None)
        )

    def add_tensor(self, *args: Any) -> None:
        """The plan has mapped it already."""

    def convert(self, layer_name: str, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        return self.quantizer.build(layer_name, kwargs["loading_info"].missing_keys)


def _loaded(part: Any) -> Any:
    """Keep transformers from giving a module or a tensor its random initial values."""
    part._is_hf_initialized = True
    return part


def _own_shard(model: Any, key: str, whole: Tensor) -> Tensor:
    if not isinstance(hollow := model.get_parameter_or_buffer(key), DTensor):
        return whole
    shards = distribute_tensor(whole, hollow.device_mesh, hollow.placements, src_data_rank=None)
    return shards.to_local().clone()


def _check_distribution(config: Any) -> None:
    """These take hold of the float layers before any is quantized."""
    for key in ("fsdp_size", "dp_replicate_size", "pp_size"):
        if (size := getattr(config, key, None) or 1) > 1:
            raise ValueError(
                f"distributed_config has {key} {size}. A quantized model loads with tp_size and "
                "ep_size only. For FSDP, load it whole and then call fully_shard."
            )
