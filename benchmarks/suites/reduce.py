"""`reduce` beside a copy of as many bytes, and as the sum that ends a MoE layer."""

import torch
from torch import Tensor

import qgemm
from contest import COPY, Contest, Runs
from problems import copy_moving, gaussian, least_microseconds
from qgemm._cli import timing
from qgemm._core.formats import FORMATS, MX_BLOCK

MX_TOLERANCE = 0.04  # of the norm: an E4M3 rounding is at most 2^-4 / sqrt(3)
MASKED_SHARE = 0.01  # small, since bytes that a kernel need not read would flatter it


def bandwidth(mebibytes: float, dim: int, length: int, width: int, options: str) -> Contest:
    """`x` has `length` along `dim`, and its other axes are as many rows as fit, and `width`."""
    wanted = options.split()
    has_mx = "mx" in wanted
    dtype = torch.float8_e4m3fn if has_mx else torch.bfloat16
    rows = int(mebibytes * 2**20) // (dtype.itemsize * length * width)
    shape, narrow = [rows, width], [rows, 1]
    shape.insert(dim, length)
    narrow.insert(dim, length)

    x, extras = gaussian(*shape).to(dtype), {}
    terms = x.float()
    if has_mx:
        blocks = *shape[:2], shape[2] // MX_BLOCK
        extras["x_mxscale"] = torch.randint(126, 129, blocks, dtype=torch.uint8, device=x.device)
        terms = _decoded((x, extras["x_mxscale"]))
    if "scale" in wanted:
        extras["scale"] = gaussian(*narrow, dtype=torch.float32)
        terms *= extras["scale"]
    if "mask" in wanted:
        extras["mask"] = torch.rand(narrow, device=x.device) >= MASKED_SHARE
        terms *= extras["mask"]
    expected = terms.sum(dim)

    written = expected.numel() * (1 + 1 / MX_BLOCK if has_mx else dtype.itemsize)
    traffic = x.nbytes + sum(tensor.nbytes for tensor in extras.values()) + written
    mask, scale, mxscale = map(extras.get, ("mask", "scale", "x_mxscale"))
    runs: Runs = {
        "qgemm": lambda _: qgemm.reduce(x, dim, mask, scale, mxscale),
        COPY: copy_moving(traffic),
    }
    label = f"{'x'.join(map(str, shape))} dim {dim} {options}".strip()
    floor, tolerance = least_microseconds(0, traffic), MX_TOLERANCE if has_mx else Contest.tolerance
    return Contest(label, floor, runs, expected, 1, tolerance, decoders={"qgemm": _decoded})


def combine(tokens: int, topk: int, hidden: int) -> Contest:
    x, weights = gaussian(tokens, topk, hidden), gaussian(tokens, topk, 1).float().softmax(1)
    copies = [x.clone() for _ in range(timing.copies_for(x))]
    torch.compiler.reset()  # each shape gets its own kernel, however many came before
    compiled = torch.compile(_weighted_sum, fullgraph=True, dynamic=False)
    runs: Runs = {
        "qgemm": lambda copy: qgemm.reduce(copies[copy], 1, scale=weights)[0],
        "torch.compile": lambda copy: compiled(copies[copy], weights),
    }
    floor = least_microseconds(0, x.nbytes + weights.nbytes + x[:, 0].nbytes)
    expected = _weighted_sum(x.float(), weights)
    return Contest(f"{tokens}x{topk}x{hidden}", floor, runs, expected, len(copies))


def _weighted_sum(x: Tensor, weights: Tensor) -> Tensor:
    return (x * weights).sum(1).to(x.dtype)


def _decoded(pair: tuple[Tensor, Tensor | None]) -> Tensor:
    codes, exponents = pair
    if exponents is None:
        return codes
    return FORMATS["mxfp8_e4m3"].dequantize(codes, exponents, codes.shape[-1])
