"""A layer's `weight`: it reads as the values, and a write to it is quantized or refused."""

import copy
import pickle

import pytest
import torch
from torch import nn

import qgemm
from qgemm._core.formats import SCHEMES

N, K = 24, 42


def quantized(weight, format):
    source = nn.Linear(K, N, bias=False, dtype=weight.dtype, device=weight.device)
    source.load_state_dict({"weight": weight})
    return qgemm.nn.Linear.from_float(source, format)


def random_weight(seed=0):
    return torch.randn(N, K, generator=torch.Generator().manual_seed(seed))


def multiplied_by(layer):
    """The values that `forward` uses, to float32's rounding of the input's scale."""
    return layer(torch.eye(K, device=layer.weight.device)).t()


def assert_holds(layer, values):
    assert torch.equal(multiplied_by(layer), multiplied_by(quantized(values, layer.format)))


def test_it_reads_as_the_values_that_forward_multiplies_by(format, device):
    layer = quantized(random_weight(), format)
    expected = multiplied_by(layer)  # on the CPU, since kernels may round 4-bit weights further
    weight = layer.to(device).weight
    assert isinstance(layer, nn.Linear)
    assert isinstance(weight, nn.Parameter)
    assert (weight.shape, weight.dtype, weight.requires_grad) == ((N, K), torch.float32, False)
    torch.testing.assert_close(weight.cpu().clone(), expected, rtol=2**-21, atol=0)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "read",
    [
        lambda w: w.t()[3:, ::2] + 0,
        lambda w: w.t().reshape(-1),
        lambda w: w.t().contiguous().view(-1),
        lambda w: w.chunk(3)[1].to(torch.float64),
        lambda w: w.view(torch.int32)[2] & 0x7FFFFFFF,
        lambda w: w[[3, 1]],
        lambda w: torch.cat([w, w.data]),
        lambda w: nn.functional.linear(torch.ones(K), w),
        lambda w: nn.functional.embedding(torch.arange(3), w),
        lambda w: torch.tensor(w[1, 2].item()),
        lambda w: torch.tensor(float(f"{w[1, 2]:.3f}")),
        lambda w: torch.tensor(w.tolist()),
        lambda w: torch.tensor(w.detach().cpu().numpy()),
        lambda w: pickle.loads(pickle.dumps(w)),
        copy.deepcopy,
        nn.Parameter,
    ],
)
def test_any_read_gives_what_it_does_of_a_plain_tensor(read, mode):
    layer = quantized(random_weight(), "mxfp4")
    expected = read(multiplied_by(layer).contiguous())
    with mode():
        assert torch.equal(read(layer.weight), expected)


def test_its_dtype_follows_the_layers():
    layer = quantized(random_weight().bfloat16(), "fp8")
    assert layer.weight.dtype == torch.bfloat16
    assert layer.half().weight.dtype == (layer.weight * 1).dtype == torch.float16
    assert layer.to("meta").weight.is_meta


def add_to_data(layer, other):
    layer.weight.data += other


def add_to_weight(layer, other):
    layer.weight += other


def swap_and_restore(layer, other):
    before = layer.weight.data
    layer.weight.data = other
    layer.weight.data = before
    layer.weight.add_(other)


def copy_by_columns(layer, other):
    for column, values in zip(layer.weight.unbind(1), other.unbind(1), strict=True):
        column.copy_(values)


WRITES = {
    "copy_": lambda layer, other: layer.weight.copy_(other),
    "data +=": add_to_data,
    "weight +=": add_to_weight,
    "data =": lambda layer, other: setattr(layer.weight, "data", other),
    "assignment": lambda layer, other: setattr(layer, "weight", nn.Parameter(other)),
    "restoring": swap_and_restore,
    "slice": lambda layer, other: layer.weight.__setitem__(slice(3, 9), other[3:9]),
    "mask": lambda layer, other: layer.weight.__setitem__(other > 0, 0),
    "view": lambda layer, other: layer.weight.detach().t()[::2].sub_(other.t()[::2]),
    "flat": lambda layer, other: layer.weight.data.view(-1)[5:70].fill_(2),
    "columns": copy_by_columns,
    "out": lambda layer, other: torch.add(layer.weight, other, out=layer.weight),
    "foreach": lambda layer, other: torch._foreach_add_(layer.weight.chunk(2), other.chunk(2)),
    "steps": lambda layer, other: layer.weight.uniform_(-0.999, 0.999).erfinv_().clamp_(-2, 2),
    "orthogonal_": lambda layer, other: nn.init.orthogonal_(layer.weight),
    "eye_": lambda layer, other: nn.init.eye_(layer.weight),
    "reset_parameters": lambda layer, other: layer.reset_parameters(),
}


@pytest.mark.parametrize("write", WRITES)
@torch.no_grad()
def test_a_write_leaves_the_codes_of_what_a_float_layer_would_hold(write, format):
    layer, plain = quantized(random_weight(), format), nn.Linear(K, N, bias=False)
    plain.weight.copy_(layer.weight)
    for each in layer, plain:
        torch.manual_seed(0)
        WRITES[write](each, random_weight(1))
    assert_holds(layer, plain.weight)


@pytest.mark.parametrize("format", SCHEMES)
@torch.inference_mode()
def test_a_write_in_place_reaches_a_state_dict_taken_before_it(format):
    layer, other = quantized(random_weight(), format), random_weight(1)
    state = layer.state_dict()
    layer.weight[:] = other
    assert_holds(layer, other)
    assert all(state[key].data_ptr() == t.data_ptr() for key, t in layer.state_dict().items())


def test_a_write_that_changes_nothing_keeps_a_checkpoints_scales():
    layer = quantized(random_weight().bfloat16(), "int8")
    layer.state_dict()["weight"].floor_divide_(3)
    before = copy.deepcopy(layer.state_dict())
    layer.weight.add_(0)
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda layer: layer.weight.t_(), "cannot apply"),
        (lambda layer: layer.weight.apply_(abs), "cannot apply"),
        (lambda layer: layer.weight.requires_grad_(), "cannot apply"),
        (lambda layer: setattr(layer.weight, "requires_grad", True), "cannot apply"),
        (lambda layer: setattr(layer.weight[0], "data", torch.ones(K)), "cannot apply"),
        (lambda layer: setattr(layer.weight, "data", layer.weight.to("meta")), "or device"),
        (lambda layer: layer.weight.copy_(layer.state_dict()["weight"]), "codes as values"),
        (lambda layer: layer.weight.data[:2].copy_(torch.ones(2, K).char()), "codes as values"),
        (lambda layer: layer.weight.numpy().fill(0), "read-only"),
        (lambda layer: setattr(layer, "weight", torch.ones(K, N)), r"weight has shape \(42, 24\)"),
        (lambda layer: setattr(layer, "weight", torch.ones(N, K).long()), "weight has dtype"),
        (lambda layer: setattr(layer, "weight", None), "weight is .*a tensor"),
    ],
)
def test_a_write_that_cannot_be_kept_is_refused(write, message):
    layer = quantized(random_weight(), "fp8")
    with pytest.raises((RuntimeError, ValueError), match=message):
        write(layer)
    assert_holds(layer, random_weight())


@pytest.mark.parametrize("is_prepacked", [False, True])
def test_a_write_fails_a_backward_pass_that_needs_the_old_values(format, is_prepacked, monkeypatch):
    monkeypatch.setattr("qgemm._ops.prepacked.ON_EVERY_DEVICE", is_prepacked)
    layer = quantized(random_weight(), format)
    result = layer(torch.ones(K, requires_grad=True))
    layer.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@pytest.mark.parametrize(("saved", "own"), [("mxfp4", "w4a16"), ("mxfp8_e4m3", "fp8")])
def test_mx_scales_never_load_as_numbers(saved, own):
    state = qgemm.nn.Linear(32, N, format=saved).state_dict()
    with pytest.raises(RuntimeError, match=r"weight_scale has dtype torch\.uint8"):
        qgemm.nn.Linear(32, N, format=own).load_state_dict(state)


def test_a_write_to_a_weight_that_the_layer_no_longer_has_is_refused():
    layer = quantized(random_weight(), "fp8")
    old, layer.weight = layer.weight, random_weight(1)
    with pytest.raises(RuntimeError, match="Read its weight again"):
        old[0].zero_()


def test_compiled_code_reads_it(format):
    torch.compiler.reset()
    layer, x = quantized(random_weight(), format), random_weight(1)

    def read(x):
        return x.to(layer.weight.dtype) @ layer.weight.t()[:, 2:]

    assert torch.equal(torch.compile(read, fullgraph=True, backend="aot_eager")(x), read(x))


def test_an_exported_model_reads_it():
    class Parent(nn.Sequential):
        def forward(self, x):
            return self[0](x) + x @ self[0].weight.t()

    model, x = Parent(quantized(random_weight(), "mxfp4")), random_weight(1)
    assert torch.equal(torch.export.export(model, (x,)).module()(x), model(x))


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
@pytest.mark.parametrize("format", ["int8", "w4a16 prepacked"], indirect=True)
def test_compiled_code_writes_to_it(compiler, format):
    torch.compiler.reset()
    layer = quantized(random_weight(), format)
    torch.compile(lambda x: layer.weight.copy_(x) + 1, fullgraph=True, backend=compiler)(
        random_weight(1)
    )
    assert_holds(layer, random_weight(1))
