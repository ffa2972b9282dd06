"""`fuse=True`: fewer kernels for the same results, state dict and manners."""

import copy
import io

import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch.func import functional_call
from torch.utils._python_dispatch import TorchDispatchMode

import qgemm
from qgemm._core.formats import SCHEMES
from qgemm.nn import dequantize_model, quantize_model

SIZES = {"vocab_size": 64, "hidden_size": 256, "intermediate_size": 128, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "pad_token_id": 0}
SIZES |= {"num_local_experts": 2, "num_experts": 2, "num_experts_per_tok": 2}
SIZES |= {"moe_intermediate_size": 128, "residual_multiplier": 0.5, "rms_norm_eps": 1e-3}
TOKENS = torch.arange(14).view(2, 7) * 5 % 64


def build(kind="llama", seed=0, device="cpu", **options):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **options)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if "norm" in name or "bias" in name:
            parameter.data += 0.3 * torch.randn_like(parameter)
    return model.to(device)


def pair(format="w8a16", *args, **options):
    return [quantize_model(build(*args, **options), format, fuse=fuse) for fuse in (True, False)]


@torch.no_grad()
def logits(model, **options):
    return model(TOKENS.to(model.device), **options).logits


def gemms(model):
    """The dense ones of each layer. A fused MLP counts as one."""
    ops = [call.op for call in qgemm.explain(logits, model).calls]
    return sum("linear" in op or "mlp" in op for op in ops) / 2


def assert_agree(fused, plain, share=0.01):
    assert (logits(fused) - logits(plain)).norm() <= share * logits(plain).norm()


def test_every_format_gives_the_same_results_from_the_same_state_dict(format, device):
    fused, plain = pair(format, device=device)
    # Fused steps round less, which moves some tokens' codes by a step of up to 2^-3.
    assert_agree(fused, plain, 0.01 if SCHEMES[format].activation is None else 0.04)
    assert gemms(plain) == 7 and gemms(fused) <= (7 if "sparse" in format else 4)
    assert safetensors.torch.save(fused.state_dict()) == safetensors.torch.save(plain.state_dict())
    other = quantize_model(build(seed=1, device=device), format, fuse=True)
    other.load_state_dict(plain.state_dict())
    assert torch.equal(logits(other), logits(fused))


@pytest.mark.parametrize(
    ("kind", "count"),
    [("qwen2", 4), ("qwen3", 4), ("mistral", 4), ("mixtral", 2), ("qwen3_moe", 2)]
    + [(kind, 7) for kind in ("gemma", "gemma2", "granite", "olmo2", "cohere")],
)
def test_only_layers_that_compute_what_llamas_does_are_fused(kind, count):
    fused, plain = pair("w8a16", kind)
    assert gemms(fused) == count
    assert_agree(fused, plain)


def test_it_generates_with_a_cache_and_leaves_its_inputs_alone():
    fused, plain = pair(hidden_act="gelu", mlp_bias=True)
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    ours, theirs = (each.generate(TOKENS + 0, **options).logits for each in (fused, plain))
    assert (ours[-1] - theirs[-1]).norm() < 0.01 * theirs[-1].norm()
    embeddings = torch.ones(1, 2, 256)
    with torch.no_grad():
        fused(inputs_embeds=embeddings)
    assert (embeddings == 1).all()


class Negations(TorchDispatchMode):
    """transformers' rotation negates half of q, and half of k."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op is torch.ops.aten.neg.default
        return op(*args, **kwargs or {})


@pytest.mark.parametrize(("kind", "count"), [("llama", 0), ("qwen3", 0), ("glm", 4), ("helium", 4)])
def test_q_and_k_are_rotated_together_only_if_by_halves(kind, count, device):
    fused, plain = pair("w8a16", kind, device=device)
    for model, expected in (fused, count), (plain, 4):
        with Negations() as negations:
            logits(model)
        assert negations.count == expected
    assert_agree(fused, plain)


def test_it_follows_a_rotation_that_another_library_puts_in(monkeypatch):
    fused, plain = pair()
    before = logits(fused)
    module = transformers.models.llama.modeling_llama
    monkeypatch.setattr(module, "apply_rotary_pos_emb", lambda q, k, *_: (8 * q, k))
    assert_agree(fused, plain)
    assert (logits(fused) - before).norm() > 0.05 * before.norm()


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def assigned(model):
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    return model


@pytest.mark.parametrize("move", [copy.deepcopy, pickled, assigned, torch.nn.Module.bfloat16])
def test_it_stays_fused_and_follows_writes_after_a_move(move):
    fused, plain = map(move, pair("w8a16", "qwen2"))
    for model in fused, plain:
        model.model.layers[0].self_attn.v_proj.weight.mul_(-2)
        model.model.layers[1].self_attn.v_proj.bias.data.add_(1)
    assert gemms(fused) == 4
    assert_agree(fused, plain, 0.02)


def hooked(model):
    model.model.layers[0].self_attn.v_proj.register_forward_hook(lambda _, x, y: y + x[0].std())
    model.model.layers[1].mlp.up_proj.register_forward_hook(lambda _, x, y: 3 * y)


def replaced(model):
    layer = model.model.layers[0].self_attn.v_proj
    layer.weight = -layer.weight
    layer = model.model.layers[1].mlp.up_proj
    layer.weight_scale.data = 3 * layer.weight_scale


def adapted(model):
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    peft.inject_adapter_in_model(config, model)


@pytest.mark.parametrize("format", ["w8a16", "int8"])
@pytest.mark.parametrize("change", [hooked, replaced, adapted, dequantize_model])
def test_it_passes_over_nothing_that_other_code_has_added(change, format):
    fused, plain = pair(format)
    change(fused), change(plain)
    assert_agree(fused, plain, 0.02)


def test_functional_call_and_gradients_take_the_usual_path():
    fused, plain = pair("fp8")
    state = quantize_model(build(seed=1), "fp8").state_dict()
    with torch.no_grad():
        ours, theirs = (functional_call(each, state, TOKENS).logits for each in (fused, plain))
    assert (ours - theirs).norm() < 0.04 * theirs.norm()
    assert gemms(fused) < 7
    for model in fused, plain:
        model(TOKENS, labels=TOKENS).loss.backward()
    assert torch.equal(*(each.model.embed_tokens.weight.grad for each in (fused, plain)))


@pytest.mark.parametrize("format", ["fp8", "w4a16"])
def test_all_layers_share_one_whole_graph(format, prepacking, device, monkeypatch):
    # The compiler is given transformers' own rotation, so that is what gives the same bits.
    monkeypatch.setattr("qgemm.nn._block.attention_forward", lambda forward: forward)
    torch.compiler.reset()
    fused, _ = pair(format, device=device)
    expected = logits(fused)
    for layer in fused.model.layers:
        layer.compile(fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(recompile_limit=1):
        assert torch.equal(logits(fused, use_cache=False), expected)


def test_the_loader_fuses_on_request_and_the_save_is_the_same(tmp_path):
    build().save_pretrained(tmp_path / "floats")
    config = qgemm.hf.QGemmConfig("int8", fuse=True)
    first = transformers.LlamaForCausalLM.from_pretrained(
        tmp_path / "floats", quantization_config=config
    )
    first.save_pretrained(tmp_path / "saved")
    second = qgemm.hf.from_pretrained(tmp_path / "saved", fuse=True)
    assert gemms(first) == gemms(second) < 7 == gemms(qgemm.hf.from_pretrained(tmp_path / "saved"))
    assert torch.equal(logits(first), logits(second))
