"""Reading and writing the functional graph that Inductor hands to a pass."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx

aten = torch.ops.aten


def value(node: Any) -> Tensor:
    """The fake tensor that stands for a node's result."""
    return node.meta["val"]


def arguments(node: fx.Node) -> dict[str, Any]:
    """Those of a call of an op, by name, with the defaults that the graph leaves out."""
    parameters = node.target._schema.arguments  # type: ignore[union-attr]
    defaults = {each.name: each.default_value for each in parameters}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def is_rows(node: Any) -> bool:
    """Whether it is a contiguous tensor, in which only the count of tokens may vary."""
    tensor = node.meta.get("val") if isinstance(node, fx.Node) else None
    if not isinstance(tensor, Tensor) or tensor.dim() < 2:
        return False
    varying = [not isinstance(size, int) for size in tensor.shape]
    return sum(varying) <= 1 and not varying[-1] and tensor.is_contiguous()


def _regroups_rows(node: fx.Node) -> bool:
    if node.target not in (aten.reshape.default, aten.view.default):
        return False
    return is_rows(node) and is_rows(of := node.args[0]) and width(of) == width(node)


def width(node: Any) -> int:
    return value(node).shape[-1]


def origin(node: Any) -> fx.Node:
    """The node whose rows these are, before any reshaping."""
    return origin(node.args[0]) if _regroups_rows(node) else node


def readers(node: fx.Node) -> Iterator[fx.Node]:
    """The nodes that use its rows, after any reshaping."""
    for user in list(node.users):
        yield from readers(user) if _regroups_rows(user) else [user]


def computes(node: Any, function: Callable[[Tensor], Tensor]) -> fx.Node | None:
    """The node that `node` is `function` of, as Inductor decomposes that, or None."""
    inputs: set[fx.Node] = set()

    def same(ours: Any, traced: Any) -> bool:
        if not (isinstance(ours, fx.Node) and isinstance(traced, fx.Node)):
            return not isinstance(ours, fx.Node) and ours == traced
        if _widens_or_rounds(ours):
            return same(ours.args[0], traced)
        if traced.op == "placeholder":
            inputs.add(ours)
            return True
        alike = (ours.target, ours.kwargs) == (traced.target, traced.kwargs)
        return (
            alike and len(ours.args) == len(traced.args) and all(map(same, ours.args, traced.args))
        )

    return inputs.pop() if same(node, _traced(function)) and len(inputs) == 1 else None


def _widens_or_rounds(node: fx.Node) -> bool:
    is_cast = node.target is torch.ops.prims.convert_element_type.default
    return is_cast and value(node).dtype in (torch.bfloat16, torch.float16, torch.float32)


@functools.cache
def _traced(function: Callable[[Tensor], Tensor]) -> Any:
    trace = make_fx(lambda x: function(x), select_decomp_table())
    return trace(torch.zeros(2, dtype=torch.float32, device="cpu")).graph.output_node().args[0]


class Builder:
    """Adds nodes before `place`, each with its fake result."""

    def __init__(self, place: fx.Node, like: fx.Node) -> None:
        self.place, self.mode = place, value(like).fake_mode  # type: ignore[attr-defined]

    def call(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        with self.place.graph.inserting_before(self.place):
            node = self.place.graph.call_function(target, args, kwargs)
        fakes: Any = fx.map_arg((args, kwargs), value)
        with self.mode:
            node.meta["val"] = target(*fakes[0], **fakes[1])
        return node

    def results(self, op: Any, **kwargs: Any) -> list[fx.Node]:
        """An op's results and then, if it is given a `residual`, what it leaves there.

        Inductor writes that in place where nothing else reads the old values, and else in a copy.
        """
        if kwargs.get("residual") is not None:
            node = self.call(auto_functionalized, op, **kwargs)
        else:
            node = self.call(op, *(kwargs[each.name] for each in op._schema.arguments))
        if isinstance(value(node), Tensor):
            return [node]
        return [self.call(operator.getitem, node, index) for index in range(len(value(node)))]

    def rows(self, node: Any) -> fx.Node:
        node = origin(node)
        is_matrix = value(node).dim() == 2
        return node if is_matrix else self.call(aten.reshape.default, node, [-1, width(node)])

    def replace(self, old: fx.Node, rows: fx.Node, but: fx.Node | None = None) -> None:
        if value(old).dim() != 2:
            shape = [size if isinstance(size, int) else -1 for size in value(old).shape]
            rows = self.call(aten.reshape.default, rows, shape)
        old.replace_all_uses_with(rows, lambda user: user is not but)
