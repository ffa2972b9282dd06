"""What replaces GPT-2's `Conv1D`. Importing this imports transformers, if it is installed."""

from typing import Any

from torch import nn

from qgemm.nn._linear import Dense, Linear
from qgemm.nn._values import TransposedValues

try:
    from transformers import pytorch_utils

    _Float: Any = pytorch_utils.Conv1D
except ImportError:  # the model has its own copy of the class
    _Float = nn.Module


@Linear.register
class Conv1D(Dense, _Float):
    """A `Linear` whose `weight` reads as [in_features, out_features]. Its codes are [out, in].

    Its parent expects that layout, and PEFT infers the layout from the class. So it is a
    transformers `Conv1D`, and no `torch.nn.Linear`.
    """

    _values = TransposedValues
    __repr__ = nn.Module.__repr__

    def _empty_float(self) -> nn.Module:
        return _Float(self.out_features, self.in_features)

    @property
    def nf(self) -> int:
        return self.out_features

    @property
    def nx(self) -> int:
        return self.in_features
