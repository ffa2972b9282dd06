"""These make vLLM take the CPU for a Hopper card, so they run where it is installed without one."""

import importlib.util

import torch

if torch.cuda.is_available() or importlib.util.find_spec("vllm") is None:
    collect_ignore_glob = ["test_*.py"]
