"""Expert parallelism: an FP8 mixture-of-experts layer whose experts are spread over processes.

    torchrun --standalone --nproc-per-node 2 examples/expert_parallel.py

Each process has its own tokens and its own experts. It gathers everyone's tokens, runs its experts
on those that chose them, and gets back the sum of all processes' results for its own tokens.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import Tensor

import qgemm

EXPERTS, TOPK, HIDDEN, INNER = 15, 4, 512, 256
TOKENS = 32  # on each process


def load_experts(ids: range, device: torch.device) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """w13, w2 and their scales. Seeded random weights stand in for a checkpoint."""
    w13, w2 = torch.empty(len(ids), 2 * INNER, HIDDEN), torch.empty(len(ids), HIDDEN, INNER)
    for index, expert in enumerate(ids):
        generator = torch.Generator().manual_seed(expert)
        w13[index].normal_(std=HIDDEN**-0.5, generator=generator)
        w2[index].normal_(std=INNER**-0.5, generator=generator)
    first, second = (qgemm.quantize(weight.to(device), "fp8") for weight in (w13, w2))
    return first.data, second.data, first.scales, second.scales


def routed_tokens(rank: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """One process's tokens, with a router's weights and choices for them."""
    generator = torch.Generator().manual_seed(EXPERTS + rank)
    x = torch.randn(TOKENS, HIDDEN, generator=generator)
    logits, ids = torch.randn(TOKENS, EXPERTS, generator=generator).topk(TOPK)
    return x.to(device, torch.bfloat16), logits.softmax(-1).to(device), ids.to(device)


class ParallelExperts:
    """This process's share of the layer. The experts need not divide evenly."""

    def __init__(self, device: torch.device) -> None:
        mine = range(EXPERTS)[dist.get_rank() :: dist.get_world_size()]
        self.weights = load_experts(mine, device)
        self.expert_map = torch.full((EXPERTS,), -1, device=device)
        self.expert_map[list(mine)] = torch.arange(len(mine), device=device)

    def __call__(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        """Every process must call this, with the same count of tokens."""
        x, topk_weights, topk_ids = map(gathered, (x, topk_weights, topk_ids))
        part = qgemm.fused_moe(x, *self.weights, topk_weights, topk_ids, expert_map=self.expert_map)
        # In float32, so that the error does not grow with the count of processes.
        parts = list(part.float().chunk(dist.get_world_size()))
        total = torch.empty_like(parts[0])
        dist.reduce_scatter(total, parts)
        return total.to(x.dtype)


def gathered(tensor: Tensor) -> Tensor:
    """Every process's rows, in order of rank."""
    rows = tensor.new_empty(dist.get_world_size() * len(tensor), *tensor.shape[1:])
    dist.all_gather(list(rows.chunk(dist.get_world_size())), tensor)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description="Run it with torchrun.")
    parser.add_argument("--cpu", action="store_true", help="use CPUs even if there are GPUs")
    parser.add_argument("--init-method", default="env://", help="how the processes meet")
    args = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start it with torchrun, which sets RANK and WORLD_SIZE")
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

    device = torch.device("cpu")
    if not args.cpu and torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    backend = "gloo" if device.type == "cpu" else "nccl"
    dist.init_process_group(backend, args.init_method, rank=rank, world_size=world_size)

    x, weights, ids = routed_tokens(rank, device)
    result = ParallelExperts(device)(x, weights, ids)
    dist.destroy_process_group()

    whole = qgemm.fused_moe(x, *load_experts(range(EXPERTS), device), weights, ids).float()
    difference = (result - whole).norm() / whole.norm()
    print(f"rank {rank} on {device}: {difference:.1e} of the norm from the layer in one process")


if __name__ == "__main__":
    main()
