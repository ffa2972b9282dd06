"""The case, as cases.py describes them, of an MoE layer with MXFP4 experts."""

from dataclasses import dataclass

import torch

import qgemm
from tests.support import format_oracles
from tests.support.expert_cases import INT64, Layer
from tests.support.operands import blocks


@dataclass(frozen=True)
class MxLayer(Layer):
    def _projection(self, name, n, k, terms, draw):
        rows = self.experts * n
        codes = torch.zeros(rows, k + k % 2, dtype=torch.uint8)
        if k:
            places = draw.integers(0, k - 1, rows, terms, dtype=INT64)
            codes.scatter_(1, places, draw.integers(0, 15, rows, terms, dtype=torch.uint8))
        codes[:, k:] = 5  # a spare nibble may hold anything
        scales = draw.integers(121, 125, self.experts, n, blocks(k, 32), dtype=torch.uint8)
        return {
            name: (codes[:, ::2] + 16 * codes[:, 1::2]).view(self.experts, n, blocks(k, 2)),
            f"{name}_scales": scales,
            f"{name}_bias": draw.normal(self.experts, n, dtype=self.x) if self.bias else None,
        }

    def expected(self, arguments, **options):
        arguments = dict(arguments)
        for name, k in (("w13", arguments["x"].shape[1]), ("w2", arguments["w13"].shape[1] // 2)):
            codes, scales = arguments[name], arguments.pop(f"{name}_scales")
            weights = qgemm.QuantizedTensor(codes, scales, "mxfp4", -1, (*codes.shape[:2], k))
            arguments[name] = format_oracles.values(weights).to(codes.device)
        return super().expected(arguments, **options)

    def dense_arguments(self, shape, device, draw):
        arguments = self.build(shape, "cpu")
        arguments["x"] = draw.normal(*arguments["x"].shape, dtype=self.x)
        for name in ("w13", "w2"):
            arguments[name] = draw.integers(0, 255, *arguments[name].shape, dtype=torch.uint8)
        return {name: tensor.to(device) for name, tensor in arguments.items()}


MOE_MXFP4 = MxLayer("moe_mxfp4", activation="swiglu_oai")
