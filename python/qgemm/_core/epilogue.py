"""`Epilogue`: what a GEMM does to its accumulators, and the one table of activations."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from qgemm._core import checks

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
CLAMPS = ("input", "output", "soft")


class ExpertGate(NamedTuple):
    """What makes an expert's hidden units of its first projection. `fused_moe` has the formulas."""

    activation: str = "silu"
    gated: bool = True
    gate_limit: float | None = None
    up_limit: float | None = None
    clamp: str = "input"

    @property
    def halves(self) -> int:
        """The first projection's channels for each hidden unit."""
        return 2 if self.gated else 1

    def check(self) -> None:
        checks.one_of("clamp", self.clamp, CLAMPS)
        if self.clamp == "soft":
            checks.one_of("activation", self.activation, ("silu",))
        names = GATED_ACTIVATIONS if self.gated else DENSE_ACTIVATIONS
        checks.one_of("activation", self.activation, names)
        if self.clamp == "output":
            checks.one_of("activation", self.activation, DENSE_ACTIVATIONS)
        for name, limit in ("gate_limit", self.gate_limit), ("up_limit", self.up_limit):
            if limit is not None and not (self.gated and 0 < limit < math.inf):
                allowed = "None, or finite and over 0" if self.gated else "None if gated is False"
                raise ValueError(f"{name} is {limit!r}. It must be {allowed}.")

    def __call__(self, projected: Tensor) -> Tensor:
        activation = ACTIVATIONS[self.activation]
        if not self.gated:
            return activation.function(projected)
        gate, up = projected.tensor_split(2, -1)
        if limit := self.up_limit:
            up = limit * torch.tanh(up / limit) if self.clamp == "soft" else up.clamp(-limit, limit)
        if not (limit := self.gate_limit):
            return activation.gate(gate, up)
        if self.clamp == "soft":
            return limit * torch.tanh(gate / limit) * torch.sigmoid(gate) * up
        if self.clamp == "output":
            return activation.function(gate).clamp(max=limit) * up
        return activation.gate(gate.clamp(max=limit), up)


class Epilogue(NamedTuple):
    """In float32, rounded once to the dtype of the output:

        scaled = a.scales * b.scales * (accumulators - a.zero_points * column_sums)
        out = (activation(alpha * scaled + bias + row_bias) + beta * residual) / out_scale

    Block scales are applied in the mainloop, and scales that are None are 1. Where A has no zero
    points, `column_sums` is subtracted as it is. An FP8 output saturates, and keeps a NaN. An int32
    output takes INT8's corrected accumulators as they are, so it comes with nothing else.

    In a batch, every tensor but `out_scale` has the batch's axis first. Any stride may be 0.
    """

    bias: Tensor | None = None  # [N], or [E, N] with groups; bfloat16, float16 or float32
    activation: str | None = None
    column_sums: Tensor | None = None  # int32 [N]: the sum of each row of B's codes
    residual: Tensor | None = None  # shaped as the output, and may be it; unread if `beta` is 0
    alpha: float = 1.0
    beta: float = 1.0
    row_bias: Tensor | None = None  # [M]; it and `residual` have any dtype that `bias` may
    out_scale: Tensor | None = None  # float32 [1]; given if the output is FP8, and only then

    def matrix(self, index: int) -> "Epilogue":
        """That of one group, or of one matrix of a batch."""
        stacks = self._replace(out_scale=None)._asdict().items()
        own: dict[str, Any] = {name: t[index] for name, t in stacks if isinstance(t, Tensor)}
        return self._replace(**own)


NO_EPILOGUE = Epilogue()
