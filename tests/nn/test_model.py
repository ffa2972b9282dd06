"""`qgemm.nn.quantize_model`: which layers it swaps, and that the model still runs."""

import logging
import subprocess
import sys
import weakref

import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import prune
from transformers.pytorch_utils import Conv1D

import qgemm
from qgemm.nn import quantize_model

SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
DECODER_SIZES = {**SIZES, "intermediate_size": 48, "num_key_value_heads": 2}


def names_of(model, kind):
    modules = model.named_modules(remove_duplicate=False)
    return {name for name, module in modules if isinstance(module, kind)}


def quantized(model):
    return names_of(model, qgemm.nn.Linear)


def left_alone(model):
    return names_of(model, (nn.Linear, Conv1D)) - quantized(model)


def layers(*names, **modules):
    return nn.ModuleDict({**{name: nn.Linear(16, 16) for name in names}, **modules})


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER_SIZES))


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES))


def bert():
    return transformers.BertForMaskedLM(transformers.BertConfig(**SIZES, intermediate_size=48))


def t5():
    config = transformers.T5Config(vocab_size=64, d_model=32, d_ff=48, num_layers=1, num_heads=2)
    return transformers.T5EncoderModel(config)


def falcon():
    return transformers.FalconForCausalLM(transformers.FalconConfig(**SIZES, bias=True))


def qwen_moe():
    experts = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 16}
    config = transformers.Qwen2MoeConfig(
        **DECODER_SIZES, **experts, shared_expert_intermediate_size=16
    )
    return transformers.Qwen2MoeForCausalLM(config)


@pytest.mark.parametrize("format", ["fp8", "int8", "int8_azp", "fp8_block"])
@pytest.mark.parametrize(
    ("build", "kept"),
    [
        (llama, {"lm_head"}),
        (gpt2, {"lm_head"}),
        (bert, {"cls.predictions.decoder"}),
        (t5, set()),
        (falcon, {"lm_head"}),
        (qwen_moe, {"lm_head", "model.layers.0.mlp.shared_expert_gate"}),
    ],
)
@torch.no_grad()
def test_a_transformer_keeps_only_the_layers_that_it_needs_and_still_agrees(build, kept, format):
    torch.manual_seed(0)
    model, tokens = build().eval(), torch.randint(64, (2, 9))
    expected, linear_layers = model(tokens)[0], left_alone(model)

    assert quantize_model(model, format) is model
    assert (left_alone(model), quantized(model)) == (kept, linear_layers - kept)
    # E4M3 is off by 2^-4 / sqrt(3) at worst in the mean square. Two operands in each of four
    # products in series come to 0.1 of the norm, which is a cosine of 0.995.
    assert torch.cosine_similarity(model(tokens)[0], expected, dim=-1).mean() > 0.995


def test_conv1d_is_quantized_along_its_own_inner_axis():
    conv, linear = Conv1D(nf=24, nx=24), nn.Linear(24, 24)
    linear.load_state_dict({"weight": conv.weight.t(), "bias": nn.init.normal_(conv.bias)})
    model, x = quantize_model(layers(conv=conv, linear=linear)), torch.randn(3, 24)
    assert torch.equal(model["conv"](x), model["linear"](x))


@pytest.mark.parametrize(
    ("skip", "kept"),
    [
        ((), set()),
        (["head"], {"head", "body.head"}),
        ("lm_head", {"lm_head"}),
        (["*_proj"], {"body.up_proj"}),
        (["body.*"], {"body.head", "body.up_proj"}),
        (iter(["body.head", "lm_*"]), {"body.head", "lm_head"}),
    ],
)
def test_skip_matches_whole_parts_at_the_ends_of_names(skip, kept):
    model = layers("head", "lm_head", body=layers("head", "up_proj"))
    assert left_alone(quantize_model(model, skip=skip)) == kept


def test_tied_layers_stay_tied_and_are_logged(caplog):
    model = layers("out", "alias", "free", embedding=nn.Embedding(16, 16))
    model["out"].weight = model["embedding"].weight
    model["alias"].weight = nn.Parameter(model["embedding"].weight.data)
    with caplog.at_level(logging.INFO, "qgemm.nn"):
        quantize_model(model)
    assert quantized(model) == {"free"}
    assert model["out"].weight is model["embedding"].weight
    assert caplog.messages[:-1] == ["Not quantized (tied to another layer): out, alias"]


def test_a_layer_used_twice_is_quantized_once():
    shared = nn.Linear(16, 16)
    model = quantize_model(nn.Sequential(shared, nn.ReLU(), shared))
    assert quantized(model) == {"0", "2"}
    assert model[0] is model[2]


def test_routers_stay_but_the_gates_of_mlps_do_not():
    moe = layers("gate", experts=nn.ModuleList([layers("gate", "up")]))
    model = layers(moe=moe, mlp=layers("gate"), switch=layers(router=layers("classifier")))
    assert left_alone(quantize_model(model)) == {"moe.gate", "switch.router.classifier"}


def test_layers_that_do_more_than_multiply_stay():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = layers("pruned", "plain", doubled=Doubled(16, 16), lazy=nn.LazyLinear(16))
    prune.l1_unstructured(model["pruned"], "weight", 0.5)
    assert quantized(quantize_model(model)) == {"plain"}


def test_each_float_layer_is_freed_before_the_next_is_quantized(monkeypatch):
    model = layers("a", "b", "c")
    weights = [weakref.ref(layer.weight) for layer in model.values()]
    alive, quantize = [], qgemm.nn.Linear.from_float

    def counting_quantize(*args, **options):
        alive.append(sum(weight() is not None for weight in weights))
        return quantize(*args, **options)

    monkeypatch.setattr(qgemm.nn.Linear, "from_float", counting_quantize)
    quantize_model(model)
    assert alive == [3, 2, 1]


def test_a_second_call_leaves_quantized_layers_as_they_are():
    model = quantize_model(layers("a", "b"), "int8", skip=["b"])
    quantize_model(model, "fp8")
    assert [layer.format for layer in model.values()] == ["int8", "fp8"]


def test_a_bare_layer_comes_back_quantized():
    assert quantize_model(nn.Linear(16, 16), "int8").state_dict()["weight"].dtype == torch.int8


def with_forward(kind, factor):
    """A model's own version of a layer, under the same name."""
    members = {"forward": lambda self, x: factor * kind.forward(self, x)}
    return type(kind.__name__, (kind,), members)(16, 16)


@pytest.mark.parametrize("kind", [nn.Linear, Conv1D])
@pytest.mark.parametrize("swap", [quantize_model, qgemm.training.convert])
def test_a_forward_that_does_more_is_never_dropped(kind, swap, caplog):
    layer = with_forward(kind, 1.05)
    if swap is quantize_model:
        with pytest.raises(ValueError, match="forward of its own"):
            swap(layer)
    else:
        assert swap(layer) is layer and "forward of its own" in caplog.text
    assert swap(nn.Sequential(layer, nn.Linear(16, 16)))[0] is layer
    with pytest.raises(ValueError, match="forward does more"):
        qgemm.nn.Linear.from_float(layer)
    layer = with_forward(kind, 1)
    assert swap(layer) is not layer


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_subclass_that_spells_the_product_out_is_tried(device):
    def spelled(factor):
        members = {"forward": lambda self, x: factor * (x @ self.weight.T) + self.bias}
        return type("Spelled", (nn.Linear,), members)(16, 16, device=device)

    assert quantized(quantize_model(layers(same=spelled(1), doubled=spelled(2)))) == {"same"}


def test_an_unknown_format_is_refused_even_with_no_layer_to_swap():
    with pytest.raises(ValueError, match="format is 'fp4'"):
        quantize_model(nn.ReLU(), "fp4")


@pytest.mark.parametrize("skip", [None, 3, ["a", 3], [nn.Linear]])
def test_a_skip_that_holds_no_patterns_is_named(skip):
    with pytest.raises(ValueError, match=r"skip is .*must hold patterns"):
        quantize_model(layers("a"), skip=skip)


def test_a_weight_of_another_dtype_is_named_before_any_layer_changes():
    model = layers("a", b=nn.Linear(16, 16, dtype=torch.float64))
    with pytest.raises(ValueError, match=r"model\.b\.weight has dtype torch.float64.*bfloat16"):
        quantize_model(model)
    assert not quantized(model)
    with pytest.raises(ValueError, match=r"linear\.weight has dtype torch.float64"):
        qgemm.nn.Linear.from_float(model["b"])
    assert quantized(quantize_model(model, skip="b")) == {"a"}


def test_progress_is_shown_only_on_request(capsys):
    quantize_model(layers("a", "b"))
    assert capsys.readouterr().err == ""
    quantize_model(layers("a", "b"), progress=True)
    assert "2/2" in capsys.readouterr().err


@torch.no_grad()
def test_a_quantized_model_loads_anothers_state():
    tokens = torch.randint(64, (2, 9))
    saved, model = (quantize_model(llama().eval(), "int8_azp") for _ in range(2))
    model.load_state_dict(saved.state_dict())
    assert torch.equal(model(tokens).logits, saved(tokens).logits)


def test_quantizing_a_model_imports_no_extra():
    program = (
        "import sys, torch, qgemm;"
        "qgemm.nn.quantize_model(torch.nn.Sequential(torch.nn.Linear(8, 8)));"
        "print({'matplotlib', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
