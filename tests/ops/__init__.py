"""The public ops, on every backend."""
