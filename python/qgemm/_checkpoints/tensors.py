"""A layer's tensors on their way from files, and to them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qgemm._core import checks

# One matrix's tensors under the keys of `qgemm.nn.Linear`, with 2:4 codes as dense ones.
State = dict[str, Tensor]


class Deferred(NamedTuple):
    """A tensor that files hold otherwise than its layer does. It is made as its file is written."""

    nbytes: int
    make: Callable[[], Tensor]


Entries = dict[str, Tensor | Deferred]


class Stored(dict[str, Tensor]):
    """The tensors that a checkpoint has for one module, by the last part of their names."""

    def __init__(self, name: str) -> None:
        self.name = name

    def read(
        self,
        keys: Sequence[str],
        dtypes: Sequence[torch.dtype],
        shapes: Sequence[tuple[int, ...]] = (),
    ) -> Tensor:
        """The tensor that goes by one of `keys`. Without `shapes`, any matrix will do."""
        key = next((key for key in keys if key in self), None)
        if key is None:
            raise ValueError(f"The checkpoint has no {' or '.join(map(self.path, keys))}.")
        name, tensor = self.path(key), self[key]
        checks.dtype(name, tensor, dtypes, " by config.json")
        if tensor.shape not in shapes if shapes else tensor.dim() != 2:
            wanted = " or ".join(map(str, dict.fromkeys(shapes))) or "a matrix"
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}. It must be {wanted}.")
        return tensor

    def bias(self, rows: int, is_biased: bool) -> State:
        return {"bias": self.read(["bias"], checks.FLOATS, [(rows,)])} if is_biased else {}

    def path(self, key: str) -> str:
        return f"{self.name}.{key}" if self.name else key


def by_layer(tensors: dict[str, Tensor]) -> dict[str, Stored]:
    layers: dict[str, Stored] = {}
    for path, tensor in tensors.items():
        name, _, key = path.rpartition(".")
        layers.setdefault(name, Stored(name))[key] = tensor
    return layers
