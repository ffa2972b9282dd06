"""Reads and writes the files of quantized checkpoints."""
