"""Plugs qgemm into other libraries. Importing a subpackage imports its library."""

from types import ModuleType

from qgemm._integrations.imports import when_imported
from qgemm._integrations.save_method import redirect_saves

__all__ = ["redirect_saves", "register_with_diffusers"]


def register_with_diffusers() -> None:
    """So that it opens a saved folder in any program that has imported qgemm."""

    def register(registry: ModuleType) -> None:
        from qgemm._integrations.diffusers import register

        register(registry)

    when_imported("diffusers.quantizers.auto", register)
