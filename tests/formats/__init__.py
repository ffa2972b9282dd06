"""Each format: its codes, its scales and its quantizers."""
