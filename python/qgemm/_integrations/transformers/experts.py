"""Finds a layer's experts in a checkpoint: one by one, or as stacks under any name."""

import itertools
import re
from collections import defaultdict
from typing import Any, NamedTuple

from qgemm._checkpoints import (
    LayerScheme,
    Matrix,
    Outline,
    Reader,
    Stack,
    Stored,
    first_fit,
    float_matrices,
    quantized_matrices,
)
from qgemm._core.checks import FLOATS
from qgemm._integrations.transformers.names import SPELLINGS, Names, each_projection
from qgemm.nn import DOWN

_EXPERT = re.compile(r"(.+)\.\d+\.(\w+)")


class Found(NamedTuple):
    """A layer's experts in the files."""

    layer: LayerScheme | None  # None if they are floats
    matrices: list[Matrix]  # each expert's projections in turn
    paths: list[str]  # of all their tensors


class ExpertFiles:
    """Where the files have each of the model's experts.

    Attributes:
        in_files: what the files call them, by their name in the model.
        quantized: the model's names for those that hold codes or scales.
        owners: the model's name, by that of each of the files' modules that holds a part.
    """

    def __init__(self, names: Names, layers: dict[str, Stored], reader: Reader | None) -> None:
        self._names, self._layers, self._reader = names, layers, reader
        self.in_files: dict[str, str] = {}
        self.quantized: set[str] = set()
        self.owners: dict[str, str] = {}
        self._spellings: dict[str, tuple[str, ...]] = {}
        # By the model's experts: a tensor, its parameter, and the pattern that converts it.
        self._stacks: dict[str, list[tuple[Stored, str, str, str | None]]] = defaultdict(list)
        for stored in layers.values() if names.stacks else ():
            if (name := self._note_one(stored) or self._note_stacks(stored)) is not None:
                self.owners[stored.name] = name
                if reader is not None and reader.is_quantized(stored):
                    self.quantized.add(name)

    def need_stacking(self, name: str) -> bool:
        """Whether they are stored one by one for a model whose files transformers has stacks in."""
        return name in self._spellings and not self._names.spelling(name, self.in_files[name])

    def read(self, name: str, outline: Outline) -> Found | None:
        """None if they are floats that only transformers can make sense of."""
        reader = self._reader if name in self.quantized else None
        if name in self._spellings:
            return self._read_each(name, outline, reader)
        if name in self._stacks:
            return self._read_stacks(name, outline, reader)
        if reader is None:
            return None
        stored = self._layers[self.in_files[name]]  # gpt-oss's blocks
        matrices = reader.stack(stored, outline.experts, outline.hidden, outline.inner)
        return Found(reader.candidates(stored.name)[0], matrices, list(map(stored.path, stored)))

    def _note_one(self, stored: Stored) -> str | None:
        match = _EXPERT.fullmatch(stored.name)
        spelling = next((words for words in SPELLINGS if match and match[2] in words), ())
        name = self._names.experts_called(match[1]) if match and spelling else None
        if match and name is not None:
            self.in_files[name], self._spellings[name] = match[1], spelling
        return name

    def _note_stacks(self, stored: Stored) -> str | None:
        name = None
        for key, tensor in stored.items():
            if tensor.dim() < 2:
                continue
            parameter, pattern = self._names.destination(stored.path(key))
            if parameter is None and key == "weight":  # as if the stack were a linear layer
                parameter, pattern = self._names.destination(stored.name)[0], key
            if parameter in self._names.stacks and not parameter.endswith("bias"):
                if _EXPERT.fullmatch(stored.name):  # transformers shares them out among layers
                    continue
                name = self._names.stacks[parameter]
                self._stacks[name].append((stored, key, parameter, pattern))
                if self._reader and Stack(stored, key, (), False, False).is_quantized():
                    self.quantized.add(name)
        if name is None and any(key.endswith(("_blocks", "_scales")) for key in stored):
            name = self._names.experts_called(stored.name)
        if name is not None:
            self.in_files[name] = stored.name
        return name

    def _read_each(self, name: str, outline: Outline, reader: Reader | None) -> Found:
        stack, spelling = self.in_files[name], self._spellings[name][-len(outline.shapes) :]
        kind, layer = type(outline.module).__name__, None
        matrices = []
        paths: list[str] = []
        parts = each_projection(stack, outline.experts, spelling)
        for index, (part, shape) in enumerate(zip(parts, itertools.cycle(outline.shapes))):
            stored = self._layers.get(part, Stored(part))
            if reader is None:
                matrix = Matrix({"weight": stored.read(["weight"], FLOATS, [shape])}, shape[1])
            else:
                if index < len(spelling):
                    in_model = name + part.removeprefix(stack)
                    own = reader.scheme_of(stored, in_model, kind, shape)
                    if own[0] != (layer := layer or own)[0]:
                        raise ValueError(
                            f"{part} is {own.scheme.base!r}, and {stack}.0.{spelling[0]} is "
                            f"{layer.scheme.base!r}. A layer's experts must have one format."
                        )
                assert layer is not None
                matrix = reader.weight(stored, layer, shape)
                reader.inputs(stored, layer, needed=False)
            matrices.append(matrix.joined(stored.bias(shape[0], outline.is_biased)))
            paths += map(stored.path, stored)
        return Found(layer, matrices, paths)

    def _read_stacks(self, name: str, outline: Outline, reader: Reader | None) -> Found | None:
        found = [self._stack(name, outline, *each) for each in self._stacks[name]]
        stacks = [stack for stack in found if stack is not None]
        held = sorted(part for stack in stacks for part in stack.parts)
        if held != list(range(len(outline.shapes))):
            if reader is None:
                return None
            raise ValueError(
                f"{self.in_files[name]} holds quantized experts as stacks, of which one is missing "
                "or is converted by transformers in a way that their scales cannot follow."
            )
        if reader is None:
            layer, matrices = None, float_matrices(stacks, outline)
        else:
            # A target may name the module, a stack, or the layers that the stack stands for.
            each = each_projection(self.in_files[name], 1, SPELLINGS[0])
            paths = [stack.path.removesuffix(".weight") for stack in stacks]
            layers = reader.candidates(*paths, name, *each, kind=type(outline.module).__name__)
            layer, matrices = first_fit(
                layers, lambda layer: quantized_matrices(stacks, outline, reader, layer)
            )
        for stack in stacks if outline.is_biased else ():
            shape = outline.experts, len(stack.parts) * outline.shapes[stack.parts[0]][0]
            biases = stack.stored.read(stack.keys(["bias"]), FLOATS, [shape])
            for part in stack.parts:
                for expert, bias in enumerate(stack.rows(biases, part)):
                    matrices[expert * len(outline.shapes) + part].tensors["bias"] = bias
        paths = [each.stored.path(key) for each in stacks for key in each.stored.used]
        return Found(layer, matrices, paths)

    def _stack(
        self, name: str, outline: Outline, stored: Stored, key: str, path: str, pattern: str | None
    ) -> Stack | None:
        """It follows what transformers would do to the tensor, but on views."""
        layout, parameter = outline.arithmetic, path.removeprefix(f"{name}.")
        first = tuple(range(len(outline.shapes) - 1))
        parts = (len(first),) if parameter == layout.names[-1] else first
        if len(layout.names) > 2:
            parts = (layout.names.index(parameter),)
        transposed = layout.is_transposed(DOWN if parts[0] == len(first) else layout.first)
        stack = Stack(stored, key, parts, transposed, layout.interleaved and len(parts) > 1)
        if pattern == "weight":
            return stack._replace(transposed=False)
        converter: Any = self._names.converter(pattern) if pattern else None
        for step in converter.operations if converter else ():
            kind, by_rows = type(step).__name__, getattr(step, "dim", None) == 1 + transposed
            if kind == "Transpose" and (step.dim0, step.dim1) == (1, 2):
                if not (step.check_dims and stored[key].shape == self._names.state[path].shape):
                    stack = stack._replace(transposed=not stack.transposed)
            elif kind == "Interleave" and by_rows:
                stack = stack._replace(interleaved=True)
            elif kind == "Concatenate" and by_rows:
                stack = stack._replace(parts=(converter.source_patterns.index(pattern),))
            elif kind == "Chunk" and by_rows:
                stack = stack._replace(parts=first)
            else:
                return None
        return stack
