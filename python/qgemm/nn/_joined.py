"""Linear layers that have one input, laid out so that one GEMM serves them all."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from qgemm._core.formats import ALL_SCHEMES
from qgemm._core.sizes import ALIGNMENT
from qgemm.nn._linear import Linear
from qgemm.nn._prepacked import Parts, stored
from qgemm.nn._values import ORDER

_RECORDS = "packed_records"  # whose second axis has the rows, padded to a multiple of ALIGNMENT


class Joined:
    """Each layer keeps its tensors and their names, which become rows of `parts` and `bias`."""

    def __init__(self, layers: list[Any]) -> None:
        self.layers, self.sizes = layers, [layer.out_features for layer in layers]
        self.scheme, self.k = ALL_SCHEMES[layers[0]._scheme_name], layers[0].in_features
        tables = [stored(layer._buffers) for layer in layers]
        self.parts: Parts = {}
        for name in tables[0]:
            tensors = [table[name] for table in tables]
            if name == _RECORDS:  # a layer's are then strided, and copied if it runs alone
                self.parts[name] = torch.cat(tensors, 1)
                pieces = list(self.parts[name].detach().split(self.sizes, 1))
            else:
                self.parts[name], pieces = _concatenated(tensors)
            for table, piece in zip(tables, pieces, strict=True):
                table[name] = piece
        self.bias = None
        if layers[0].bias is not None:
            self.bias, pieces = _concatenated([layer.bias.detach() for layer in layers])
            for layer, piece in zip(layers, pieces, strict=True):
                layer.bias.data = piece
        self._held = [
            (table, name, tensor, None if tensor is None else tensor.data_ptr())
            for layer in layers
            for table in (layer._buffers, layer._parameters)
            for name, tensor in table.items()
        ]

    @classmethod
    def of(cls, layers: list[nn.Module]) -> "Joined | None":
        """None unless the layers' tensors can follow one another."""
        outlines = list(map(_outline, layers))
        is_alike = outlines[0] and all(each == outlines[0] for each in outlines)
        return cls(layers) if is_alike and len(set(layers)) == len(layers) else None

    def is_current(self, layers: list[nn.Module]) -> bool:
        """Whether these are the layers, and other code has given them no new tensors."""
        for ours, theirs in zip(self.layers, layers, strict=True):
            if ours is not theirs or ours._scheme_name != self.scheme.name:
                return False
        is_eager = not torch.compiler.is_compiling()
        for table, name, tensor, address in self._held:
            if table[name] is not tensor:
                return False
            if is_eager and address and tensor.data_ptr() != address:
                return False
        return True


def _outline(layer: Any) -> object:
    """Equal for layers that can be joined, and None for one that cannot."""
    if type(layer) is not Linear or layer._sharding or "forward" in vars(layer):
        return None
    format, tensors = ALL_SCHEMES[layer._scheme_name].weight, dict(stored(layer._buffers))
    tensors |= {} if layer.bias is None else {"bias": layer.bias}
    if _RECORDS in tensors:
        tensors[_RECORDS] = tensors[_RECORDS].transpose(0, 1)
    rows = math.lcm(format.block_rows, ALIGNMENT if _RECORDS in tensors else 1)
    by_rows = format.granularity != "tensor" and not layer.out_features % rows
    if format.sparse or not by_rows or ORDER in layer._buffers:
        return None
    if any(t.is_meta or hasattr(t, "device_mesh") or not t.numel() for t in tensors.values()):
        return None
    kinds = {name: (t.shape[1:], t.dtype, t.device) for name, t in tensors.items()}
    return layer._scheme_name, layer.in_features, kinds


def _concatenated(tensors: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """The whole, and its pieces. Each has a storage of its own over the whole's memory.

    Views would share one, which safetensors takes for tied weights.
    """
    whole, pieces, start = torch.cat(tensors).contiguous(), [], 0
    for tensor in tensors:
        storage = whole.untyped_storage()[start : start + tensor.nbytes]
        pieces.append(whole.new_empty(0).set_(storage).view(tensor.shape))
        start += tensor.nbytes
    return whole, pieces
