"""Layers whose weights are DTensors. Importing this imports `torch.distributed.tensor`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from qgemm._core import checks


class _Layout(NamedTuple):
    """How a layer's tensors lie along one axis of the mesh."""

    x: Placement
    dx: Placement
    dw: Placement
    bias: Placement
    db: Placement
    y: Placement


def _along(placement: Any, dim: int) -> Placement:
    """The same shards of another axis. They are strided if gate and up are one matrix."""
    factor = getattr(placement, "split_factor", None)
    return type(placement)(dim, split_factor=factor) if factor else Shard(dim)


def _layout(x: DTensor, weight: DTensor, axis: int) -> _Layout:
    given: Any = x.placements[axis]
    own: Any = weight.placements[axis]
    last, rank, whole = x.dim() - 1, weight.dim(), Replicate()
    if own.is_replicate():
        if rank == 2 and isinstance(given, Shard) and given.dim % x.dim() != last:  # by tokens
            return _Layout(given, given, Partial(), whole, Partial(), given)
        return _Layout(whole, whole, whole, whole, whole, whole)
    if own.is_partial() or own.dim % rank < rank - 2:
        raise ValueError(
            f"weight has the placements {weight.placements}. It must be replicated, or sharded "
            "along its in-features or its out-features."
        )
    features = _along(own, last)
    if own.dim % rank == rank - 1:
        return _Layout(features, features, own, whole, whole, Partial())
    return _Layout(whole, Partial(), own, _along(own, rank - 2), _along(own, rank - 2), features)


def project(local: Callable[..., Tensor], x: Any, weight: Any, bias: Any, *options: Any) -> Tensor:
    """Each rank quantizes and multiplies its own shards, by `local(x, weight, bias, *options)`."""
    for name, given in ("x", x), ("weight", weight), ("bias", weight if bias is None else bias):
        if not isinstance(given, DTensor):
            raise checks.bad_type(name, given, "a DTensor, as the layer's other operands are")
        if given.device_mesh != x.device_mesh:
            raise ValueError(f"{name} is on {given.device_mesh}. It must be on the mesh of x.")
    if not x.dim() or x.shape[-1] != weight.shape[-1]:
        raise checks.bad_shape("x", x, f"shape (..., {weight.shape[-1]})", weight=weight)
    mesh = x.device_mesh
    layouts = [_layout(x, weight, axis) for axis in range(mesh.ndim)]
    x_places, dx, dw, bias_places, db, y_places = zip(*layouts, strict=True)
    if bias is not None:
        bias = bias.redistribute(mesh, bias_places).to_local(grad_placements=db)
        coordinate = mesh.get_coordinate()
        if any(y.is_partial() and coordinate[axis] for axis, y in enumerate(y_places)):
            bias = bias - bias.detach()  # one rank adds it, and all find its gradient
    own_x = x.redistribute(mesh, x_places).to_local(grad_placements=dx)
    y = local(own_x, weight.to_local(grad_placements=dw), bias, *options)
    shape = torch.Size((*x.shape[:-1], weight.shape[-2]))
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(y, mesh, y_places, shape=shape, stride=stride)


def map_local(function: Callable[[Any], Tensor], tensor: Any) -> Tensor:
    """The same DTensor, over `function` of this rank's shard."""
    layout = {"shape": tensor.shape, "stride": tensor.stride()}
    shard = function(tensor.to_local())
    return DTensor.from_local(shard, tensor.device_mesh, tensor.placements, **layout)
