"""PEFT's LoRA on quantized layers, added before or after they are quantized."""

import copy

import peft
import pytest
import torch
import transformers

from qgemm._core.formats import SCHEMES
from qgemm.nn import Experts, Linear, dequantize_model, quantize_model

TOKENS = torch.arange(24).view(2, 12) * 7 % 64
SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.1}


def build(kind="llama"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def adapted(model, targets="all-linear", **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, **options))


def gradient(model):
    model(TOKENS, labels=TOKENS).loss.backward()
    return torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad])


def error(model, other):
    with torch.no_grad():
        ours, theirs = (each(TOKENS).logits for each in (model, other))
    return (ours - theirs).norm() / theirs.norm()


def test_it_has_the_gradient_of_the_rounded_float_model_in_either_order(format):
    after = adapted(quantize_model(build(), format), init_lora_weights=False)
    before = quantize_model(adapted(build(), init_lora_weights=False), format)
    assert sum(isinstance(each, Linear) for each in before.modules()) == 7
    rounded, found = dequantize_model(copy.deepcopy(after)), gradient(after)
    assert torch.equal(found, gradient(before))
    # What is left is the rounding of activations: in FP8, 2^-4 / sqrt(3) in each of four layers.
    bound = 0.9999 if SCHEMES[format].activation is None else 0.98
    assert torch.cosine_similarity(found, gradient(rounded), 0) > bound


@pytest.mark.parametrize("format", ["fp8", "w4a16"])
@pytest.mark.parametrize("options", [{}, {"use_dora": True}], ids=["lora", "dora"])
def test_a_trained_adapter_saves_and_loads(format, options, tmp_path):
    model, losses = adapted(quantize_model(build(), format), **options), []
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.02)
    for _ in range(8):
        losses.append(model(TOKENS, labels=TOKENS).loss)
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.7 * losses[0]
    model.save_pretrained(tmp_path)
    assert (
        error(peft.PeftModel.from_pretrained(quantize_model(build(), format), tmp_path), model) == 0
    )
    if not options:  # transformers' own method misnames DoRA's magnitudes, in float models too
        direct = quantize_model(build(), format)
        direct.load_adapter(tmp_path)
        assert error(direct, model) == 0


@pytest.mark.parametrize("format", ["fp8", "int8_sparse", "w4a16_asym", "nvfp4", "mxfp4"])
@pytest.mark.parametrize("safe", [False, True])
def test_a_merge_quantizes_the_sum(format, safe):
    model = adapted(quantize_model(build(), format), init_lora_weights=False, lora_alpha=32)
    wrapper = model.base_model.model.model.layers[0].mlp.up_proj
    lora = 4 * wrapper.lora_B["default"].weight @ wrapper.lora_A["default"].weight
    expected = torch.nn.Linear(64, 96, bias=False)
    expected.weight.data = wrapper.base_layer.weight + lora.detach()
    merged = model.merge_and_unload(safe_merge=safe).model.layers[0].mlp.up_proj
    assert isinstance(merged, Linear)
    assert torch.allclose(merged.weight, Linear.from_float(expected, format).weight, atol=1e-6)


def test_a_merge_after_dequantizing_loses_nothing():
    model = adapted(quantize_model(build(), "w4a16"), init_lora_weights=False)
    assert error(dequantize_model(copy.deepcopy(model)).merge_and_unload(), model) < 0.01


def test_patterns_know_a_layer_by_its_name_before_it_was_wrapped():
    model = adapted(build(), ["q_proj", "k_proj", "lm_head"])
    quantize_model(model, {"q_proj": "int8", "lm_head": "int8"})
    names = [name for name, each in model.named_modules() if isinstance(each, Linear)]
    assert [name.split(".")[-2] for name in names] == ["q_proj"]


@pytest.mark.parametrize("order", ["before", "after"])
def test_it_trains_the_attention_of_a_mixture_of_experts(order):
    targets, options = ["q_proj", "v_proj"], {"init_lora_weights": False}
    if order == "before":
        model = quantize_model(adapted(build("mixtral"), targets, **options), "w8a16")
    else:
        model = adapted(quantize_model(build("mixtral"), "w8a16"), targets, **options)
    assert any(isinstance(each, Experts) for each in model.modules())
    expected = gradient(dequantize_model(copy.deepcopy(model)))
    assert torch.cosine_similarity(gradient(model), expected, 0) > 0.999


def test_an_adapter_on_experts_is_kept_or_refused_but_never_dropped(tmp_path):
    model = adapted(build("mixtral"), init_lora_weights=False)
    model.save_pretrained(tmp_path)
    first = quantize_model(peft.PeftModel.from_pretrained(build("mixtral"), tmp_path), "w8a16")
    # Beside its own rounded weights, since the rounding may send a token to another expert.
    rounded = dequantize_model(
        quantize_model(build("mixtral"), "w8a16", skip=["experts", "lm_head"])
    )
    assert error(first, peft.PeftModel.from_pretrained(rounded, tmp_path)) < 0.01
    with pytest.raises(ValueError, match="adapts quantized experts"):
        peft.PeftModel.from_pretrained(quantize_model(build("mixtral")), tmp_path)
