"""Gradients pass through quantized layers as through float layers of the same values."""

import copy

import pytest
import torch
import transformers
from torch import nn

import qgemm
from qgemm.nn import quantize_model
from qgemm.nn._prepacked import stored
from tests.nn.test_experts import float_experts, random_input

# Of a gradient's norm. The weights are equal, so only the forward pass's inputs are rounded: in
# E4M3 by 2^-4 / sqrt(3) at worst, at eight places in series.
ERROR = 0.1


def assert_near(result, expected):
    assert (result - expected).norm() < ERROR * expected.norm()


def llamas(format):
    """A quantized model, and a float one that has its values."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=64, num_hidden_layers=2, initializer_range=0.1, **sizes
    )
    plain = transformers.LlamaForCausalLM(config).eval()
    model = quantize_model(copy.deepcopy(plain), format)
    for name, layer in model.named_modules():
        if isinstance(layer, qgemm.nn.Linear):
            plain.get_submodule(name).weight.data.copy_(layer.weight)
    return model, plain


def with_lora(model):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    config = peft.LoraConfig(
        r=2, lora_alpha=1, target_modules="all-linear", init_lora_weights=False
    )
    return peft.get_peft_model(model, config)


def test_a_linear_layer_gives_the_gradients_of_its_input_and_bias(format, device):
    torch.manual_seed(0)
    layer = qgemm.nn.Linear.from_float(nn.Linear(42, 24, device=device), format).requires_grad_()
    x = torch.randn(2, 12, 42, device=device, requires_grad=True)
    dy = torch.eye(24, device=device).view(2, 12, 24)
    dx, dbias = torch.autograd.grad(layer(x), (x, layer.bias), dy)
    # At most one rounding of each value, to bfloat16.
    torch.testing.assert_close(dx.view(24, 42), layer.weight.clone(), rtol=2**-8, atol=0)
    assert torch.equal(dbias, torch.ones_like(dbias))


def test_experts_give_the_gradients_of_their_tokens_and_router_weights(format):
    plain, (x, ids, weights) = float_experts(), random_input(dtype=torch.float32)
    layer = qgemm.nn.Experts.from_float(plain, format)
    for name, parameter in plain.named_parameters():
        parameter.copy_(layer.get_submodule(name).weight)
    inputs, dy = (x.requires_grad_(), weights.requires_grad_()), x.detach().flip(0)
    ours, theirs = (torch.autograd.grad(m(x, ids, weights), inputs, dy) for m in (layer, plain))
    for result, expected in zip(ours, theirs, strict=True):
        assert_near(result, expected)


def test_no_decoded_weight_is_kept_for_the_backward_pass(format):
    layer = qgemm.nn.Linear.from_float(nn.Linear(256, 256), format)
    own, kept = {tensor.data_ptr() for tensor in stored(layer._buffers).values()}, []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        assert layer(torch.ones(256, requires_grad=True)).requires_grad
    assert sum(tensor.numel() for tensor in kept if tensor.data_ptr() not in own) < 256 * 256 / 8


def test_a_llama_gives_the_gradient_of_its_input(format):
    models = llamas(format)
    x, dy = torch.randn(1, 12, 32, requires_grad=True), torch.randn(1, 12, 64)
    assert_near(*(torch.autograd.grad(m(inputs_embeds=x).logits, x, dy)[0] for m in models))


def test_every_lora_matrix_gets_its_gradient(format):
    gradients, tokens = [], torch.arange(24)[None]
    for model in map(with_lora, llamas(format)):
        model(tokens, labels=tokens).loss.backward()
        gradients.append(
            torch.cat([p.grad.view(-1) for p in model.parameters() if p.requires_grad])
        )
    assert_near(*gradients)


@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_lora_gives_the_merged_float_model_quantized(format, safe_merge):
    model, plain = (with_lora(m).merge_and_unload(safe_merge=safe_merge) for m in llamas(format))
    tokens = torch.arange(24)[None]
    assert torch.equal(model(tokens).logits, quantize_model(plain, format)(tokens).logits)
