"""Translates between the names of tensors in a model and in its files, by transformers' rules."""

import copy
import functools
import re
from collections.abc import Iterable
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)

# What files call an expert's gate, up and down projections.
SPELLINGS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))

_EXPERT = re.compile(r"(.+)\.\d+\.(\w+)")


class Skeleton:
    """A model as transformers builds it, on the meta device, and where a file's tensors go."""

    def __init__(self, model_class: Any, config: Any) -> None:
        with torch.device("meta"):
            self.model = model_class(copy.deepcopy(config))
        self.state = self.model.state_dict()
        rules = get_model_conversion_mapping(self.model)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]

    def destination(self, key: str) -> tuple[str | None, bool]:
        """The model's name for the file's tensor `key`, and whether it gets there unchanged."""
        rules = self._renamings, self._converters
        name, converter = rename_source_key(key, *rules, self.model.base_model_prefix, self.state)
        if name in self.state:
            return name, converter is None
        return key if key in self.state else None, True

    def is_converted(self, layer: str) -> bool:
        """Whether files hold the linear `layer` joined to others, or with its rows reordered."""
        return self.converts(f"{layer}.weight")

    def converts(self, key: str) -> bool:
        """Whether files hold the model's tensor `key` split up, joined to others or reordered."""
        return any(rule.rename_source_key(key)[1] for rule in self._reversed)

    @functools.cached_property
    def _reversed(self) -> list[Any]:
        return [rule.reverse_transform() for rule in self._converters]

    def experts_of(self, layer: str) -> tuple[str, str, tuple[str, ...]] | None:
        """If the file's `layer` is one expert's: its stack's name in model and file, a spelling."""
        match = _EXPERT.fullmatch(layer)
        for spelling in SPELLINGS:
            if match and match[2] in spelling:
                name, _ = self.destination(f"{match[1]}.down_proj")
                return (name.rpartition(".")[0], match[1], spelling) if name else None
        return None

    def spelling(self, stack: str) -> tuple[str, ...] | None:
        """What transformers expects the projections of the file's experts `stack` to be called."""
        for spelling in SPELLINGS:
            if self.destination(f"{stack}.0.{spelling[0]}.weight")[0]:
                return spelling
        return None


def names_in_files(model: Any, layers: Iterable[str]) -> dict[str, str]:
    """What the model's files call each of these modules, none of which `is_converted`."""
    # transformers renames tensors, not names.
    layers = list(layers)
    markers = {f"{name}.marker": torch.tensor(index) for index, name in enumerate(layers)}
    renamed = revert_weight_conversion(model, markers)
    return {layers[int(index)]: key.removesuffix(".marker") for key, index in renamed.items()}
