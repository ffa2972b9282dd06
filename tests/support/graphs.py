"""Captures a case in a CUDA graph and replays it with new values.

As a script, with a backend's name, it does so on each op's very first call in a process.
"""

import contextlib
import sys

import torch

import qgemm
from tests.support.cases import CORE
from tests.support.expert_cases import GROUPED_FP8, MOE_FP8
from tests.support.foreach_cases import FOREACH_FP8


def verify_replays(case, shape, device):
    arguments = case.build(shape, device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = case.call(**arguments)
    for seed in (1, 2):
        for name, tensor in case.build(shape, device, seed).items():
            arguments[name].copy_(tensor)
        graph.replay()
        case.check(arguments, results)


if __name__ == "__main__":
    with contextlib.nullcontext() if sys.argv[1] == "hopper" else qgemm.backend(sys.argv[1]):
        for each_case in [*CORE, FOREACH_FP8, GROUPED_FP8, MOE_FP8]:
            verify_replays(each_case, (7, 144, 272), torch.device("cuda", 0))
