"""Two ranks, each with its share of the weights, give the whole model's values."""

import os
import sys
from pathlib import Path

import torch

from tests.integrations.vllm import checks, host
from tests.integrations.vllm.checkpoints import FORMATS, write, write_gpt_oss
from tests.support.processes import run_two

NAMES = "fp8", "deepseek_block", "int8", "w4a16_asym", "w4a16_channel", "awq", "modelopt_nvfp4"
NAMES += "w4a8", "mxfp4", "gptq_8"
CASES = [(name, by_experts) for name in NAMES for by_experts in (False, True)]


def test_tensor_and_expert_parallelism(tmp_path):
    outputs = run_two(lambda rank: ["-m", __name__, str(tmp_path)])
    assert [output.count("case passed") for output in outputs] == [len(CASES) + 2] * 2


def run_rank(root, rank):
    for name, by_experts in CASES:
        (folder := root / f"{name}-{by_experts}-{rank}").mkdir()
        oracle = write(folder, "moe", FORMATS[name])
        options = {"tensor_parallel_size": 2, "enable_expert_parallel": by_experts}
        engine = host.Engine(folder, rendezvous=root, **options)
        assert engine.served() == (True, True)
        layer = engine.model.model.layers[0].mlp.experts.routed_experts
        assert (layer.expert_map is not None) == by_experts
        torch.manual_seed(0)
        checks.check_linears(engine, oracle, rank, 2)
        checks.check_hidden_states(engine, oracle, FORMATS[name])
        checks.check_experts(engine, oracle, FORMATS[name])
        print("case passed")
    for by_experts in False, True:  # 9 blocks of 32 hidden units do not divide evenly
        (folder := root / f"gpt_oss-{by_experts}-{rank}").mkdir()
        oracle = write_gpt_oss(folder, inner=288)
        options = {"tensor_parallel_size": 2, "enable_expert_parallel": by_experts}
        checks.check_gpt_oss(host.Engine(folder, rendezvous=root, **options), oracle)
        print("case passed")
    if "gptq_reordered" in FORMATS:
        (folder := root / f"reordered-{rank}").mkdir()
        check_activation_order(folder, rendezvous=root, tensor_parallel_size=2)


def check_activation_order(folder, **options):
    """A share of the columns has only parts of groups, so qgemm takes layers that have them all."""
    write(folder, "moe", FORMATS["gptq_reordered"])
    for by_experts in False, True:
        engine = host.Engine(folder, loaded=False, enable_expert_parallel=by_experts, **options)
        layer = engine.model.model.layers[0]
        kinds = *map(host.kernel_of, engine.linears().values()), layer.mlp.experts._quant_method
        served = [type(each).__module__.startswith("qgemm") for each in kinds]
        assert served == [True, False, by_experts]


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]), int(os.environ["RANK"]))
