"""Finds out what stacked experts compute.

Experts of the same names and shapes serve models that clamp their gate, interleave it with the
up rows or normalize each expert's result. So a copy of the module is run on tiny stand-in weights,
and its result is held against each formula that `fused_moe` knows.
"""

import copy
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from qgemm._core import checks
from qgemm._core.epilogue import ACTIVATIONS, CLAMPS, ExpertGate
from qgemm.nn._float_layers import BIAS, DOWN, GATE_UP, NORM, Arithmetic, with_parameters

Shapes = dict[str, tuple[int, ...]]

_HIDDEN, _INNER, _TOKENS, _EXPERTS_TRIED = 24, 8, 32, 4  # the stand-ins' sizes
# For a `forward` that takes its sizes from attributes.
_SIZES = {"hidden_size": _HIDDEN, "hidden_dim": _HIDDEN} | dict.fromkeys(
    ("intermediate_size", "intermediate_dim", "expert_dim", "ffn_hidden_size"), _INNER
)
# Of a token's norm: above float32's rounding, and below the gap between the two GELUs.
_TOLERANCE = 2e-5


def holds_stacked_experts(module: object) -> bool:
    """Whether `module` looks like a layer's experts, whatever they compute."""
    if not isinstance(module, nn.Module):
        return False
    parameters = module.named_parameters(recurse=False)
    stacks = [name for name, p in parameters if not nn.parameter.is_lazy(p) and p.dim() == 3]
    if "Experts" in type(module).__name__:
        return bool(stacks or _flattened(module))
    return GATE_UP in stacks or (len(stacks) > 1 and hasattr(module, "num_experts"))


def recognize(module: nn.Module) -> Arithmetic | None:
    """How `fused_moe` gives what `module` does, if it can."""
    with torch.no_grad(), torch.device("cpu"):
        for layout in _layouts(module):
            if arithmetic := _tried(module, layout):
                return arithmetic
    return None


def _flattened(module: nn.Module) -> int:
    """The count of experts, if one child holds all their rows in a few matrices, as in DBRX."""
    children = list(module.children())
    if len(children) != 1 or not isinstance(count := getattr(module, "num_experts", None), int):
        return 0
    own = list(children[0].parameters(recurse=False))
    return count if len(own) > 1 and all(each.dim() == 2 for each in own) else 0


def _shapes(layout: Arithmetic, count: int, hidden: int, inner: int, is_biased: bool) -> Shapes:
    shapes: Shapes = {}
    for name, n, k in (layout.first, layout.gate.halves * inner, hidden), (DOWN, hidden, inner):
        n //= len(layout.sources(name))
        rows, columns = (k, n) if layout.is_transposed(name) else (n, k)
        for source in layout.sources(name):
            shapes[source] = (count * rows, columns) if layout.flattened else (count, rows, columns)
            shapes |= {source + BIAS: (count, n)} if is_biased else {}
    return shapes


def _layouts(module: nn.Module) -> Iterator[Arithmetic]:
    """Each way to read the module's state as two projections, with both biases or neither."""
    state = itertools.chain(module.named_parameters(), module.named_buffers())
    own = {name: tensor for name, tensor in state if not name.startswith(f"{NORM}.")}
    weights, flattened = [name for name in own if not name.endswith(BIAS)], _flattened(module)
    if len(weights) not in (2, 3) or not all(
        isinstance(tensor, nn.Parameter) and tensor.dtype in checks.FLOATS and tensor.numel()
        for tensor in own.values()
    ):
        return
    found = {name: tuple(tensor.shape) for name, tensor in own.items()}
    if any(found[name][0] % flattened if flattened else len(found[name]) != 3 for name in weights):
        return
    for names, gated, transposed, crossed in itertools.product(
        itertools.permutations(weights), (True, False), (False, True), (False, True)
    ):
        layout = Arithmetic(
            "", transposed, False, gated, names=names, crossed=crossed, flattened=flattened
        )
        shapes = _shapes(layout, *layout.sizes(module), len(own) > len(weights))
        if found == shapes and (gated or len(names) == 2):
            yield layout


def _tried(module: nn.Module, layout: Arithmetic) -> Arithmetic | None:
    generator, count = torch.Generator().manual_seed(0), layout.sizes(module)[0]
    stand_in = _stand_in(module, layout, generator)
    for call in "routed", "dense", "shared":
        inputs = _inputs(call, count, generator)
        if (result := _result(stand_in, call, count, *inputs)) is None:
            continue
        norm = getattr(stand_in, NORM, None)
        layout = layout._replace(call=call, norm_arguments=norm.arguments if norm else 0)
        if norm and not norm.arguments:
            return None
        can_interleave = layout.gated and len(layout.names) == 2
        weightings = (False, True) if call == "routed" else (call == "dense",)
        for weighted, interleaved in itertools.product(weightings, range(1 + can_interleave)):
            layout = layout._replace(weighted_inputs=weighted, interleaved=bool(interleaved))
            for gate, expected in _formulas(layout, stand_in, *inputs):
                if ((result - expected).norm(dim=1) <= _TOLERANCE * expected.norm(dim=1)).all():
                    return layout._replace(**gate._asdict())
    return None


class _Norm(nn.Module):
    """Stands for whatever is done to each expert's result, and notes what it is called with."""

    arguments = 0

    def forward(self, rows: Tensor, *experts: Tensor) -> Tensor:
        self.arguments = 1 + len(experts)
        return functional.normalize(rows, dim=-1) * (1 + sum(each[..., None] for each in experts))


def _stand_in(module: nn.Module, layout: Arithmetic, generator: torch.Generator) -> Any:
    count, is_biased = layout.sizes(module)[0], layout.names[0] + BIAS in module._parameters
    weights = {
        name: torch.randn(shape, dtype=torch.float64, generator=generator) / _HIDDEN**0.5
        for name, shape in _shapes(layout, count, _HIDDEN, _INNER, is_biased).items()
    }
    stand_in = with_parameters(module, weights)
    sizes = _SIZES | {"num_experts": count}  # which expert parallelism makes the local count
    vars(stand_in).update({name: size for name, size in sizes.items() if name in vars(module)})
    if NORM in module._modules:
        stand_in._modules[NORM] = _Norm()
    if hasattr(getattr(module, "config", None), "_experts_implementation"):
        # transformers' other implementations may need a GPU.
        stand_in.config = copy.deepcopy(module.config)
        stand_in.config._experts_implementation = "eager"
    return stand_in


def _inputs(call: str, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """Tokens from small ones to ones that would meet any clamp, for experts from first to last."""
    sizes = torch.logspace(-1, 4, _TOKENS, dtype=torch.float64)[:, None]
    x = sizes * torch.randn(_TOKENS, _HIDDEN, dtype=torch.float64, generator=generator)
    tried = torch.linspace(0, count - 1, _EXPERTS_TRIED, dtype=torch.float64).long().unique()
    ids = tried[(torch.arange(_TOKENS)[:, None] + torch.arange(min(2, count))) % len(tried)]
    ids = torch.arange(count).expand(_TOKENS, -1) if call == "shared" else ids
    return x, ids, 0.5 + torch.rand(ids.shape, dtype=torch.float64, generator=generator)


def _result(
    module: nn.Module, call: str, count: int, x: Tensor, ids: Tensor, weights: Tensor
) -> Tensor | None:
    try:
        if call == "dense":
            factors = weights.new_zeros(_TOKENS, count).scatter(1, ids, weights).t()
            rows = (x * factors[..., None]).flatten(0, 1)
            return module.forward(rows).view(count, *x.shape).sum(0)
        routing = (ids.clone(), weights.clone()) if call == "routed" else (weights.clone(),)
        return module.forward(x.clone(), *routing).reshape(x.shape)
    except Exception:  # a forward with other arguments may fail in any way
        return None


def _gates(module: nn.Module, gated: bool) -> Iterator[ExpertGate]:
    """The simplest first. Limits are taken from the attributes that are named as such."""
    limits = {
        float(value): None
        for each in module.modules()
        for name, value in vars(each).items()
        if ("limit" in name or "cap" in name) and type(value) in (int, float) and value < math.inf
    }
    pairs = itertools.product((None, *limits), repeat=2)
    for pair, clamp, activation in itertools.product(pairs, CLAMPS, ACTIVATIONS):
        gate = ExpertGate(activation, gated, pair[0], pair[1], clamp)
        try:
            gate.check()
        except ValueError:
            continue
        if any(pair) or clamp == "input":
            yield gate


def _formulas(
    layout: Arithmetic, module: nn.Module, x: Tensor, ids: Tensor, weights: Tensor
) -> Iterator[tuple[ExpertGate, Tensor]]:
    tensors, factors = dict(module.named_parameters()), weights[..., None]

    def project(name: str, rows: Tensor) -> Tensor:
        weight, bias = (layout.stacked(name, tensors, suffix) for suffix in ("", BIAS))
        assert weight is not None
        each = (functional.linear(rows, weight[e]) * (ids == e)[..., None] for e in ids.unique())
        return sum(each, torch.zeros(()) if bias is None else bias[ids])

    before, after = (factors, 1) if layout.weighted_inputs else (1, factors)
    projected = project(layout.first, x[:, None] * before)
    for gate in _gates(module, layout.gated):
        results = project(DOWN, gate(projected))
        if layout.norm_arguments:
            results = _Norm()(*(results, ids)[: layout.norm_arguments])
        yield gate, (results * after).sum(1)
