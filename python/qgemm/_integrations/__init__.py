"""Plugs qgemm into other libraries. Importing a subpackage imports its library."""

from qgemm._integrations.save_method import redirect_saves

__all__ = ["redirect_saves"]
