"""Grouped quantizers and products that between them take every kind of scale and every tile."""

import torch

from qgemm import _ops
from qgemm.training import GroupedTensor, Recipe, general_grouped_gemm, general_grouped_gemm_add_
from tests.support.gradient_cases import GateQuantizer, PickedQuantizer
from tests.support.operands import BF16, FP32


def calls():
    def gradient(recipe, tokens=300):
        split, x = torch.tensor([1, tokens - 1]), torch.empty(tokens, 256, dtype=BF16)
        x, dy = (GroupedTensor(x, split, recipe, gradient=wide) for wide in (False, True))
        general_grouped_gemm_add_(torch.empty(2, 256, 256), x, dy, split)

    def float32():
        weights, biases = torch.empty(2, 256, 256), torch.empty(2, 256)
        general_grouped_gemm(
            weights, weights[0], [1, 2], use_bias=True, biases=biases, out_dtype=FP32
        )

    def experts(tokens=300):
        gates = (GateQuantizer("gate", gradient=gradient) for gradient in (False, True))
        for case in (PickedQuantizer("picked"), *gates):
            arguments = case.build((tokens, 1, 256), "cpu")
            case.call(**arguments, **({} if "picks" in arguments else {"keep": False}))
        _ops.sum_rows(torch.empty(8 * tokens, 2048, dtype=BF16), torch.empty(tokens, 8).long())

    return {
        "blocks": lambda: gradient(Recipe("fp8_block")),
        "plain": lambda: gradient(None),
        "lines": lambda: gradient(Recipe("fp8")),
        "hadamard": lambda: gradient(Recipe("mxfp4", with_rht=True)),
        "float32": float32,
        "other_m": lambda: [gradient(Recipe("fp8_block"), tokens) for tokens in (1, 2, 256)],
        "experts": experts,
        "other_choices": lambda: experts(7),
    }
