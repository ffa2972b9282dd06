"""Finds a model's linear layers and stacked experts, and decides which must stay as they are."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import nn

from qgemm._convert.wrappers import offloading_hook
from qgemm.nn import (
    has_own_forward,
    holds_stacked_experts,
    is_float_linear,
    is_sharded,
    only_multiplies,
    parallel,
    recognize,
)

logger = logging.getLogger("qgemm.nn")

SKIPPED = "named in skip"
_GATE = re.compile(r"(^|_)gate$|gating")


class Site(NamedTuple):
    """A layer. It is held by name, so that its memory is freed as soon as it is replaced."""

    names: list[str]  # more than one if the model uses the same module in several places
    exemption: str | None  # why it must stay


def find_layers(model: nn.Module, skip: tuple[str, ...]) -> list[Site]:
    names_of = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if is_float_linear(module) or holds_stacked_experts(module):
            names_of[module].append(name)
    owners = Counter(
        _identity(parameter)
        for module in model.modules()
        for parameter in module.parameters(recurse=False)
    )

    def exemption(layer: nn.Module, names: list[str]) -> str | None:
        lineage = [step for name in names for step in _lineage(model, name)]
        if any(
            _matches(path, skip) or _matches(without_adapters(path), skip) for _, path in lineage
        ):
            return SKIPPED
        if any(owners[_identity(parameter)] > 1 for parameter in layer.parameters()):
            return "tied to another layer"
        if any(_leads_into_router(ancestor, path) for ancestor, path in lineage):
            return "MoE router"
        if any(_leads_into_adapter(ancestor, path) for ancestor, path in lineage):
            return "part of a PEFT adapter"
        if _does_more_than_multiply(layer):
            return "it has a forward of its own, or a hook that computes its weight"
        if not is_float_linear(layer) and recognize(layer) is None:
            return "experts whose arithmetic is not fused_moe's"
        if not is_float_linear(layer) and is_sharded(layer) and not parallel().can_shard(layer):
            return "experts that are sharded in another way than their codes can be"
        if any(getattr(offloading_hook(each), "place_submodules", False) for each, _ in lineage):
            return "offloaded as part of a module in preload_module_classes"
        return None

    return [Site(names, exemption(layer, names)) for layer, names in names_of.items()]


def log_exemptions(sites: list[Site]) -> None:
    names_by_reason = defaultdict(list)
    for site in sites:
        if site.exemption is not None:
            names_by_reason[site.exemption].append(site.names[0] or "the model")
    for reason, names in names_by_reason.items():
        level = logging.INFO if reason == SKIPPED else logging.WARNING
        logger.log(level, "Not quantized (%s): %s", reason, ", ".join(names))


def without_adapters(name: str) -> str:
    """A layer's name as it was before PEFT wrapped it."""
    return re.sub(r"(\.base_layer)+$", "", name)


def _lineage(model: nn.Module, name: str) -> Iterator[tuple[nn.Module, str]]:
    """Each ancestor of the layer `name`, with the dotted path from it down to the layer."""
    parts = name.split(".")
    for depth, part in enumerate(parts):
        yield model, ".".join(parts[depth:])
        model = model.get_submodule(part)


def _matches(path: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(path, pattern) for pattern in patterns)


def _identity(parameter: nn.Parameter) -> int:
    """Equal for tied parameters, which may be two objects over the same memory."""
    is_plain = type(parameter) is nn.Parameter and not parameter.is_meta
    # Lazy, sharded, meta and empty parameters have no address.
    return (is_plain and parameter.data_ptr()) or id(parameter)


def _leads_into_router(ancestor: nn.Module, path: str) -> bool:
    child = path.partition(".")[0]
    if "router" in child:
        return True
    # A gated MLP has a `gate` too, so it counts only beside experts.
    return bool(_GATE.search(child)) and any("experts" in name for name in dir(ancestor))


def _leads_into_adapter(ancestor: nn.Module, path: str) -> bool:
    """PEFT saves these layers' state dicts as values, or adapts one of their parameters."""
    adapters = getattr(ancestor, "adapter_layer_names", ())
    return bool(adapters) and (
        path.partition(".")[0] in adapters or hasattr(ancestor, "parameter_name")
    )


def _does_more_than_multiply(layer: nn.Module) -> bool:
    overridden = isinstance(layer, nn.Linear) and type(layer).forward is not nn.Linear.forward
    if overridden and not has_own_forward(layer):  # unless it only spells the product out
        names = getattr(type(layer).forward, "__code__", None)
        overridden = names is None or not {*names.co_names} <= {"weight", "bias", "T"}
    # torch's pruning and weight_norm set these attributes before each call.
    computed = bool(layer._forward_pre_hooks and {"weight", "bias"} & vars(layer).keys())
    lazy = any(map(nn.parameter.is_lazy, layer.parameters()))
    if overridden or computed or lazy or has_own_forward(layer):
        return True
    return is_float_linear(layer) and not only_multiplies(layer)  # a model's own `Conv1D`
