"""The same bits as torchao's MX formats and en-dtypes' HiFloat8. They run where both are."""

import importlib

import numpy as np
import pytest
import torch

import qgemm
from qgemm import _backends
from qgemm._core.formats import FORMATS, ScaleRule
from qgemm._core.operand import Operand
from qgemm._core.problems import Quantize
from tests.support import oracles
from tests.support.format_oracles import DTYPES, HIFLOAT8, MX, every_value
from tests.support.operands import BF16, raw

pytestmark = pytest.mark.format_peers


@pytest.mark.parametrize("format", MX)
@pytest.mark.parametrize(("rounding", "mode"), [("up", "RCEIL"), ("floor", "FLOOR")])
def test_every_bfloat16_value_gets_torchaos_code(backend, format, rounding, mode):
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

    x = every_value(BF16).view(-1, 32, 16).mT.reshape(-1, 256)
    element = torch.float4_e2m1fn_x2 if format == "mxfp4" else DTYPES[format]
    scales, codes = map(raw, to_mx(x, element, 32, ScaleCalculationMode[mode]))
    q = qgemm.quantize(x.to(backend.device), format, rounding=rounding).to("cpu")
    # torchao gives an infinity a finite scale, and divides by something else under byte 0.
    finite = x.view(len(x), -1, 32).isfinite().all(2)
    oracles.assert_same(q.scales[finite], scales[finite])
    agreed = finite & (q.scales > 0)
    assert agreed.sum() > 0.9 * agreed.numel()
    ours, theirs = (raw(data).view(*agreed.shape, -1)[agreed] for data in (q.data, codes))
    oracles.assert_same(ours, theirs)


def hifloat8_dtype():
    return importlib.import_module("en_dtypes").hifloat8


def en_dtypes_codes(x):
    x = x.float().clamp(-32768, 32768).numpy()
    return torch.from_numpy(x.astype(hifloat8_dtype()).view(np.uint8))


def test_every_hifloat8_code_has_en_dtypes_value(device):
    codes = torch.arange(256).to(torch.uint8)
    expected = torch.from_numpy(codes.numpy().view(hifloat8_dtype()).astype(np.float32))
    q = qgemm.QuantizedTensor(codes, torch.ones(1), "hifloat8", None, (256,)).to(device)
    oracles.assert_same(q.dequantize(), expected)
    oracles.assert_same(torch.from_numpy(HIFLOAT8).float(), expected)


@pytest.mark.parametrize("amax", [15, 11, 2.0**127])
def test_bfloat16_values_get_en_dtypes_codes(backend, amax):
    x = every_value(BF16)
    x = x.masked_fill(~(x.abs() <= amax), 0).view(-1, 256)
    q, scale = qgemm.quantize(x.to(backend.device), "hifloat8"), torch.tensor([[amax]]) / 15
    oracles.assert_same(q.scales, scale)
    oracles.assert_same(q.data, en_dtypes_codes(x.float() / scale))


def test_every_finite_bfloat16_value_gets_en_dtypes_code_unscaled(backend):
    """`quantize` stops at 15. A backend serves any rule, and this one's scale is always 1."""
    x = every_value(BF16).nan_to_num(0).view(1, -1, 256).to(backend.device)
    codes, scale = torch.empty_like(x, dtype=torch.uint8), torch.empty(1, device=x.device)
    rule = ScaleRule(-torch.inf, torch.inf, least_scale=1.0)
    rows = Operand(FORMATS["hifloat8"], codes, scale, 256)
    _backends.select("quantize", x.device).run(Quantize(x, rows, rule))
    oracles.assert_same(codes, en_dtypes_codes(x.cpu()))
