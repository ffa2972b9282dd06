"""The float layers that can be quantized: linear ones, and stacked experts."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from qgemm._core import checks
from qgemm._core.epilogue import ExpertGate
from qgemm.nn._weights import Weights

GATE_UP, UP, DOWN, NORM = "gate_up_proj", "up_proj", "down_proj", "post_expert_norm"
BIAS = "_bias"  # after the name of a float stack

_ALL = slice(None)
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
    usual = type(layer).forward.__module__ in _USUAL_FORWARDS
    if usual and not has_own_forward(layer):
        return True
    if layer.weight.is_meta or hasattr(layer.weight, "device_mesh"):  # no values to try it on
        if is_conv1d(layer):
            return True
        ranks, generator = {n: p.dim() for n, p in layer.named_parameters()}, torch.Generator()
        with torch.device("cpu"):
            small = {name: torch.randn([8] * n, generator=generator) for name, n in ranks.items()}
        layer = with_parameters(layer, small)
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


def has_own_forward(layer: nn.Module) -> bool:
    """Whether `forward` was replaced on the instance, other than to move or shard its tensors."""
    if "forward" not in vars(layer):
        return False
    inner = vars(layer).get("_old_forward", layer.forward)  # that which accelerate wraps
    is_usual = getattr(inner, "__func__", None) is type(layer).forward
    return not (is_usual or is_parallel_wrapper(inner))


def is_parallel_wrapper(forward: object) -> bool:
    return (getattr(forward, "__module__", None) or "").startswith("transformers.distributed.")


def unwrap(layer: nn.Module) -> None:
    for name in "forward", "_old_forward", "_hf_hook":
        vars(layer).pop(name, None)


def with_parameters(module: nn.Module, tensors: Mapping[str, Tensor]) -> Any:
    """A copy of `module` that has `tensors`, by their dotted names, and no hooks or wrappers."""
    new = copy.copy(module)
    vars(new).update({key: value for key, value in vars(nn.Module()).items() if "hook" in key})
    if not has_own_forward(module):
        unwrap(new)
    new._parameters, new._modules = dict(module._parameters), dict(module._modules)
    for name, tensor in tensors.items():
        child, _, rest = name.partition(".")
        if rest:
            new._modules[child] = with_parameters(new.get_submodule(child), {rest: tensor})
        else:
            new._parameters[name] = nn.Parameter(tensor, False)
    return new


class Arithmetic(NamedTuple):
    """What float experts compute, and how they hold their weights."""

    activation: str
    transposed: bool  # whether an expert's first projection is stored as [in, out]
    interleaved: bool  # whether gate and up channels alternate
    gated: bool = True
    gate_limit: float | None = None
    up_limit: float | None = None
    clamp: str = "input"
    weighted_inputs: bool = False
    names: tuple[str, ...] = (GATE_UP, DOWN)  # of the weights: gate's, up's and down's, or fewer
    crossed: bool = False  # whether down is stored the other way than the first projection
    flattened: int = 0  # the count of experts, if each weight has all their rows in one matrix
    call: str = "routed"  # or "dense" or "shared": which class of `Experts` takes its arguments
    norm_arguments: int = 0  # of its NORM: none if it lacks one, the results, or their experts too

    @property
    def gate(self) -> ExpertGate:
        return ExpertGate(self.activation, self.gated, self.gate_limit, self.up_limit, self.clamp)

    @property
    def first(self) -> str:
        """The name that `Experts` has for the first projection."""
        return GATE_UP if self.gated else UP

    def sources(self, name: str) -> tuple[str, ...]:
        """The float weights that make up the projection `name`."""
        return self.names[-1:] if name == DOWN else self.names[:-1]

    def is_transposed(self, name: str) -> bool:
        return self.transposed != (self.crossed and name == DOWN)

    def sizes(self, module: nn.Module) -> tuple[int, int, int]:
        """E, H and I."""
        shape = module.get_parameter(self.names[-1]).shape
        count, hidden, inner = self._oriented(DOWN, torch.empty(shape, device="meta")).shape
        return count, hidden, inner

    def projection(self, module: nn.Module, name: str, expert: int) -> tuple[Tensor, Tensor | None]:
        """One expert's weight [out, in] and bias [out], with the gate's channels before up's."""
        tensors, one = dict(module.named_parameters()), slice(expert, expert + 1)
        weight, bias = (self.stacked(name, tensors, suffix, one) for suffix in ("", BIAS))
        assert weight is not None
        return weight[0], None if bias is None else bias[0]

    def stacked(
        self, name: str, tensors: Mapping[str, Tensor], suffix: str = "", experts: slice = _ALL
    ) -> Tensor | None:
        """Likewise all the weights, or by their `suffix` the biases, if `tensors` has them."""
        keys = [source + suffix for source in self.sources(name)]
        if not all(key in tensors for key in keys):
            return None
        stacks = [tensors[key].detach() for key in keys]
        stacks = [(each if suffix else self._oriented(name, each))[experts] for each in stacks]
        if self.interleaved and name != DOWN:
            stacks = [stacks[0][:, 0::2], stacks[0][:, 1::2]]
        return stacks[0] if len(stacks) == 1 else torch.cat(stacks, 1)

    def unstacked(self, name: str, weight: Tensor, bias: Tensor | None) -> dict[str, Tensor]:
        """The float module's parameters, from what `stacked` gives."""
        sources, tensors = self.sources(name), {}
        for suffix, stack in ("", weight), (BIAS, bias):
            if stack is None:
                continue
            if self.interleaved and name != DOWN:
                stack = torch.stack(stack.chunk(2, 1), 2).flatten(1, 2)
            for source, part in zip(sources, stack.chunk(len(sources), 1), strict=True):
                if not suffix:
                    part = part.mT if self.is_transposed(name) else part
                    part = part.flatten(0, 1) if self.flattened else part
                tensors[source + suffix] = part.contiguous()
        return tensors

    def _oriented(self, name: str, weight: Tensor) -> Tensor:
        weight = weight.unflatten(0, (self.flattened, -1)) if self.flattened else weight
        return weight.mT if self.is_transposed(name) else weight
