"""The native kernels and their planner."""
