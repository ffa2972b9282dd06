"""The scripts in examples/."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import qgemm

EXPERT_PARALLEL = Path(__file__).parents[1] / "examples" / "expert_parallel.py"
CPU = torch.device("cpu")

# Runs the script as torchrun would, and keeps the layer's result.
WORKER = """
import runpy, sys, torch
script, saved = sys.argv[1:3]
del sys.argv[1:3]
example = runpy.run_path(script)
layer, call = example["ParallelExperts"], example["ParallelExperts"].__call__
def saving(*arguments):
    torch.save(result := call(*arguments), saved)
    return result
layer.__call__ = saving
example["main"]()
"""


def start_worker(rank, folder):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    variables = {"RANK": str(rank), "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": loopback}
    options = ["--cpu", "--init-method", (folder / "rendezvous").as_uri()]
    command = [sys.executable, "-c", WORKER, EXPERT_PARALLEL, folder / f"{rank}.pt", *options]
    environment = {**os.environ, **variables, "OMP_NUM_THREADS": "1"}
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def test_two_gloo_processes_match_the_layer_in_one(tmp_path):
    workers = [start_worker(rank, tmp_path) for rank in range(2)]
    try:
        outputs = [worker.communicate(timeout=120)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0]

    example = runpy.run_path(EXPERT_PARALLEL)
    weights = example["load_experts"](range(example["EXPERTS"]), CPU)
    for rank, output in enumerate(outputs):
        x, topk_weights, ids = example["routed_tokens"](rank, CPU)
        whole = qgemm.fused_moe(x, *weights, topk_weights, ids).float()
        shares = [qgemm.fused_moe(x, *weights, topk_weights * (ids % 2 == r), ids) for r in (0, 1)]
        # Each process's share, their sum and the whole are each rounded once to bf16.
        bound = 2**-8 * (sum(share.float().abs() for share in shares) + 2 * whole.abs())
        assert ((torch.load(tmp_path / f"{rank}.pt") - whole).abs() <= bound).all()
        assert float(re.fullmatch(rf"rank {rank} on cpu: (\S+) .*\n", output)[1]) < 2**-7


def test_without_torchrun_it_says_how_to_start_it(monkeypatch, capsys):
    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.setattr(sys, "argv", ["expert_parallel.py"])
    with pytest.raises(SystemExit):
        runpy.run_path(EXPERT_PARALLEL, run_name="__main__")
    assert "start it with torchrun" in capsys.readouterr().err
