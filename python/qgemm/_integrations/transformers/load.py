"""Loads a checkpoint into a model with quantized layers.

transformers builds the model and loads all that stays in floating point. For each weight that
does not, it is handed a hollow tensor, whose strides are zero, and the layer is then replaced by
one made from the files. So the model's weights never exist in 16 bits.
"""

import functools
import logging
import re
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from tqdm.auto import tqdm

from qgemm._checkpoints import blocks, files, layers
from qgemm._checkpoints.config import Scheme, Schemes, take_schemes
from qgemm._checkpoints.layers import COMPANIONS, PACKED, Stored
from qgemm._convert import Site, find_layers, log_exemptions
from qgemm._core.checks import FLOATS
from qgemm._integrations.transformers.names import Skeleton
from qgemm.nn import DOWN, GATE_UP, quantize_layer
from qgemm.nn._formats import layer_format

_DEFAULT_FORMAT = "fp8"
_CACHE_SCALES = (".k_scale", ".v_scale", ".kv_scale", ".k_zero_point", ".v_zero_point")
_OF_A_LAYER = ("weight", PACKED, "weight_scale")
_LAYER = re.compile(rf"(.+)\.(?:{'|'.join(_OF_A_LAYER)})")
_PACKED_STACK = re.compile(rf"(.+)\.(?:{GATE_UP}|{DOWN})_(?:blocks|scales)")

logger = logging.getLogger("qgemm.hf")


def load(
    name: str,
    format: str | None,
    device: torch.device | str | int | None,
    *,
    dtype: torch.dtype | None = None,
    dequantize: bool = False,
) -> Any:
    """`from_pretrained`. With `dequantize`, the model has the codes' values, and float layers."""
    if format is not None:
        layer_format(format)
    device = _present(device)  # before a download
    folder = files.folder_with(name, files.CONFIG, files.GENERATION_CONFIG)
    settings = files.read_config(folder)
    schemes = take_schemes(settings)
    if schemes is not None and format is not None:
        schemes = schemes.loaded_as(format, name)
    pointer = settings.pop(files.POINTER, None)
    model_class = _model_class(settings)
    try:
        config = model_class.config_class.from_dict(settings)
        skeleton = Skeleton(model_class, config)
    except Exception as error:  # a model's own code may fail in any way on a bad value
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise ValueError(f"config.json does not make a {model_class.__name__}. {cause}") from error
    tensors = files.read_tensors(name, pointer)
    if schemes is not None:
        tensors = blocks.merged(tensors, schemes.side)

    sites = [] if dequantize else find_layers(skeleton.model, () if schemes else ("lm_head",))
    plan = _Plan(skeleton, tensors, dtype or _dtype(config, tensors), device, dequantize)
    if schemes is None:
        log_exemptions(sites)
        plan.quantize(sites, format or _DEFAULT_FORMAT)
    else:
        plan.keep_codes(sites, schemes)

    generation = folder / files.GENERATION_CONFIG
    model = plan.float_model(config, files.read_json(generation) if generation.exists() else None)
    model.name_or_path = model.config.name_or_path = name
    chosen = [site.names for site in sites if site.names[0] in plan.builders]
    for names in tqdm(chosen, desc="Loading quantized layers", disable=None if chosen else True):
        layer = plan.builders[names[0]](model.get_submodule(names[0]))
        for alias in names:
            model.set_submodule(alias, layer)
    return model.to(device).eval()


class _Plan:
    """Divides a checkpoint between transformers and the functions that build quantized layers."""

    def __init__(
        self,
        skeleton: Skeleton,
        tensors: dict[str, Tensor],
        dtype: torch.dtype,
        device: torch.device,
        dequantize: bool,
    ) -> None:
        self.skeleton, self.tensors = skeleton, tensors
        self.dtype, self.device, self.dequantize = dtype, device, dequantize
        self.builders: dict[str, Callable[[nn.Module], nn.Module]] = {}  # by a site's first name
        self.floats = dict(tensors)  # what transformers gets

    def quantize(self, sites: list[Site], format: str) -> None:
        """Plan for a 16-bit checkpoint."""
        replaceable, stacks = _replaceable(sites), {}
        for name in replaceable.values():
            self.builders[name] = lambda layer: quantize_layer(layer.to(self.device), format)
        # transformers maps other weights from their files, but would stack experts in memory.
        for layer in self._stored(_LAYER):
            found = self.skeleton.experts_of(layer)
            if found and found[0] in replaceable:
                stacks[found[0]] = found
        for name, stack, spelling in stacks.values():
            self._take_experts(replaceable[name], stack, spelling, format, is_quantized=False)

    def keep_codes(self, sites: list[Site], schemes: Schemes) -> None:
        """Plan for a quantized checkpoint."""
        replaceable, widened = _replaceable(sites), []
        for stack in self._stored(_PACKED_STACK):
            self._take_packed_experts(stack, replaceable)
        for layer in self._stored(_LAYER):
            is_taken = not any(f"{layer}.{key}" in self.floats for key in _OF_A_LAYER)
            if is_taken or not self._is_quantized(layer):
                continue
            if (found := self.skeleton.experts_of(layer)) and found[0] in replaceable:
                name, stack, spelling = found
                format = _scheme(schemes, layer, name + layer.removeprefix(stack)).format
                self._take_experts(replaceable[name], stack, spelling, format, is_quantized=True)
                continue
            key, is_direct = self.skeleton.destination(f"{layer}.weight")
            if key is None:  # such as DeepSeek's layer for speculative decoding
                continue
            name, stored = key.rpartition(".")[0], Stored(self.tensors, layer)
            scheme, module = _scheme(schemes, layer, name), self.skeleton.model.get_submodule(name)
            if is_direct and name in replaceable and isinstance(module, nn.Linear):
                weight = self._hollow(key)
                build = functools.partial(layers.linear, stored, scheme, self.device)
                self.builders[replaceable[name]] = build
            elif self.skeleton.state[key].dim() == 2 or self.dequantize:
                weight = stored.values(scheme.format, self.dtype)
                widened.append(layer)
            else:
                raise ValueError(f"{layer} is among experts that qgemm.nn.Experts cannot run.")
            self._withhold(layer, *COMPANIONS)
            self.floats[f"{layer}.weight"] = weight
        if widened and not self.dequantize:
            logger.warning("Dequantized, as the model needs their weights: %s", ", ".join(widened))

    def float_model(self, config: Any, generation: dict[str, Any] | None) -> Any:
        """The model on the CPU, with its hollow layers."""
        state = {k: tensor for k, tensor in self.floats.items() if not k.endswith(_CACHE_SCALES)}
        for key, tensor in state.items():
            name = self.skeleton.destination(key)[0] if tensor.itemsize == 1 else None
            if name and self.skeleton.state[name].is_floating_point():
                raise ValueError(
                    f"{key} has dtype {tensor.dtype}, but it is not the weight of a linear layer "
                    "or of one expert under a quantization_config."
                )
        defaults = transformers.GenerationConfig
        model, report = type(self.skeleton.model).from_pretrained(
            None,
            config=config,
            state_dict=state,
            dtype=self.dtype,
            generation_config=(
                defaults.from_dict(generation) if generation else defaults.from_model_config(config)
            ),
            ignore_mismatched_sizes=True,  # they are reported below, by name
            output_loading_info=True,
        )
        if missing := sorted(report["missing_keys"]):
            more = f", nor {len(missing) - 1} more tensors" if missing[1:] else ""
            raise ValueError(f"The checkpoint has no {missing[0]}{more}.")
        if report["mismatched_keys"]:
            key, found, wanted = min(report["mismatched_keys"])
            raise ValueError(f"{key} has shape {tuple(found)}. It must be {tuple(wanted)}.")
        return model

    def _stored(self, pattern: re.Pattern[str]) -> list[str]:
        """The files' modules that have a tensor whose name fits `pattern`."""
        matches = map(pattern.fullmatch, self.tensors)
        return list(dict.fromkeys(match[1] for match in matches if match))

    def _is_quantized(self, layer: str) -> bool:
        signs = (f"{layer}.{key}" for key in (PACKED, "weight_scale", "weight_scale_inv"))
        return (
            any(key in self.tensors for key in signs)
            or self.tensors[f"{layer}.weight"].itemsize == 1
        )

    def _take_experts(
        self, name: str, stack: str, spelling: tuple[str, ...], format: str, is_quantized: bool
    ) -> None:
        def projections(expert: int) -> list[Stored]:
            return [Stored(self.tensors, f"{stack}.{expert}.{part}") for part in spelling]

        module = self.skeleton.model.get_submodule(name)
        for expert in range(len(module.down_proj)):
            for stored in projections(expert):
                self._withhold(stored.name, "weight", "bias", *COMPANIONS)
        for key, _ in module.named_parameters(prefix=name):
            self.floats[key] = self._hollow(key)
        options = format, is_quantized, self.device
        self.builders[name] = functools.partial(layers.experts, projections, *options)

    def _take_packed_experts(self, stack: str, replaceable: dict[str, str]) -> None:
        stored = Stored(self.tensors, stack)
        for projection in (GATE_UP, DOWN):
            key, _ = self.skeleton.destination(f"{stack}.{projection}")
            if key is None:
                return
            name, shape = key.rpartition(".")[0], self.skeleton.state[key].shape
            if self.dequantize:
                weight = layers.unpacked_experts(stored, projection, shape, self.dtype)
            elif name in replaceable:
                weight = self._hollow(key)
                build = functools.partial(layers.packed_experts, stored, self.device)
                self.builders[replaceable[name]] = build
            else:
                raise ValueError(f"{stack} holds experts that qgemm.nn.Experts cannot run.")
            self._withhold(stack, f"{projection}_blocks", f"{projection}_scales")
            self.floats[f"{stack}.{projection}"] = weight

    def _withhold(self, layer: str, *keys: str) -> None:
        for key in keys:
            self.floats.pop(f"{layer}.{key}", None)

    def _hollow(self, key: str) -> Tensor:
        return torch.zeros((), dtype=self.dtype, device="cpu").expand(
            self.skeleton.state[key].shape
        )


def _present(device: torch.device | str | int | None) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    # A build of torch without the device's backend raises either of the first two.
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(
            f"device is {device!r}. It must be one device of this machine, such as 'cpu' or "
            f"'cuda:0'. torch says: {cause}"
        ) from error


def _replaceable(sites: list[Site]) -> dict[str, str]:
    """The first name of each layer that may be replaced, by any of its names."""
    return {name: site.names[0] for site in sites if site.exemption is None for name in site.names}


def _scheme(schemes: Schemes, in_file: str, in_model: str) -> Scheme:
    scheme = schemes.of(in_file, in_model)
    if scheme is None:
        raise ValueError(f"{in_file} is quantized, but config.json ignores it or has no scheme.")
    return scheme


def _model_class(settings: dict[str, Any]) -> Any:
    names = settings.get("architectures")
    first = names[0] if isinstance(names, list) and names else None
    found = getattr(transformers, str(first), None)
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        raise ValueError(
            f"config.json has architectures {names!r}. It must list a model class of "
            f"transformers {transformers.__version__}: qgemm runs no code from a checkpoint."
        )
    return found


def _dtype(config: Any, tensors: dict[str, Tensor]) -> torch.dtype:
    weights = (tensor.dtype for key, tensor in tensors.items() if key.endswith(".weight"))
    return next((dtype for dtype in (config.dtype, *weights) if dtype in FLOATS), torch.bfloat16)
