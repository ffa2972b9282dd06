"""Makes a quantized model's own `save_pretrained` the same as `qgemm.hf.save_pretrained`.

transformers' method writes straight over the folder's files, and calls no hook of a layer until it
has replaced the config. A layer cannot find the models that hold it either. So the method itself is
wrapped, once the program imports transformers, which takes seconds.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from qgemm.nn import Experts, Linear

_MODULE = "transformers.modeling_utils"


def redirect_saves() -> None:
    if _MODULE in sys.modules:
        _wrap(sys.modules[_MODULE])
    else:
        sys.meta_path.insert(0, _WrappingFinder())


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


class _WrappingFinder:
    """Leaves the finding to the other finders, and wraps the method once the module has run."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _MODULE:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec: Any = next(filter(None, (each.find_spec(name, path, target) for each in later)), None)
        if spec is not None:
            spec.loader.exec_module = functools.partial(_run, spec.loader.exec_module)
        return spec


def _run(execute: Callable[[ModuleType], None], module: ModuleType) -> None:
    execute(module)
    if module.__name__ == _MODULE:  # an archive has one loader for all its modules
        _wrap(module)
