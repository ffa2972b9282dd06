"""Devices, launches and autotuning."""
