"""Prepacked weights whose channels share one float32, as vLLM's plugin holds them."""

import pytest
import torch

from qgemm._core import prepacking
from tests.support.mixed_cases import PackedLinear


@pytest.mark.parametrize("kind", ["int4_32", "int4_64", "uint4_64", "mxfp4", "mxfp8_e4m3"])
@pytest.mark.parametrize("tokens", [3, 70])
def test_a_linear_layer_matches_the_oracle(backend, kind, tokens):
    case = PackedLinear(kind, kind=kind)
    arguments = case.build((tokens, 200, 320), backend.device)
    records = arguments["weight_records"].unflatten(-1, (208, -1))
    own = arguments["weight_channel_scales"] * 0.5 ** (torch.arange(200, device=records.device) % 9)
    arguments["weight_values"] *= (own / arguments["weight_channel_scales"])[:, None]

    shared = prepacking.with_one_scale(prepacking.Prepacked(arguments["weight"], records, own))
    arguments["weight_records"] = shared.records.flatten(-2)
    arguments["weight_channel_scales"] = shared.channel_scales.expand(200)
    case.verify(arguments)
