"""The grouped products, the MoE layer, and the ops that sort and describe groups."""

import torch

import qgemm

BF16, E4M3, INT8 = torch.bfloat16, torch.float8_e4m3fn, torch.int8


def layer(tokens, dtype, inner=256, blocks=False, count=8, **options):
    shapes = [(count, inner << options.get("gated", True), 2048), (count, 2048, inner)]
    weights = [torch.empty(shape, dtype=dtype) for shape in shapes]
    scales = [
        torch.empty((count, -(-n // 128), -(-k // 128)) if blocks else (count, n))
        for _, n, k in shapes
    ]
    x, ids = torch.empty(tokens, 2048, dtype=BF16), torch.empty(tokens, 2, dtype=torch.int32)
    scales = (None, None) if dtype == BF16 else scales
    qgemm.fused_moe(x, *weights, *scales, ids.float(), ids, **options)


def grouped(m, n, k, dtype, count=4):
    a, b = torch.empty(m, k, dtype=dtype), torch.empty(count, n, k, dtype=dtype).mT
    scales = (None, None) if dtype == BF16 else (torch.empty(m), torch.empty(count, n))
    ends = torch.empty(count, dtype=torch.int64)
    qgemm.grouped_mm(a, b, *scales, offsets=ends, bias=torch.empty(count, n))


def vllm_ops():
    ops, ids = torch.ops.qgemm, torch.empty(700, 2, dtype=torch.int32)
    offsets, sizes, orders = ids.new_empty(101), ids.new_empty(2, 100, 3), ids.new_empty(2, 1400)
    ops.get_cutlass_moe_mm_data(ids, offsets, *sizes, *orders, 100, 64, 64)
    a, b = torch.empty(1400, 100, dtype=E4M3), torch.empty(100, 21, 100, dtype=E4M3)
    out, scales, strides = (
        torch.empty(1400, 21),
        (torch.ones(1), torch.ones(100)),
        offsets[1:].long(),
    )
    ops.cutlass_moe_mm(out, a, b, *scales, offsets[:-1], sizes[0], strides, strides, strides)


def calls():
    """Calls that between them take every compile-time branch, and the largest tiles."""
    expert_map = torch.empty(16, dtype=torch.int64)
    return {
        "one_token": lambda: layer(1, INT8, activation="swiglu_oai", expert_map=expert_map),
        "blocks": lambda: layer(512, E4M3, blocks=True),
        "split_blocks": lambda: layer(1, E4M3, 144, blocks=True, activation="gelu"),
        "soft_caps": lambda: layer(1, E4M3, gate_limit=7.0, up_limit=9.0, clamp="soft"),
        "no_gate": lambda: layer(1, E4M3, blocks=True, activation="relu2", gated=False),
        "wide": lambda: grouped(8192, 2048, 2048, E4M3),
        "halves": lambda: grouped(512, 256, 256, BF16),
        "vllm_ops": vllm_ops,
        "other_m": lambda: [layer(m, E4M3, blocks=True) for m in (81, 127, 128, 129, 255)],
    }
