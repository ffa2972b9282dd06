"""Humming as a peer, for one weight or a stack of experts, in the configuration that vLLM uses."""

import importlib
import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from contest import Runs, deferred, installed
from qgemm import QuantizedTensor
from qgemm._core.formats import SQUARE_BLOCK

_BF16, _SIDE = torch.bfloat16, SQUARE_BLOCK[0]
# Its name for each format's codes, and the sign bits to flip: its integers are biased.
_CODES = {
    "fp8": ("float8e4m3", 0),
    "fp8_block": ("float8e4m3", 0),
    "int8": ("int8", 0x80),
    "int4": ("uint4", 0x88),
    "nvfp4": ("float4e2m1", 0),
}
_SWIGLU = {
    "activation_type": "binary_split",
    "activation_impl": "b * __fdividef(a, 1.f + __expf(-a))",
}


def _humming(module: str) -> Any:
    return importlib.import_module(f"humming.{module}")


class Layer:
    """Copies of a packed weight, and the kernel that Humming picks for so many rows.

    Args:
        tokens: the format that they are quantized to, or "16bit".
        layout: "dense", "grouped_contiguous", or "indexed" for a GEMM that gathers its rows.
        squares: keep a square's scale in float32. Its checkpoint loader gives each row a bf16 one.
    """

    def __init__(
        self,
        weight: QuantizedTensor,
        tokens: str,
        rows: int,
        layout: str = "dense",
        copies: int = 1,
        squares: bool = False,
    ) -> None:
        *stack, n, k = weight.shape
        schema, tensors = _described(weight, squares)
        inputs: dict[str, Any] = {} if tokens == "16bit" else {"a_dtype": _CODES[tokens][0]}
        if tokens == "fp8_block":
            inputs["input_scale_group_size"] = _SIDE
        experts = stack[0] if stack else None
        # Its faster decoder for INT4 without a -8 does not serve the checkpoints that have one.
        schema, tensors = schema.convert_humming(
            tensors, [n], [k], _BF16, experts, convert_symmetric_integer=False
        )
        self._config, packed = _humming("transform").prepare_and_transform_humming_tensors(
            *(tensors, n, k, schema, _humming("schema").HummingInputSchema(**inputs), experts),
            pad_n_to_multiple=256,
            pad_k_to_multiple=128,
            torch_dtype=_BF16,
            device=weight.data.device,
        )
        kernel = _humming("tune").get_heuristics_config(self._config, rows, gemm_type=layout)
        locks = _humming("ops").get_stream_k_locks_numel()
        options = {
            "locks": weight.data.new_zeros(locks, dtype=torch.int32),
            "compute_config": json.dumps({"gemm_type": layout}),
            "tuning_config": json.dumps(kernel),
            "valid_shape_m": rows if stack else 0,
        }
        self._copies = [options | {p: t.clone() for p, t in packed.items()} for _ in range(copies)]
        self._shape, self.tile_rows = (rows, n), kernel["block_shape"][0]

    def quantize(self, x: Tensor, gated: bool = False) -> tuple[Tensor, Tensor | None]:
        """The GEMM's tokens and their scales, if it has any. If `gated`, x is [gate, up]."""
        process = _humming("forward").may_process_input
        a, *found = process(self._config, x, **(_SWIGLU if gated else {}))
        return a, next((scales.view(len(a), -1) for scales in found if scales is not None), None)

    def __call__(self, a: Tensor, scales: Tensor | None, copy: int = 0, **routing: Any) -> Tensor:
        out, forward = a.new_empty(self._shape, dtype=_BF16), _humming("forward").humming_forward
        given = self._copies[copy] | routing
        return forward(self._config, a, input_scale=scales, outputs=out, **given)


def _described(weight: QuantizedTensor, squares: bool) -> tuple[Any, dict[str, Tensor]]:
    (codes, signs), scales = _CODES[weight.format], weight.scales
    fields: dict[str, Any] = {"b_dtype": codes}
    tensors = {"weight": (weight.data.view(torch.uint8) ^ signs).view(torch.int32)}
    if weight.format == "fp8_block":
        fields["weight_scale_group_size"] = _SIDE
        if squares:
            fields["weight_scale_group_size_n"] = _SIDE
        else:
            scales = scales.repeat_interleave(_SIDE, -2)[..., : weight.shape[-2], :]
    elif weight.format == "int4":
        fields["weight_scale_group_size"] = weight.shape[-1] // scales.shape[-1]
        scales = scales.to(_BF16)
    elif weight.global_scale is not None:
        fields |= {"bs_dtype": "float8e4m3", "weight_scale_group_size": 16}
        fields["weight_scale_2_type"], tensors["weight_scale_2"] = "tensor", weight.global_scale
    tensors["weight_scale"] = scales.contiguous()
    return _humming("schema").HummingWeightSchema(**fields), tensors


def runs(
    prepare: Callable[[bool], Callable[[int], Tensor]],
    *weights: QuantizedTensor,
    name: str = "Humming",
) -> Runs:
    """A run for each way in which it takes the weights' scales. `prepare` is given `squares`."""
    if not installed("humming"):
        return {}
    found: Runs = {name: deferred(prepare, False)}
    if all(each.format == "fp8_block" and each.shape[-2] % _SIDE == 0 for each in weights):
        found[f"{name} squares"] = deferred(prepare, True)
    return found


def linear_runs(x: Tensor, weight: QuantizedTensor, tokens: str, copies: int) -> Runs:
    """From 16-bit tokens, which it quantizes itself."""

    def prepare(squares: bool) -> Callable[[int], Tensor]:
        layer = Layer(weight, tokens, len(x), copies=copies, squares=squares)
        return lambda copy: layer(*layer.quantize(x), copy)

    return runs(prepare, weight)


def gemm_runs(
    a: QuantizedTensor, weight: QuantizedTensor, copies: int, offsets: Tensor | None = None
) -> Runs:
    """From quantized tokens. For a stack, `offsets` has each expert's first row, and the total."""

    def prepare(squares: bool) -> Callable[[int], Tensor]:
        layout = "dense" if offsets is None else "grouped_contiguous"
        layer = Layer(weight, a.format, len(a.data), layout, copies, squares)
        scales = a.scales.contiguous()
        return lambda copy: layer(a.data, scales, copy, expert_layout=offsets)

    return runs(prepare, weight)
