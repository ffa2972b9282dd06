"""`quantize_model`'s mappings and report, models that accelerate has spread, and the way back."""

import copy
import weakref

import accelerate
import pytest
import torch
import transformers
from torch import nn

import qgemm
from qgemm.nn import Experts, Linear, dequantize_model, quantize_model
from tests.nn.test_expert_kinds import assert_near, each_kind, float_experts, inputs
from tests.nn.test_model import gpt2, layers, left_alone, llama, qwen_moe

TOKENS = torch.arange(18).view(2, 9)


def formats(model):
    return {name: getattr(layer, "format", None) for name, layer in model.items()}


def test_the_first_pattern_that_matches_gives_the_format():
    model = layers("up_proj", "down_proj", "other", "kept", "lm_head")
    quantize_model(model, {"*": "fp8", "down_*": "w4a16", "*_proj": "int8", "kept": None})
    assert list(formats(model).values()) == ["int8", "w4a16", "fp8", None, None]
    assert formats(quantize_model(layers("a", "b"), {"a": "int8"})) == {"a": "int8", "b": None}


def test_a_bad_format_in_a_mapping_is_named_before_any_layer_changes():
    model = layers("a", "b")
    with pytest.raises(ValueError, match=r"format\['b'\] is 'fp4'"):
        quantize_model(model, {"a": "fp8", "b": "fp4"})
    assert left_alone(model) == {"a", "b"}


def test_it_reports_the_share_of_bytes(caplog):
    model = nn.ModuleDict({"a": nn.Linear(1000, 750, False), "b": nn.Embedding(250, 1000)})
    quantize_model(model)
    assert caplog.messages == ["Quantized 75.0% of the model's bytes: 4.0 MB, now 1.8."]


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (nn.ReLU, {}, "no linear layer"),
        (lambda: layers("lm_head"), {}, "named in skip"),
        (lambda: layers("a"), {"format": {"b": "fp8"}}, "named in skip"),
        (lambda: layers("router"), {}, "MoE router"),
    ],
)
def test_quantizing_nothing_is_an_error(model, options, cause):
    with pytest.raises(ValueError, match=f"no layer would be quantized .*{cause}"):
        quantize_model(model(), **options)


def test_num_parameters_counts_the_quantized_weights():
    model = qwen_moe()
    count = model.num_parameters()
    assert quantize_model(model).num_parameters() == count
    assert dequantize_model(model).num_parameters() == count


def dispatched(place):
    def spread(model, folder, device):
        places = {"model.layers": place, "lm_head": device}
        places |= {f"model.{name}": device for name in ("embed_tokens", "norm", "rotary_emb")}
        return accelerate.dispatch_model(
            model, places, device, offload_dir=folder, force_hooks=True
        )

    return spread


SPREADS = {
    "cpu": dispatched("cpu"),
    "disk": dispatched("disk"),
    "cpu_offload": lambda model, folder, device: accelerate.cpu_offload(model, device),
    "disk_offload": accelerate.disk_offload,
}


@pytest.mark.parametrize("spread", SPREADS)
@pytest.mark.parametrize("format", ["fp8", "int8_sparse"])
@torch.no_grad()
def test_a_model_that_is_spread_over_devices_is_quantized_in_place(
    spread, format, device, tmp_path
):
    model, tokens = qwen_moe().eval(), TOKENS.to(device)
    whole = quantize_model(copy.deepcopy(model).to(device), format)
    model = SPREADS[spread](model, tmp_path, device.index if device.type == "cuda" else "cpu")
    experts = model.model.layers[0].mlp.experts
    is_offloaded, experts = experts.down_proj.is_meta, weakref.ref(experts)
    quantize_model(model, format)
    assert left_alone(model) == left_alone(whole)
    for _ in range(2):
        assert torch.equal(model(tokens).logits, whole(tokens).logits)
        assert model.model.layers[0].mlp.experts.down_proj.weight.is_meta == is_offloaded
    assert experts() is None
    logits = dequantize_model(model)(tokens).logits
    assert torch.equal(logits, dequantize_model(whole)(tokens).logits)


@pytest.mark.parametrize("build", [llama, gpt2, qwen_moe])
@torch.no_grad()
def test_a_dequantized_model_is_the_float_one_with_rounded_weights(build, tmp_path):
    original = build().eval()
    model, calls = quantize_model(copy.deepcopy(original), "w8a16"), []
    layer = next(each for each in model.modules() if isinstance(each, Linear))
    layer.register_forward_hook(lambda *_: calls.append(1))
    assert dequantize_model(model) is model
    assert [*map(type, model.modules())] == [*map(type, original.modules())]
    for (name, ours), theirs in zip(model.named_parameters(), original.parameters(), strict=True):
        assert (ours.requires_grad, ours.is_contiguous()) == (True, True), name
        assert (ours - theirs).abs().max() <= theirs.abs().max() / 64
    model.save_pretrained(tmp_path)
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(again(TOKENS).logits, model(TOKENS).logits)
    assert calls == [1]


@each_kind
def test_every_kind_of_experts_comes_back(kind):
    source = float_experts(kind)
    layer = dequantize_model(Experts.from_float(source, "w8a16"))
    assert type(layer) is type(source)
    assert layer.state_dict().keys() == source.state_dict().keys()
    assert_near(layer(*inputs(kind)), source(*inputs(kind)), 0.02)


def test_a_model_from_a_checkpoint_dequantizes_and_saves_as_floats(tmp_path):
    torch.manual_seed(0)
    qwen_moe().save_pretrained(tmp_path / "floats")
    model = qgemm.hf.from_pretrained(tmp_path / "floats", "fp8_block")
    dequantize_model(model).to(torch.float32).save_pretrained(tmp_path / "again")
    first, second = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name, dtype=torch.float32)
        for name in ("floats", "again")
    )
    assert not hasattr(second.config, "quantization_config")
    for ours, theirs in zip(second.parameters(), first.parameters(), strict=True):
        assert (ours - theirs).norm() <= 2**-4 * theirs.norm()


def test_experts_with_no_float_class_are_refused_before_any_layer_changes():
    model = nn.Sequential(Linear(8, 8), Experts(2, 8, 8))
    with pytest.raises(ValueError, match=r"model\.1 was not made from float experts"):
        dequantize_model(model)
    assert isinstance(model[0], Linear)
