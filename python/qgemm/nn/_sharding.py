"""Layers whose parts are DTensors. Importing this imports `torch.distributed.tensor`.

Each part is a shard of the whole layer's, so a state dict has one layout however many ranks hold
it. A rank multiplies by its own shards with the usual ops.
"""

import contextlib
import copy
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, distribute_tensor

from qgemm._core.formats import ALL_SCHEMES
from qgemm._core.sparsity import meta_shape
from qgemm.nn._lazy import LazyTensor, View
from qgemm.nn._prepacked import Parts, PlainPart, plain
from qgemm.nn._values import ORDER

logger = logging.getLogger("qgemm.nn")

Placements = tuple[Placement, ...]


def moved(placements: Sequence[Placement], dims: dict[int, int], rank: int) -> Placements:
    """The same for another tensor, which has the axes `dims.values()` and lacks the others."""

    def each(placement: Any) -> Placement:
        if placement.is_replicate() or placement.dim % rank not in dims:
            return Replicate()
        factor = getattr(placement, "split_factor", None)  # for gate and up in one matrix
        return type(placement)(
            dims[placement.dim % rank], **{"split_factor": factor} if factor else {}
        )

    return tuple(map(each, placements))


def _distributed(local: Tensor, mesh: DeviceMesh, placements: Placements, shape: Any) -> DTensor:
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=stride)


def _own(whole: Tensor, mesh: DeviceMesh, placements: Placements) -> Tensor:
    """This rank's shard, in memory of its own. Every rank has the whole."""
    local = distribute_tensor(whole.detach(), mesh, placements, src_data_rank=None).to_local()
    return local.clone(memory_format=torch.contiguous_format)


def gathered(tensor: Tensor) -> Tensor:
    """gloo has no FP8, so codes travel as bytes."""
    if not isinstance(tensor, DTensor):
        return tensor
    local = tensor.to_local().detach().clone()
    local = local.view(torch.uint8) if local.itemsize == 1 else local
    shards = _distributed(local, tensor.device_mesh, tensor.placements, tensor.shape)
    return shards.full_tensor().clone().view(tensor.dtype)


class Sharding(NamedTuple):
    mesh: DeviceMesh
    placements: Placements  # of the weight, in the layout of its codes
    bias_placements: Placements
    local_shape: tuple[int, ...]  # of the weight that this rank's parts hold
    # This rank's rows and columns, if its parts are whole since no block of scales may be cut.
    indices: tuple[Tensor, Tensor] | None

    def multiply(self, layer: Any, x: Tensor) -> Tensor:
        """A linear layer's `forward`. `x` is a DTensor, or this rank's columns of one."""
        if not isinstance(x, DTensor):
            return self._multiply_local(layer, x, local(layer.bias))
        mesh, last, bias = self.mesh, x.dim() - 1, layer.bias
        inputs, outputs = (moved(self.placements, {axis: last}, 2) for axis in (1, 0))

        def summed(own: Placements, others: Placements) -> Placements:
            pairs = zip(own, others, strict=True)
            return tuple(each if other.is_replicate() else Partial() for each, other in pairs)

        columns = x.redistribute(mesh, inputs).to_local(grad_placements=summed(inputs, outputs))
        is_partial = not all(each.is_replicate() for each in inputs)
        y = self._multiply_local(layer, columns, None if is_partial else local(bias))
        y = _distributed(y, mesh, summed(outputs, inputs), (*x.shape[:-1], layer.out_features))
        return y + bias.to(y.dtype) if is_partial and bias is not None else y

    def _multiply_local(self, layer: Any, x: Tensor, bias: Tensor | None) -> Tensor:
        buffers, k = local_parts(layer._buffers), self.local_shape[-1]
        if self.indices is None:
            return layer._multiply(x, buffers, k, bias)
        rows, columns = self.indices
        padded = x.new_zeros(*x.shape[:-1], k).index_copy(-1, columns, x)
        y = layer._multiply(padded, buffers, k, None).index_select(-1, rows)
        return y if bias is None else y + bias.to(y.dtype)

    @contextlib.contextmanager
    def as_local(self, layer: Any) -> Iterator[None]:
        """Meanwhile `layer` is an ordinary one, of this rank's parts."""
        wrapped, shape = dict(layer._buffers), layer._shape
        layer._buffers.update(local_parts(wrapped))
        layer._sharding, layer._shape = None, self.local_shape
        try:
            yield
        finally:
            layer._sharding, layer._shape = self, shape
            for name, old in wrapped.items():
                new = layer._buffers[name]
                if old is not None and new is old._local_tensor:
                    layer._buffers[name] = old
                elif old is not None:
                    layer._buffers[name] = _distributed(new, self.mesh, old.placements, old.shape)

    @contextlib.contextmanager
    def as_whole(self, layer: Any) -> Iterator[None]:
        """Meanwhile `layer` is an ordinary one, of all the ranks' parts."""
        bias = layer.bias
        vars(layer).update(vars(whole(layer)))
        try:
            yield
        finally:
            shard(layer, self.mesh, self.placements, self.bias_placements)
            if isinstance(bias, DTensor) and not bias.is_meta:  # an optimizer may hold it
                bias.detach().copy_(layer.bias.detach())
                layer.bias = bias

    def state(self, buffers: Parts) -> Parts:
        """For a state dict: plain copies of those parts that are prepacked."""
        return {
            name: _distributed(part._local_tensor.clone(), self.mesh, part.placements, part.shape)
            for name, part in buffers.items()
            if isinstance(part, DTensor) and isinstance(part._local_tensor, PlainPart)
        }

    def local(self, layer: Any) -> tuple[Parts, Tensor | None]:
        """This rank's buffers and bias."""
        return local_parts(layer._buffers), local(layer.bias)

    def whole_state(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        return {key: gathered(tensor) for key, tensor in state_dict.items()}

    def values(self, layer: Any) -> Tensor:
        return GatheredValues(layer, None)


class GatheredValues(LazyTensor):
    """The `weight` of a sharded layer. It is the whole, so all ranks must read or write at once."""

    _is_param = _is_hf_initialized = True
    _layer: Any

    @staticmethod
    def __new__(cls: type["GatheredValues"], layer: Any, view: View | None) -> "GatheredValues":
        device = layer._buffers["weight"].device
        self: GatheredValues = cls._make(layer._weight_shape(), layer._dtype, device, view)
        self._layer = layer
        return self

    def _decode(self) -> Tensor:
        return whole(self._layer).weight.clone()

    def _store(self, values: Tensor) -> None:
        self._layer.weight = values

    def _alias(self, view: View | None) -> "GatheredValues":
        return GatheredValues(self._layer, view)

    def _identity(self) -> object:
        return id(self._layer)


def local(tensor: Any) -> Any:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def local_parts(buffers: Parts) -> Parts:
    """They need no gradient, and `to_local` would take longer than a small GEMM."""
    return {name: getattr(part, "_local_tensor", part) for name, part in buffers.items()}


def whole(layer: Any) -> Any:
    """A copy of the sharded `Weights` that has all the ranks' parts."""
    new = copy.copy(layer)
    new._sharding, new._parameters = None, dict(layer._parameters)
    new._buffers = {name: gathered(part) for name, part in layer._buffers.items()}
    if layer.bias is not None:
        new.bias = nn.Parameter(gathered(layer.bias), layer.bias.requires_grad)
    return new


def shard(
    layer: Any,
    mesh: DeviceMesh,
    placements: Placements,
    bias_placements: Placements | None = None,
) -> None:
    """Leave this rank its share of `layer`, which is `Weights` that every rank has whole."""
    if layer._sharding is not None:
        raise ValueError("The layer is sharded already. It can be sharded only once.")
    shape = layer._shape
    rank, parts = len(shape), layer._buffers | plain(layer._buffers)
    indices = [
        _own(torch.arange(size, device=mesh.device_type), mesh, moved(placements, {axis: 0}, rank))
        for axis, size in enumerate(shape)
    ]
    is_cut = cuts_blocks(layer, mesh, placements)
    if is_cut and rank > 2:
        raise ValueError(
            f"Experts of shape {shape} and format {layer.format!r} cannot have the placements "
            f"{placements} on {mesh.size()} ranks. Each must get as many whole blocks of scales."
        )
    if is_cut:
        logger.warning("Each rank keeps all of %s, whose scales do not divide among them.", layer)
    for name, part in parts.items():
        if part is not None:
            own = moved(placements, {} if is_cut else _axes(name, part, rank), rank)
            layer._buffers[name] = _distributed(_own(part, mesh, own), mesh, own, part.shape)
    channels = {axis: axis for axis in range(rank - 1)}
    bias_placements = bias_placements or moved(placements, channels, rank)
    if (bias := layer.bias) is not None and not isinstance(bias, DTensor):
        piece = _own(bias, mesh, bias_placements)
        shards = _distributed(piece, mesh, bias_placements, bias.shape)
        layer.bias = nn.Parameter(shards, bias.requires_grad)
    held = (shape, (indices[0], indices[1])) if is_cut else (tuple(map(len, indices)), None)
    layer._sharding = Sharding(mesh, placements, bias_placements, *held)
    with layer._sharding.as_local(layer):
        layer._hold({})


def _axes(name: str, part: Tensor, rank: int) -> dict[int, int]:
    """For each axis of the weight that `part` varies along, its own."""
    if name == "weight_meta":
        return {0: 1, 1: 0}
    axes = range(rank - 2) if name == ORDER else range(part.dim())
    return {axis: axis for axis in axes if part.shape[axis] > 1 and name.startswith("weight")}


def cuts_blocks(layer: Any, mesh: DeviceMesh, placements: Placements) -> bool:
    """Whether ranks would get uneven shards, or share a byte or a block of scales."""
    shape, format = layer._shape, ALL_SCHEMES[layer._scheme_name].weight
    rank, (rows, columns) = len(shape), format.block or (1, 1)
    units = [1] * (rank - 2) + [
        rows if rows < shape[-2] else 1,
        math.lcm(columns if columns < shape[-1] else 1, format.element.packing),
    ]
    if format.sparse:  # the metadata is padded to whole tiles
        chunks, tile_rows, _ = meta_shape(1, 1)
        units = [tile_rows, 64 * chunks]
    if ORDER in layer._buffers:
        units[-1] = shape[-1]
    pieces = [1] * rank
    for size, each in zip(mesh.shape, placements, strict=True):
        if not each.is_replicate():
            pieces[each.dim % rank] *= size * getattr(each, "split_factor", 1)  # type: ignore[attr-defined]
    triples = zip(shape, pieces, units, strict=True)
    return any(count > 1 and size % (count * unit) for size, count, unit in triples)
