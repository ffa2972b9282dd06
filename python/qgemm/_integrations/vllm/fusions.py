"""Joins the norm or the gate before one of qgemm's GEMMs to its quantizer.

A decoder layer is then a chain of kernels with dependent launch, which Inductor's kernels lack. So
weight-only layers and experts get qgemm's norm and gate too, with 16-bit results.

Inductor does not store a sum that only the next norm reads: it adds those terms again there, and so
saves a rounding. Where no quantizer would hide that rounding, neither does this pass.
"""

import itertools
import operator
from typing import Any, NamedTuple

import torch
from torch import fx

from qgemm._core.checks import FLOATS, HALVES
from qgemm._core.epilogue import ACTIVATIONS
from qgemm._core.formats import FORMATS
from qgemm._integrations.vllm import graphs, log
from qgemm._integrations.vllm.graphs import Builder, arguments, aten, is_rows, origin, value, width

ops = torch.ops.qgemm
_GATES = ("silu", "gelu_tanh", "gelu")
_NORM, _ADD_NORM = "vllm_ir.rms_norm.default", "vllm_ir.fused_add_rms_norm.default"


class _Norm(NamedTuple):
    """Of the sum of one to three `terms`."""

    terms: list[fx.Node]  # the last is a layer's fresh result; others may be inputs of the graph
    weight: fx.Node
    eps: float
    result: fx.Node
    total: fx.Node | None  # the sum, if the graph has it
    first: fx.Node  # where the nodes that it stands for begin


def fuse(graph: fx.Graph) -> None:
    for fusion in _fuse_gate, _fuse_norm:
        for node in list(graph.nodes):
            try:
                fusion(node)
            except Exception:  # each edit keeps the graph's values, so the model can still run
                log.warning("qgemm leaves %s unfused.", node.name, exc_info=True)
        graph.eliminate_dead_code()


def _token_format(node: fx.Node) -> str | None:
    """That of a W8A8 layer's input, if it has dynamic scales and no zero points."""
    if node.target is not ops._linear.default:
        return None
    call = arguments(node)
    if call["asymmetric"] or call["input_scale"] or call["out_dtype"] or not is_rows(call["x"]):
        return None
    weight, scales = value(call["weight"]), value(call["weight_scales"])
    if weight.dtype == torch.int8:
        return "int8"
    by_row = scales.numel() == 1 or scales.shape in ((len(weight),), (len(weight), 1))
    return "fp8" if by_row else "fp8_block"


def _feed(linear: fx.Node, name: str, codes: fx.Node, scales: fx.Node) -> None:
    """Give a W8A8 layer its input already quantized."""
    call, builder = arguments(linear), Builder(linear, linear)
    x = codes, scales, None, None, FORMATS[name].key
    weight = call["weight"], call["weight_scales"], None, None, None
    rest = width(codes), call["bias"], call["activation"], value(linear).dtype
    builder.replace(linear, builder.call(ops._quantized_linear.default, *x, *weight, *rest))


def _fuse_gate(down: fx.Node) -> None:
    if not (name := _token_format(down)) and down.target is not ops._prepacked_linear.default:
        return
    if not is_rows(x := down.args[0]) or (gate := _as_gate(origin(x))) is None:
        return
    (both, activation), builder = gate, Builder(down, down)
    up = origin(both)
    if _is_bare(down) and _is_bare(up) and len(list(graphs.readers(up))) == 2:  # gate and up
        first, second = arguments(up), arguments(down)
        weights = [call[key] for call in (first, second) for key in ("weight", "weight_scales")]
        inputs = builder.rows(first["x"]), *weights, activation, None, 0.0, None
        builder.replace(down, builder.call(ops._fused_mlp.default, *inputs))
        return
    options = {"format": name, "activation": activation, "scale": None}
    codes, scales = builder.results(ops._gate_quantize.default, x=builder.rows(both), **options)
    if name:
        _feed(down, name, codes, scales)
    else:
        inputs = codes, *down.args[1:]
        builder.replace(down, builder.call(down.target, *inputs, **down.kwargs))


def _is_bare(node: fx.Node) -> bool:
    return bool(_token_format(node)) and not any(map(arguments(node).get, ("bias", "activation")))


def _as_gate(node: fx.Node) -> tuple[fx.Node, str] | None:
    """`both` and the activation, if it is activation(both[..., :n]) * both[..., n:]."""
    if node.target is not aten.mul.Tensor or (both := _halved(node.args[1], 1)) is None:
        return None
    for name in _GATES:
        if _halved(graphs.computes(node.args[0], ACTIVATIONS[name].function), 0) is both:
            return (both, name) if value(node).dtype == value(both).dtype in HALVES else None
    return None


def _halved(node: Any, half: int) -> fx.Node | None:
    """The rows that it is the first or the second half of."""
    if not isinstance(node, fx.Node) or node.target is not aten.slice.Tensor:
        return None
    call = arguments(node)
    if not is_rows(whole := call["self"]) or call["dim"] not in (-1, value(whole).dim() - 1):
        return None
    is_half = 2 * width(node) == width(whole) and call["step"] == 1
    return whole if is_half and (call["start"] or 0) == half * width(node) else None


def _as_norm(node: Any) -> _Norm | None:
    if str(node.target) not in (_NORM, _ADD_NORM):
        return None
    call = arguments(node)
    x, weight = call["x"], call["weight"]
    # A weight that is worked out on each call would take a launch of its own.
    if weight is None or weight.op != "placeholder" or call["variance_size"] is not None:
        return None
    if not is_rows(x) or value(x).dtype not in HALVES:
        return None
    if value(weight).shape != (width(x),) or value(weight).dtype not in FLOATS:
        return None
    if "x_residual" in call:
        terms = x, call["x_residual"]
        outputs = {user.args[1]: user for user in node.users if user.target is operator.getitem}
        if len(outputs) != len(node.users) or 0 not in outputs or not _can_add(*terms):
            return None
        result, total, first = outputs[0], outputs.get(1), node
    elif _is_sum(x):
        terms, result, total, first = x.args, node, x, x
    else:
        return _Norm([x], weight, call["epsilon"], node, None, node)
    return _Norm(sorted(terms, key=origin), weight, call["epsilon"], result, total, first)


def _is_sum(node: fx.Node) -> bool:
    return node.target is aten.add.Tensor and not node.kwargs and _can_add(*node.args)


def _opened(terms: list[fx.Node]) -> list[fx.Node]:
    """Three terms, if one of two is a sum that nothing else reads."""
    for term, other in itertools.permutations(map(origin, terms), 2):
        if _is_sum(term) and len(list(graphs.readers(term))) == 1:
            parts = [*term.all_input_nodes, other]
            if len({value(each).untyped_storage() for each in parts}) == 3:
                return sorted(parts, key=origin)
    return terms


def _can_add(a: Any, b: Any) -> bool:
    if not (is_rows(a) and is_rows(b)) or value(a).untyped_storage() is value(b).untyped_storage():
        return False
    return value(a).dtype == value(b).dtype and str(value(a).shape) == str(value(b).shape)


def _fuse_norm(node: fx.Node) -> None:
    if (norm := _as_norm(node)) is None:
        return
    readers = list(graphs.readers(norm.result))
    if not any(map(_is_served, readers)):
        return
    names = {_token_format(each) for each in readers}
    name = names.pop() if len(names) == 1 else None
    later = [each for each in norm.total.users if each is not norm.result] if norm.total else []
    mlp = readers[0] if len(readers) == 1 and readers[0].target is ops._fused_mlp.default else None
    if mlp and not all(mlp < each for each in later):
        mlp = None
    terms = norm.terms if mlp else _opened(norm.terms)
    if not (mlp or name or _are_in_memory(terms)):
        return
    stores_sum = bool(mlp or name) or len(terms) == 3 or not _are_only_added(later)

    builder = Builder(mlp or norm.first, terms[0])
    x, *others = map(builder.rows, terms)
    inputs = {"x": x, "eps": norm.eps, "residual": others.pop() if others and stores_sum else None}
    if mlp:
        results = builder.results(
            mlp.target, **arguments(mlp) | inputs | {"norm_weight": norm.weight}
        )
        builder.replace(mlp, results[0])
    else:
        inputs |= {"weight": norm.weight, "format": name, "scale": None}
        inputs["addend"] = others[0] if others else None
        results = builder.results(ops._rms_norm_quantize.default, **inputs)
        if name:
            for linear in readers:
                _feed(linear, name, results[0], results[1])
        else:
            builder.replace(norm.result, results[0])
    if norm.total:
        total = results[-1] if stores_sum else builder.call(aten.add.Tensor, x, *others)
        builder.replace(norm.total, total, but=norm.result)
    if mlp:
        mlp.graph.erase_node(mlp)  # an op that may write is never taken for dead code


def _is_served(node: fx.Node) -> bool:
    op = node.args[0] if node.target is graphs.auto_functionalized else node.target
    return str(op).startswith(("qgemm.", "vllm.moe_forward"))


def _are_only_added(users: list[fx.Node]) -> bool:
    return all(_is_sum(each) or str(each.target) == _ADD_NORM for each in users)


def _are_in_memory(nodes: list[fx.Node]) -> bool:
    """Otherwise Inductor's norm would also work them out, in the same launch."""
    namespaces = (getattr(origin(each).target, "namespace", None) for each in nodes)
    return not {"aten", "prims"} & set(namespaces)
