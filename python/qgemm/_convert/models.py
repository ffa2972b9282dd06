"""Quantizes a model's layers, and makes float ones of them again."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from qgemm._convert.counting import count_quantized_weights
from qgemm._convert.describing import describe_layers
from qgemm._convert.find import SKIPPED, log_exemptions, logger, without_adapters
from qgemm._convert.formats import Formats, format_of, format_patterns
from qgemm._convert.fusing import unfuse_layers
from qgemm._convert.swap import Model, check_not_in_fsdp, sites_of, swap
from qgemm._core import checks
from qgemm.nn import Experts, Linear, check_weight, is_sharded, parallel, quantize_layer, to_float


def choose_layers(
    model: nn.Module, format: Formats, skip: Iterable[str]
) -> list[tuple[list[str], str]]:
    """The names and the format of each layer that is to be quantized."""
    patterns, sites, chosen = format_patterns(format), sites_of(model, skip), []
    for index, site in enumerate(sites):
        if (name := format_of(patterns, map(without_adapters, site.names))) is None:
            sites[index] = site._replace(exemption=SKIPPED)
        elif site.exemption is None:
            chosen.append((site.names, name))
    log_exemptions(sites)
    for names, _ in chosen:
        path = f"model.{names[0]}".rstrip(".")
        check_weight(path, model.get_submodule(names[0]))
        check_not_in_fsdp(path, model.get_submodule(names[0]))
    if not (chosen or _quantized(model)):
        reasons = "; ".join(dict.fromkeys(str(site.exemption) for site in sites))
        raise ValueError(
            f"model is a {type(model).__name__} in which no layer would be quantized "
            f"({reasons or 'it has no linear layer and no stacked experts'}). It must have one "
            "that format names, and skip does not."
        )
    return chosen


def quantize_layers(model: Model, format: Formats, skip: Iterable[str], progress: bool) -> Model:
    chosen, before = choose_layers(model, format, skip), _bytes(model)
    share = sum(_bytes(model.get_submodule(names[0])) for names, _ in chosen) / max(before, 1)
    steps: Any = chosen
    if progress:
        from tqdm.auto import tqdm

        steps = tqdm(chosen, desc="quantizing", unit="layer")
    for names, name in steps:
        model = swap(model, names, functools.partial(_quantize, format=name))
    count_quantized_weights(model)
    describe_layers(model)
    sizes = before / 1e6, _bytes(model) / 1e6
    logger.warning("Quantized %.1f%% of the model's bytes: %.1f MB, now %.1f.", 100 * share, *sizes)
    return model


def dequantize_layers(model: Model) -> Model:
    if not isinstance(model, nn.Module):
        raise checks.bad_type("model", model, "a torch.nn.Module")
    layers = _quantized(model)
    for names in layers:
        layer, path = model.get_submodule(names[0]), f"model.{names[0]}".rstrip(".")
        check_not_in_fsdp(path, layer)
        if isinstance(layer, Experts) and layer._hollow is None:
            raise ValueError(
                f"{path} was not made from float experts, so it has no class to go back to. Its "
                "projections' weights have the values."
            )
    unfuse_layers(model)
    # Under PEFT only the adapters train.
    trains = not any(hasattr(module, "adapter_layer_names") for module in model.modules())
    for names in layers:
        model = swap(model, names, functools.partial(_dequantize, trains=trains))
    for module in model.modules():
        if (quantizer := vars(module).get("hf_quantizer")) is not None:
            quantizer.remove_quantization_config(module)
    describe_layers(model)
    return model


def _quantize(layer: nn.Module, format: str) -> nn.Module:
    return quantize_layer(parallel().whole_layer(layer) if is_sharded(layer) else layer, format)


def _dequantize(layer: nn.Module, trains: bool) -> nn.Module:
    return (
        parallel().to_float_shards(layer, trains) if is_sharded(layer) else to_float(layer, trains)
    )


def _quantized(model: nn.Module) -> list[list[str]]:
    """The names of each quantized layer."""
    names_of = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Linear | Experts):
            names_of[module].append(name)
    return list(names_of.values())


def _bytes(model: nn.Module) -> int:
    tensors: Iterable[Tensor] = itertools.chain(model.parameters(), model.buffers())
    return sum(math.prod(t.shape) * t.itemsize for t in tensors if not nn.parameter.is_lazy(t))
