"""What autograd sees of an op: the gradient of some inputs, and an error for any other.

A kernel at the dispatcher's Autograd key would slow every call. So that key falls through, and
whichever kernel is reached first asks `is_tracked`, and hands such a call to this module.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.hooks import unserializable_hook

Call = SimpleNamespace  # an op's arguments, by the names in its schema
Wanted = Mapping[str, torch.Size]  # the inputs whose gradients are needed, and their shapes


class Gradient(NamedTuple):
    """The derivatives of an op that has one result."""

    inputs: Callable[[Call], Collection[str]]  # those that have a gradient
    # From the result's gradient, the wanted ones: of any float dtype, and perhaps flattened.
    backward: Callable[[Call, Tensor, Wanted], Mapping[str, Tensor]]
    # The tensors that `backward` will not read. They are not kept.
    unread: Callable[[Call, Wanted], Collection[str]] = lambda call, wanted: ()
    jvp: Callable[[Call, Call], Tensor] | None = None  # from the call and its tangents


NO_GRADIENT = Gradient(lambda call: (), lambda call, grad, wanted: {})


def is_tracked(args: Sequence[Any]) -> bool:
    if torch.is_grad_enabled() and torch._C._any_requires_grad(*args):
        return True
    return forward_ad._current_level >= 0 and any(map(_has_tangent, args))


def _has_tangent(arg: Any) -> bool:
    if not isinstance(arg, Tensor) or torch._C._functorch.is_batchedtensor(arg):
        return False  # a batch's members are asked once vmap has taken it apart
    return forward_ad.unpack_dual(arg).tangent is not None


def refusal(name: str, inputs: Mapping[str, Any]) -> Tensor | None:
    """What a result must depend on, if autograd tracks `inputs` for which `name` has no gradient.

    It is a scalar -0.0, which changes no sum. It fails only a backward pass that needs their
    gradient, since a program may never run one. A tangent fails at once.
    """
    if forward_ad._current_level >= 0:
        _refuse_tangents(name, inputs)
    tracked = {key: each for key, each in inputs.items() if getattr(each, "requires_grad", False)}
    if not (tracked and torch.is_grad_enabled()):
        return None
    return _Refusal.apply(_no_gradient(name, tracked), *tracked.values())


def _no_gradient(name: str, inputs: Collection[str]) -> str:
    return (
        f"{name} has no gradient for {' or '.join(inputs)}. Detach what requires one, or use "
        "qgemm.linear or a layer of qgemm.training, which have first derivatives."
    )


def stored(x: Tensor) -> Tensor:
    """`x`, detached if it is a parameter. Its codes are a model's state, and must not hold it."""
    # A compiled graph cannot make the leaf that `marked` does.
    is_state = isinstance(x, torch.nn.Parameter) and not torch.compiler.is_compiling()
    return x.detach() if is_state else x


def marked(name: str, part: Tensor) -> Tensor:
    """`part`, which `name` made of a `stored` parameter, as a leaf that refuses its gradient.

    A leaf can be copied, and does not keep the parameter alive.
    """
    if part.requires_grad or not part.is_floating_point():
        return part
    leaf, message = part.detach().requires_grad_(), _no_gradient(name, ["a parameter"])
    leaf.register_hook(unserializable_hook(lambda grad: torch.ops.qgemm._raise(grad, message)))
    return leaf


def _refuse_tangents(name: str, inputs: Mapping[str, Any]) -> None:
    for key, value in inputs.items():
        if _has_tangent(value):
            raise NotImplementedError(
                f"{key} has a tangent, but {name} has no forward-mode derivative. Detach it."
            )


def differentiate(
    name: str, run: Callable[..., Any], arguments: Mapping[str, Any], gradient: Gradient
) -> Any:
    """`run(*arguments.values())`, which returns new tensors, as a node of autograd's graph."""
    if gradient.jvp is None:
        _refuse_tangents(name, arguments)
    known = gradient.inputs(Call(**arguments))
    others = {key: each for key, each in arguments.items() if key not in known}
    detached = {key: each.detach() for key, each in others.items() if isinstance(each, Tensor)}
    rule = _Rule(run, tuple(arguments), gradient)
    return _Op.apply(rule, refusal(name, others), *{**arguments, **detached}.values())


def overwrite(
    name: str, run: Callable[[], Any], arguments: Mapping[str, Any], writes: Collection[str]
) -> Any:
    """Call `run`, which fills the arguments in `writes`. They and its results refuse a gradient."""
    outs = {key: arguments[key] for key in writes if arguments[key] is not None}
    for out in outs.values():
        if out._base is not None:  # or torch would let a chunk of a buffer gain no history
            torch._C._autograd._set_creation_meta(out, torch._C._autograd.CreationMeta.DEFAULT)
    # A leaf has no history to lose, and can be given none.
    leaves = [key for key, out in outs.items() if out.requires_grad and _base(out).is_leaf]
    if "residual" in leaves:  # which is read too
        raise ValueError(
            f"residual is a leaf that requires grad, and {name} adds to it in place. Pass a clone, "
            "or call it under torch.no_grad()."
        )
    refused = refusal(name, {key: each for key, each in arguments.items() if key not in leaves})
    if leaves and refused is not None:
        raise ValueError(
            f"{leaves[0]} is a leaf that requires grad, and so does an input of {name}. Call it "
            "under torch.no_grad()."
        )
    with torch.no_grad():
        results = run()
    for out in (*outs.values(), *tree_leaves(results)):
        if refused is None or out is None or not out.is_floating_point():
            continue
        if is_fake(out):  # a compiled graph gives its inputs no history for writes under no_grad
            out.copy_(_Overwritten.apply(out.clone(), refused))
        else:
            _Overwritten.apply(out, refused)
    return results


def _base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def through(function: Callable[[Tensor], Tensor], x: Tensor, grad: Tensor) -> Tensor:
    """The gradient of `x`, from that of `function(x)`."""
    if not x.requires_grad:  # torch.func runs its backward passes after tracking has ended
        y, backward = torch.func.vjp(function, x)[:2]
        return backward(grad.to(y.dtype))[0]
    with torch.enable_grad():
        y = function(x)
    return torch.autograd.grad(y, x, grad.to(y.dtype), create_graph=torch.is_grad_enabled())[0]


class _Rule:
    """Not a tuple, which torch.func would take apart."""

    def __init__(self, run: Callable[..., Any], names: Sequence[str], gradient: Gradient) -> None:
        self.run, self.names, self.gradient = run, names, gradient

    def call(self, values: Sequence[Any]) -> Call:
        return Call(**dict(zip(self.names, values, strict=True)))


class _Op(torch.autograd.Function):
    @staticmethod
    def forward(rule: _Rule, refused: Tensor | None, *values: Any) -> Any:
        result = rule.run(*values)
        return tuple(result) if isinstance(result, list) else result

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.set_materialize_grads(False)
        ctx.rule, _, *values = inputs
        call, gradient = ctx.rule.call(values), ctx.rule.gradient
        tensors = {key: each for key, each in vars(call).items() if isinstance(each, Tensor)}
        ctx.wanted = {key: each.shape for key, each in tensors.items() if each.requires_grad}
        unread = gradient.unread(call, ctx.wanted) if ctx.wanted else tensors
        # torch saves no tensor that was made in inference mode, as a model's weights may be.
        ctx.saved = [key for key, each in tensors.items() if not each.is_inference()]
        ctx.others = {key: each for key, each in vars(call).items() if key not in ctx.saved}
        ctx.save_for_backward(*(None if key in unread else tensors[key] for key in ctx.saved))
        if gradient.jvp is not None:
            ctx.save_for_forward(*(tensors[key] for key in ctx.saved))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        found = {}
        if ctx.wanted and grads[0] is not None:
            # The gradient of a sum has strides of 0, which no wide load could follow.
            grad = grads[0].contiguous() if 0 in grads[0].stride() else grads[0]
            with torch._C._DisableAutocast():
                flat = ctx.rule.gradient.backward(_call(ctx, ctx.saved_tensors), grad, ctx.wanted)
            found = {key: flat[key].reshape(shape) for key, shape in ctx.wanted.items()}
        signal = _signal(*grads) if ctx.needs_input_grad[1] else None
        return None, signal, *map(found.get, ctx.rule.names)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        if ctx.rule.gradient.jvp is None:  # nested transforms hide a tangent from `differentiate`
            raise NotImplementedError("Of qgemm's ops, only addmm has a forward-mode derivative.")
        # torch turns forward mode off here, which would lose an outer transform's tangents.
        with forward_ad._set_fwd_grad_enabled(True):
            primals = [forward_ad.unpack_dual(each).primal for each in ctx.saved_tensors]
            return ctx.rule.gradient.jvp(_call(ctx, primals), ctx.rule.call(tangents[2:]))

    @staticmethod
    def vmap(info: Any, axes: Sequence[Any], *inputs: Any) -> tuple[Any, int]:
        """A loop, as torch has for the op itself."""
        pairs = list(zip(inputs, axes, strict=True))
        results = [
            _Op.apply(*(x.select(axis, i) if isinstance(axis, int) else x for x, axis in pairs))
            for i in range(info.batch_size)
        ]
        return tree_map(lambda *each: torch.stack(each), *results), 0


def _call(ctx: Any, saved: Sequence[Tensor | None]) -> Call:
    return Call(**ctx.others, **dict(zip(ctx.saved, saved, strict=True)))


def _signal(*grads: Tensor | None) -> Tensor | None:
    """A refusal's gradient. It depends on `grads`, or torch.compile could raise in forward."""
    return next((grad.float().sum() for grad in grads if grad is not None), None)


class _Overwritten(torch.autograd.Function):
    """Makes what an op writes in `out` depend on the refusal of its inputs."""

    @staticmethod
    def forward(out: Tensor, refused: Tensor) -> Tensor:
        return out

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.mark_dirty(inputs[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return torch.zeros_like(grad), _signal(grad)


class _Refusal(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(message: str, *inputs: Tensor) -> Tensor:
        return inputs[0].new_full((), -0.0, dtype=torch.float32)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.message, ctx.inputs = inputs[0], [(each.shape, each.dtype) for each in inputs[1:]]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # torch.compile traces every backward pass ahead of time, so an op must do the raising.
        never = torch.ops.qgemm._raise.default(grad, ctx.message)
        return None, *(never.to(dtype).expand(shape) for shape, dtype in ctx.inputs)
