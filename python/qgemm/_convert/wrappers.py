"""Moves the wrappers that accelerate and transformers put around a layer's `forward`."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from qgemm.nn import Experts, is_parallel_wrapper


def offloading_hook(module: nn.Module) -> Any:
    """The hook by which accelerate fetches the module's tensors for each call, if it has one."""
    hook = getattr(module, "_hf_hook", None)
    return next((each for each in _each(hook) if getattr(each, "offload", False)), None)


def _each(hook: Any) -> list[Any]:
    return list(getattr(hook, "hooks", [hook]))


@contextlib.contextmanager
def fetched(layer: nn.Module) -> Iterator[None]:
    """Meanwhile the layer's offloaded tensors are on the device where it runs."""
    with contextlib.ExitStack() as stack:
        for module in layer.modules():
            if hook := offloading_hook(module):
                hook.pre_forward(module)
                stack.callback(hook.post_forward, module, ())
        yield


def move_wrappers(new: nn.Module, layer: nn.Module) -> None:
    if hasattr(layer, "_hf_hook"):
        _move_device_hook(new, layer)
    elif is_parallel_wrapper(layer.forward):
        _move_parallel_style(new, layer)


def _move_device_hook(new: nn.Module, layer: Any) -> None:
    """What was offloaded stays so. Its new tensors are kept in the host's memory."""
    from accelerate import hooks

    old = {module: hook for module in layer.modules() if (hook := offloading_hook(module))}
    if not old:
        hooks.add_hook_to_module(new, layer._hf_hook)
        return
    usual = _each(layer._hf_hook)[0]
    device = next(iter(old.values())).execution_device
    for module in new.modules():
        if module in old:  # a float child that both have
            continue
        tensors = {key: t.cpu() for key, t in module.state_dict().items() if "." not in key}
        options = {"offload": bool(tensors), "offload_buffers": True, "weights_map": tensors}
        returns = module is new and usual.io_same_device
        hook = hooks.AlignDevicesHook(device, io_same_device=returns, **options)
        hooks.add_hook_to_module(module, hook)
    for module in old.keys() - set(new.modules()):
        _release(module, old[module].weights_map)


def _release(module: nn.Module, weights: Any) -> None:
    """Free what `dispatch_model` holds for `module`. The dict may be the user's, and is kept."""
    loader = getattr(weights, "dataset", None)
    if isinstance(held := getattr(loader, "state_dict", None), dict):
        gone = {weights.prefix + name for name in module._parameters}
        loader.state_dict = {key: t for key, t in held.items() if key not in gone}  # type: ignore[union-attr]


def _move_parallel_style(new: Any, layer: nn.Module) -> None:
    """The wrapper is a closure over the old layer, so its style must make another."""
    known = inspect.getclosurevars(layer.forward).nonlocals
    kept = "_is_hooked", "_unit_mesh", "_is_expert_parallel"
    vars(new).update({name: value for name, value in vars(layer).items() if name in kept})
    if "implementation" in known:
        from transformers.distributed.expert_parallel import EPImplementationInterface

        used = known["implementation"]
        name = next(key for key, kind in EPImplementationInterface().items() if kind is type(used))
        options = {"ep_mesh": used.ep_mesh, "tp_mesh": used.tp_mesh, "ep_implementation": name}
    else:
        options = {
            key: known[key] for key in ("mesh", "config", "is_expert_parallel") if key in known
        }
    is_summed = "output_source" in known and known["output_source"].is_partial()
    holder = _with_a_shard(new, known["mesh"]) if is_summed and isinstance(new, Experts) else new
    known["self"].install_forward(holder, **options)
    new.forward = holder.forward


def _with_a_shard(experts: Experts, mesh: Any) -> nn.Module:
    """transformers 5.17 sums the ranks' results only if it finds a sharded parameter."""
    from torch.distributed.tensor import DTensor, Shard

    holder, local = nn.Module(), torch.empty(1, device=mesh.device_type)
    holder.shard = nn.Parameter(DTensor.from_local(local, mesh, [Shard(0)] * mesh.ndim), False)
    holder.forward = experts.forward
    return holder
