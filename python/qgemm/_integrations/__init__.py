"""Plugs qgemm into other libraries. Importing a subpackage imports its library."""
