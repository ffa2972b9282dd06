"""Placeholder."""

reduce = None
