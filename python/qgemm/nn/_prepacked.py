"""A layer's buffers while its weight is prepacked.

They keep the state dict's keys, shapes and dtypes, but unpack only when read. So other code sees
the plain layout, and the prepacked memory is freed once that code has replaced them all.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qgemm._core.formats import ALL_SCHEMES
from qgemm._core.parts import NAMES
from qgemm._ops import plain_parts, prepack_parts
from qgemm.nn._lazy import LazyTensor, View

Parts = dict[str, Tensor]


@dataclass(eq=False)
class Prepacked:
    scheme_name: str
    k: int
    tensors: Parts
    names: tuple[str, ...]  # of the plain parts

    def unpack(self) -> Parts:
        return dict(plain_parts(ALL_SCHEMES[self.scheme_name], self.k, self.tensors))


class PlainPart(LazyTensor):
    """One part of a prepacked weight, in the plain layout."""

    source: Prepacked
    part: str

    @staticmethod
    def __new__(
        cls: type["PlainPart"],
        source: Prepacked,
        part: str,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        view: View | None = None,
    ) -> "PlainPart":
        self: PlainPart = cls._make(shape, dtype, next(iter(source.tensors.values())).device, view)
        self.source, self.part = source, part
        return self

    def _decode(self) -> Tensor:
        return self.source.unpack()[self.part].clone()

    def _store(self, whole: Tensor) -> None:
        source = self.source
        fill(source.tensors, source.scheme_name, source.k, source.unpack() | {self.part: whole})

    def _alias(self, view: View | None) -> "PlainPart":
        return PlainPart(self.source, self.part, *self._whole, view)

    def _identity(self) -> object:
        return self.source, self.part

    def __deepcopy__(self, memo: Any) -> Tensor:
        return PlainPart(copy.deepcopy(self.source, memo), self.part, *self._whole, self._view)


def prepacked_in(buffers: Parts) -> Prepacked | None:
    """What the buffers stand for, unless they are plain or some have been replaced."""
    codes = buffers["weight"]
    if type(codes) is not PlainPart:
        return None
    source = codes.source
    for name in source.names:
        part = buffers[name]
        if type(part) is not PlainPart or part.source is not source:
            return None
    return source


def stored(buffers: Parts) -> Parts:
    """The tensors that hold a layer's weight, as the ops take them."""
    source = prepacked_in(buffers)
    return buffers if source is None else source.tensors


def plain(buffers: Parts) -> Parts:
    """The parts among `buffers`, as ordinary tensors."""
    if source := prepacked_in(buffers):
        return source.unpack()
    parts = {name: part for name, part in buffers.items() if name in NAMES}
    return {name: t.clone() if isinstance(t, PlainPart) else t for name, t in parts.items()}


def prepack(buffers: Parts, scheme_name: str, k: int) -> None:
    """Replace the parts among `buffers`, if their device's kernel wants another order."""
    if prepacked_in(buffers):
        return
    parts = plain(buffers)
    scheme, codes = ALL_SCHEMES[scheme_name], parts["weight"]
    # Other code may have replaced or moved only some of them.
    fits = codes.dtype == scheme.weight.dtype and {t.device for t in parts.values()} == {
        codes.device
    }
    if fits and (tensors := prepack_parts(scheme, k, parts)):
        source = Prepacked(scheme_name, k, tensors, tuple(parts))
        parts = {
            name: PlainPart(source, name, tuple(t.shape), t.dtype) for name, t in parts.items()
        }
    buffers.update(parts)


def fill(tensors: Parts, scheme_name: str, k: int, parts: Mapping[str, Tensor]) -> None:
    """Write plain `parts` to the memory of `tensors`, which state dicts and CUDA graphs hold."""
    if "weight" not in tensors:
        parts = prepack_parts(ALL_SCHEMES[scheme_name], k, parts) or parts
    for name, part in parts.items():
        tensors[name].copy_(part)
        # Below autograd, where a `LazyTensor` writes, `copy_` tells no backward pass of the change.
        torch.autograd.graph.increment_version(tensors[name])
