"""The Hopper backend: native kernels, given operands in a form that they can read."""
