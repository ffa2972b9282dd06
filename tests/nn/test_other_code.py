"""What other libraries do to a module works on the quantized layers, in every scheme."""

import contextlib
import copy
import io

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch import nn
from torch.func import functional_call
from transformers.pytorch_utils import Conv1D

import qgemm
from qgemm._core.formats import SCHEMES
from qgemm.nn import quantize_model
from tests.nn.test_experts import HIDDEN, GptOssExperts, float_experts, random_input

accelerate = pytest.importorskip("accelerate")


class Block(nn.Module):
    """Each kind of layer. No row of codes is a multiple of 16 bytes long."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.linear, self.conv = nn.Linear(HIDDEN, 42), Conv1D(HIDDEN, 42)
        self.experts = float_experts(GptOssExperts, seed)

    def forward(self, x, ids, weights):
        # Off centre, so that zero points matter. T5 asks for a weight's dtype in this way.
        x = self.conv(self.linear(x.to(self.linear.weight.dtype) + 2))
        return self.experts(x.to(self.experts.down_proj.dtype), ids, weights)


def block(format, seed=0):
    return quantize_model(Block(seed), format)


@contextlib.contextmanager
def state_to_fill(model):
    """A prepacked layer's state dict is a copy, which takes effect when it is loaded."""
    state = model.state_dict()
    yield state
    if any(type(buffer) is not torch.Tensor for buffer in model.buffers()):
        model.load_state_dict(state)


def fill_in_place(model, state, folder):
    with state_to_fill(model) as own:
        for key, tensor in own.items():
            tensor.data.copy_(state[key])
    return model


def fill_buffers(model, state, folder):
    for key, tensor in (*model.named_buffers(), *model.named_parameters()):
        tensor.data = state[key]
    return model


def set_attributes(model, state, folder):
    for key, tensor in state.items():
        path, _, name = key.rpartition(".")
        value = nn.Parameter(tensor, False) if name == "bias" else tensor
        setattr(model.get_submodule(path), name, value)
    return model


def load_distributed_checkpoint(model, state, folder):
    dcp.save(state, checkpoint_id=folder, no_dist=True)
    with state_to_fill(model) as own:
        dcp.load(own, checkpoint_id=folder, no_dist=True)
    return model


def load_with_accelerate(model, state, folder):
    safetensors.torch.save_file(state, folder / "model.safetensors", {"format": "pt"})
    path = str(folder / "model.safetensors")
    return accelerate.load_checkpoint_and_dispatch(model, path, {"": "cpu"})


def call_functionally(model, state, folder):
    return lambda *inputs: functional_call(model, state, inputs, strict=True)


@pytest.mark.parametrize(
    "give",
    [
        fill_in_place,
        fill_buffers,
        set_attributes,
        load_distributed_checkpoint,
        load_with_accelerate,
        call_functionally,
    ],
)
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_tensors_set_from_outside_are_the_ones_used(give, format, tmp_path):
    source, model, inputs = block(format), block(format, seed=1), random_input()
    assert not torch.equal(model(*inputs), source(*inputs))
    assert torch.equal(give(model, source.state_dict(), tmp_path)(*inputs), source(*inputs))


def pickled(model, folder, device):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), device, weights_only=False)


def dispatched(model, folder, device):
    main = "cpu" if torch.device(device).type == "cpu" else 0
    places = {"linear": "disk", "conv": main, "experts": "disk"}
    return accelerate.dispatch_model(model, places, main, offload_dir=folder, offload_buffers=True)


MOVES = {
    "cpu_offload": lambda model, folder, device: accelerate.cpu_offload(model, device),
    "cpu_offload with buffers": lambda m, folder, device: accelerate.cpu_offload(m, device, True),
    "disk_offload": lambda m, folder, device: accelerate.disk_offload(m, folder, device, True),
    "dispatch_model": dispatched,
    "deepcopy": lambda model, folder, device: copy.deepcopy(model).to(device),
    "pickle": pickled,
}


@pytest.mark.parametrize("move", MOVES)
def test_a_model_that_is_offloaded_or_copied_gives_the_same_result(move, format, device, tmp_path):
    inputs = random_input(device=device)
    source = block(format).to(device)
    # Only `to` prepacks, and plain codes may take another kernel.
    expected = functional_call(source, {} if move == "deepcopy" else source.state_dict(), inputs)
    model = MOVES[move](block(format), tmp_path, torch.device(device))
    for _ in range(2):
        assert torch.equal(model(*inputs), expected)


def test_offloaded_codes_leave_memory_and_come_back(format):
    model = accelerate.cpu_offload(block(format), "cpu", offload_buffers=True)
    model(*random_input())
    assert all(buffer.is_meta for buffer in model.buffers())
    assert (model.linear.weight.shape, model.linear.weight.dtype) == ((42, HIDDEN), torch.float32)
    accelerate.hooks.remove_hook_from_submodules(model)
    assert torch.equal(model.linear.weight, block(format).linear.weight)


@pytest.mark.parametrize("format", SCHEMES)
def test_the_state_dict_is_contiguous_and_is_the_layers_memory(format):
    model = block(format)
    own = dict((*model.named_buffers(), *model.named_parameters()))
    assert model.state_dict().keys() == own.keys()
    for key, tensor in model.state_dict().items():
        assert type(tensor) is torch.Tensor
        assert tensor.is_contiguous()
        assert tensor.data_ptr() == own[key].data_ptr()
        assert tensor.nbytes == tensor.untyped_storage().nbytes()


@pytest.mark.parametrize("assign", [False, True])
def test_the_state_of_layers_that_were_left_in_floats_is_quantized_as_it_loads(format, assign):
    model = block(format, seed=1).to("meta" if assign else "cpu")
    model.load_state_dict(Block(0).state_dict(), assign=assign)
    assert torch.equal(model(*random_input()), block(format)(*random_input()))


def test_a_float_weight_given_to_functional_call_is_used_and_has_a_gradient(format):
    layer, x, weight = block(format).linear, torch.randn(3, HIDDEN), torch.randn(42, HIDDEN)
    gradient = torch.func.grad(lambda w: functional_call(layer, {"weight": w}, x).sum())(weight)
    torch.testing.assert_close(gradient, x.sum(0).expand(42, HIDDEN))


def test_codes_that_were_cast_are_never_taken_for_values(format):
    layer = block(format).linear
    state = {key: tensor.float() for key, tensor in layer.state_dict().items()}
    with pytest.raises(ValueError, match=r"weight holds codes that were cast to torch\.float32"):
        functional_call(layer, state, torch.ones(HIDDEN))
    with pytest.raises(RuntimeError, match=r"weight has dtype torch\.float32"):
        layer.load_state_dict(state)


def test_under_autocast_a_layer_computes_as_on_inputs_of_that_dtype(format, device):
    model, inputs = block(format).to(device), random_input(device=device, dtype=torch.float32)
    x = inputs[0]
    expected = model.linear(x.half()), model.experts(*inputs)
    with torch.autocast(x.device.type, torch.float16):
        results = model.linear(x), model.experts(*inputs)
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


def test_hooks_are_kept_and_their_handles_still_remove_them(format):
    model, inputs, seen = Block(0), random_input(), []
    handles = [
        model.linear.register_forward_pre_hook(
            lambda _, args, kwargs: seen.append("pre"), with_kwargs=True
        ),
        model.conv.register_forward_hook(lambda layer, *_: seen.append(layer)),
        model.experts.register_forward_hook(lambda layer, args, result: -result),
    ]
    expected = block(format)(*inputs)
    assert torch.equal(quantize_model(model, format)(*inputs), -expected)
    for handle in handles:
        handle.remove()
    assert torch.equal(model(*inputs), expected)
    assert seen == ["pre", model.conv]


def test_from_float_copies_hooks():
    source, seen = nn.Linear(8, 8), []
    source.register_forward_hook(lambda *_: seen.append("both"))
    layer = qgemm.nn.Linear.from_float(source)
    layer.register_forward_hook(lambda *_: seen.append("new"))
    layer(source(torch.ones(8)))
    assert seen == ["both", "both", "new"]


def encoder():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    x = torch.randn(2, 5, 16)
    return nn.TransformerEncoder(layer, 2), lambda m: m(x, src_key_padding_mask=padding)[~padding]


def attention():
    x = torch.randn(2, 5, 16)
    return nn.MultiheadAttention(16, 2, batch_first=True), lambda model: model(x, x, x)[0]


def t5():
    config = transformers.T5Config(vocab_size=64, d_model=32, d_ff=48, num_layers=1, num_heads=2)
    return transformers.T5EncoderModel(config), lambda model: model(torch.arange(9)[None])[0]


def mamba():
    config = transformers.MambaConfig(vocab_size=64, hidden_size=32, num_hidden_layers=1)
    return transformers.MambaForCausalLM(config), lambda model: model(torch.arange(9)[None])[0]


@pytest.mark.parametrize("build", [encoder, attention, t5, mamba])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_parent_that_reads_a_weight_agrees_with_a_float_model_of_the_values(build, format, mode):
    torch.manual_seed(0)
    plain, run = build()
    model = quantize_model(copy.deepcopy(plain.eval()), format)
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and name != "lm_head":
            assert isinstance(layer, qgemm.nn.Linear)
            plain.get_submodule(name).weight.data.copy_(layer.weight)
    with mode():
        result, expected = run(model), run(plain)
    # Only inputs are rounded: in E4M3 by 2^-4 / sqrt(3) at worst, in four GEMMs in series.
    assert (result - expected).norm() <= 0.072 * expected.norm()
