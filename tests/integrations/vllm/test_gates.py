"""Experts whose gate is clamped, or whose inputs the router weights."""

import functools

import pytest
import torch
from torch.nn.functional import silu

from tests.integrations.vllm import checks, host
from tests.integrations.vllm.checkpoints import FORMATS, write, write_gpt_oss

OAI = {"swiglu_limit": 7.0, "swiglu_alpha": 1.702, "swiglu_beta": 1.0}
# The arguments of vLLM's layer, and its formula.
GATES = {
    "clamped": (
        {"swiglu_limit": 0.5},
        lambda gate, up: silu(gate.clamp(max=0.5)) * up.clamp(-0.5, 0.5),
    ),
    "step": (
        {"activation": "swiglustep"},
        lambda gate, up: silu(gate).clamp(max=7) * up.clamp(-7, 7),
    ),
    "oai": (
        {"activation": "swigluoai_uninterleave", **OAI},
        lambda gate, up: silu(1.702 * gate.clamp(max=7)) / 1.702 * (up.clamp(-7, 7) + 1),
    ),
    "weighted_inputs": ({"apply_router_weight_on_input": True}, lambda gate, up: silu(gate) * up),
}


def give_options(monkeypatch, options):
    from vllm.model_executor.models import qwen3_moe

    name = "FusedMoEFactory" if hasattr(qwen3_moe, "FusedMoEFactory") else "FusedMoE"
    monkeypatch.setattr(qwen3_moe, name, functools.partial(getattr(qwen3_moe, name), **options))


@pytest.mark.parametrize("name", ["int8", "w4a16"])
@pytest.mark.parametrize("kind", GATES)
def test_it_computes_the_layers_own_formula(tmp_path, monkeypatch, kind, name):
    options, formula = GATES[kind]
    give_options(monkeypatch, options)
    experts = write(tmp_path, "moe", FORMATS[name]).model.layers[0].mlp.experts
    engine = host.Engine(tmp_path)
    assert engine.served() == (True, True)

    x = (torch.randn(6, 256) * (1 if kind == "clamped" else 6)).bfloat16()
    ids, weights = torch.randint(4, (6, 1), dtype=torch.int32), torch.full((6, 1), 0.25)
    before, after = (weights, 1) if kind == "weighted_inputs" else (1, weights)
    both = torch.einsum("tnk,tk->tn", experts.gate_up_proj[ids[:, 0]], before * x.float())
    hidden = formula(*both.chunk(2, 1))
    expected = after * torch.einsum("tnk,tk->tn", experts.down_proj[ids[:, 0]], hidden)
    layer = engine.model.model.layers[0].mlp.experts.routed_experts
    found = engine.call(layer.forward_modular, x, weights, ids)
    assert checks.errors(found, expected).max() < 3 * checks.rounding(FORMATS[name])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"activation": "swigluoai"}, "swigluoai"),  # whose rows alternate
        (
            {"activation": "swigluoai_uninterleave", **OAI, "swiglu_limit": 3.0},
            "swigluoai_uninterleave, with limit 3.0, with alpha 1.702, with beta 1.0",
        ),
    ],
)
def test_other_gates_stay_with_vllm(tmp_path, monkeypatch, options, reason):
    give_options(monkeypatch, options)
    write(tmp_path, "moe", FORMATS["w4a16"])
    with host.logged() as lines:
        assert host.Engine(tmp_path, loaded=False).served() == (True, False)
    assert lines == [f"qgemm leaves INT4 experts to vLLM: their activation is {reason}."]


@pytest.mark.parametrize(("hidden", "inner"), [(256, 512), (192, 96)], ids=["whole", "padded"])
def test_gpt_oss(tmp_path, hidden, inner):
    oracle = write_gpt_oss(tmp_path, hidden, inner)
    with host.logged() as lines:
        engine = host.Engine(tmp_path)
    assert lines == ["qgemm serves MXFP4 experts."]
    checks.check_gpt_oss(engine, oracle)
