"""Writes this release's samples, which tests/test_stored.py opens. A sample is never rewritten."""

import gzip
import io
from pathlib import Path

import torch

import qgemm
from qgemm._core.formats import FORMATS, SCHEMES

N, K = 130, 140  # more than one block each way, and a ragged last one
EXPERTS, INNER = 2, 66


def weights(*shape):
    """A short pattern, which compresses well, in magnitudes that differ between blocks and rows."""
    *stack, n, k = shape
    rows, columns = torch.arange(n)[:, None], torch.arange(k)
    pattern = torch.randn(*stack, 3, 7)[..., rows % 3, columns % 7]
    exponents = rows % 2 + 2 * (rows // 128) + columns // 32 % 3
    return (pattern * 2.0**exponents / 64).bfloat16()


class FloatExperts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_up_proj = torch.nn.Parameter(weights(EXPERTS, 2 * INNER, K))
        self.gate_up_proj_bias = torch.nn.Parameter(weights(EXPERTS, 2 * INNER))
        self.down_proj = torch.nn.Parameter(weights(EXPERTS, K, INNER))
        self.down_proj_bias = torch.nn.Parameter(weights(EXPERTS, K))

    def forward(self, x, ids, shares):
        both = torch.einsum("th,tjih->tji", x, self.gate_up_proj[ids])
        gate, up = (both + self.gate_up_proj_bias[ids]).chunk(2, -1)
        hidden = torch.nn.functional.silu(gate) * up
        down = torch.einsum("tji,tjhi->tjh", hidden, self.down_proj[ids]) + self.down_proj_bias[ids]
        return (down * shares[..., None]).sum(1).to(x.dtype)


def near(result, unquantized):
    """Four bits cost about a tenth in each product. A wrong layout would cost everything."""
    error = (result.float() - unquantized.float()).norm() / unquantized.float().norm()
    assert error < 0.3, error
    return result


@torch.no_grad()
def samples():
    torch.manual_seed(0)
    x, weight = torch.randn(2, K).bfloat16(), weights(N, K)
    routing = torch.tensor([[0, 1], [1, 0]]), torch.tensor([[0.75, 0.25], [0.5, 0.125]])
    stored = {"x": x, "routing": routing, "linear": {}, "experts": {}, "tensor": {}, "sparse": {}}

    linear, experts = torch.nn.Linear(K, N, dtype=torch.bfloat16), FloatExperts()
    for format, scheme in SCHEMES.items():
        linear.weight.copy_(qgemm.sparse.prune(weight) if scheme.weight.sparse else weight)
        layer = qgemm.nn.Linear.from_float(linear, format)
        stored["linear"][format] = layer.state_dict(), near(layer(x), linear(x))
        layer = qgemm.nn.Experts.from_float(experts, format)
        result = near(layer(x, *routing), experts(x, *routing))
        stored["experts"][layer.format] = layer.state_dict(), result

    tensors = {format: qgemm.quantize(weight, format) for format in FORMATS}
    tensors["fp8_block, square"] = qgemm.quantize(weight, "fp8_block", block=(128, 128))
    tensors["fp8, one scale"] = qgemm.quantize(weight, "fp8", axis=None)
    tensors["mxfp4, transposed"] = qgemm.quantize(weight.t(), "mxfp4", axis=0).t()
    for name, tensor in tensors.items():
        values = near(tensor.dequantize(), weight)
        stored["tensor"][name] = tensor, values[[0, -1]], (x.double() @ values.double().T).float()

    pruned = qgemm.sparse.prune(weight)
    for name in ("fp8", "int8", "bfloat16"):
        a, b = (t if name == "bfloat16" else qgemm.quantize(t, name).data for t in (x, pruned))
        stored["sparse"][name] = a, *qgemm.sparse.compress(b), (a.double() @ b.double().T).float()
    return stored


if __name__ == "__main__":
    torch.save(samples(), saved := io.BytesIO())
    with Path(__file__).with_name(f"{qgemm.__version__}.pt.gz").open("xb") as file:
        file.write(gzip.compress(saved.getvalue(), mtime=0))
