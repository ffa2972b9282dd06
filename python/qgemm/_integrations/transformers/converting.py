"""Quantizes a checkpoint from one folder into another, a matrix at a time."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping

from qgemm._checkpoints import (
    POINTER,
    Matrix,
    Outline,
    Source,
    State,
    Stream,
    empty_linear,
    expert_states,
    quantized,
    write,
)
from qgemm._convert import Formats, skip_patterns
from qgemm._integrations.transformers.loading import configured, model_class_of, open_checkpoint
from qgemm._integrations.transformers.names import Names
from qgemm._integrations.transformers.placement import Placement
from qgemm._integrations.transformers.plan import Plan
from qgemm.nn import DOWN, Experts, Linear

_SHARD_SHARE = 2  # of the largest shard that is read, the most that is held to be written


def convert(
    name: str, folder: Path, format: Formats, skip: Iterable[str], device: torch.device
) -> tuple[int, int]:
    """Write what `load` and then `save` would. Return the bytes quantized, and those of all."""
    source = Source(name)
    if source.adapter():
        raise ValueError(f"{name} holds a PEFT adapter. Merge it into the model first.")
    settings, reader, files = open_checkpoint(source, lambda reader: _check_floats(name, reader))
    if not files:
        raise ValueError(f"{name} has no safetensors files. Save it again with save_pretrained.")
    stream, model_class = Stream(files), model_class_of(settings)
    config = configured(model_class, dict(settings), stream.outlines, {})["config"]
    with torch.device("meta"):
        model = model_class._from_config(config, dtype=config.dtype)
    rules = get_model_conversion_mapping(model)
    plan = Plan(Names(model, rules), stream.outlines, None, format, skip_patterns(skip))
    plan.check_complete()
    plan.check_values()
    if not plan.schemes:
        raise ValueError(f"No layer of {name} is left to quantize, by format and skip.")
    # As after a load, tensors go back to their names in the files by the rules that they came by.
    model._weight_conversions = [rule for rule in rules if rule.was_used()]

    conversion = _Conversion(plan, stream, device)
    floats = conversion.float_outlines()
    kept = reader.kept if reader else {}
    tensors, quantization = conversion.placement.lay_out(floats, conversion.matrices, kept)
    settings = settings | {"quantization_config": quantization}
    settings.pop(POINTER, None)
    entries = itertools.chain(conversion.floats(), tensors)
    limit = stream.shard_bytes // _SHARD_SHARE
    write(folder.expanduser(), settings, entries, limit, companions=source.companions())
    total = sum(tensor.nbytes for tensor in stream.outlines.values())
    return total - sum(tensor.nbytes for tensor in floats.values()), total


def _check_floats(name: str, reader: Any) -> None:
    if reader.targets:
        raise ValueError(f"{name} is quantized already. It must be a 16-bit checkpoint.")


class _Conversion:
    def __init__(self, plan: Plan, stream: Stream, device: torch.device) -> None:
        self._plan, self._names, self._stream, self._device = plan, plan.names, stream, device
        groups = defaultdict(list)  # the files' tensors that transformers converts together
        self._strays = {}  # those that the model lacks, such as a layer for speculative decoding
        for path, tensor in stream.outlines.items():
            if (key := self._names.destination(path)[0]) and path not in plan.claims:
                groups[key].append(path)
            elif plan.claims.get(path) not in plan.owners or path in plan.cache_scales:
                self._strays[path] = tensor
        self._groups = [(paths, self._converted(paths, "meta")) for paths in groups.values()]
        self._sources = {key: paths for paths, made in self._groups for key in made}
        layers = {name: self._empty(name) for name in plan.schemes}
        modules = dict(plan.model.named_modules(remove_duplicate=False))
        self.placement = Placement(plan.model, self._names, modules, layers)

    def float_outlines(self) -> State:
        made = {key: t for _, tensors in self._groups for key, t in tensors.items()}
        return self._in_files(made) | self._strays

    def floats(self) -> Iterator[tuple[str, Tensor]]:
        for paths, made in self._groups:
            outlines = self._in_files(made)
            if all(path in outlines for path in paths) and len(paths) == len(outlines):
                # Experts that stay in floats would be stacked, only to be taken apart again.
                yield from ((path, self._stream.read(path)) for path in paths)
            elif outlines:
                yield from self._in_files(self._converted(paths, "cpu")).items()
        yield from ((path, self._stream.read(path)) for path in self._strays)

    def matrices(self, name: str) -> Iterator[tuple[State, int]]:
        module, scheme = self._plan.model.get_submodule(name), self._plan.schemes[name]
        if (outline := self._outline(name)) is None:
            state = self._tensors(name, lazily=True)
            weight = state.pop("weight")
            weight = weight if isinstance(module, torch.nn.Linear) else weight.t()

            def fetch(rows: Tensor) -> Tensor:
                return self._stream.read_view(rows).to(self._device, module.weight.dtype)

            yield state | quantized(weight, scheme, fetch), weight.shape[1]
            return
        if name in self._plan.experts:
            projections = self._plan.experts[name][0]
        else:  # only transformers can stack them
            projections = _unstacked(self._tensors(name), outline)
        for own in outline.each(projections):
            read = self._stream.read_view
            own = [Matrix({key: read(t) for key, t in m.tensors.items()}, m.k) for m in own]
            states = expert_states(own, scheme, outline, self._device)
            yield from zip(states, (matrix.k for matrix in own), strict=True)

    def _outline(self, name: str) -> Outline | None:
        if name in self._plan.experts:
            return self._plan.experts[name][1]
        is_experts = f"{name}.weight" not in self._plan.owners
        return Outline.of(self._plan.model.get_submodule(name)) if is_experts else None

    def _empty(self, name: str) -> Linear | Experts:
        module, scheme = self._plan.model.get_submodule(name), self._plan.schemes[name]
        outline = self._outline(name)
        return outline.empty(scheme) if outline else empty_linear(module, scheme)

    def _tensors(self, name: str, lazily: bool = False) -> State:
        """The float layer's, by their names within it. `lazily` leaves outlines where it can."""
        keys = self._names.tensors_of(name)
        paths = {path for key in keys for path in self._sources[key]}
        if lazily and not any(self._names.destination(path)[1] for path in paths):
            made = self._names.converted({path: self._stream.outlines[path] for path in paths})
        else:
            made = self._converted(paths, "cpu")
        return {key.removeprefix(f"{name}."): made[key] for key in keys}

    def _converted(self, paths: Iterable[str], device: str) -> State:
        stream = self._stream
        read = stream.read if device == "cpu" else lambda path: stream.outlines[path].to(device)
        return self._names.converted({path: read(path) for path in paths})

    def _in_files(self, made: State) -> State:
        floats = {key: tensor for key, tensor in made.items() if key not in self._plan.owners}
        return self.placement.in_files(floats) if floats else {}


def _unstacked(tensors: State, outline: Outline) -> list[Matrix]:
    layout, halves = outline.arithmetic, len(outline.shapes) - 1
    stacks = {}
    for key, suffix in ("weight", ""), *[("bias", "_bias")] * outline.is_biased:
        first, down = (layout.stacked(name, tensors, suffix) for name in (layout.first, DOWN))
        assert first is not None and down is not None
        stacks[key] = *first.chunk(halves, 1), down
    return [
        Matrix({key: parts[part][expert] for key, parts in stacks.items()}, k)
        for expert in range(outline.experts)
        for part, (_, k) in enumerate(outline.shapes)
    ]
