"""Each kind of experts that transformers has becomes `Experts`, and computes what it did."""

import copy
import importlib
import inspect
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch import nn

from qgemm.nn import Experts, quantize_model

E, HIDDEN, INNER, TOKENS = 4, 48, 32, 7
CONFIG = {
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], E),
    **dict.fromkeys(["moe_num_experts", "n_shared_experts"], E),
    **dict.fromkeys(["hidden_size", "moe_hidden_size"], HIDDEN),
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size", "ffn_hidden_size"], INNER),
    **dict.fromkeys(["rms_norm_eps", "post_norm_eps"], 1e-6),
    "hidden_act": "silu",
    "mlp_hidden_act": "relu2",
    "ffn_act_fn": {},
    "moe_latent_size": None,
    "swiglu_limit": 0.75,
    "swiglu_limits": [0.75],
    "swiglu_alpha": 1.702,
    "mlp_gate_softcap": 1.0,
    "mlp_up_softcap": 2.0,
    "limit_after_act": True,
    "_experts_implementation": "eager",
}
# Each class, and what is unusual about it.
KINDS = {
    "deepseek_v4.DeepseekV4Experts": "gate_limit=0.75, up_limit=0.75)",
    "step3p7.Step3p7Experts": "up_limit=0.75, clamp='output')",
    "inkling2.Inkling2Experts": "gate_limit=1.0, up_limit=2.0, clamp='soft')",
    "minimax_m3_vl.MiniMaxM3VLExperts": "'swiglu_oai', gate_limit=0.75, up_limit=0.75)",
    "nemotron_h.NemotronHExperts": "'relu2', gated=False)",
    "ergo.ErgoExperts": "'relu2', gated=False)",
    "muse_spark.MuseSparkExperts": "'silu')",
    "llama4.Llama4TextExperts": "weighted_inputs=True)",
    "inkling.InklingSharedExperts": "'silu')",
    "dbrx.DbrxExperts": "'silu')",
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def float_experts(kind, seed=0, **changes):
    model, name = kind.split(".")
    pytest.importorskip(f"transformers.models.{model}")
    modeling = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
    kind, config = getattr(modeling, name), CONFIG | changes
    more = {"layer_idx": 0, "swiglu_limit": config["swiglu_limits"][0]}  # as releases differ
    wanted = inspect.signature(kind.__init__).parameters if model == "step3p7" else ()
    experts = kind(SimpleNamespace(**config), **{key: more[key] for key in more if key in wanted})
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in experts.named_parameters():
        parameter.data.normal_(std=1 if "norm" in name else 0.2, generator=generator)
    return experts


def inputs(kind):
    generator = torch.Generator().manual_seed(1)
    x, scores = (torch.randn(TOKENS, size, generator=generator) for size in (HIDDEN, E))
    weights, ids = scores.sigmoid().topk(2)
    if "Llama4" in kind:
        return ((x * torch.zeros(TOKENS, E).scatter(1, ids, weights).T[..., None]).flatten(0, 1),)
    if "Shared" in kind:
        return x[None], scores
    return x[None] if "Dbrx" in kind else x, ids, weights


def assert_near(result, expected, share=0.04):
    """Six roundings of INT8, as in test_experts.py."""
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    assert (result - expected).norm() <= share * expected.norm()


@each_kind
@pytest.mark.parametrize("inner", [INNER, HIDDEN, HIDDEN // 2])
def test_it_agrees_with_the_float_module_whatever_its_sizes(kind, inner):
    sizes = {name: inner for name, size in CONFIG.items() if size == INNER}
    source = float_experts(kind, **sizes)
    layer = quantize_model(nn.Sequential(source), "int8")[0]
    assert isinstance(layer, Experts)
    assert (layer.extra_repr() + ")").endswith(KINDS[kind])
    assert_near(layer(*inputs(kind)), source(*inputs(kind)))


@each_kind
def test_the_tokens_gradient_agrees(kind):
    source, (x, *routing) = float_experts(kind), inputs(kind)
    layer, x = Experts.from_float(source, "w8a16"), x.requires_grad_()
    ours, theirs = (torch.autograd.grad(f(x, *routing).square().sum(), x) for f in (layer, source))
    # A rounding may take a unit across a limit, where its gradient jumps.
    assert_near(ours[0], theirs[0], 0.15 if "limit" in KINDS[kind] else 0.04)


@each_kind
def test_a_state_dict_in_which_they_stayed_in_floats_loads(kind):
    saved, model = (nn.Sequential(float_experts(kind, seed)) for seed in (0, 1))
    quantize_model(model).load_state_dict(saved.state_dict())
    assert torch.equal(model[0](*inputs(kind)), Experts.from_float(saved[0])(*inputs(kind)))


class Renamed(nn.Module):
    """Three stacks, not in their usual order, of which down is transposed. Inputs are weighted."""

    num_experts = E

    def __init__(self):
        super().__init__()
        for name in "w2", "w3", "w1":
            self.register_parameter(name, nn.Parameter(0.2 * torch.randn(E, INNER, HIDDEN)))

    def forward(self, x, ids, weights):
        rows = (x[:, None] * weights[..., None])[..., None, :]
        hidden = nn.functional.gelu(rows @ self.w1[ids].mT) * (rows @ self.w3[ids].mT)
        return (hidden @ self.w2[ids]).sum((1, 2))


def test_stacks_may_have_any_names_and_orientations():
    torch.manual_seed(0)
    source = Renamed()
    layer = quantize_model(nn.Sequential(source), "int8")[0]
    assert (layer.activation, layer.weighted_inputs) == ("gelu", True)
    assert_near(layer(*inputs("")), source(*inputs("")))


@torch.no_grad()
def test_llama4_hands_its_experts_each_token_once():
    config = transformers.Llama4TextConfig(
        vocab_size=64,
        hidden_size=HIDDEN,
        intermediate_size=INNER,
        head_dim=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_local_experts=E,
        initializer_range=0.2,
        pad_token_id=0,
    )
    torch.manual_seed(0)
    source, tokens = transformers.Llama4ForCausalLM(config), torch.randint(64, (1, TOKENS))
    model, shapes = quantize_model(copy.deepcopy(source), "int8", skip="*_proj"), []
    experts = model.model.layers[0].feed_forward.experts
    experts.register_forward_pre_hook(lambda _, given: shapes.append(given[0].shape))
    assert_near(model(tokens).logits, source(tokens).logits)
    assert shapes == [(TOKENS, HIDDEN)]
