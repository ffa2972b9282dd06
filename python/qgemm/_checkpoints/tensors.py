"""A layer's tensors on their way from files, and to them."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qgemm._core import checks
from qgemm._core.formats import MX_NAN, MX_SCALES

# One matrix's tensors under the keys of `qgemm.nn.Linear`, with 2:4 codes as dense ones.
State = dict[str, Tensor]
Shape = tuple[int, int]
ZERO_POINT, GLOBAL_SCALE, ORDER = "weight_zero_point", "weight_global_scale", "weight_order"

# The last parts of the names of a layer's scales, and of all else that changes what its codes mean.
_SCALE = re.compile(
    r"(weight|input|activation|pre_quant|\w+_proj|\w+_weight)_\w*scale\w*"
    r"|q?scales?(_weight|_input|_act)?"
)
_MODIFIER = re.compile(rf"{_SCALE.pattern}|(\w+_)?(g_idx|zero_point)")
_DIVISOR = re.compile(r"(input|activation|weight_global)_scale|scale_input|qscale_act")


class Matrix(NamedTuple):
    """A weight's tensors, checked but still in their files."""

    tensors: State
    k: int
    decode: Callable[[State], State] = dict  # makes them a layer's, and passes other keys on

    def joined(self, others: State) -> "Matrix":
        return self._replace(tensors=self.tensors | others)

    def load(self, device: Any) -> State:
        return self.decode({key: t.to(device, copy=True) for key, t in self.tensors.items()})


class Stored(dict[str, Tensor]):
    """The tensors that a checkpoint has for one module, by the last part of their names."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.used: set[str] = set()  # the keys that the config explains

    def read(
        self,
        keys: Sequence[str],
        dtypes: Sequence[torch.dtype],
        shapes: Sequence[tuple[int, ...]] = (),
    ) -> Tensor:
        """The tensor that goes by one of `keys`. Without `shapes`, any matrix will do."""
        key = next((key for key in keys if key in self), None)
        if key is None:
            raise ValueError(f"The checkpoint has no {' or '.join(map(self.path, keys[:2]))}.")
        name, tensor = self.path(key), self[key]
        checks.dtype(name, tensor, dtypes, " by config.json")
        if tensor.shape not in shapes if shapes else tensor.dim() != 2:
            wanted = " or ".join(map(str, dict.fromkeys(shapes))) or "a matrix"
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}. It must be {wanted}.")
        self.used.add(key)
        return tensor

    def unexplained(self) -> list[str]:
        """The names of the scales and their kin that nothing has read. Zeros shift nothing."""
        left = [key for key in self if key not in self.used and _MODIFIER.fullmatch(key)]
        left += ["bias"] * (bool(self.used) and "bias" in self.keys() - self.used)
        shifts = ("zero_point", "bias")
        return [self.path(k) for k in left if not k.endswith(shifts) or self[k].float().any()]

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


def check_values(name: str, tensor: Tensor) -> None:
    """Refuse the codes and scales that make a layer's outputs NaN. Codes are not copied."""
    key = name.rpartition(".")[2]
    if not tensor.numel():
        return
    if tensor.dtype == torch.float8_e4m3fn:
        # Its two NaNs are the largest int8 and the largest uint8.
        if any(tensor.view(t).amax() == torch.iinfo(t).max for t in (torch.int8, torch.uint8)):
            raise ValueError(f"{name} holds NaN. Its values must be finite.")
    elif _SCALE.fullmatch(key):
        is_mx = tensor.dtype in MX_SCALES
        if tensor.view(torch.uint8).amax() == MX_NAN if is_mx else not tensor.isfinite().all():
            raise ValueError(f"{name} holds NaN or an infinity. Scales must be finite.")
        if _DIVISOR.fullmatch(key) and not (tensor > 0).all():
            raise ValueError(f"{name} is {tensor.min().item()}. It must be positive.")
