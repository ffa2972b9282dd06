"""Operands, cases and oracles."""
