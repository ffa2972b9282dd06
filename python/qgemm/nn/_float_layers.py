"""Recognizes the float layers that can be quantized: linear ones, and experts stacked in 3-D.

Experts of the same names and shapes serve models that clamp their gate, interleave it with the
up rows or normalize each expert's result. So a copy of the module is run on tiny stand-in weights,
and its result is held against each formula that `fused_moe` knows.
"""

import copy
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from qgemm._core import checks
from qgemm._core.epilogue import ACTIVATIONS, GATED_ACTIVATIONS
from qgemm.nn._weights import Weights

GATE_UP, DOWN = "gate_up_proj", "down_proj"

_HIDDEN, _INNER, _TOKENS, _EXPERTS_TRIED = 24, 8, 32, 4  # the stand-ins' sizes
# Of a token's norm: above float32's rounding, and below the gap between the two GELUs.
_TOLERANCE = 2e-5
_ROUNDING = 2**-6  # of a linear layer's result: a few roundings to bfloat16
_USUAL_FORWARDS = ("torch.nn.modules.linear", "transformers.pytorch_utils")  # by their modules


def is_float_linear(module: object) -> bool:
    return (isinstance(module, nn.Linear) or is_conv1d(module)) and not isinstance(module, Weights)


def check_weight(name: str, layer: Any) -> None:
    """Stacked experts need no such check: those of another dtype are not recognized."""
    if is_float_linear(layer):
        checks.dtype(f"{name}.weight", layer.weight, checks.FLOATS)


def is_conv1d(module: object) -> bool:
    # By name, since importing transformers takes seconds and it may not be installed.
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def only_multiplies(layer: Any) -> bool:
    """Whether a linear layer's `forward` is the usual one, or gives that one's result."""
    usual = getattr(layer.forward, "__module__", None) in _USUAL_FORWARDS
    if (usual and "forward" not in vars(layer)) or layer.weight.is_meta:
        return True
    with torch.no_grad():
        weight = layer.weight.t() if is_conv1d(layer) else layer.weight
        x = torch.randn(8, weight.shape[1], generator=torch.Generator(), device="cpu").to(weight)
        result, expected = layer.forward(x), functional.linear(x, weight, layer.bias).float()
    if not isinstance(result, Tensor) or result.shape != expected.shape:
        return False
    return not (result - expected).norm() > _ROUNDING * expected.norm()


def take_over(new: nn.Module, layer: nn.Module, *, replaces: bool = False) -> None:
    """Give `new` the mode and the hooks of `layer`.

    If it `replaces` the layer, the two share their tables of hooks, so that handles still work.
    """
    new.train(layer.training)
    for name, value in vars(layer).items():
        if name.startswith(("_forward_", "_backward_", "_is_full_backward_", "_is_hf_init")):
            vars(new)[name] = value if replaces else copy.copy(value)


class Arithmetic(NamedTuple):
    activation: str
    transposed: bool  # whether an expert is stored as [in, out]
    interleaved: bool  # whether gate and up channels alternate

    def projection(self, module: nn.Module, name: str, expert: int) -> tuple[Tensor, Tensor | None]:
        """One expert's weight [out, in] and bias [out], with the gate's channels before up's."""
        weight = getattr(module, name).detach()[expert]
        weight = weight.t() if self.transposed else weight
        biases = getattr(module, f"{name}_bias", None)
        bias = None if biases is None else biases.detach()[expert]
        return self.in_halves(name, weight), None if bias is None else self.in_halves(name, bias)

    def stacked(self, name: str, stack: Tensor) -> Tensor:
        """All the weights or all the biases of the projection `name`, laid out likewise."""
        stack = stack.mT if self.transposed and stack.dim() == 3 else stack
        return self.in_halves(name, stack.transpose(0, 1)).transpose(0, 1)

    def in_halves(self, name: str, channels: Tensor) -> Tensor:
        """The rows of one expert's projection `name`, with the gate's before up's."""
        if self.interleaved and name == GATE_UP:
            return torch.cat([channels[0::2], channels[1::2]])
        return channels


def holds_stacked_experts(module: object) -> bool:
    """Whether `module` looks like a layer's experts, whatever they compute."""
    if not isinstance(module, nn.Module):
        return False
    parameters = module.named_parameters(recurse=False)
    stacks = [name for name, p in parameters if not nn.parameter.is_lazy(p) and p.dim() == 3]
    return GATE_UP in stacks or (bool(stacks) and "Experts" in type(module).__name__)


def recognize(module: nn.Module) -> Arithmetic | None:
    """How `fused_moe` gives `module(hidden_states, top_k_index, top_k_weights)`, if it can."""
    transposed = _is_transposed(module)
    if transposed is None:
        return None
    with torch.no_grad(), torch.device("cpu"):
        generator = torch.Generator().manual_seed(0)
        stand_in = _stand_in(module, transposed, generator)
        inputs = _inputs(len(module.get_parameter(DOWN)), generator)
        try:
            result = stand_in.forward(*(tensor.clone() for tensor in inputs))
        except Exception:  # a forward with other arguments may fail in any way
            return None
        if not isinstance(result, Tensor) or result.shape != inputs[0].shape:
            return None
        for interleaved, activation in itertools.product((False, True), GATED_ACTIVATIONS):
            arithmetic = Arithmetic(activation, transposed, interleaved)
            expected = _formula(arithmetic, stand_in, *inputs)
            if ((result - expected).norm(dim=1) <= _TOLERANCE * expected.norm(dim=1)).all():
                return arithmetic
    return None


def _shapes(count: int, hidden: int, inner: int, transposed: bool) -> dict[str, tuple[int, ...]]:
    """The parameters that experts may have: two weights, and then two biases."""
    matrices = {GATE_UP: (2 * inner, hidden), DOWN: (hidden, inner)}
    step = -1 if transposed else 1
    weights = {name: (count, *size[::step]) for name, size in matrices.items()}
    return weights | {f"{name}_bias": (count, size[0]) for name, size in matrices.items()}


def _is_transposed(module: nn.Module) -> bool | None:
    """None unless the module's state is the two weights, with both biases or neither."""
    state = dict(itertools.chain(module.named_parameters(), module.named_buffers()))
    found = {name: tuple(tensor.shape) for name, tensor in state.items()}
    if len(found.get(DOWN, ())) != 3 or not all(
        isinstance(tensor, nn.Parameter) and tensor.dtype in checks.FLOATS and tensor.numel()
        for tensor in state.values()
    ):
        return None
    count, rows, columns = found[DOWN]
    for transposed, sizes in ((False, (rows, columns)), (True, (columns, rows))):
        shapes = _shapes(count, *sizes, transposed)
        if found in (shapes, {name: shapes[name] for name in (GATE_UP, DOWN)}):
            return transposed
    return None


def _stand_in(module: nn.Module, transposed: bool, generator: torch.Generator) -> nn.Module:
    shapes = _shapes(len(module.get_parameter(DOWN)), _HIDDEN, _INNER, transposed)
    stand_in: Any = copy.copy(module)
    stand_in._parameters = dict(module._parameters)
    for name, _ in module.named_parameters():
        values = torch.randn(shapes[name], dtype=torch.float64, generator=generator)
        stand_in._parameters[name] = nn.Parameter(values / _HIDDEN**0.5)
    if hasattr(getattr(module, "config", None), "_experts_implementation"):
        # transformers' other implementations may need a GPU.
        stand_in.config = copy.deepcopy(module.config)
        stand_in.config._experts_implementation = "eager"
    return stand_in


def _inputs(count: int, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """Tokens from small ones to ones that would meet any clamp, for experts from first to last."""
    sizes = torch.logspace(-1, 4, _TOKENS, dtype=torch.float64)[:, None]
    x = sizes * torch.randn(_TOKENS, _HIDDEN, dtype=torch.float64, generator=generator)
    tried = torch.linspace(0, count - 1, _EXPERTS_TRIED, dtype=torch.float64).long().unique()
    ids = tried[(torch.arange(_TOKENS)[:, None] + torch.arange(min(2, count))) % len(tried)]
    return x, ids, 0.5 + torch.rand(ids.shape, dtype=torch.float64, generator=generator)


def _formula(
    arithmetic: Arithmetic, module: nn.Module, x: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    out = torch.zeros_like(x)
    for expert in ids.unique().tolist():
        token, choice = torch.where(ids == expert)
        gate_up = functional.linear(x[token], *arithmetic.projection(module, GATE_UP, expert))
        hidden = ACTIVATIONS[arithmetic.activation].gate(*gate_up.chunk(2, dim=1))
        down = functional.linear(hidden, *arithmetic.projection(module, DOWN, expert))
        out[token] += weights[token, choice, None] * down
    return out
