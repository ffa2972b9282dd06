"""Layers whose weights are stored in another order: prepacked, or in GPTQ's activation order."""

import copy
import weakref

import pytest
import torch
from torch import nn
from torch.func import functional_call

import qgemm
from qgemm._core.formats import SCHEMES
from qgemm._ops.prepacked import prepacked_format
from qgemm.nn._prepacked import prepacked_in
from tests.nn.test_experts import HIDDEN, INNER, E, float_experts, random_input

N, K = 24, 200

every_layout = pytest.mark.parametrize(
    "format", [name for name, scheme in SCHEMES.items() if prepacked_format(scheme)]
)


def random_layer(format, seed=0, dtype=torch.bfloat16, device="cpu"):
    torch.manual_seed(seed)
    return qgemm.nn.Linear.from_float(nn.Linear(K, N, dtype=dtype).to(device), format)


def random_x(device="cpu"):
    return torch.randn(3, K, generator=torch.Generator().manual_seed(0)).to(device, torch.bfloat16)


def memory_of(layer):
    return prepacked_in(layer._buffers).tensors


def assert_same_state(state, expected):
    assert list(state) == list(expected)
    for key, tensor in state.items():
        assert (type(tensor), tensor.dtype) == (torch.Tensor, expected[key].dtype), key
        assert tensor.is_contiguous()
        assert torch.equal(tensor.cpu().float(), expected[key].float()), key


def loaded(format, state, device, assign):
    where = "meta" if assign else device
    layer = qgemm.nn.Linear(K, N, format=format, device=where, dtype=torch.bfloat16)
    layer.load_state_dict({key: t.to(device, copy=True) for key, t in state.items()}, assign=assign)
    return layer


@every_layout
@pytest.mark.parametrize(
    "make",
    [
        lambda plain, device: loaded(plain.format, plain.state_dict(), device, assign=False),
        lambda plain, device: loaded(plain.format, plain.state_dict(), device, assign=True),
        lambda plain, device: plain.to(device),
        lambda plain, device: copy.deepcopy(plain.to(device).bfloat16()),
    ],
    ids=["load", "assign", "to", "deepcopy"],
)
def test_a_layer_prepacks_and_its_state_dict_stays_plain(make, format, device, request):
    plain = random_layer(format)
    expected = copy.deepcopy(plain.state_dict())
    request.getfixturevalue("prepacking")
    layer = make(plain, device)
    assert memory_of(layer)
    assert_same_state(layer.state_dict(), expected)
    assert torch.equal(layer.weight_scale.cpu().float(), expected["weight_scale"].float())
    assert_same_state(layer.cpu().state_dict(), expected)


@every_layout
def test_no_plain_copy_is_left_and_no_prepacked_one_once_the_layer_moves(format, request):
    layer = random_layer(format)
    codes = weakref.ref(layer._buffers["weight"])
    request.getfixturevalue("prepacking")
    packed = weakref.ref(memory_of(layer.cpu())["packed_data"])
    assert codes() is None
    layer.to("meta")
    assert packed() is None


@every_layout
@pytest.mark.usefixtures("prepacking")
def test_loading_and_writing_keep_the_memory_that_a_graph_would_hold(format):
    layer, other = random_layer(format), random_layer(format, seed=1)
    before = dict(memory_of(layer))
    layer.weight.mul_(2)
    layer.weight += 1
    layer.load_state_dict(other.state_dict())
    for name, tensor in memory_of(layer).items():
        assert tensor is before[name]
        assert torch.equal(tensor.float(), memory_of(other)[name].float())


@pytest.mark.usefixtures("prepacking")
def test_one_part_that_is_replaced_or_written_is_used():
    layer, x = random_layer("w4a16"), random_x()
    layer.bias.zero_()
    once = layer(x)
    doubled = functional_call(layer, {"weight_scale": 2 * layer.weight_scale}, x)
    assert torch.equal(doubled, 2 * once)
    layer.weight_scale.data[:5] *= 4
    assert memory_of(layer)
    assert torch.equal(layer(x), torch.cat([4 * once[:, :5], once[:, 5:]], 1))


@every_layout
@pytest.mark.usefixtures("prepacking")
def test_prepacked_layers_compile_once_and_follow_what_is_loaded(format, device):
    torch.compiler.reset()
    layer, x = random_layer(format, device=device), random_x(device)
    experts = qgemm.nn.Experts.from_float(float_experts().to(device), format)
    inputs = random_input(device=device)
    compiled = torch.compile(
        lambda: (layer(x), experts(*inputs)), fullgraph=True, backend="aot_eager"
    )
    compiled()
    layer.load_state_dict(random_layer(format, seed=1).state_dict())
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(compiled(), (layer(x), experts(*inputs)), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.usefixtures("prepacking")
def test_group_scales_load_in_the_dtype_that_they_have(dtype):
    state = random_layer("w4a16", dtype=dtype).state_dict()
    layer = loaded("w4a16", state, "cpu", assign=False)
    assert torch.equal(layer.state_dict()["weight_scale"], state["weight_scale"])
    assert memory_of(layer)


@pytest.mark.parametrize("prepacked", [False, True])
def test_a_layer_in_activation_order_is_the_layer_of_the_sorted_columns(prepacked, device, request):
    if prepacked:
        request.getfixturevalue("prepacking")
    by_group, order = random_layer("w4a16_asym", device=device), torch.randperm(K, device=device)
    state, x = by_group.state_dict() | {"weight_order": order}, random_x(device)
    layer = loaded("w4a16_asym", state, device, assign=False)
    for _ in range(2):
        assert torch.equal(layer(x), by_group(x[:, order]))
        assert torch.equal(layer.weight[:, order], by_group.weight)
        layer.weight[:, order[:7]] = 1
        by_group.weight[:, :7] = 1
    assert torch.equal(layer.state_dict()["weight_order"], order.int())
    with pytest.raises(ValueError, match=r"x has shape \(3, 400\)"):
        layer(x.repeat(1, 2))
    layer.load_state_dict(by_group.state_dict())
    assert torch.equal(layer(x), by_group(x))


def test_each_expert_may_have_its_own_activation_order(device):
    source, (x, ids, weights) = float_experts(), random_input(device=device)
    order = torch.rand(E, HIDDEN, generator=torch.Generator().manual_seed(0)).argsort()
    plain = qgemm.nn.Experts.from_float(source, "w8a16")
    # A row's scale does not depend on the order of its columns.
    state = plain.state_dict() | {"gate_up_proj.weight_order": order}
    codes = state["gate_up_proj.weight"]
    state["gate_up_proj.weight"] = codes.gather(2, order[:, None].expand_as(codes))
    layer = qgemm.nn.Experts(E, HIDDEN, INNER, format="w8a16", device=device)
    layer.load_state_dict(state)
    assert torch.equal(layer.gate_up_proj.weight.cpu(), plain.gate_up_proj.weight)
    result, expected = (each.to(device)(x, ids, weights).float() for each in (layer, plain))
    # Roundings to bfloat16 of each choice, of their sum, and of a few hidden values.
    assert ((result - expected).norm(dim=1) < 2**-7 * expected.norm(dim=1)).all()


@pytest.mark.parametrize(
    ("order", "message"),
    [(torch.zeros(K), "is not a permutation"), (torch.arange(K - 1), r"has shape \(199,\)")],
)
def test_a_bad_order_is_named(order, message):
    layer = random_layer("w4a16")
    with pytest.raises(RuntimeError, match=f"weight_order {message}"):
        layer.load_state_dict(layer.state_dict() | {"weight_order": order})


@pytest.mark.parametrize("name", ["gate_up_proj", "down_proj"])
@pytest.mark.usefixtures("prepacking")
def test_experts_use_plain_codes_for_one_projection(name, device):
    layer, other, expected = (
        qgemm.nn.Experts.from_float(float_experts(seed=seed).to(device), "w4a16")
        for seed in (0, 1, 0)
    )
    state, inputs = other.get_submodule(name).state_dict(prefix=f"{name}."), random_input(7, device)
    expected.load_state_dict(state, strict=False)
    result, wanted = functional_call(layer, state, inputs).float(), expected(*inputs).float()
    # Another backend may take it, which rounds weights and hidden values to bfloat16 otherwise.
    assert (result - wanted).norm() < 2**-6 * wanted.norm()
