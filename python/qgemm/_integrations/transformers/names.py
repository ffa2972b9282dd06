"""Translates between the names of tensors in a model and in its files, by transformers' rules."""

import copy
import functools
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)

from qgemm.nn import DOWN

# What files call an expert's gate, up and down projections.
_SPELLINGS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
_EXPERT = re.compile(r"(.+)\.\d+\.(\w+)")


class Names:
    """Where a file's tensors go in a float `model` on the meta device."""

    def __init__(self, model: Any, rules: list[Any]) -> None:
        self.model, self.state = model, model.state_dict()
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]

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
        for key, tensor in tensors.items():
            name, pattern = self.destination(key)
            if name and pattern:
                sources[name].append((key, pattern, tensor))
            elif name is not None:
                results[name] = tensor
        by_pattern = {key: rule for rule in self._converters for key in rule.source_patterns}
        for name, parts in sources.items():
            converter: Any = copy.deepcopy(by_pattern[parts[0][1]])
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

    @functools.cached_property
    def _reversed(self) -> list[Any]:
        return [rule.reverse_transform() for rule in self._converters]

    def experts_of(self, layer: str) -> tuple[str, str, tuple[str, ...]] | None:
        """If the file's `layer` holds experts: their names in the model and the file, a spelling.

        The spelling is empty if `layer` holds all of them as one stack.
        """
        match = _EXPERT.fullmatch(layer)
        spelling = next((words for words in _SPELLINGS if match and match[2] in words), ())
        stack = match[1] if match and spelling else layer
        name, _ = self.destination(f"{stack}.{DOWN}")
        return (name.rpartition(".")[0], stack, spelling) if name else None

    def spelling(self, stack: str) -> tuple[str, ...]:
        """What transformers expects the projections of the file's experts `stack` to be called."""
        found = (s for s in _SPELLINGS if self.destination(f"{stack}.0.{s[0]}.weight")[0])
        return next(found, ())


def each_projection(stack: str, count: int, spelling: tuple[str, ...]) -> Iterable[str]:
    return (f"{stack}.{expert}.{part}" for expert in range(count) for part in spelling)


def names_in_files(model: Any, layers: Iterable[str]) -> dict[str, str]:
    """What the model's files call each of these modules, whose weights they do not convert."""
    # transformers renames tensors, not names.
    layers = list(layers)
    markers = {f"{name}.marker": torch.tensor(index) for index, name in enumerate(layers)}
    renamed = revert_weight_conversion(model, markers)
    return {layers[int(index)]: key.removesuffix(".marker") for key, index in renamed.items()}
