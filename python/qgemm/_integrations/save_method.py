"""Makes a quantized model's own `save_pretrained` the same as `qgemm.hf.save_pretrained`.

transformers' method writes straight over the folder's files, and its quantizer interface is told
neither the folder nor the names in it. So each model gets an attribute that hides the method.
This module does not import transformers, since `quantize_model` calls it on any model.
"""

import copy
import sys
import weakref
from typing import Any

from torch import nn

from qgemm.nn import Experts, Linear


class _SavePretrained:
    """It holds its model weakly, so that `del model` frees the weights at once.

    In `make_model().save_pretrained(path)` the model is gone by the time of the call. A shallow
    copy, which shares its layers, is then saved in its place.
    """

    def __init__(self, model: nn.Module, shallow: nn.Module) -> None:
        self._model, self._shallow = weakref.ref(model), shallow

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._model() or self._shallow, self._shallow)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        model: Any = self._model() or self._shallow
        if not _is_quantized(model):
            return type(model).save_pretrained(model, *args, **kwargs)
        from qgemm._integrations.transformers import save_as_method

        return save_as_method(model, *args, **kwargs)


def redirect_saves(model: nn.Module) -> None:
    """Do so for each transformers model within `model` that has quantized layers."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    for module in model.modules():
        if isinstance(module, base) and _is_quantized(module):
            vars(module).pop("save_pretrained", None)
            vars(module)["save_pretrained"] = _SavePretrained(module, copy.copy(module))


def _is_quantized(model: nn.Module) -> bool:
    return any(isinstance(module, Linear | Experts) for module in model.modules())
