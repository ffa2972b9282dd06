"""Runs a function once the program imports another library, which qgemm itself need not."""

import functools
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Use = Callable[[ModuleType], None]


def when_imported(name: str, use: Use) -> None:
    if name in sys.modules:
        use(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, use))


class _Finder:
    """Leaves the finding to the other finders, and uses the module once it has run."""

    def __init__(self, name: str, use: Use) -> None:
        self.name, self.use = name, use

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self.name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec: Any = next(filter(None, (each.find_spec(name, path, target) for each in later)), None)
        if spec is not None:
            spec.loader.exec_module = functools.partial(self._run, spec.loader.exec_module)
        return spec

    def _run(self, execute: Use, module: ModuleType) -> None:
        execute(module)
        if module.__name__ == self.name:  # an archive has one loader for all its modules
            self.use(module)
