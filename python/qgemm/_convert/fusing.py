"""Finds the decoder layers that compute what Llama's does, and fuses them.

As with experts, a copy of each module is run with stand-ins, and held against the formula.
"""

import ast
import contextlib
import functools
import inspect
import textwrap
from typing import Any

import torch
from torch import Tensor, nn

from qgemm._convert.find import logger
from qgemm._core.epilogue import ACTIVATIONS, GATED_ACTIVATIONS
from qgemm.nn import QKV, FusedBlock, Fusion, fuse_block, is_sharded, unfuse_block, with_parameters

_CHILDREN = {"input_layernorm", "self_attn", "post_attention_layernorm", "mlp"}


def fuse_layers(model: nn.Module) -> None:
    for block in model.modules():
        if isinstance(block, FusedBlock):
            block._join()  # of layers that were quantized since
        elif fusion := _fusion(block):
            fuse_block(block, fusion)
    if not any(isinstance(block, FusedBlock) for block in model.modules()):
        logger.warning(
            "Not fused: %s has no whole decoder layer like Llama's.", type(model).__name__
        )


def unfuse_layers(model: nn.Module) -> None:
    for block in model.modules():
        if isinstance(block, FusedBlock):
            unfuse_block(block)


def _fusion(block: Any) -> Fusion | None:
    if block._modules.keys() != _CHILDREN or "forward" in vars(block) or is_sharded(block):
        return None
    with torch.no_grad(), torch.device("cpu"), contextlib.suppress(Exception):
        x = torch.randn(2, 3, 8, generator=torch.Generator())
        first, second = _eps(block.input_layernorm, x), _eps(block.post_attention_layernorm, x)
        if first is not None and second is not None and _adds_to_residual(block, x):
            joins = _only_projects(type(block.self_attn).forward)
            return Fusion(first, second, joins, _activation(block.mlp, x))
    return None  # a `forward` that wants other arguments may have failed in any way


def _agree(result: Any, expected: Tensor) -> bool:
    return isinstance(result, Tensor) and torch.allclose(result, expected, rtol=1e-5, atol=1e-6)


def _with_children(module: nn.Module, **stand_ins: Any) -> Any:
    new = with_parameters(module, {})
    new._modules.update(stand_ins)
    return new


def _eps(norm: Any, x: Tensor) -> float | None:
    """That of an RMSNorm which multiplies by its weight as it is."""
    eps = getattr(norm, "variance_epsilon", getattr(norm, "eps", None))
    if list(norm.state_dict()) != ["weight"] or not isinstance(eps, float):
        return None
    weight, x = x[0, 0], x * torch.tensor([[eps**0.5], [1], [100]])
    expected = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight
    return eps if _agree(with_parameters(norm, {"weight": weight}).forward(x), expected) else None


def _adds_to_residual(block: nn.Module, x: Tensor) -> bool:
    """Whether it is two residual steps, and gives attention its other arguments as they came."""
    _, *parameters = inspect.signature(block.forward).parameters.values()
    given = {each.name: object() for each in parameters if each.kind is not each.VAR_KEYWORD}
    seen = {}

    def attend(hidden_states: Tensor, **others: Any) -> tuple[Tensor, None]:
        seen.update(others)
        return hidden_states.exp(), None

    stand_ins = {"input_layernorm": torch.sin, "post_attention_layernorm": torch.cos}
    copy = _with_children(block, self_attn=attend, mlp=torch.tanh, **stand_ins)
    middle = x + x.sin().exp()
    return _agree(copy.forward(x.clone(), **given), middle + middle.cos().tanh()) and seen == given


def _activation(mlp: Any, x: Tensor) -> str | None:
    if not {"gate_proj", "up_proj", "down_proj"} <= mlp._modules.keys():
        return None
    x = x * torch.tensor([[0.5], [2], [1000]])  # which meets any clamp
    copy = _with_children(mlp, gate_proj=torch.neg, up_proj=torch.abs, down_proj=torch.asinh)
    result = copy.forward(x)
    formulas = {name: ACTIVATIONS[name].gate(-x, x.abs()).asinh() for name in GATED_ACTIVATIONS}
    return next((name for name, expected in formulas.items() if _agree(result, expected)), None)


@functools.cache
def _only_projects(forward: Any) -> bool:
    """Whether attention's source uses `hidden_states` only for the shape, and for q, k and v."""
    try:
        source = textwrap.dedent(inspect.getsource(forward))
    except OSError:
        return False
    uses = [
        ast.unparse(node)
        for node in ast.walk(ast.parse(source))
        for child in ast.iter_child_nodes(node)
        if isinstance(child, ast.Name) and child.id == "hidden_states"
    ]
    projections = {f"self.{name}(hidden_states)" for name in QKV}
    return set(uses) - {"hidden_states.shape"} == projections
