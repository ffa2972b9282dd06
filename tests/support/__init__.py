"""Operands, cases and the oracles, which share no code with qgemm."""
