"""Checkpoints, and qgemm beside other libraries."""
