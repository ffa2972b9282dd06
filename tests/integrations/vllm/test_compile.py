"""Under vLLM's compiler: the fusions, and the caches."""

import collections

import pytest
import torch
from torch.nn import functional

import qgemm
from qgemm._core.formats import SCHEMES
from qgemm._integrations.vllm import fusions
from qgemm._ops import prepack_parts, scheme_linear
from tests.integrations.vllm import checks, host
from tests.integrations.vllm.checkpoints import FORMATS, write


def test_a_compiled_model_fuses_its_norms_and_gates_and_comes_back_from_the_cache(tmp_path):
    oracle = write(tmp_path, "llama", FORMATS["fp8"])
    for _ in range(2):
        engine = host.Engine(tmp_path, compiled=True)
        for length in (9, 1, 20):
            checks.check_hidden_states(engine, oracle, FORMATS["fp8"], length)
        calls = qgemm.explain(engine.hidden_states, torch.arange(5)).calls
        counts = collections.Counter(call.op for call in calls)
        assert counts == {"rms_norm_quantize": 4, "gate_quantize": 2, "linear": 8}
        torch._dynamo.reset()


def cache_key(config):
    from vllm.compilation.caching import aot_compile_hash_factors

    return aot_compile_hash_factors(config), config.compilation_config.cache_dir


@pytest.mark.parametrize("given", [False, True], ids=["hashed", "cache_dir"])
def test_stock_vllm_has_other_caches(tmp_path, monkeypatch, given):
    def key():
        options = {"cache_dir": str(tmp_path) if given else ""}
        return cache_key(host.Engine(tmp_path, True, False, compilation_config=options).config)

    write(tmp_path, "llama", FORMATS["fp8"])
    ours, again = key(), key()
    monkeypatch.setattr(host.engine, "card_obstacle", lambda: "it is stock")
    stock = key()
    assert ours == again and ours[0] != stock[0] and (ours[1] != stock[1]) == given


def test_the_users_own_pass_still_runs(tmp_path):
    from vllm.compilation.passes.inductor_pass import CallableInductorPass, pass_context
    from vllm.config.utils import Range

    seen, key = [], "post_grad_custom_post_pass"
    write(tmp_path, "llama", FORMATS["fp8"])
    users = CallableInductorPass(lambda graph: seen.append(graph), "users")
    options = {"inductor_compile_config": {key: users}}
    config = host.Engine(tmp_path, True, False, compilation_config=options).config
    graph = torch.fx.symbolic_trace(lambda x: x).graph
    with pass_context(Range(1, 8)):
        config.compilation_config.inductor_compile_config[key](graph)
    assert seen == [graph]


def fused(function, *inputs):
    """The function's graph as the pass leaves it, and the names of qgemm's ops in it."""
    from torch._inductor.decomposition import select_decomp_table
    from torch._inductor.pattern_matcher import stable_topological_sort
    from torch.fx.experimental.proxy_tensor import make_fx

    module = make_fx(function, select_decomp_table(), tracing_mode="fake")(*inputs)
    fusions.fuse(module.graph)
    module.graph.lint()
    stable_topological_sort(module.graph)
    module.recompile()
    wrapper = torch.ops.higher_order.auto_functionalized
    targets = (str(n.args[0] if n.target is wrapper else n.target) for n in module.graph.nodes)
    return module, [name.split(".")[1] for name in targets if name.startswith("qgemm.")]


def silu(both):
    return functional.silu(both[..., :128]) * both[..., 128:]


def gelu(both):
    return functional.gelu(both[..., :128], approximate="tanh") * both[..., 128:]


def swapped(both):
    return functional.silu(both[..., 128:]) * both[..., :128]


def clamped(both):
    return functional.silu(both[..., :128].clamp(max=0.1)) * both[..., 128:]


def add_norm(x, residual, weight):
    return torch.ops.vllm_ir.fused_add_rms_norm(x, residual, weight, 1e-5)


def add_then_norm(x, residual, weight):
    total = residual + x
    return torch.ops.vllm_ir.rms_norm(total, weight, 1e-5), total


def partial_norm(x, residual, weight):
    return torch.ops.vllm_ir.fused_add_rms_norm(x, residual, weight, 1e-5, 16)


def doubled_norm(x, residual, weight):
    return add_then_norm(x, x, weight)


def quantized(format, n, k):
    block = (128, 128) if format == "fp8_block" else None
    weight = qgemm.quantize(torch.randn(n, k) / k**0.5, format, block=block)
    parts = {"weight": weight.data, "weight_scale": weight.scales}
    return prepack_parts(SCHEMES["w4a16"], k, parts) if format == "int4" else parts


def project(format, x, parts, bias=None):
    if format == "int4":
        return scheme_linear(x, SCHEMES["w4a16"], x.shape[-1], parts, bias)
    return qgemm.linear(x, parts["weight"], parts["weight_scale"], bias)


MLP, NORM, GATE = "_fused_mlp", "_rms_norm_quantize", "_gate_quantize"
PLAIN, FED, PACKED = "_linear", "_quantized_linear", "_prepacked_linear"


@pytest.mark.parametrize(
    ("format", "norm", "gate", "biased", "expected"),
    [
        ("fp8", add_norm, silu, False, [MLP]),
        ("int8", add_then_norm, gelu, False, [MLP]),
        ("fp8_block", add_norm, silu, True, [NORM, FED, GATE, FED]),
        ("int4", add_then_norm, silu, False, [NORM, PACKED, GATE, PACKED]),
        ("int8", add_norm, swapped, False, [NORM, FED, PLAIN]),
        ("int8", add_norm, clamped, False, [NORM, FED, PLAIN]),
        ("int8", partial_norm, silu, True, [PLAIN, GATE, FED]),
        ("int8", doubled_norm, silu, False, [MLP]),
    ],
)
def test_a_fused_graph_keeps_its_values_and_its_inputs(format, norm, gate, biased, expected):
    def layer(x, residual, weight, up, down, bias):
        normal, total = norm(x, residual, weight)
        return project(format, gate(project(format, normal, up, bias)), down), total, x

    torch.manual_seed(0)
    x, residual = torch.randn(2, 1, 7, 256).bfloat16()
    inputs = x.clone(), residual.clone(), torch.rand(256).bfloat16() + 0.5
    inputs += quantized(format, 256, 256), quantized(format, 256, 128)
    inputs += (torch.randn(256) if biased else None,)
    module, names = fused(layer, *inputs)
    assert names == expected
    result, total, _ = module(*inputs)
    assert torch.equal(inputs[0], x) and torch.equal(inputs[1], residual)
    wanted, wanted_total, _ = layer(*inputs)
    assert torch.equal(total, wanted_total)
    rounding = checks.rounding(FORMATS["w4a16" if format == "int4" else format])
    assert checks.errors(result, wanted.float()).max() < 3 * rounding


@pytest.mark.parametrize("norm", [add_norm, add_then_norm])
@pytest.mark.parametrize("after", ["int4", "int8"])
@pytest.mark.parametrize("returned", [False, True], ids=["added", "returned"])
def test_a_sum_that_only_the_next_norm_reads_is_not_rounded(norm, after, returned):
    def layer(x, residual, weight, first, second):
        normal, middle = norm(x, residual, weight)
        y = project("int4", normal, first)
        normal, total = norm(y, middle, weight)
        return project(after, normal, second), total, y, middle if returned else None

    torch.manual_seed(0)
    x, residual = torch.randn(2, 1, 7, 256).bfloat16()
    inputs = x.clone(), residual.clone(), torch.rand(256).bfloat16() + 0.5
    inputs += quantized("int4", 256, 256), quantized(after, 256, 256)
    module, names = fused(layer, *inputs)
    assert names == [NORM, PACKED, NORM, PACKED if after == "int4" else FED]
    result, total, y, middle = module(*inputs)
    assert torch.equal(inputs[0], x) and torch.equal(inputs[1], residual)
    assert middle is None or torch.equal(middle, x + residual)
    exact, rounded = (x.float() + residual + y).bfloat16(), x + residual + y
    assert not torch.equal(exact, rounded)
    assert torch.equal(total, rounded if returned else exact)
    rounding = checks.rounding(FORMATS["w4a16" if after == "int4" else after])
    assert checks.errors(result, layer(*inputs)[0].float()).max() < 3 * rounding
