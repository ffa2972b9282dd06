"""Seeded random calls of every op, checked against the oracles and for stray writes.

`run_stress.py` is the command, and docs/development.md describes it.
"""
