"""`qgemm.nn.Experts`: its arithmetic, and what becomes of its codes as it is moved and saved."""

import copy

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

import qgemm
from qgemm._core.formats import SCHEMES
from qgemm.nn import Experts

# Ragged blocks, one of them shared by gate and up, and rows that do not start on 16 bytes.
E, HIDDEN, INNER = 4, 136, 72

# Of a token's norm. Six roundings reach it: x and a weight in each of gate and up, then their
# product and a weight. Each is at most 2^-4 / sqrt(3) in E4M3; in INT8 it is a step over sqrt(12),
# which is 0.016 where the largest value is 7 times the typical one.
ERRORS = {"fp8": 0.09, "fp8_block": 0.09, "int8": 0.04, "int8_azp": 0.04}
# Three weights alone, each within a step over sqrt(12). A step is at most a third of the block's
# largest value, and typically a sixth; and that value is 2.4 times the typical one.
ERRORS["mxfp4"] = 0.25
# The other 4-bit formats have steps no coarser, and FP8 tokens add 0.06 to that in quadrature.
ERRORS |= dict.fromkeys(["w4a16", "w4a16_asym", "nvfp4"], 0.25) | {"w4a8": 0.26, "mxfp4_a8": 0.26}
ERRORS |= {"w8a16": 0.03, "w8a16_fp8": 0.065}  # three of the six roundings

every_format = pytest.mark.parametrize(
    "format", [name for name, scheme in SCHEMES.items() if scheme.experts is scheme]
)


def float_experts(kind=MixtralExperts, seed=0, **options):
    sizes = {"num_local_experts": E, "hidden_size": HIDDEN, "intermediate_size": INNER}
    config = transformers.MixtralConfig if kind is MixtralExperts else transformers.GptOssConfig
    experts = kind(config(**sizes | options, experts_implementation="eager")).requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in experts.named_parameters():
        if not parameter.is_meta:
            parameter.normal_(std=1 if "bias" in name else HIDDEN**-0.5, generator=generator)
    return experts


def random_layer(format, seed=0):
    """With biases, which Mixtral's experts lack."""
    return Experts.from_float(float_experts(GptOssExperts, seed), format)


def random_input(tokens=7, device="cpu", dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(tokens)
    x = torch.randn(tokens, HIDDEN, generator=generator)
    weights, ids = torch.rand(tokens, E, generator=generator).topk(2)
    return x.to(device, dtype), ids.to(device), weights.to(device)


def assert_near_the_float_module(result, source, inputs, format):
    x, ids, weights = (tensor.cpu() for tensor in inputs)
    expected = source.to("cpu", torch.float64)(x.double(), ids, weights.double())
    assert (result.shape, result.dtype) == (x.shape, x.dtype)
    errors = (result.cpu() - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.mean() < ERRORS[format]
    assert errors.max() < 2 * ERRORS[format]


def assert_same_codes(layer, original):
    for (key, ours), theirs in zip(layer.named_buffers(), original.buffers(), strict=True):
        assert (ours.dtype, ours.is_contiguous()) == (theirs.dtype, True), key
        assert torch.equal(ours.cpu().float(), theirs.cpu().float()), key


@every_format
def test_it_agrees_with_the_float_module(format, backend):
    source, inputs = float_experts().to(backend.device), random_input(device=backend.device)
    result = Experts.from_float(source, format)(*inputs)
    assert_near_the_float_module(result, source, inputs, format)


@pytest.mark.parametrize("format", ERRORS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_transposed_and_interleaved_experts_with_biases_agree_in_every_dtype(format, dtype):
    source, inputs = float_experts(GptOssExperts).to(dtype), random_input(dtype=dtype)
    layer = Experts.from_float(source, format)
    assert (layer.activation, layer.down_proj.bias.dtype) == ("swiglu_oai", dtype)
    assert_near_the_float_module(layer(*inputs), source, inputs, format)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("swish", "silu"),
        ("gelu", "gelu"),
        ("gelu_pytorch_tanh", "gelu_tanh"),
        ("gelu_new", "gelu_tanh"),
        ("relu2", "relu2"),
    ],
)
def test_the_activation_is_found(theirs, ours):
    source, inputs = float_experts(hidden_act=theirs), random_input()
    layer = Experts.from_float(source, "int8")
    assert layer.activation == ours
    assert_near_the_float_module(layer(*inputs), source, inputs, "int8")


@pytest.mark.parametrize(
    ("asked", "given"),
    [("int8_azp", "int8"), ("int8_sparse", "int8"), ("fp8_sparse", "fp8"), ("mxfp8_e4m3", "fp8")],
)
def test_what_fused_moe_lacks_is_dropped_and_the_format_says_so(asked, given):
    layer = random_layer(asked)
    assert layer.format == given
    assert torch.equal(layer(*random_input()), random_layer(given)(*random_input()))


@every_format
def test_the_state_dict_is_that_of_linear_layers_stacked(format):
    source = float_experts(GptOssExperts)
    order = [*range(0, 2 * INNER, 2), *range(1, 2 * INNER, 2)]
    projections = {
        "gate_up_proj": (source.gate_up_proj.mT[:, order], source.gate_up_proj_bias[:, order]),
        "down_proj": (source.down_proj.mT, source.down_proj_bias),
    }
    expected = {}
    for name, (weights, biases) in projections.items():
        for weight, bias in zip(weights, biases, strict=True):
            linear = nn.Linear(*weight.shape[::-1])
            linear.load_state_dict({"weight": weight, "bias": bias})
            for key, tensor in qgemm.nn.Linear.from_float(linear, format).state_dict().items():
                expected.setdefault(f"{name}.{key}", []).append(tensor.float())
    state = Experts.from_float(source, format).state_dict()
    assert state.keys() == expected.keys()
    assert all(torch.equal(state[key].float(), torch.stack(expected[key])) for key in state)


def test_a_block_that_gate_and_up_share_has_room_for_both():
    source, inputs = float_experts(), random_input()
    source.gate_up_proj[:, INNER:] *= 50
    layer = Experts.from_float(source, "fp8_block")
    largest = source.gate_up_proj[:, :128, :128].abs().amax((1, 2))
    torch.testing.assert_close(layer.gate_up_proj.weight_scale[:, 0, 0], largest / 448)
    assert_near_the_float_module(layer(*inputs), source, inputs, "fp8_block")


def test_the_float_module_is_left_as_it_is():
    source = float_experts(GptOssExperts)
    source.config._experts_implementation = "batched_mm"
    before, random_state = copy.deepcopy(source.state_dict()), torch.get_rng_state()
    Experts.from_float(source).down_proj.bias.zero_()
    torch.testing.assert_close(source.state_dict(), before, rtol=0, atol=0)
    assert source.config._experts_implementation == "batched_mm"
    assert torch.equal(torch.get_rng_state(), random_state)


class NewMemory(TorchDispatchMode):
    """The bytes of each tensor that an op allocates on the CPU."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if not (op.is_view or op._schema.is_mutable):
            tensors = result if isinstance(result, tuple) else [result]
            self.sizes += [t.nbytes for t in tensors if torch.is_tensor(t) and t.is_cpu]
        return result


def test_nothing_but_the_codes_is_as_large_as_two_experts():
    source = float_experts(GptOssExperts, num_local_experts=16)
    with NewMemory() as memory:
        Experts.from_float(source).half()
    large = [size for size in memory.sizes if size >= 2 * source.gate_up_proj[0].nbytes]
    assert large == [source.gate_up_proj.numel(), source.down_proj.numel()]


@pytest.mark.parametrize("path", ["down_proj.data", "down_proj_bias", "gate_up_proj_bias"])
def test_a_write_meant_for_the_float_module_is_refused(path):
    owner, _, name = path.rpartition(".")
    with pytest.raises(AttributeError):
        setattr(random_layer("fp8").get_submodule(owner), name, nn.Parameter(torch.ones(1)))


def test_no_tokens_give_no_rows():
    assert random_layer("fp8")(*random_input(0)).shape == (0, HIDDEN)


@every_format
@pytest.mark.parametrize(
    ("convert", "bias_dtype"),
    [
        (nn.Module.half, torch.float16),
        (lambda layer: layer.to("cpu", torch.float64), torch.float64),
        (copy.deepcopy, torch.float32),
    ],
    ids=["half", "to", "deepcopy"],
)
def test_conversions_reach_the_biases_alone(format, convert, bias_dtype):
    layer = convert(random_layer(format))
    assert_same_codes(layer, random_layer(format))
    assert {parameter.dtype for parameter in layer.parameters()} == {bias_dtype}


@every_format
@pytest.mark.parametrize("assign", [False, True])
def test_a_saved_layer_loads_into_a_new_one(format, assign, tmp_path):
    original, path = random_layer(format), tmp_path / "layer.safetensors"
    safetensors.torch.save_model(original, path)
    device = "meta" if assign else "cpu"
    layer = Experts(E, HIDDEN, INNER, True, format, activation="swiglu_oai", device=device)
    layer.load_state_dict(safetensors.torch.load_file(path), assign=assign)
    assert_same_codes(layer, original)
    assert torch.equal(layer(*random_input()), original(*random_input()))


def test_experts_on_the_meta_device_are_recognized_and_load():
    with torch.device("meta"):
        layer = Experts.from_float(float_experts(GptOssExperts))
    original = random_layer("fp8")
    layer.to_empty(device="cpu").load_state_dict(original.state_dict())
    assert torch.equal(layer(*random_input()), original(*random_input()))


def test_codes_of_another_dtype_are_refused_not_cast():
    layer = random_layer("fp8")
    with pytest.raises(RuntimeError, match=r"gate_up_proj\.weight has dtype torch\.int8"):
        layer.load_state_dict(random_layer("int8").state_dict())
    assert_same_codes(layer, random_layer("fp8"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Experts(2, 8, 8, activation="relu"), "activation is 'relu'.*'swiglu_oai'"),
        (lambda: Experts(2, 8, -1), "intermediate_size is -1.*0 or more"),
        (lambda: Experts.from_float(float_experts(), "int4"), "format is 'int4'"),
        (lambda: Experts.from_float(nn.Linear(8, 8)), "experts is a .*Linear"),
        (lambda: Experts.from_float(torch.ones(2, 8, 8)), "experts is a torch.Tensor"),
        (lambda: Experts.from_float(float_experts(hidden_act="relu")), "experts is a .*Mixtral"),
    ],
)
def test_a_bad_argument_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("format", ["fp8_block", "mxfp4"])
def test_it_compiles_once_for_every_count_of_tokens(format):
    torch.compiler.reset()
    layer = random_layer(format)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(compiled(*random_input(5)), layer(*random_input(5)))
    with torch.compiler.set_stance("fail_on_recompile"):
        for tokens in (2, 130):
            assert torch.equal(compiled(*random_input(tokens)), layer(*random_input(tokens)))


@pytest.mark.gpu
def test_codes_survive_a_trip_to_the_gpu_and_back():
    original, layer = random_layer("fp8"), random_layer("fp8")
    assert_same_codes(layer.to("cuda", torch.bfloat16), original)
    assert all(tensor.is_cuda for tensor in (*layer.parameters(), *layer.buffers()))
    assert_same_codes(layer.cpu(), original)


@pytest.mark.gpu
@every_format
def test_a_graph_replays_with_new_routing_and_newly_loaded_weights(format):
    layer, other = (Experts.from_float(float_experts(seed=s).cuda(), format) for s in (0, 1))
    x, ids, weights = random_input(device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = layer(x, ids, weights)
    ids.copy_((ids + 1) % E)
    layer.load_state_dict(other.state_dict())
    graph.replay()
    assert torch.equal(result, other(x, ids, weights))
