"""INT4, UINT4, NVFP4 and grouped INT8 weights, by few tokens and by many, dense and grouped."""

import torch

import qgemm
from tests.support.operands import BF16, FP16


def calls():
    def weight(format, *shape, group=None, scales=BF16):
        block = None if group is None else (1, group)
        q = qgemm.quantize(torch.ones(*shape), format, block=block)
        if format == "nvfp4" or group == shape[-1]:
            return q
        fields = q.data, q.scales.to(scales), format, q.axis, q.shape, q.block, q.zero_points
        return qgemm.QuantizedTensor(*fields)

    def linear(m, format, dtype=BF16, **options):
        qgemm.linear(torch.empty(m, 2048, dtype=dtype), weight(format, 256, 2048, **options))

    def layer(tokens, format):
        x, ids = torch.empty(tokens, 256, dtype=BF16), torch.empty(tokens, 2, dtype=torch.int32)
        w13, w2 = weight(format, 4, 256, 256), weight(format, 4, 256, 128)
        qgemm.fused_moe(x, w13, w2, None, None, ids.float(), ids)

    return {
        "int4": lambda: linear(16, "int4"),
        "uint4": lambda: linear(16, "uint4", FP16, scales=FP16),
        "whole_rows": lambda: linear(32, "uint4", group=2048),
        "small_groups": lambda: linear(16, "uint4", group=32),
        "int8": lambda: qgemm.matmul(
            torch.empty(64, 2048, dtype=BF16), weight("int8", 256, 2048, group=64).t()
        ),
        "nvfp4": lambda: linear(16, "nvfp4"),
        "experts": lambda: layer(2, "int4"),
        "other_m": lambda: [linear(m, "int4") for m in (1, 2, 15)],
    }
