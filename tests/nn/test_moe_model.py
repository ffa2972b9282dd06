"""`qgemm.nn.quantize_model` on mixtures of experts: which become `Experts`, and which stay."""

import logging

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

from qgemm.nn import Experts, quantize_model

SIZES = {
    "vocab_size": 64,
    "hidden_size": 40,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,  # so that the experts' results outweigh the embeddings
}
MODELS = {
    "mixtral": lambda: transformers.MixtralConfig(**SIZES, num_local_experts=4),
    "qwen3_moe": lambda: transformers.Qwen3MoeConfig(
        **SIZES, num_experts=8, moe_intermediate_size=24
    ),
    "gpt_oss": lambda: transformers.GptOssConfig(**SIZES, num_local_experts=4),
}
NOT_FUSED_MOE = "experts whose arithmetic is not fused_moe's"


def build(name, dtype=torch.bfloat16):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(MODELS[name](), dtype=dtype).eval()


@pytest.mark.parametrize("format", ["fp8", "int8", "int8_azp", "fp8_block"])
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_model_keeps_its_router_and_still_agrees(name, format):
    model, tokens = build(name), torch.randint(64, (2, 9))
    block, expected = model.model.layers[0].mlp, model(tokens).logits
    router = block.router if name == "gpt_oss" else block.gate

    # With attention as it was, the router sees the same input, and so picks the same experts.
    quantize_model(model, format, skip=["lm_head", "self_attn.*"])
    assert isinstance(block.experts, Experts)
    assert router in block.children()
    assert router.weight.dtype == torch.bfloat16
    # Six E4M3 roundings of 2^-4 / sqrt(3) come to 0.09 of the norm, a cosine of 0.996.
    assert torch.cosine_similarity(model(tokens).logits.float(), expected, dim=-1).mean() > 0.996


@torch.no_grad()
def test_a_float32_model_generates_what_the_model_that_it_loaded_does():
    saved, model = (build("qwen3_moe", torch.float32) for _ in range(2))
    nn.init.normal_(saved.model.layers[0].mlp.experts.down_proj)
    quantize_model(model).load_state_dict(quantize_model(saved).state_dict())
    prompt = torch.randint(64, (1, 5))
    assert torch.equal(*(m.generate(prompt, max_new_tokens=4) for m in (saved, model)))


class Plain(nn.Module):
    """Experts that owe nothing to transformers but their parameters' names."""

    def __init__(self):
        super().__init__()
        self.gate_up_proj = nn.Parameter(torch.randn(3, 32, 16))
        self.down_proj = nn.Parameter(torch.randn(3, 16, 16))

    def forward(self, x, ids, weights):
        gate, up = torch.einsum("th,tjnh->tjn", x, self.gate_up_proj[ids]).chunk(2, -1)
        down = torch.einsum("tji,tjhi->tjh", self.gated(gate, up), self.down_proj[ids])
        return self.combined(down, weights[..., None])

    def gated(self, gate, up):
        return functional.silu(gate) * up

    def combined(self, down, weights):
        return (down * weights).sum(1)


def changed(**attributes):
    experts = Plain()
    for name, value in attributes.items():
        setattr(experts, name, value)
    return experts


@pytest.mark.parametrize(
    ("experts", "reason"),
    [
        (lambda: changed(gated=lambda gate, up: gate.relu() * up), NOT_FUSED_MOE),
        (lambda: changed(gated=lambda gate, up: functional.silu(up) * gate), NOT_FUSED_MOE),
        (lambda: changed(gated=lambda g, up: functional.silu(g.clamp(max=99)) * up), NOT_FUSED_MOE),
        (lambda: changed(combined=lambda down, weights: down.sum(1)), NOT_FUSED_MOE),
        (lambda: changed(combined=lambda d, w: (d * w).sum(1) / w.sum(1)), NOT_FUSED_MOE),
        (lambda: changed(combined=lambda down, weights: down * weights), NOT_FUSED_MOE),
        (lambda: changed(norm=nn.RMSNorm(16)), NOT_FUSED_MOE),
        (lambda: Plain().to(torch.float8_e4m3fn), NOT_FUSED_MOE),
    ],
)
def test_experts_that_compute_something_else_stay_and_are_logged(experts, reason, caplog):
    odd = experts()
    with caplog.at_level(logging.INFO, "qgemm.nn"):
        model = quantize_model(nn.ModuleDict({"odd": odd, "plain": Plain()}))
    assert model["odd"] is odd
    assert isinstance(model["plain"], Experts)
    assert caplog.messages[:-1] == [f"Not quantized ({reason}): odd"]


def test_skip_names_the_experts_as_one_layer():
    model = quantize_model(nn.ModuleDict({"experts": Plain(), "more": Plain()}), skip="experts")
    assert [type(layer) for layer in model.values()] == [Plain, Experts]


def test_bare_experts_come_back_quantized_and_a_second_call_leaves_them(caplog):
    layer = quantize_model(Plain(), "int8")
    assert quantize_model(nn.Sequential(layer), "fp8")[0] is layer
    assert layer.format == "int8" and "Not quantized" not in caplog.text
