"""A decoder layer like Llama's, with q, k and v in one GEMM, and its norms and gate fused."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qgemm._ops import (
    FUSED_FORMATS,
    GATE_QUANTIZE,
    RMS_NORM_QUANTIZE,
    fused_mlp,
    linear,
    rms_norm_quantize,
    scheme_linear,
)
from qgemm.nn._joined import Joined
from qgemm.nn._linear import Linear, Projected
from qgemm.nn._rotary import attention_forward

QKV, GATE_AND_UP = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")


class Fusion(NamedTuple):
    """What a decoder layer was found to compute."""

    first_eps: float
    second_eps: float
    joins_attention: bool  # whether attention needs only its input's shape and projections
    activation: str | None  # of its gated MLP; None if it has another kind, such as experts


class FusedBlock(nn.Module):
    """It goes before a decoder layer's own class, whose children and state it leaves in place.

    That class's `forward` serves whenever this one would pass over something: a gradient, autocast,
    a hook, an adapter, or tensors that other code has put in.
    """

    _fusion: Fusion
    _joins: dict[str, Any]  # a `Joined` or None, for each of the two children
    _modules: dict[str, Any]

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        children, x, fusion = self._modules, hidden_states, self._fusion
        first, second = children["input_layernorm"], children["post_attention_layernorm"]
        is_plain = not (args or torch.is_grad_enabled() or torch._C._is_any_autocast_enabled())
        if not (is_plain and _are_bare([first, second, children["self_attn"]])):
            return super().forward(x, *args, **kwargs)
        if first.weight.dtype != x.dtype or second.weight.dtype != x.dtype:  # torch would promote
            return super().forward(x, **kwargs)
        given = _attention_input(x, first.weight, fusion.first_eps, self._usable("self_attn", QKV))
        attend = attention = children["self_attn"]
        if not torch.compiler.is_compiling():  # the compiler fuses the rotation itself
            attend = functools.partial(attention_forward(type(attention).forward), attention)
        # The sum goes into attention's result, since the caller may still want `x`.
        residual = attend(hidden_states=given, **kwargs)[0]
        mlp, joined = children["mlp"], self._usable("mlp", GATE_AND_UP)
        norm = second.weight, fusion.second_eps
        if joined is None or fusion.activation is None or not _are_bare([mlp, *mlp.children()]):
            out = mlp(_normalized(x, *norm, residual))
        else:
            out = _gated_mlp(x, residual, *norm, joined, fusion.activation, mlp.down_proj)
        return residual + out

    def _usable(self, child: str, names: tuple[str, ...]) -> Joined | None:
        if (joined := self._joins[child]) is None:
            return None
        children = self._modules[child]._modules
        layers = [children[name] for name in names]
        if joined.is_current(layers):
            return joined if _are_bare(layers) else None
        if any(layer._sharding for layer in joined.layers):  # so that the whole is freed
            self._joins[child] = None
        return None

    def _join(self, *_: Any) -> None:
        """Join the layers, unless they still are."""
        joins, fusion = vars(self).setdefault("_joins", {}), self._fusion
        for child, names, is_wanted in (
            ("self_attn", QKV, fusion.joins_attention),
            ("mlp", GATE_AND_UP, fusion.activation),
        ):
            layers = [getattr(self._modules[child], name) for name in names if is_wanted]
            if not (joins.get(child) and joins[child].is_current(layers)):
                joins[child] = Joined.of(layers) if layers else None

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)
        self._join()
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        state = {key: value for key, value in self.__getstate__().items() if key != "_joins"}
        return _new_block, (type(self).__bases__[1],), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._join()


def fuse_block(block: Any, fusion: Fusion) -> None:
    kind: type = type(block)
    block.__class__, block._fusion = _fused_class(kind), fusion
    block.register_load_state_dict_post_hook(_join_again)
    block._join()
    attention_forward(type(block.self_attn).forward)  # so that no call has to try the rotation


def unfuse_block(block: Any) -> None:
    del block._fusion, block._joins
    block.__class__ = type(block).__bases__[1]


def _join_again(block: nn.Module, _: Any) -> None:
    if isinstance(block, FusedBlock):
        block._join()


@functools.cache
def _fused_class(kind: type) -> type:
    """It keeps the name, by which transformers and accelerate know what not to split."""
    return type(kind.__name__, (FusedBlock, kind), {})


def _new_block(kind: type) -> Any:
    return object.__new__(_fused_class(kind))


def _are_bare(modules: list[nn.Module]) -> bool:
    for module in modules:
        if module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__:
            return False
    return True


def _normalized(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
    return RMS_NORM_QUANTIZE(x, weight, None, eps, None, residual, None)[0]


def _attention_input(x: Tensor, weight: Tensor, eps: float, joined: Joined | None) -> Any:
    if joined is None:
        return _normalized(x, weight, eps)
    scheme, parts = joined.scheme, joined.parts
    if scheme.name in FUSED_FORMATS:  # each such scheme has the name of its tokens' format
        tokens = rms_norm_quantize(x, weight, scheme.name, eps=eps)
        out = linear(tokens, parts["weight"], parts["weight_scale"], joined.bias, out_dtype=x.dtype)
    else:
        out = scheme_linear(_normalized(x, weight, eps), scheme, joined.k, parts, joined.bias)
    return Projected(x.shape, joined.layers, out.split_with_sizes(joined.sizes, -1))


def _gated_mlp(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    joined: Joined,
    activation: str,
    down: Any,
) -> Tensor:
    scheme, up = joined.scheme, joined.parts
    is_alike = type(down) is Linear and down._scheme_name == scheme.name and not down._sharding
    is_one_op = scheme.name in FUSED_FORMATS and is_alike and len(down._buffers) == 2
    if is_one_op and joined.bias is None and down.bias is None:
        codes, scales = down._buffers["weight"], down._buffers["weight_scale"]
        if codes.dtype == up["weight"].dtype:  # and not values, from `functional_call`
            weights = up["weight"], codes, up["weight_scale"], scales
            return fused_mlp(
                x, *weights, activation=activation, norm_weight=weight, eps=eps, residual=residual
            )
    both = scheme_linear(_normalized(x, weight, eps, residual), scheme, joined.k, up, joined.bias)
    return down(GATE_QUANTIZE(both, None, activation, None)[0])
