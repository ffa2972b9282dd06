"""Translates between the names of tensors in a model and in its files, by transformers' rules."""

import copy
import functools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from qgemm.nn import NORM, holds_stacked_experts

# What files call an expert's gate, up and down projections. Some have no gate.
SPELLINGS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"), ("fc1", "fc3", "fc2"))


class Names:
    """Where a file's tensors go in a float `model` on the meta device.

    Attributes:
        stacks: the name of the experts, by that of each of their stacks of weights or biases.
    """

    def __init__(self, model: Any, rules: list[Any]) -> None:
        self.model, self.state = model, model.state_dict()
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._by_pattern = {key: rule for rule in self._converters for key in rule.source_patterns}
        self.stacks = {
            key: name
            for name, module in model.named_modules()
            if holds_stacked_experts(module)
            for key in self.tensors_of(name)
        }
        self._stack_names = {key.removeprefix(name) for key, name in self.stacks.items()}
        self._experts: dict[str, str | None] = {}

    def tensors_of(self, layer: str) -> list[str]:
        """Those of a float layer that a quantized one takes the place of."""
        keys = self.model.get_submodule(layer).state_dict()
        return [f"{layer}.{key}" for key in keys if not key.startswith(NORM)]

    def converter(self, pattern: str) -> WeightConverter:
        return self._by_pattern[pattern]

    @classmethod
    def of(cls, model_class: Any, config: Any) -> "Names":
        with torch.device("meta"):
            model = model_class(copy.deepcopy(config))
        return cls(model, get_model_conversion_mapping(model))

    def renamed(self, key: str) -> str:
        """The file's `key`, as converters see it."""
        return str(rename_source_key(key, self._renamings, [])[0])

    def destination(self, key: str) -> tuple[str | None, str | None]:
        """The model's name for the file's tensor `key`, and any pattern that converts it."""
        rules = self._renamings, self._converters
        name, pattern = rename_source_key(key, *rules, self.model.base_model_prefix, self.state)
        if name in self.state:
            return name, pattern
        return key if key in self.state else None, None

    def converted(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """What transformers makes of a file's `tensors`, by their names in the model."""
        results, sources = {}, defaultdict(list)
        for key in sorted(tensors, key=dot_natural_key):  # experts are stacked in this order
            tensor = tensors[key]
            name, pattern = self.destination(key)
            if name and pattern:
                sources[name].append((key, pattern, tensor))
            elif name is not None:
                results[name] = tensor
        for name, parts in sources.items():
            converter: Any = copy.deepcopy(self.converter(parts[0][1]))
            for part in parts:
                converter.add_tensor(name, *part)
            try:
                made = converter.convert(name, model=self.model, config=self.model.config)
            except (RuntimeError, ValueError, IndexError, KeyError) as error:
                raise ValueError(
                    f"{parts[0][0]} and its kin do not make {name}: {error}"
                ) from error
            results |= {key: t[0] if isinstance(t, list) else t for key, t in made.items()}
        return results

    def converts(self, key: str) -> bool:
        """Whether files hold the model's tensor `key` split up, joined to others or reordered."""
        return any(rule.rename_source_key(key)[1] for rule in self._reversed)

    def is_shared_out(self, key: str) -> bool:
        """Whether files hold the stack `key` and another as one list of experts, as ERNIE's do."""
        return key in self.stacks and any(
            len(rule.source_patterns) > 1
            and "*" in rule.target_patterns[0]
            and rule.rename_source_key(key)[1]
            for rule in self._reversed
        )

    @functools.cached_property
    def _reversed(self) -> list[Any]:
        return [rule.reverse_transform() for rule in self._converters]

    def experts_called(self, module: str) -> str | None:
        """The model's name for the experts that the files call `module`."""
        if module not in self._experts:
            keys = (self.destination(module + name)[0] for name in self._stack_names)
            self._experts[module] = next((self.stacks[k] for k in keys if k in self.stacks), None)
        return self._experts[module]

    def spelling(self, name: str, in_files: str) -> tuple[str, ...] | None:
        """What the projections of the experts `name` are called, if transformers stacks them."""
        keys = ((s, self.destination(f"{in_files}.0.{s[-1]}.weight")[0]) for s in SPELLINGS)
        return next((words for words, key in keys if key and self.stacks.get(key) == name), None)


def each_projection(stack: str, count: int, spelling: tuple[str, ...]) -> Iterable[str]:
    return (f"{stack}.{expert}.{part}" for expert in range(count) for part in spelling)


def names_in_files(model: Any, layers: Iterable[str]) -> dict[str, str]:
    """What the model's files call each of these modules, whose weights they do not convert."""
    # transformers renames tensors, not names.
    layers = list(layers)
    markers = {f"{name}.marker": torch.tensor(index) for index, name in enumerate(layers)}
    renamed = revert_weight_conversion(model, markers)
    return {layers[int(index)]: key.removesuffix(".marker") for key, index in renamed.items()}
