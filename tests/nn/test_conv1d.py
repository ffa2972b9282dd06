"""A layer made from GPT-2's `Conv1D` is one to other code. A square one would hide a transpose."""

import copy

import pytest
import torch
from torch import nn
from torch.func import functional_call
from transformers.pytorch_utils import Conv1D

import qgemm
from qgemm.nn import quantize_model
from tests.nn.test_experts import float_experts

K = 64


def conv(n=K, seed=0):
    torch.manual_seed(seed)
    return Conv1D(n, K)


def values_of(weight, format):
    """What an `nn.Linear` of `weight` [in, out] is quantized to, in the same layout."""
    linear = nn.Linear(*weight.shape)
    linear.weight.data = weight.detach().t().contiguous()
    return quantize_model(linear, format).weight.clone().t()


@pytest.mark.parametrize("n", [K, 40])
def test_a_parent_multiplies_by_the_weight_as_before(format, n):
    source, x = conv(n), torch.randn(3, K)
    layer, expected = quantize_model(source, format), values_of(source.weight, format)
    assert isinstance(layer, Conv1D) and isinstance(layer, qgemm.nn.Linear)
    assert not isinstance(layer, nn.Linear) and (layer.nx, layer.nf) == (K, n)
    assert quantize_model(layer, format) is layer
    for each in (layer, copy.deepcopy(layer)):
        assert torch.equal(each.weight.view(-1), expected.flatten())
        torch.testing.assert_close(Conv1D.forward(each, x), x @ expected)


@pytest.mark.parametrize("format", ["fp8", "w4a16"])
def test_it_does_so_when_compiled_or_exported(format):
    class Parent(nn.Module):
        def forward(self, x):
            return x @ self.conv.weight

    model, x = Parent(), torch.randn(3, K)
    model.conv, expected = quantize_model(conv(), format), values_of(conv().weight, format)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for each in (compiled, torch.export.export(model, (x,)).module()):
        torch.testing.assert_close(each(x), x @ expected)


WRITES = {
    "copy_": lambda layer, weight: layer.weight.copy_(weight),
    "assign": lambda layer, weight: setattr(layer, "weight", weight),
    "data": lambda layer, weight: setattr(layer.weight, "data", weight),
    "load": lambda layer, weight: layer.load_state_dict({"weight": weight}, strict=False),
}


@pytest.mark.parametrize("n", [K, 40])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_is_in_that_layout(format, write, n):
    layer, weight = quantize_model(conv(n), format), conv(n, seed=1).weight.detach()
    WRITES[write](layer, weight)
    assert torch.equal(layer.weight, values_of(weight, format))


def test_a_linear_layers_weight_is_assigned_by_its_values(format):
    layer, other = quantize_model(conv(), format), quantize_model(nn.Linear(K, K), format)
    layer.weight = other.weight
    assert torch.equal(layer.weight, values_of(other.weight.clone(), format))


def test_functional_call_takes_the_float_layers_parameters(format):
    source, x = conv(seed=1), torch.randn(3, K)
    result = functional_call(quantize_model(conv(), format), dict(source.named_parameters()), x)
    torch.testing.assert_close(result, source(x))


@pytest.mark.parametrize("n", [K, 40])
def test_peft_merges_an_adapter_in_that_layout(format, n):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(target_modules=["0"], fan_in_fan_out=True, init_lora_weights=False)
    model = peft.get_peft_model(quantize_model(nn.Sequential(conv(n)), format), settings)
    adapted = model.base_model.model[0]
    change = adapted.lora_B["default"].weight @ adapted.lora_A["default"].weight
    expected = values_of(values_of(conv(n).weight, format) + change.t(), format)
    assert torch.equal(model.merge_and_unload()[0].weight, expected)


@pytest.mark.parametrize(
    "use",
    [
        lambda stack: stack[0],
        lambda stack: torch.ones(3) @ stack,
        lambda stack: torch.bmm(torch.ones(1, 1, 1), stack),
    ],
)
def test_a_parent_that_computes_with_a_stack_of_experts_gets_an_error(use):
    with pytest.raises(TypeError, match=r"quantized experts is a module|operand.*'Stack'"):
        use(quantize_model(float_experts()).down_proj)
