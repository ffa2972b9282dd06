"""`fused_router`."""

import pytest
import torch

import qgemm
from tests.ops.test_batch_invariance import verify
from tests.ops.test_compile import opcheck
from tests.support import oracles
from tests.support.cases import each, shapes
from tests.support.fused.router_cases import ROUTER, Router
from tests.support.operands import BF16, FP16, FP32, LAYOUTS, Draw, verify_in_layout

SMALL = (5, 48, 272)
SOFTMAX, LOGITS = Router("softmax"), Router("logits", weight=None, logit_bias=BF16)
KINDS = [
    *(SOFTMAX, ROUTER, LOGITS),
    Router("plain_fp16", 2, x=FP16, weight=FP16, logit_bias=FP16, renormalize=False),
    Router("best_of_each_group", 6, groups=3, topk_groups=2),
    Router("groups_of_one", 3, "sigmoid", FP32, None, score_bias=BF16, groups=32, topk_groups=5),
    Router("float32_weight", 1, "sigmoid", weight=FP32, logit_bias=FP32, score_bias=FP32),
]


@each(KINDS)
@shapes((1, 8, 64), (9, 128, 2048), (3, 250, 2888), (2, 512, 8), (2, 20, 101), (0, 8, 8), (2, 8, 0))
def test_choices_and_weights_match_the_oracle(backend, case, shape):
    verify_in_layout(case, case.build(shape, backend.device), "dense", backend.device)


@each([Router("many_choices", 40), Router("many_groups", groups=40, topk_groups=3), ROUTER])
@shapes((2, 80, 64), (2, 600, 64), (2, 5000, 8))
def test_there_may_be_more_than_a_warp_holds(backend, case, shape):
    case.verify(case.build(shape, backend.device))


@pytest.mark.gpu
@each([SOFTMAX, ROUTER, LOGITS])
@shapes((256, 384, 7168), (257, 128, 2048))
def test_there_may_be_many_tokens(device, case, shape):
    case.verify(case.build(shape, device))


@each([ROUTER, LOGITS])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_views_give_the_contiguous_result(backend, case, layout):
    verify_in_layout(case, case.build(SMALL, backend.device), layout, backend.device)


@pytest.mark.parametrize("leading", [(), (2, 3)], ids=str)
def test_tokens_may_have_any_rank(backend, leading):
    arguments = ROUTER.build((torch.Size(leading).numel(), 48, 64), backend.device)
    results = ROUTER.call(**arguments | {"x": arguments["x"].view(*leading, 64)})
    assert {result.shape for result in results} == {(*leading, 8)}
    ROUTER.check(arguments, [result.view(-1, 8) for result in results])


@each([SOFTMAX, ROUTER, LOGITS])
def test_a_bad_token_gets_real_experts_and_spoils_only_its_own_weights(backend, case):
    arguments = case.build(SMALL, backend.device)
    clean = case.call(**arguments)
    arguments["x"][2, 7] = -torch.nan
    weights, ids = case.call(**arguments)
    for result, expected in zip((weights, ids), clean, strict=True):
        oracles.assert_same(result[[0, 1, 3, 4]], expected[[0, 1, 3, 4]])
    assert weights[2].isnan().all()
    assert len(set(ids[2].tolist()) & set(range(48))) == case.topk


def test_extreme_logits_keep_their_order(backend):
    logits = [[-torch.inf, -0.0, 0.0, -torch.inf], [200, 300, -1e30, 250], [-200, -300, -400, -250]]
    x = torch.tensor(logits, device=backend.device)
    weights, ids = qgemm.fused_router(x, None, 3, scoring="sigmoid")
    assert ids.tolist() == [[1, 2, 0], [1, 3, 0], [0, 3, 1]]
    torch.testing.assert_close(weights.cpu(), torch.tensor([[0.5, 0.5, 0], [1 / 3] * 3, [0] * 3]))


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_a_token_has_the_same_bits_in_any_batch(backend, dtype):
    most, draw = 4200 if backend.name == "hopper" else 19, Draw()
    x, weight = (draw.normal(rows, 1280, dtype=dtype).to(backend.device) / 8 for rows in (most, 72))
    verify(lambda x: torch.cat(qgemm.fused_router(x, weight, 4), 1), x)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("topk", topk) for topk in (0, -1, 13)),
        *(("groups", groups) for groups in (0, 5)),
        *(("topk_groups", count) for count in (0, 5)),
        ("scoring", "tanh"),
        ("scale", torch.inf),
        *(("x", tensor) for tensor in (torch.ones(()), torch.ones(2, 16).int())),
        *(("weight", tensor) for tensor in (torch.ones(24, 8), torch.ones(24, 16).int())),
        ("logit_bias", torch.ones(16)),
        ("score_bias", torch.ones(24).int()),
    ],
    ids=lambda value: str(getattr(value, "shape", value)),
)
def test_a_bad_argument_is_named(device, name, value):
    good = SOFTMAX.build((2, 24, 16), device) | {"topk": 2, "groups": 4, "topk_groups": 2}
    with pytest.raises(ValueError, match=f"^{name} (has|is) "):
        qgemm.fused_router(**good | {name: value.to(device) if torch.is_tensor(value) else value})


@each([ROUTER, LOGITS])
def test_one_graph_serves_every_m(device, case):
    torch.compiler.reset()
    compiled = torch.compile(case.call, fullgraph=True, dynamic=True, backend="aot_eager")
    for m in (5, 300):
        arguments = case.build((m, 48, 272), device)
        with torch.compiler.set_stance("default" if m == 5 else "fail_on_recompile"):
            case.check(arguments, compiled(**arguments))
    opcheck(case.call, **arguments)


@pytest.mark.gpu
def test_a_graph_replays_with_new_values(device):
    arguments, fresh = (ROUTER.build(SMALL, device, seed) for seed in (0, 1))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = ROUTER.call(**arguments)
    for name, tensor in fresh.items():
        arguments[name].copy_(tensor)
    graph.replay()
    ROUTER.check(fresh, results)
