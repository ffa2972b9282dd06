"""Shards whole layers as float ones are, gathers them again, and spreads experts over ranks.

Importing this imports `torch.distributed.tensor`.
"""

import copy
import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ParallelStyle

from qgemm.nn._experts import Experts
from qgemm.nn._float_layers import BIAS, DOWN, NORM, is_conv1d, with_parameters
from qgemm.nn._model import to_float
from qgemm.nn._recognize import recognize
from qgemm.nn._sharding import Placements, gathered, moved, shard, whole
from qgemm.nn._weights import Weights


class ExpertParallel(ParallelStyle):
    """For `parallelize_module`: each rank of a 1-D mesh keeps an even share of a layer's experts.

    Every rank is given the same tokens and routing, and an all-reduce sums their results. The
    experts may be quantized, or be float ones that `quantize_model` replaces later.
    """

    def _apply(self, module: Any, device_mesh: DeviceMesh) -> nn.Module:
        layout = module._float_layout if isinstance(module, Experts) else recognize(module)
        takes_routing = isinstance(module, Experts) or (
            layout and layout.call == "routed" and not layout.flattened
        )
        if not (layout and takes_routing) or layout.call == "shared" or layout.norm_arguments:
            raise ValueError(
                f"module is a {type(module).__name__}. It must be stacked experts that are called "
                "with their routing, and have no norm."
            )
        count = module.num_experts if isinstance(module, Experts) else layout.sizes(module)[0]
        if count % device_mesh.size():
            raise ValueError(
                f"module has {count} experts. It must have a multiple of {device_mesh.size()}."
            )
        if isinstance(module, Experts):
            for stack in module.stacks.values():
                shard(stack, device_mesh, (Shard(0),))
        else:
            for name, each in [*module.named_parameters()]:
                shards = distribute_tensor(each, device_mesh, [Shard(0)], src_data_rank=None)
                module.register_parameter(name, nn.Parameter(shards, each.requires_grad))
        module.num_experts = count // device_mesh.size()
        held: dict[str, Any] = {}
        module.register_forward_pre_hook(functools.partial(_to_local, device_mesh, held))
        module.register_forward_hook(functools.partial(_sum, device_mesh, held), always_call=True)
        return module


def _to_local(mesh: DeviceMesh, held: dict[str, Any], module: Any, args: Any) -> Any:
    def shared(tensor: Tensor) -> Tensor:  # each rank finds a part of its gradient
        return DTensor.from_local(tensor, mesh, [Replicate()]).to_local(grad_placements=[Partial()])

    x, ids, weights = args
    held.update({name: p for name, p in module._parameters.items() if isinstance(p, DTensor)})
    module._parameters.update({name: shards.to_local() for name, shards in held.items()})
    ids = ids - mesh.get_local_rank() * module.num_experts
    is_own = (ids >= 0) & (ids < module.num_experts)
    # Float experts may know no id for nothing, and an idle rank must still join the backward pass.
    ids = torch.where(is_own, ids, -1 if isinstance(module, Experts) else 0)
    return shared(x), ids, shared(weights) * is_own


def _sum(mesh: DeviceMesh, held: dict[str, Any], module: Any, args: Any, y: Any) -> Any:
    module._parameters.update(held)
    held.clear()
    return None if y is None else DTensor.from_local(y, mesh, [Partial()]).full_tensor()


def shard_like(new: Any, layer: nn.Module) -> None:
    """Shard the whole quantized layer `new` as the parameters of the float `layer` are."""
    tensors = dict(layer.named_parameters())
    if isinstance(new, Experts):
        layout = new._float_layout
        for name, stack in new.stacks.items():
            source = layout.sources(name)[0]
            _shard_like(
                stack, tensors[source], tensors.get(source + BIAS), layout.is_transposed(name)
            )
        new.num_experts = new.down_proj._sharding.local_shape[0]
    else:
        _shard_like(new, tensors["weight"], tensors.get("bias"), is_conv1d(layer))


def _oriented(placements: Placements, rank: int, is_transposed: bool) -> Placements:
    """From a float weight's layout to that of its codes, or back."""
    axes = list(range(rank))
    axes[-2:] = axes[-2:][:: -1 if is_transposed else 1]
    return moved(placements, dict(enumerate(axes)), rank)


def _shard_like(new: Weights, weight: Any, bias: Any, is_transposed: bool) -> None:
    placements = _oriented(weight.placements, weight.dim(), is_transposed)
    shard(new, weight.device_mesh, placements, getattr(bias, "placements", None))


def can_shard(layer: nn.Module) -> bool:
    """Whether the DTensors of recognized float experts divide as those of `Experts` would."""
    layout = recognize(layer)
    assert layout is not None
    weights: list[Any] = [layer.get_parameter(name) for name in layout.names]
    if not all(isinstance(weight, DTensor) for weight in weights):
        return False
    whole_experts = all(each == Shard(0) or each.is_replicate() for each in weights[0].placements)
    return not layout.flattened and (whole_experts or not (layout.interleaved or len(weights) > 2))


def whole_layer(layer: Any) -> Any:
    """A copy of a float or quantized layer that has all the ranks' shards. Each must call this."""
    if isinstance(layer, Weights):
        return whole(layer) if layer._sharding else layer
    if isinstance(layer, Experts):
        new = copy.copy(layer)
        new._modules = layer._modules | {name: whole_layer(s) for name, s in layer.stacks.items()}
        new.num_experts = new.stacks[DOWN]._shape[0]
        return new
    parameters = layer.named_parameters()
    return with_parameters(layer, {name: gathered(p) for name, p in parameters if NORM not in name})


def to_float_shards(layer: Any, trains: bool) -> Any:
    """The float layer that a sharded one stands for, sharded likewise."""
    new: Any = to_float(whole_layer(layer), trains)
    if isinstance(layer, Experts):
        layout, new.num_experts = layer._float_layout, layer.num_experts
        sources = [
            (stack, source, source + BIAS, layout.is_transposed(name))
            for name, stack in layer.stacks.items()
            for source in layout.sources(name)
        ]
    else:
        sources = [(layer, "weight", "bias", is_conv1d(layer))]
    for weights, name, bias, is_transposed in sources:
        mesh, placements, bias_placements, *_ = weights._sharding
        placements = _oriented(placements, len(weights._shape), is_transposed)
        for key, own in (name, placements), (bias, bias_placements):
            if (tensor := getattr(new, key, None)) is not None:
                shards = distribute_tensor(tensor.detach(), mesh, own, src_data_rank=None)
                new.register_parameter(key, nn.Parameter(shards, trains))
    return new
