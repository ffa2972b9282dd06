"""Placeholder."""

addmm = None
