"""`foreach_scaled_mm`: W8A8 GEMMs of different sizes, in one launch."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from qgemm import _backends
from qgemm._core import checks
from qgemm._core.groups import DENSE
from qgemm._core.problems import Gemm
from qgemm._ops import outputs
from qgemm._ops.library import members, op
from qgemm._ops.scaled_mm import RESULTS, canonical, empty_result

_INPUTS = "Tensor[] a, Tensor[] b, Tensor?[] a_scales, Tensor?[] b_scales, Tensor?[] biases"
_NAMES = ("a", "b", "a_scales", "b_scales", "biases")
_Optionals = Sequence[Tensor | None] | None


def foreach_scaled_mm(
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    a_scales: _Optionals,
    b_scales: _Optionals,
    out_dtype: torch.dtype = torch.bfloat16,
    biases: _Optionals = None,
    *,
    out: Sequence[Tensor] | None = None,
) -> list[Tensor]:
    """The list of `scaled_mm(a[i], b[i], a_scales[i], b_scales[i], out_dtype, biases[i])`.

    Each problem has its own M, N and K, and follows that function's rules. On Hopper, those in
    E4M3 without block scales share one GEMM launch, as do those in INT8.

    Args:
        a: FP8 or INT8 codes, each [..., M, K].
        b: Codes of the same kinds, each [K, N].
        a_scales: The scales of each `a`. None, for the list or for one problem, is 1.
        b_scales: Likewise, of each `b`.
        out_dtype: Of every result. Each of `out`, if given, keeps its own.
        biases: [N] or None for each problem.
        out: Where to write the results. None may overlap another, or any problem's input.
    """
    a = _listed("a", a, None)
    inputs = [a, _listed("b", b, len(a))]
    for name, given in zip(_NAMES[2:], (a_scales, b_scales, biases), strict=True):
        inputs.append([None] * len(a) if given is None else _listed(name, given, len(a), True))
    if out is None:
        return list(_FOREACH(out_dtype, *inputs)) if a else []
    out = _listed("out", out, len(a))
    if a:
        _FOREACH_OUT(out, *inputs)
    return out


def _listed(name: str, given: object, count: int | None, optional: bool = False) -> list[Any]:
    if not isinstance(given, list | tuple | torch.nn.ParameterList):
        raise checks.bad_type(name, given, "a list, with a tensor for each problem")
    if count is not None and len(given) != count:
        raise ValueError(f"{name} has length {len(given)}. It must have length {count}, as a has.")
    for index, each in enumerate(given):
        if not (isinstance(each, Tensor) or (optional and each is None)):
            raise checks.bad_type(f"{name}[{index}]", each, "a tensor" + " or None" * optional)
    return list(given)


def _empty_results(
    out_dtype: torch.dtype, a: list[Tensor], b: list[Tensor], *_: Any
) -> list[Tensor]:
    return [empty_result(out_dtype, *pair) for pair in zip(a, b, strict=True)]


@op(f"_foreach_scaled_mm(ScalarType out_dtype, {_INPUTS}) -> Tensor[]", fake=_empty_results)
def _foreach_scaled_mm(out_dtype: torch.dtype, *inputs: list[Any]) -> list[Tensor]:
    checks.one_of("out_dtype", out_dtype, RESULTS)
    checked = []
    for index, (a, b, a_scales, b_scales, bias) in enumerate(zip(*inputs, strict=True)):
        with _blaming(index):
            checked.append(canonical(out_dtype, a, b, a_scales, b_scales, bias=bias))
    results = _empty_results(out_dtype, *inputs)
    _run(results, checked)
    return results


@op(f"_foreach_scaled_mm_out(Tensor(a!)[] out, {_INPUTS}) -> ()")
def _foreach_scaled_mm_out(outs: list[Tensor], *inputs: list[Any]) -> None:
    checked = []
    for index, (out, a, b, a_scales, b_scales, bias) in enumerate(zip(outs, *inputs, strict=True)):
        with _blaming(index):
            checks.dtype("out", out, RESULTS)
            checked.append(canonical(out.dtype, a, b, a_scales, b_scales, bias=bias))
            if out.shape != (wanted := (*a.shape[:-1], b.shape[-1])):
                raise checks.bad_shape("out", out, f"shape {wanted}", a=a, b=b)
    read = members(dict(zip(_NAMES, inputs, strict=True)), _NAMES)
    outputs.check_many_writable(members({"out": outs}, ["out"]), read)
    _run(outs, checked)


_FOREACH = torch.ops.qgemm._foreach_scaled_mm.default
_FOREACH_OUT = torch.ops.qgemm._foreach_scaled_mm_out.default


@contextlib.contextmanager
def _blaming(index: int) -> Iterator[None]:
    """An error of `scaled_mm`'s starts with an argument's name, which here is a list's."""
    try:
        yield
    except ValueError as error:
        message = re.sub(r"^bias\b", "biases", str(error))
        raise ValueError(re.sub(r"^\w+", rf"\g<0>[{index}]", message)) from None


def _run(outs: list[Tensor], checked: list[Any]) -> None:
    dispatcher = _backends.select("foreach_scaled_mm", outs[0].device)
    written = []
    for out, (shape, (a, b, epilogue, groups, fast_accum)) in zip(outs, checked, strict=True):
        if 0 not in shape:
            target = outputs.as_matrix(out, shape[1]) if groups is DENSE else out
            written.append((out, Gemm(target, a, b, epilogue, groups, fast_accum)))
    dispatcher.run_each([problem for _, problem in written])
    for out, problem in written:
        outputs.write_back(out, problem.out)
