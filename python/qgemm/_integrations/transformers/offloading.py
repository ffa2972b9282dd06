"""Offloads the quantized layers that a `device_map` puts on the disk, or on the CPU beside a GPU.

Codes are buffers, which transformers has accelerate move to the GPU for good. So the float layer,
on the meta device, stands in until accelerate has hooked it, and then gives way.
"""

from typing import Any

from torch import Tensor, nn

from qgemm._convert import offloading_hook, replace_layer
from qgemm.nn import NORM


def is_offloaded(device_map: Any, device: Any) -> bool:
    places = {str(place) for place in (device_map or {}).values()}
    return device == "disk" or (str(device) == "cpu" and bool(places - {"cpu", "disk"}))


class Offloaded:
    """A `layer` that is to replace the float one `name`, whose first tensor is `key`."""

    def __init__(self, name: str, key: str, layer: nn.Module, on_disk: bool) -> None:
        from accelerate.utils import set_module_tensor_to_device

        self._name, self._layer, self._on_disk = name, layer, on_disk
        # These names are not the float layer's, but `device_map` puts them where it does `key`.
        self._prefix = f"{key}.qgemm."
        own = {key: t for key, t in layer.state_dict().items() if not key.startswith(NORM)}
        self._tensors = {self._prefix + key: tensor for key, tensor in own.items()}
        self._holders = dict.fromkeys(key.rpartition(".")[0] for key in own)
        for part in own:
            set_module_tensor_to_device(layer, part, "meta")

    def take_for_disk(self) -> dict[str, Tensor]:
        """What transformers is to write to its `offload_folder`."""
        keys = list(self._tensors) if self._on_disk else []
        return {key: self._tensors.pop(key) for key in keys}

    def install(self, model: nn.Module) -> None:
        from accelerate.hooks import AlignDevicesHook, add_hook_to_module, remove_hook_from_module
        from accelerate.utils import PrefixedDataset

        floats = model.get_submodule(self._name)
        hook = next(filter(None, map(offloading_hook, floats.modules())))
        source = hook.weights_map.dataset if self._on_disk else self._tensors
        remove_hook_from_module(floats)
        replace_layer(model, self._name, self._layer)
        for name in dict.fromkeys(["", *self._holders]):  # experts need their inputs moved too
            new = AlignDevicesHook(
                hook.execution_device,
                offload=name in self._holders,
                weights_map=PrefixedDataset(source, self._prefix + f"{name}." * bool(name)),
                offload_buffers=True,
            )
            add_hook_to_module(self._layer.get_submodule(name), new)
