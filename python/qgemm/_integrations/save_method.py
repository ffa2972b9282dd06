"""Makes a quantized model's own `save_pretrained` the same as `qgemm.hf.save_pretrained`.

transformers' method writes straight over the folder's files, and calls no hook of a layer until it
has replaced the config. A layer cannot find the models that hold it either. So the method itself is
wrapped, once the program imports transformers, which takes seconds.

diffusers' is wrapped too, so that its config lists the quantized layers however they came there.
"""

import functools
from types import ModuleType
from typing import Any

from qgemm._convert import describe_layers
from qgemm._integrations.imports import when_imported
from qgemm.nn import Experts, Linear


def redirect_saves() -> None:
    when_imported("transformers.modeling_utils", _wrap)
    when_imported("diffusers.models.modeling_utils", _wrap_diffusers)


def _wrap(module: ModuleType) -> None:
    theirs = module.PreTrainedModel.save_pretrained

    @functools.wraps(theirs)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not any(isinstance(layer, Linear | Experts) for layer in self.modules()):
            return theirs(self, *args, **kwargs)
        from qgemm._integrations.transformers import save_as_method

        return save_as_method(self, *args, **kwargs)

    module.PreTrainedModel.save_pretrained = save_pretrained
    module.PreTrainedModel._save_without_qgemm = theirs


def _wrap_diffusers(module: ModuleType) -> None:
    theirs = module.ModelMixin.save_pretrained

    @functools.wraps(theirs)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        describe_layers(self)
        return theirs(self, *args, **kwargs)

    module.ModelMixin.save_pretrained = save_pretrained
