"""`Epilogue`: what a GEMM does to its accumulators, and the one table of activations."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

SWIGLU_OAI_LIMIT = 7.0
SWIGLU_OAI_SLOPE = 1.702


class Activation(NamedTuple):
    """Kernels know it by its name."""

    name: str
    function: Callable[[Tensor], Tensor]
    dense: bool = True  # whether a GEMM's epilogue may end in it
    gated: bool = True  # whether it may be an MoE layer's gate
    of_up: Callable[[Tensor], Tensor] = lambda up: up

    def gate(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.function(gate) * self.of_up(up)


def _oai_gate(gate: Tensor) -> Tensor:
    gate = gate.clamp(max=SWIGLU_OAI_LIMIT)
    return gate * torch.sigmoid(SWIGLU_OAI_SLOPE * gate)


def _oai_up(up: Tensor) -> Tensor:
    return up.clamp(-SWIGLU_OAI_LIMIT, SWIGLU_OAI_LIMIT) + 1


ACTIVATIONS = {
    activation.name: activation
    for activation in (
        Activation("relu", functional.relu, gated=False),
        Activation("relu2", lambda x: functional.relu(x).square()),
        Activation("silu", functional.silu),
        Activation("gelu", functional.gelu),
        Activation("gelu_tanh", lambda x: functional.gelu(x, approximate="tanh")),
        Activation("swiglu_oai", _oai_gate, dense=False, of_up=_oai_up),
    )
}
DENSE_ACTIVATIONS = tuple(name for name, each in ACTIVATIONS.items() if each.dense)
GATED_ACTIVATIONS = tuple(name for name, each in ACTIVATIONS.items() if each.gated)


class Epilogue(NamedTuple):
    """In float32, rounded once to the dtype of the output:

        scaled = a.scales * b.scales * (accumulators - a.zero_points * column_sums)
        out = activation(alpha * scaled + bias) + beta * residual

    Block scales are applied in the mainloop. Where A has no zero points, `column_sums` is
    subtracted as it is.
    """

    bias: Tensor | None = None  # [N], or [E, N] with groups; bfloat16, float16 or float32
    activation: str | None = None
    column_sums: Tensor | None = None  # int32 [N]: the sum of each row of B's codes
    residual: Tensor | None = None  # shaped as the output, and may be it; unread if `beta` is 0
    alpha: float = 1.0
    beta: float = 1.0


NO_EPILOGUE = Epilogue()
