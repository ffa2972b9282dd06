"""`qgemm.nn.Linear`: its arithmetic, and what becomes of its codes as it is moved and saved."""

import copy

import pytest
import safetensors.torch
import torch
from torch import nn

import qgemm
from qgemm._core.formats import SCHEMES
from tests.support import format_oracles, sparse_cases

DENSE = ["fp8", "int8", "int8_azp", "fp8_block"]
MX, SPARSE = ["mxfp8_e4m3", "mxfp4"], ["fp8_sparse", "int8_sparse"]
N, K = 136, 200  # two ragged blocks each way, and rows that do not start on 16 bytes

every_format = pytest.mark.parametrize("format", SCHEMES)


def random_layer(format, seed=0, device="cpu"):
    torch.manual_seed(seed)
    return qgemm.nn.Linear.from_float(nn.Linear(K, N, device=device), format)


def random_input(rows=5, device="cpu"):
    # Off centre, so that the zero points, and with them the column sums, matter.
    return torch.randn(rows, K, generator=torch.Generator().manual_seed(rows)).add(2).to(device)


def exact_problem(format):
    """A layer and an input of integers, whose ranges make each scale a power of two."""
    torch.manual_seed(0)
    held, rounded = SCHEMES[format].weight, SCHEMES[format].activation
    weight = torch.randint(-2, 3, (N, K)).float()
    x = torch.randint(-2, 3, (2, 3, K)).float()
    # Each extreme meets a zero, which keeps the sums small enough for FP8 tensor cores.
    weight[:, 0::16], x[..., 0::16] = held.rule.highest, 0
    weight[:, 1::128], x[..., 1::128] = 0, rounded.rule.highest if rounded else 127
    if SCHEMES[format].asymmetric:
        weight[:, 2], x[..., 2], x[..., 1::128] = 0, -55, 200
    if held.zero_points:
        weight[:, 0::16], weight[:, 2::16] = held.rule.highest - 2, -2
    if held.global_scale:
        weight *= 7  # the largest group scale is 448
    if format in SPARSE:
        weight *= torch.tensor([[1, 0, 0, 1], [1, 0, 1, 0]]).repeat(N // 2, K // 4)
    rows_per_scale = held.block_rows
    weight *= 2.0 ** (torch.arange(N) // rows_per_scale % 3)[:, None]
    source = nn.Linear(K, N)
    source.load_state_dict({"weight": weight, "bias": torch.arange(N).float()})
    return source.requires_grad_(False), x


def assert_same_codes(layer, original):
    for (key, ours), theirs in zip(layer.named_buffers(), original.buffers(), strict=True):
        assert (ours.dtype, ours.is_contiguous()) == (theirs.dtype, True), key
        assert torch.equal(ours.cpu().float(), theirs.cpu().float()), key


@every_format
def test_integers_give_the_float_layers_exact_result(format, backend):
    source, x = exact_problem(format)
    expected = source(x)
    layer = qgemm.nn.Linear.from_float(source.to(backend.device), format)
    assert torch.equal(layer(x.to(backend.device)).cpu(), expected)


@every_format
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bit_layers_round_the_exact_result_once(format, dtype, device):
    source, x = exact_problem(format)
    expected = source(x).to(dtype)
    result = qgemm.nn.Linear.from_float(source.to(device, dtype), format)(x.to(device, dtype))
    torch.testing.assert_close(result.cpu(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("format", DENSE)
def test_state_dict_holds_the_weight_under_compressed_tensors_names(format):
    source = nn.Linear(K, N)
    state = qgemm.nn.Linear.from_float(source, format).state_dict()
    assert set(state) == {"weight", "weight_scale", "bias"}
    assert state["weight_scale"].shape == ((2, 2) if format == "fp8_block" else (N, 1))

    scales = state["weight_scale"].double()
    if format == "fp8_block":
        scales = torch.kron(scales, torch.ones(128, 128))[:N, :K]
    wanted = source.weight.detach().double() / scales
    # Half a step: of 1 in INT8, and in E4M3 of 2^-3 of the value, or 2^-9 among the denormals.
    half_step = (wanted.abs() / 16).clamp(min=2**-10) if "fp8" in format else 0.5
    division_error = wanted.abs() * 2**-23
    assert ((state["weight"].double() - wanted).abs() <= half_step + division_error).all()


@pytest.mark.parametrize("format", SPARSE)
@pytest.mark.parametrize("k", [K, 7])
def test_a_sparse_layer_is_the_dense_layer_of_the_two_largest_weights_of_four(format, k, device):
    torch.manual_seed(0)
    source = nn.Linear(k, N, device=device).requires_grad_(False)
    layer = qgemm.nn.Linear.from_float(source, format)
    assert set(layer.state_dict()) == {"weight", "weight_meta", "weight_scale", "bias"}
    for group in source.weight.split(4, dim=1):
        group.mul_(group.abs() >= group.abs().topk(2).values[:, 1:])
    dense = qgemm.nn.Linear.from_float(source, format.removesuffix("_sparse"))
    codes = sparse_cases.expanded(layer.state_dict()["weight"], layer.weight_meta)
    assert torch.equal(codes[:, :k].float(), dense.state_dict()["weight"].float())
    assert torch.equal(layer.weight_scale, dense.weight_scale)
    x = torch.eye(k, device=device).roll(1, 0)  # each output is one product, however it is summed
    torch.testing.assert_close(layer(x), dense(x), rtol=0, atol=2**-26)


@pytest.mark.parametrize("format", MX)
@pytest.mark.parametrize("k", [K, 33])
def test_each_mx_block_has_the_scale_that_brings_it_nearest(format, k, device, monkeypatch):
    monkeypatch.setattr("qgemm._core.sizes.STRIP_ELEMENTS", 2**14)
    torch.manual_seed(0)
    source = nn.Linear(k, N, bias=False).requires_grad_(False)
    weight = source.weight.normal_().clone()
    layer = qgemm.nn.Linear.from_float(source.to(device), format)
    assert (layer.weight_scale.dtype, layer.weight_scale.shape) == (torch.uint8, (N, -(-k // 32)))

    def errors(values):
        return torch.stack([b.square().sum(1) for b in (values - weight.double()).split(32, 1)])

    roundings = ("up", "floor") if format == "mxfp4" else ("up",)
    choices = [format_oracles.mx_codes(weight, format, rounding) for rounding in roundings]
    choices = [qgemm.QuantizedTensor(*parts, format, -1, weight.shape) for parts in choices]
    least = torch.stack([errors(format_oracles.values(choice)) for choice in choices]).amin(0)
    # A block's 32 squares are compared in float32.
    found = errors(layer(torch.eye(k, device=device)).t().cpu())
    torch.testing.assert_close(found, least, rtol=32 * 2**-23, atol=0)


@pytest.mark.parametrize("assign", [False, True])
def test_mx_scales_load_as_e8m0_but_are_never_cast(assign):
    original, layer = random_layer("mxfp4"), random_layer("mxfp4", seed=1)
    state, scales = original.state_dict(), original.weight_scale.view(torch.float8_e8m0fnu)
    layer.load_state_dict(state | {"weight_scale": scales}, assign=assign)
    with pytest.raises(RuntimeError, match=r"weight_scale has dtype torch\.float32"):
        layer.load_state_dict(state | {"weight_scale": scales.float()}, assign=assign)
    assert_same_codes(layer, original)


@every_format
def test_a_new_layer_gives_zeros_and_names_a_bad_input(format, device):
    layer = qgemm.nn.Linear(K, N, format=format, device=device)
    assert torch.equal(layer(random_input(device=device)[0]).cpu(), torch.zeros(N))
    with pytest.raises(ValueError, match=rf"x has shape \(3, 199\).*\(\.\.\., {K}\)"):
        layer(torch.ones(3, K - 1, device=device))
    with pytest.raises(ValueError, match=r"x has dtype torch\.float64"):
        layer(random_input(device=device).double())


def test_the_float_layer_shares_nothing_with_its_quantized_form():
    source = nn.Linear(K, N)
    before = copy.deepcopy(source.state_dict())
    layer = qgemm.nn.Linear.from_float(source)
    layer.bias.zero_()
    torch.testing.assert_close(source.state_dict(), before, rtol=0, atol=0)


def test_power_of_two_scales_serve_the_weight_and_the_input(device):
    layer = qgemm.nn.Linear(K, K, False, "fp8_block", device=device)
    layer.power_of_two_scales = True
    layer.weight.copy_(3 * torch.eye(K))
    assert layer.weight_scale.diagonal().tolist() == [2**-7] * 2  # 3 / 448, rounded up
    # E4M3 holds these integers times any power of two, but not times 448 / 15.
    x = (torch.arange(K, device=device) % 16).float()
    assert torch.equal(layer(x), 3 * x)
    with pytest.raises(ValueError, match=r"power_of_two_scales needs 'fp8_block'"):
        qgemm.nn.Linear(K, N, format="int8").power_of_two_scales = True


def test_a_layer_without_bias_has_none():
    layer = qgemm.nn.Linear.from_float(nn.Linear(K, N, bias=False))
    assert layer.bias is None
    assert set(layer.state_dict()) == {"weight", "weight_scale"}
    assert not layer(torch.zeros(3, K)).any()


@every_format
def test_no_tokens_give_no_rows(format):
    assert random_layer(format)(torch.empty(2, 0, K)).shape == (2, 0, N)


@every_format
@pytest.mark.parametrize(
    ("convert", "bias_dtype"),
    [
        (lambda model: model.half(), torch.float16),
        (lambda model: model.to(torch.bfloat16), torch.bfloat16),
        (lambda model: model.to("cpu", torch.float64), torch.float64),
        (lambda model: model.type(torch.float16), torch.float16),
        (copy.deepcopy, torch.float32),
    ],
    ids=["half", "to_dtype", "to_device_and_dtype", "type", "deepcopy"],
)
def test_conversions_reach_the_bias_alone(format, convert, bias_dtype):
    original = random_layer(format)
    layer = convert(nn.Sequential(random_layer(format)))[0]
    assert_same_codes(layer, original)
    assert layer.bias.dtype == layer.weight.dtype == bias_dtype
    layer.bias = original.bias
    assert torch.equal(layer(random_input()), original(random_input()))


def through_safetensors(layer, tmp_path):
    safetensors.torch.save_model(layer, tmp_path / "layer.safetensors")
    return safetensors.torch.load_file(tmp_path / "layer.safetensors")


@every_format
@pytest.mark.parametrize("assign", [False, True])
def test_a_saved_layer_loads_over_another(format, assign, tmp_path):
    original, layer = random_layer(format), random_layer(format, seed=1)
    layer.load_state_dict(through_safetensors(original, tmp_path), assign=assign)
    assert_same_codes(layer, original)
    assert torch.equal(layer(random_input()), original(random_input()))


@every_format
@pytest.mark.parametrize("assign", [False, True])
def test_a_layer_made_on_the_meta_device_loads(format, assign):
    original = random_layer(format)
    layer = qgemm.nn.Linear.from_float(nn.Linear(K, N, device="meta"), format)
    if not assign:
        layer.to_empty(device="cpu")
    layer.load_state_dict(original.state_dict(), assign=assign)
    assert_same_codes(layer, original)
    assert torch.equal(layer(random_input()), original(random_input()))


def test_codes_of_another_dtype_are_refused_not_cast():
    layer = random_layer("fp8")
    with pytest.raises(RuntimeError, match=r"weight has dtype .* loads torch\.float8_e4m3fn"):
        layer.load_state_dict(random_layer("int8").state_dict(), strict=False)
    assert_same_codes(layer, random_layer("fp8"))


@pytest.mark.parametrize("size", [-1, 4.0, None])
def test_a_bad_size_is_named(size):
    with pytest.raises(ValueError, match=f"in_features is {size}.*an integer, 0 or more"):
        qgemm.nn.Linear(size, 4)


def test_an_unknown_format_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"'int4'.*'fp8', 'int8', 'int8_azp', 'fp8_block'"):
        qgemm.nn.Linear.from_float(nn.Linear(8, 8), "int4")


def test_only_a_float_linear_layer_can_be_quantized():
    with pytest.raises(ValueError, match=r"linear is a .*Conv1d"):
        qgemm.nn.Linear.from_float(nn.Conv1d(8, 8, 1))


@every_format
def test_it_compiles_once_for_every_count_of_tokens(format):
    torch.compiler.reset()
    layer = random_layer(format)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(compiled(random_input(2)), layer(random_input(2)))
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows in (5, 130):
            assert torch.equal(compiled(random_input(rows)), layer(random_input(rows)))


@pytest.mark.gpu
@every_format
def test_inductor_gives_the_eager_result(format):
    torch.compiler.reset()
    layer, x = random_layer(format, device="cuda"), random_input(device="cuda").bfloat16()
    assert torch.equal(torch.compile(layer, fullgraph=True)(x), layer(x))


@pytest.mark.gpu
@every_format
def test_codes_survive_a_trip_to_the_gpu_and_back(format):
    original, layer = random_layer(format), random_layer(format)
    assert_same_codes(layer.to("cuda", torch.bfloat16), original)
    assert all(tensor.is_cuda for tensor in (*layer.parameters(), *layer.buffers()))
    assert_same_codes(layer.cpu(), original)


@pytest.mark.gpu
@every_format
def test_a_graph_replays_with_new_inputs_and_newly_loaded_weights(format):
    layer, other = random_layer(format, device="cuda"), random_layer(format, 1, device="cuda")
    x = random_input(device="cuda").bfloat16()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = layer(x)
    x.sub_(3)
    layer.load_state_dict(other.state_dict())
    graph.replay()
    assert torch.equal(result, other(x))
    layer.weight.zero_()
    graph.replay()
    assert torch.equal(result, layer.bias.bfloat16().expand_as(result))
