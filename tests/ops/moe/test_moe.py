"""`fused_moe`: every kind of weight, activation and routing."""

import functools
import random
from dataclasses import replace

import pytest
import torch

import qgemm
from qgemm._core.epilogue import GATED_ACTIVATIONS
from tests.support import expert_oracles, oracles
from tests.support.cases import each, shapes
from tests.support.expert_cases import (
    INT64,
    LAYERS,
    MOE_BF16,
    MOE_BLOCK,
    MOE_FP8,
    MOE_INT8,
    Layer,
    first_everywhere,
    on_kernels,
    without_triton,
)
from tests.support.operands import (
    BF16,
    E4M3,
    E5M2,
    FP16,
    INT8,
    Draw,
    poison_allocator,
    verify_in_layout,
)

I, H = 144, 160  # noqa: E741
SMALL = (9, I, H)
FP8_LAYERS = [MOE_FP8, MOE_BLOCK]


@each(LAYERS)
@shapes((1, I, H), SMALL, (150, I, H))
def test_the_layer_is_within_its_bound(backend, case, shape):
    case.verify(case.build(shape, backend.device))


@each([MOE_BLOCK])
@shapes((1, 256, 128), (25, 128, 256))
def test_whole_blocks(backend, case, shape):
    case = replace(case, bias=False)
    case.verify(case.build(shape, backend.device))


@pytest.mark.parametrize(
    ("case", "shape"),
    [(MOE_FP8, (5, 21, 100)), (MOE_BLOCK, (5, 139, 131)), (MOE_BF16, (5, 21, 100))],
    ids=["fp8", "block", "bf16"],
)
def test_ragged_sizes_touch_nothing_past_their_edges(backend, case, shape):
    verify_in_layout(case, case.build(shape, backend.device), "dense", backend.device)


@without_triton
@each([MOE_BLOCK, MOE_FP8, MOE_INT8])
def test_ragged_sizes_in_padded_rows(backend, case):
    arguments = case.build((9, 136, 152), backend.device)
    verify_in_layout(case, arguments, "column_slice", backend.device)


@each([replace(case, experts=2) for case in FP8_LAYERS])
@shapes((2, 16, 16), (2, 16, 32), (2, 80, 16), (2, 16, 144))
def test_look_alike_sizes(backend, case, shape):
    """Block scales are [E, 1, 1] for one weight or both. T = E = topk, and H may be I or 2I."""
    case.verify(case.build(shape, backend.device))


@each(
    [
        Layer("tensor_scales", scales="tensor"),
        Layer("one_expert", experts=1, topk=1),
        Layer("one_block_expert", scales="block", experts=1, topk=1),
        Layer("every_expert", topk=3),
        Layer("top_9", experts=9, topk=9),
        Layer("e5m2_fp16", E5M2, x=FP16, activation="gelu_tanh"),
        Layer("gelu", activation="gelu"),
        Layer("swiglu_oai", scales="block", activation="swiglu_oai"),
    ]
)
def test_options(backend, case):
    case.verify(case.build((8, I, H), backend.device))


def test_a_token_wider_than_one_load(backend):
    case = replace(MOE_FP8, experts=1, topk=1)
    arguments = case.build((2, 16, 8208), backend.device)
    arguments["x"][1, :8192] = arguments["x"][1, :8192].sign() * arguments["x"][1].max() / 2
    case.verify(arguments)


@pytest.mark.parametrize("activation", GATED_ACTIVATIONS)
def test_each_activation_is_its_formula(backend, activation):
    """Identity weights show each hidden unit, closely enough to tell the two GELUs apart."""
    gate = torch.linspace(-10, 10, 512).half().view(8, 64)
    up = (6 * Draw().normal(8, 64)).half()
    eye, ids = torch.eye(128, dtype=FP16)[None], torch.zeros(8, 1, dtype=torch.int32)
    given = (torch.cat([gate, up], 1), eye, eye[..., :64].contiguous(), None, None, ids + 1.0, ids)
    given = [tensor if tensor is None else tensor.to(backend.device) for tensor in given]
    result = qgemm.fused_moe(*given, activation=activation).cpu()
    left, right = expert_oracles.factors(gate.double(), up.double(), activation)
    error = (2.0**-9 * left.abs() + 2.0**-15 * gate.double().abs()) * right.abs() + 2.0**-24
    oracles.assert_rounded_once(result[:, :64], left * right, error)
    assert not result[:, 64:].any()


def test_scales_and_router_weights_as_checkpoints_hold_them(backend):
    arguments = MOE_FP8.build(SMALL, backend.device)
    arguments["w13_scales"] = -arguments["w13_scales"][..., 0].to(BF16)
    arguments["w2_scales"] = arguments["w2_scales"][:, 0, 0].to(FP16)
    arguments["topk_weights"] = (arguments["topk_weights"] - 0.3).to(BF16)
    MOE_FP8.verify(arguments)


def quantized_rows(rows, dtype, tile):
    rows = rows.to(BF16)
    codes, scales = oracles.tile_codes(rows, dtype, tile)
    spread = scales.repeat_interleave(tile[1] if tile else rows.shape[1], 1)[:, : rows.shape[1]]
    return (codes.double() * spread).to(rows.device)


@each([MOE_FP8, MOE_INT8, MOE_BLOCK])
@shapes((60, I, H))
def test_dense_values_lose_no_more_than_quantizing_each_token_does(backend, case, shape):
    arguments = case.dense_arguments(shape, backend.device, Draw())
    dtype, tile = INT8 if case.weight == INT8 else E4M3, (1, 128) if case is MOE_BLOCK else None
    exact, _ = case.expected(arguments)
    quantized = functools.partial(quantized_rows, dtype=dtype, tile=tile)
    plain = case.expected(arguments, quantized=quantized)[0].to(BF16)
    # Each token counts alike, so that a large one cannot hide the others.
    ours, theirs = (
        ((result - exact).norm(dim=1) / exact.norm(dim=1)).mean()
        for result in (*case.call(**arguments), plain)
    )
    assert ours <= 1.05 * theirs


@first_everywhere(FP8_LAYERS)
@pytest.mark.parametrize("sizes", [(15, 16, 17, 0, 1), (63, 0, 64, 65), (127, 128, 129), (257,)])
def test_experts_of_every_size_around_a_tile(backend, case, sizes):
    case = replace(case, experts=len(sizes) + 2, topk=1)
    ids = [expert + 1 for expert, size in enumerate(sizes) for _ in range(size)]
    random.Random(0).shuffle(ids)
    arguments = case.build((len(ids), I, H), backend.device)
    arguments["topk_ids"][:, 0] = torch.tensor(ids)
    case.verify(arguments)


def skewed(arguments):
    """Half the tokens go to one expert, and three in four experts get nothing."""
    ids = arguments["topk_ids"] // 4 * 4
    ids[::2, 0] = 4
    return arguments | {"topk_ids": ids}


@first_everywhere(FP8_LAYERS)
def test_skewed_routing(backend, case):
    case = replace(case, experts=20)
    case.verify(skewed(case.build((70, 16, 144), backend.device)))


@pytest.mark.parametrize(("tokens", "topk"), [(3, 4), pytest.param(140, 2, marks=pytest.mark.gpu)])
def test_a_thousand_experts(backend, tokens, topk):
    case = replace(MOE_FP8, experts=1024, topk=topk)
    arguments = case.build((tokens, 16, 16), backend.device)
    arguments["topk_ids"] = arguments["topk_ids"] // 128 * 128 + 127
    case.verify(arguments)


@first_everywhere(FP8_LAYERS)
@shapes((1, I, H), SMALL)
def test_a_token_may_choose_one_expert_twice(backend, case, shape):
    arguments = case.build(shape, backend.device)
    arguments["topk_ids"][:, 1] = arguments["topk_ids"][:, 0]
    case.verify(arguments)


WRONG_IDS = [-1, 3, -2, 2**31 - 1, -(2**31), 2**32 + 1, -(2**63)]


@first_everywhere([MOE_FP8, MOE_INT8, MOE_BLOCK], 2)
@shapes((1, I, H), SMALL)
def test_a_choice_of_no_expert_adds_nothing_whatever_its_weight(backend, case, shape):
    arguments = case.build(shape, backend.device)
    wrong = WRONG_IDS if case.index == INT64 else WRONG_IDS[:5]
    for place, id in zip((1, 4, 5, 8, 11, 12, 15), wrong, strict=False):
        if place < 2 * shape[0]:
            arguments["topk_ids"].view(-1)[place] = id
            arguments["topk_weights"].view(-1)[place] = torch.nan
    verify_in_layout(case, arguments, "dense", backend.device)


@first_everywhere(FP8_LAYERS)
@shapes((1, I, H), SMALL)
def test_no_choice_at_all_gives_zeros(backend, case, shape):
    arguments = case.build(shape, backend.device)
    per_expert = [name for name in arguments if name.startswith("w")]
    for changes in (
        {"topk_ids": torch.full_like(arguments["topk_ids"], -1)},
        {"expert_map": arguments["topk_ids"].new_empty(0)},
        {name: arguments[name][:, :0] for name in ("topk_ids", "topk_weights")},
        {name: arguments[name][:0] for name in per_expert},
    ):
        poison_allocator(backend.device)
        (result,) = case.call(**arguments | changes)
        assert torch.equal(result, torch.zeros_like(arguments["x"]))


@first_everywhere(FP8_LAYERS)
@shapes((1, I, H), SMALL)
def test_the_ranks_of_an_expert_map_sum_to_the_whole_layer(backend, case, shape):
    whole, total = case.build(shape, backend.device), 0
    for experts in ([2, 0], [1]):
        expert_map = torch.full((3,), -1, dtype=torch.int32)
        expert_map[experts] = torch.arange(len(experts), dtype=torch.int32)
        rank = {
            name: tensor.view(torch.uint8)[experts].view(tensor.dtype)
            for name, tensor in whole.items()
            if name.startswith("w")
        }
        (part,) = case.verify(whole | rank | {"expert_map": expert_map.to(backend.device)})
        total = total + torch.stack([part.double(), part.double().abs()])
    value, error = case.expected(whole)
    oracles.assert_rounded_once(total[0], value, error + 2.0**-8 * total[1])


@pytest.mark.parametrize("tokens", [1, 12])
def test_ids_past_the_map_and_entries_past_the_weights_add_nothing(backend, tokens):
    arguments = MOE_FP8.build((tokens, I, H), backend.device)
    arguments["topk_ids"] = Draw(3).integers(-2, 8, tokens, 2).to(backend.device)
    entries = [1, 3, 2**32, -7, 0, 0, 2]
    arguments["expert_map"] = torch.tensor(entries, device=backend.device)
    verify_in_layout(MOE_FP8, arguments, "dense", backend.device)


@first_everywhere(LAYERS, 2)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_one_bad_token_spoils_only_its_own_row(backend, case, bad):
    arguments = case.dense_arguments(SMALL, backend.device, Draw())
    (clean,) = case.call(**arguments)
    arguments["x"][2, 140] = bad
    (result,) = case.call(**arguments)
    others = [0, 1, *range(3, 9)]
    oracles.assert_same(result[others], clean[others])
    assert not result[2].isfinite().any()


@first_everywhere(LAYERS)
def test_a_token_of_zeros_gives_zeros(backend, case):
    arguments = case.build(SMALL, backend.device)
    for name in ("w13_bias", "w2_bias"):
        arguments[name].zero_()
    arguments["x"][4] = 0
    (result,) = case.verify(arguments)
    assert not result[4].any()


@on_kernels
@first_everywhere(LAYERS)
def test_a_token_gets_the_same_bits_wherever_it_stands(backend, case):
    tokens = 150 if backend.device.type == "cuda" else 12
    arguments = case.dense_arguments((tokens, I, H), backend.device, Draw())
    (first,) = case.call(**arguments)
    oracles.assert_same(*case.call(**arguments), first)
    order = torch.randperm(tokens, generator=Draw().generator)
    shuffled = {name: arguments[name][order] for name in ("x", "topk_weights", "topk_ids")}
    oracles.assert_same(*case.call(**arguments | shuffled), first[order])


@first_everywhere(FP8_LAYERS)
@pytest.mark.parametrize("seed", range(2))
def test_drawn_layers(backend, case, seed):
    choose = random.Random(f"{case.name} {seed}")
    case = replace(case, experts=choose.randint(4, 8), topk=choose.randint(1, 4))
    shape = (choose.randint(1, 24), choose.choice((144, 176, 240)), choose.choice((160, 272)))
    case.verify(case.build(shape, backend.device, seed))


@pytest.mark.gpu
@on_kernels
@each([replace(case, bias=False) for case in FP8_LAYERS])
@pytest.mark.parametrize(
    ("experts", "topk", "shape"),
    [(32, 8, (1, 256, 2048)), (32, 8, (16, 256, 2048)), (8, 2, (4300, 1024, 2048))],
    ids=["one_token", "few_tokens", "many_tokens"],
)
def test_layers_with_more_tiles_than_processors(backend, case, experts, topk, shape):
    case = replace(case, experts=experts, topk=topk)
    arguments = case.build(shape, backend.device)
    oracles.assert_same(*case.verify(arguments), *case.call(**arguments))
    case.verify(skewed(arguments))


@pytest.mark.gpu
@on_kernels
def test_memory_is_linear_in_tokens_and_offsets_pass_2_to_the_31(backend, spare_memory):
    """The larger call has 2^31 elements between its second GEMM and its sum."""
    case, period = replace(MOE_FP8, bias=False, experts=32, topk=8), 384
    small, peaks = case.build((period, 256, 2048), backend.device), []
    for times in (35, 350):
        tokens = {name: small[name].repeat(times, 1) for name in ("x", "topk_weights", "topk_ids")}
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        (result,) = case.call(**small | tokens)
        peaks.append(torch.cuda.max_memory_allocated() - held)
        case.check(small, [result[:period]])
        case.check(small, [result[-period:]])
        del tokens, result
    torch.cuda.empty_cache()
    assert peaks[1] <= 10.5 * peaks[0]
    assert peaks[1] <= 350 * period * 8 * 2 * (2048 + 2 * 256) * 1.1
