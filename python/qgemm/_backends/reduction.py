"""Placeholder."""

Reduction = None
