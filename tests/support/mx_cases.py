"""Cases, as cases.py describes them, of MoE layers by their scheme, and with MXFP4 experts."""

from dataclasses import dataclass

import torch

import qgemm
from qgemm._core.formats import FORMATS, SCHEMES
from tests.support import format_oracles
from tests.support.expert_cases import INT64, Layer
from tests.support.operands import blocks

EXPERT_SCHEMES = list(dict.fromkeys(scheme.experts.name for scheme in SCHEMES.values()))


@dataclass(frozen=True)
class WeightOnlyLayer(Layer):
    format: str = "mxfp4"

    def row_bytes(self, k):
        return FORMATS[self.format].width(k)

    def _projection(self, name, n, k, terms, draw):
        parts = super()._projection(name, n, k, terms, draw)
        values = parts[name].float() * parts[f"{name}_scales"]
        parts[name], parts[f"{name}_scales"] = format_oracles.quantized(values, self.format)
        return parts

    def expected(self, arguments, **options):
        arguments = dict(arguments)
        for name, k in (("w13", arguments["x"].shape[1]), ("w2", arguments["w13"].shape[1] // 2)):
            codes, scales = arguments[name], arguments.pop(f"{name}_scales")
            weights = qgemm.QuantizedTensor(codes, scales, self.format, -1, (*codes.shape[:2], k))
            arguments[name] = format_oracles.values(weights).to(codes.device)
        return super().expected(arguments, **options)


@dataclass(frozen=True)
class MxLayer(WeightOnlyLayer):
    """With every MXFP4 code, under scales that no quantizer would pick."""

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

    def dense_arguments(self, shape, device, draw):
        arguments = self.build(shape, "cpu")
        arguments["x"] = draw.normal(*arguments["x"].shape, dtype=self.x)
        for name in ("w13", "w2"):
            arguments[name] = draw.integers(0, 255, *arguments[name].shape, dtype=torch.uint8)
        return {name: tensor.to(device) for name, tensor in arguments.items()}


def layer_of(name, **options):
    """The layer that experts in this scheme make."""
    weight = SCHEMES[name].weight
    if SCHEMES[name].activation is None:
        return WeightOnlyLayer(name, format=weight.name, **options)
    scales = {"row": "channel"}.get(weight.granularity, weight.granularity)
    return Layer(name, weight.dtype, scales, **options)


MOE_MXFP4 = MxLayer("moe_mxfp4", activation="swiglu_oai")
