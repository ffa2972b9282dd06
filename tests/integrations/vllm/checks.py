"""A model in vLLM beside the float32 model of its checkpoint's values."""

import torch

import qgemm
from tests.integrations.vllm.checkpoints import HIDDEN, VOCABULARY

JOINED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
# A token's relative error after one rounding of its values: E4M3 has 3 bits, INT8 has 127 steps
# for about 4 deviations, and bfloat16 has 7 bits.
ROUNDING = {"FP8": 2**-5, "block FP8": 2**-5, "INT8": 0.012, "W4A8": 2**-5, "MXFP4": 2**-5}


def rounding(format):
    return 2**-8 if format.exact_tokens else ROUNDING[format.name]


def errors(result, expected):
    return (result.float() - expected).norm(dim=-1) / expected.norm(dim=-1)


def check_linears(engine, oracle, rank=0, ranks=1):
    """Tokens of -1, 0 and 1 quantize exactly, which leaves the rounding of weights and results."""
    for name, layer in engine.linears().items():
        parent, _, leaf = name.rpartition(".")
        owner = oracle.model.layers[0].get_submodule(parent)
        parts = [getattr(owner, each) for each in JOINED.get(leaf, [leaf])]
        x = torch.randint(-1, 2, (5, parts[0].in_features)).float()
        x = x.abs() if "azp" in engine.config.model_config.model else x  # the range is then 0 to 1
        if leaf in JOINED:  # each rank has a share of each part's channels
            expected = torch.cat([part(x).chunk(ranks, 1)[rank] for part in parts], 1)
        else:
            expected, x = parts[0](x), x.chunk(ranks, 1)[rank]
        result = engine.call(layer, x.bfloat16().contiguous())
        result = result[0] if isinstance(result, tuple) else result
        assert result.dtype == torch.bfloat16
        assert (result - expected).abs().le(2**-6 * (expected.abs() + 1)).all(), name


def check_experts(engine, oracle, format):
    """The router's rows each read one value, so its logits are exact in any dtype."""
    x = torch.randn(12, HIDDEN).bfloat16()
    x[:, :4] = torch.stack([torch.randperm(4) / 2 for _ in x])
    ours, theirs = (each.model.layers[0].mlp for each in (engine.model, oracle))
    for block in ours, theirs:
        block.gate.weight.data.copy_(torch.eye(*block.gate.weight.shape))
    for rows, router in (x, []), (x[:3], ["fused_router"]):
        # Both GEMMs' inputs are rounded, and the gate multiplies two of the first's results.
        found = errors(engine.call(ours, rows), theirs(rows[None].float())[0])
        assert found.max() < 3 * rounding(format)
        calls = qgemm.explain(engine.call, ours, rows).calls
        assert [call.op for call in calls] == [*router, "fused_moe"]


def check_gpt_oss(engine, oracle):
    """Its experts, under a router whose logits are exact."""
    ours, theirs = (each.model.layers[0].mlp for each in (engine.model, oracle))
    x = torch.randn(12, theirs.router.weight.shape[1], generator=torch.Generator().manual_seed(0))
    x[:, :4] = torch.tensor([[(row + column) % 4 / 2 for column in range(4)] for row in range(12)])
    for block in ours, theirs:
        block.router.weight.data.copy_(torch.eye(*block.router.weight.shape))
        block.router.bias.data.zero_()
    x = x.bfloat16()
    assert [call.op for call in qgemm.explain(engine.call, ours, x).calls] == ["fused_moe"]
    assert errors(engine.call(ours, x), theirs(x[None].float())[0][0]).max() < 3 * 2**-8


def check_hidden_states(engine, oracle, format, length=9):
    """By the median token, since rounding may send one to another expert."""
    tokens = torch.randint(VOCABULARY, (length,))
    expected = oracle.model(tokens[None]).last_hidden_state[0]
    assert errors(engine.hidden_states(tokens), expected).median() < 3 * rounding(format)
