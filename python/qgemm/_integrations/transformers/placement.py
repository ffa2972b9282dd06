"""Decides what a quantized model's tensors are called in its files."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from qgemm._checkpoints import Placed, State, is_packed, lay_out
from qgemm._integrations.transformers import llama4
from qgemm._integrations.transformers.names import SPELLINGS, Names, each_projection, names_in_files
from qgemm.nn import Experts, Linear, holds_stacked_experts

Read = Callable[[str], Iterable[tuple[State, int]]]  # a layer's matrices, as `Placed.read`


class Placement:
    """For a `model` of these `modules`, of which the quantized `layers` replace those they name."""

    def __init__(
        self, model: Any, names: Names, modules: dict[str, Any], layers: dict[str, Linear | Experts]
    ) -> None:
        self._model, self._names, self._layers = model, names, layers
        floats = {name: module for name, module in modules.items() if name not in layers}
        self._plain = [name for name, module in floats.items() if isinstance(module, nn.Linear)]
        self._stacks = [name for name, module in floats.items() if holds_stacked_experts(module)]
        self._has_llama4 = any(map(llama4.are_experts, floats.values()))
        experts = (layer for layer in layers.values() if isinstance(layer, Experts))
        self._has_packed = any(map(is_packed, experts))
        # transformers would not convert scales along with codes, but it reads its own names too.
        linear = [name for name, layer in layers.items() if isinstance(layer, Linear)]
        self._keeps_names = any(names.converts(f"{name}.weight") for name in linear)
        if self._keeps_names:
            _check_own_names_load(names)
            self._in_files = {name: name for name in (*layers, *self._plain)}
        else:
            unconverted = (name for name in self._plain if not names.converts(f"{name}.weight"))
            self._in_files = names_in_files(model, [*layers, *unconverted])
        for name in linear:  # files may hold the weight as a bare tensor, with no room for scales
            if names.destination(f"{self._in_files[name]}.weight")[0] != f"{name}.weight":
                self._in_files[name] = name

    def in_files(self, floats: State) -> State:
        """Any of the model's float tensors, as the files hold them."""
        names, floats = self._names, dict(floats)
        if not self._keeps_names:
            # Beside packed experts, transformers takes all that it converts for packed codes.
            # Under any quantizer, it fails to share experts out.
            converted = filter(names.converts if self._has_packed else names.is_shared_out, floats)
            as_they_are = [key for key in converted if names.destination(key) == (key, None)]
            tensors = {key: floats.pop(key) for key in as_they_are}
            floats = tensors | revert_weight_conversion(self._model, floats)
        return llama4.unstacked(floats) if self._has_llama4 else floats

    def stacked(self, read: Read) -> dict[str, Experts]:
        """The experts that transformers reads only as stacks of floats."""
        return {
            name: layer
            for name, layer in self._layers.items()
            if isinstance(layer, Experts) and self._placed(name, read).read_as == "nothing"
        }

    def lay_out(
        self, floats: State, read: Read, kept: dict[str, Any]
    ) -> tuple[Iterator[tuple[str, Tensor]], dict[str, Any]]:
        """The quantized layers' tensors and their config, beside the files' `floats`."""
        # Routers and experts are linear layers to vLLM, whatever they are here.
        matrices = (key for key, t in floats.items() if key.endswith(".weight") and t.dim() == 2)
        ignore = {*self._plain, *(self._in_files.get(name, name) for name in self._plain)}
        ignore.update(key.removesuffix(".weight") for key in matrices)
        placed = [self._placed(name, read) for name in self._layers]
        multiply = not self._has_packed and any(map(self._names.converts, self._names.state))
        model_type = self._names.model.config.model_type
        return lay_out(placed, ignore, self._stacks, kept, model_type, multiply)

    def _placed(self, name: str, read: Read) -> Placed:
        layer, in_files = self._layers[name], self._in_files[name]
        read_as: Any = "linear" if isinstance(layer, nn.Linear) else "conv1d"
        matrices = [in_files]
        if isinstance(layer, Experts):
            spelling = self._names.spelling(name, in_files)
            is_llama4 = llama4.are_experts(self._names.model.get_submodule(name))
            read_as = "stack" if spelling else "linear" if is_llama4 else "nothing"
            words = (spelling or SPELLINGS[0])[not layer.gated :]
            matrices = list(each_projection(in_files, layer.down_proj._shape[0], words))
        return Placed(layer, name, in_files, matrices, functools.partial(read, name), read_as)


def _check_own_names_load(names: Names) -> None:
    for key in names.state:
        if names.destination(key) != (key, None):
            raise ValueError(
                f"transformers converts {key} as it loads, so it would not read back. To "
                "save the model, put the layers that its files join or reorder in skip."
            )
