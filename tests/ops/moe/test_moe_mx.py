"""`fused_moe` with MXFP4 experts."""

import random
from dataclasses import replace

import pytest
import torch

from tests.support import oracles
from tests.support.cases import each, shapes
from tests.support.expert_cases import INT64, on_kernels, without_triton
from tests.support.mixed_cases import MOE_MXFP4, MxLayer
from tests.support.operands import FP16, LAYOUTS, Draw, verify_in_layout

I, H = 96, 288  # noqa: E741
SMALL = (9, I, H)


@shapes((1, I, H), SMALL, (70, 32, 96), (5, 21, 101), (0, I, H), (3, 0, H))
def test_the_layer_is_within_its_bound(backend, shape):
    verify_in_layout(MOE_MXFP4, MOE_MXFP4.build(shape, backend.device), "dense", backend.device)


@each(
    [
        MxLayer("fp16", x=FP16, activation="gelu_tanh"),
        MxLayer("no_bias", bias=False, index=INT64),
        MxLayer("one_expert", activation="gelu", experts=1, topk=1),
    ]
)
def test_options(backend, case):
    case.verify(case.build((8, I, H), backend.device))


@without_triton
@shapes((9, 75, 136))
def test_ragged_sizes_in_padded_rows(backend, shape):
    arguments = MOE_MXFP4.build(shape, backend.device)
    verify_in_layout(MOE_MXFP4, arguments, "column_slice", backend.device)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_views_give_the_contiguous_result(backend, layout):
    verify_in_layout(
        MOE_MXFP4, MOE_MXFP4.build((2, 32, 96), backend.device), layout, backend.device
    )


def test_scales_as_checkpoints_hold_them(backend):
    arguments = MOE_MXFP4.build(SMALL, backend.device)
    arguments["w13_scales"] = arguments["w13_scales"].view(torch.float8_e8m0fnu)
    arguments["w2_scales"] = arguments["w2_scales"].mT.contiguous().mT
    MOE_MXFP4.verify(arguments)


def test_a_scale_of_255_spoils_only_what_depends_on_it(backend):
    arguments = MOE_MXFP4.build(SMALL, backend.device)
    (clean,) = MOE_MXFP4.call(**arguments)
    arguments["w2_scales"][1, 7, 0] = 255
    clean[(arguments["topk_ids"] == 1).any(1), 7] = torch.nan
    oracles.assert_same(*MOE_MXFP4.call(**arguments), clean)


@pytest.mark.parametrize("tokens", [1, 12])
def test_choices_of_no_local_expert_add_nothing(backend, tokens):
    arguments = MOE_MXFP4.build((tokens, I, H), backend.device)
    arguments["topk_ids"] = Draw(3).integers(-2, 8, tokens, 2).to(backend.device)
    arguments["expert_map"] = torch.tensor([1, 3, 2**32, -1, 0, 0, 2], device=backend.device)
    verify_in_layout(MOE_MXFP4, arguments, "dense", backend.device)
    arguments["topk_ids"].fill_(-1)
    assert not MOE_MXFP4.call(**arguments)[0].any()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_one_bad_token_spoils_only_its_own_row(backend, bad):
    arguments = MOE_MXFP4.dense_arguments(SMALL, backend.device, Draw())
    (clean,) = MOE_MXFP4.call(**arguments)
    arguments["x"][2, 140] = bad
    clean[2] = torch.nan
    oracles.assert_same(*MOE_MXFP4.call(**arguments), clean)


def test_dense_weights_lose_only_the_roundings_to_bfloat16(backend):
    arguments = MOE_MXFP4.dense_arguments(SMALL, backend.device, Draw())
    exact, _ = MOE_MXFP4.expected(arguments)
    (result,) = MOE_MXFP4.call(**arguments)
    # The hidden units, each choice's result and their sum are rounded.
    assert ((result - exact).norm(dim=1) < 3 * 2.0**-9 * exact.norm(dim=1)).all()


@pytest.mark.gpu
@on_kernels
@pytest.mark.parametrize("sizes", [(15, 16, 17, 0, 1), (63, 0, 64, 65), (1100,)])
def test_experts_of_every_size_around_a_tile(backend, sizes):
    case = replace(MOE_MXFP4, experts=len(sizes) + 40, topk=1)
    ids = [expert + 30 for expert, size in enumerate(sizes) for _ in range(size)]
    random.Random(0).shuffle(ids)
    arguments = case.build((len(ids), I, H), backend.device)
    arguments["topk_ids"][:, 0] = torch.tensor(ids)
    oracles.assert_same(*case.verify(arguments), *case.call(**arguments))
