"""INT4, UINT4, NVFP4 and grouped INT8 weights, by few tokens and by many, dense and grouped."""

import torch

import qgemm
from tests.support.operands import BF16, FP16


def calls():
    def weight(format, *shape, group=None, scales=BF16):
        block = None if group is None else (1, group)
        q = qgemm.quantize(torch.ones(*shape), format, block=block)
        if format in ("nvfp4", "mxfp4") or group == shape[-1]:
            return q
        fields = q.data, q.scales.to(scales), format, q.axis, q.shape, q.block, q.zero_points
        return qgemm.QuantizedTensor(*fields)

    def linear(m, format, dtype=BF16, n=256, **options):
        k = 4096 if n == 256 else 256
        packed = qgemm.prepack(weight(format, n, k, **options), activations="16bit")
        qgemm.linear(torch.empty(m, k, dtype=dtype), packed)

    def layer(tokens, format):
        x, ids = torch.empty(tokens, 256, dtype=BF16), torch.empty(tokens, 2, dtype=torch.int32)
        w13, w2 = weight(format, 4, 256, 256), weight(format, 4, 256, 128)
        qgemm.fused_moe(x, w13, w2, None, None, ids.float(), ids)

    return {
        "int4": lambda: linear(16, "int4"),
        "uint4": lambda: linear(16, "uint4", FP16, scales=FP16),
        "whole_rows": lambda: linear(32, "uint4", group=4096),
        "small_groups": lambda: linear(16, "uint4", group=32),
        "int8": lambda: qgemm.matmul(
            torch.empty(64, 2048, dtype=BF16), weight("int8", 256, 2048, group=64).t()
        ),
        "nvfp4": lambda: linear(16, "nvfp4"),
        "experts": lambda: layer(2, "int4"),
        "one_token": lambda: linear(1, "int4"),
        "wide": lambda: linear(16, "mxfp4", n=2**16),
        "wide_int8": lambda: linear(16, "int8", n=2**16, group=128),
        "other_m": lambda: [linear(m, "int4") for m in (2, 8, 9, 32)],
    }
