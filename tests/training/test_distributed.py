"""Two gloo processes, under DDP and under FSDP2, beside one process.

As a script, with the arguments RANK and FOLDER, it is one of the two.
"""

import sys
from pathlib import Path

import pytest
import torch
from torch import distributed, nn

from qgemm import training
from tests.support.operands import Draw
from tests.support.processes import run_two

RECIPES = {name: training.Recipe(name) for name in ("mxfp8", "fp8_block")}
STEPS = 2


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = training.convert(nn.Linear(48, 144)), training.Linear(32, 8)
        self.experts = training.GroupedLinear(3, 144, 32)

    def forward(self, x, counts):
        return self.last(training.checkpoint(self.experts, self.first(x).relu(), counts))


def train(model, recipe, ranks):
    """Each rank has its own tokens, and one of them leaves an expert idle."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.125)
    for step in range(STEPS):
        optimizer.zero_grad()
        for rank in ranks:
            x, counts = Draw(2 * step + rank).normal(40, 48), [7 * rank, 33 - 7 * rank, 7]
            with training.autocast(recipe):
                loss = model(x, counts).square().mean() / len(ranks)
            loss.backward()
        optimizer.step()


def work(rank, folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    distributed.init_process_group(
        "gloo", (folder / "rendezvous").as_uri(), world_size=2, rank=rank
    )
    mesh, results = init_device_mesh("cpu", (2,)), {}
    for name, recipe in RECIPES.items():
        train(nn.parallel.DistributedDataParallel(model := Model()), recipe, [rank])
        results["ddp", name] = model.state_dict()
        model = Model()
        for module in (*model.children(), model):
            fully_shard(module, mesh=mesh)
        train(model, recipe, [rank])
        results["fsdp2", name] = {
            key: part.full_tensor() for key, part in model.state_dict().items()
        }
    torch.save(results, folder / f"{rank}.pt")
    distributed.destroy_process_group()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_two(lambda rank: ["-m", __name__, str(rank), folder])
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def test_two_processes_match_one(trained):
    """Halving is exact, and a sum of two has one order, so the weights are the same bits."""
    for name, recipe in RECIPES.items():
        train(model := Model(), recipe, [0, 1])
        assert not torch.equal(model.experts.weight, Model().experts.weight)
        for results in trained:
            for wrapper in ("ddp", "fsdp2"):
                torch.testing.assert_close(
                    results[wrapper, name], model.state_dict(), rtol=0, atol=0
                )


if __name__ == "__main__":
    work(int(sys.argv[1]), Path(sys.argv[2]))
