"""Grouped GEMMs, with groups along the rows or along the contracted axis."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from qgemm import _ops
from qgemm._core import checks
from qgemm._core.groups import block_length
from qgemm._core.operand import Operand
from qgemm.training import _operands, _splits
from qgemm.training._recipe import ACTIVATION, GRADIENT, WEIGHT, Recipe, check_recipe
from qgemm.training._splits import Split

Stack = Tensor | Sequence[Tensor]
_LISTS = list, tuple, torch.nn.ParameterList


class GroupedTensor:
    """An operand of `general_grouped_gemm`, quantized along both of its last two axes.

    Args:
        tensor: Tokens [T, K], sorted by group; or weights [G, N, K], or a list of G matrices.
        group_split: The groups of tokens. Without it they are quantized along the tokens by each
            GEMM that needs that, which raises an error if `tensor` has changed.
        recipe: None leaves `tensor` as it is.
        group_list_type: 1 if `group_split` holds counts, and 0 if it holds ends.
        gradient: Whether the tokens are a gradient, which some recipes give a wider range.
    """

    def __init__(
        self,
        tensor: Stack,
        group_split: Split | None = None,
        recipe: Recipe | None = None,
        *,
        group_list_type: int = 1,
        gradient: bool = False,
    ) -> None:
        check_recipe(recipe)
        tensor = _stacked("tensor", _alone(tensor, 3))
        self._refusal = _ops.refusal("general_grouped_gemm", {"an operand": tensor})
        tensor = tensor.detach()
        checks.dtype("tensor", tensor, checks.FLOATS)
        if tensor.dim() not in (2, 3):
            raise checks.bad_shape("tensor", tensor, "shape (T, K), or (G, N, K) for weights")
        self.shape, self.recipe = tensor.shape, recipe
        self._role = WEIGHT if tensor.dim() == 3 else GRADIENT if gradient else ACTIVATION
        self._ends: Tensor | None = None
        self._version: int | None = None
        self._columns: Operand | Tensor = tensor  # a tensor until the groups are known
        if tensor.dim() == 3 or recipe is None:
            self._rows, self._columns = _operands.dual(tensor, recipe, self._role)
        elif group_split is None:
            self._rows = _operands.along_rows(tensor, recipe, self._role)
            if not (torch.compiler.is_compiling() or tensor.is_inference()):
                self._version = tensor._version
        else:
            self._ends = _splits.group_ends(group_split, group_list_type, tensor.shape[0])
            ends = _splits.on_device_of(tensor, self._ends)
            self._rows, self._columns = _operands.dual(tensor, recipe, self._role, ends)

    def get_data(self, usage: str) -> tuple[Tensor, Tensor | None]:
        """The codes and scales, with the tensor's own axes, that a GEMM takes under `usage`.

        "LN" and "RT" give those along the last axis, and "LT" and "RN" those along the one before.
        With no recipe, they are the tensor and None.
        """
        checks.one_of("usage", usage, ("LN", "LT", "RN", "RT"))
        if usage in ("LN", "RT") or self.recipe is None:
            return self._rows.data, self._rows.grid(self._rows.scales)
        tokens = self.shape[-2]
        ends = self._rows.data.new_full((1,), tokens, dtype=torch.int64)
        ends = ends if self._ends is None else _splits.on_device_of(ends, self._ends)
        columns = self._along_tokens(ends)
        data, scales = columns.data, columns.grid(columns.scales)
        assert scales is not None
        if self._role != WEIGHT and columns.format.element.packing == 1:
            data = _unpadded(data, ends, tokens, block_length(columns.format))
        return data.mT, scales.mT

    def _along_tokens(self, ends: Tensor) -> Operand:
        if isinstance(self._columns, Tensor):
            if not torch.compiler.is_compiling() and self._is_stale(self._columns):
                raise RuntimeError(
                    "A GroupedTensor's tensor was changed in place before it was quantized along "
                    "its tokens. Give the GroupedTensor a group_split, or a copy."
                )
            return _operands.dual(self._columns, self.recipe, self._role, ends)[1]
        return self._columns

    def _is_stale(self, tensor: Tensor) -> bool:
        return self._version is not None and self._version != tensor._version

    def _check_groups(self, name: str, ends: Tensor) -> None:
        """Groups on a device are only counted, since reading them would wait for it."""
        if self._ends is None:
            return
        _splits.check_count(ends, self._ends.shape[0], f"{name} was quantized with")
        readable = ends.is_cpu and self._ends.is_cpu and not torch.compiler.is_compiling()
        if readable and ends.tolist() != self._ends.tolist():
            raise ValueError(
                f"group_split ends its groups at {ends.tolist()}. It must end them at "
                f"{self._ends.tolist()}, as when {name} was quantized."
            )


def general_grouped_gemm(
    B: Stack | GroupedTensor,
    A: Stack | GroupedTensor,
    group_split: Split,
    out: Tensor | None = None,
    layout: str = "TN",
    use_bias: bool = False,
    biases: Stack | None = None,
    group_type: int = 0,
    group_list_type: int = 1,
    split_item: int = 3,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor | None:
    """op(A) @ op(B) for each group. The right operand comes first. It has no gradient.

        layout  B                  A          group_type  result
        "TN"    weights [G, N, K]  x [T, K]   0           [T, N]
        "NN"    weights [G, N, K]  dy [T, N]  0           [T, K]
        "NT"    x [T, K]           dy [T, N]  2           [G, N, K]

    Args:
        B: A tensor or a `GroupedTensor`, as `A` is. Weights may be a list of matrices, or the
            matrix of the only group. Either operand may be alone in a list.
        A: Its rows are sorted by group. Rows in no group give zeros, or add nothing.
        group_split: A tensor on any device, or a list.
        out: For "NT": add the result into it, and return None.
        use_bias: For "TN" and "NN": whether to add `biases`, if there are any.
        biases: A row for each group, as a matrix or a list.
        group_list_type: 1 if `group_split` holds counts, and 0 if it holds ends.
        split_item: 2 or 3, which both mean that the result is one tensor.
        out_dtype: bfloat16, float16 or float32. `out` keeps its own.
    """
    checks.one_of("layout", layout, ("TN", "NN", "NT"))
    checks.one_of("split_item", split_item, (2, 3))
    checks.one_of("out_dtype", out_dtype, checks.FLOATS)
    if group_type != (wanted := 2 if layout == "NT" else 0):
        raise ValueError(
            f"group_type is {group_type!r}. For layout {layout!r} it must be {wanted}."
        )
    A, B = _alone(A, 2), _alone(B, 2 if layout == "NT" else 3)
    if layout != "NT" and isinstance(B, Tensor) and B.dim() == 2:
        B = B[None]
    a, b = _pair(A, B)
    use_bias = use_bias and not (biases is None or (isinstance(biases, _LISTS) and not len(biases)))
    ends = _splits.group_ends(group_split, group_list_type, a.shape[0])
    if layout == "NT":
        if use_bias:
            raise ValueError("use_bias is True, with biases. Layout 'NT' adds none.")
        return _weight_gradient(a, b, ends, out, out_dtype)

    if out is not None:
        raise ValueError(f"out is given. For layout {layout!r} it must be None: only 'NT' adds.")
    inner = a.shape[1]
    if len(b.shape) != 3 or b.shape[2 if layout == "TN" else 1] != inner:
        raise _bad_right(a, b, layout, f"(G, N, {inner})" if layout == "TN" else f"(G, {inner}, K)")
    _splits.check_count(ends, b.shape[0], "B has")
    a._check_groups("A", ends)
    weight, bias = b._rows if layout == "TN" else b._along_tokens(ends), None
    if use_bias:
        given = _stacked("biases", _alone(biases, 2))
        bias = _ops.group_bias("biases", given, *weight.data.shape[:2])
        checks.same_device("biases", given, "B", weight.data)
    ends = _splits.on_device_of(weight.data, ends)
    return _refusing(_operands.by_weight(a._rows, weight, ends, bias, out_dtype), a, b)


def general_grouped_gemm_for_grouped_tensor(
    B: GroupedTensor,
    A: GroupedTensor,
    group_split: Split,
    layout: str = "TN",
    use_bias: bool = False,
    biases: Stack | None = None,
    group_type: int = 0,
    group_list_type: int = 1,
    split_item: int = 3,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """`general_grouped_gemm` of two `GroupedTensor`s, with no `out`."""
    for name, given in ("B", B), ("A", A):
        if not isinstance(given, GroupedTensor):
            raise checks.bad_type(name, given, "a GroupedTensor")
    options = layout, use_bias, biases, group_type, group_list_type, split_item, out_dtype
    result = general_grouped_gemm(B, A, group_split, None, *options)
    assert result is not None
    return result


def out_add_biases(out: Tensor, biases: Stack, group_split: Split) -> Tensor:
    """A new tensor: `out` [T, N] plus the bias of each row's group. Both have gradients.

    Args:
        out: Rows after the last group get no bias.
        biases: A row for each group, as a matrix or a list. The dtypes promote as in torch.
        group_split: The count of each group's rows, as a list or a tensor on any device.
    """
    checks.tensor("out", out)
    checks.dtype("out", out, checks.FLOATS)
    if out.dim() != 2:
        raise checks.bad_shape("out", out, "shape (T, N)")
    tokens, n = out.shape
    if isinstance(group_split, Tensor) and group_split.is_cpu and not torch.compiler.is_compiling():
        _splits.group_ends(group_split, 1, tokens)
        group_split = group_split.tolist()  # no kernel will check it
    ends = _splits.group_ends(group_split, 1, tokens)
    biases = _stacked("biases", _alone(biases, 2))
    _ops.group_bias("biases", biases, ends.shape[0], n)
    checks.same_device("biases", biases, "out", out)
    groups, _ = _splits.groups_of_rows(_splits.on_device_of(out, ends), tokens)
    # An embedding's gradient is summed in a fixed order, and here in float32.
    table = functional.pad(biases.float(), (0, 0, 0, 1), value=-0.0)
    total = out + functional.embedding(groups, table)
    return total.to(torch.promote_types(out.dtype, biases.dtype))


def general_grouped_gemm_add_(
    out: Tensor,
    B: Stack | GroupedTensor,
    A: Stack | GroupedTensor,
    group_split: Split,
    layout: str = "NT",
    group_list_type: int = 1,
) -> None:
    """Add each group's `A.T @ B` to `out`, viewed as [G, N, K]."""
    checks.one_of("layout", layout, ("NT",))
    if not isinstance(out, Tensor):
        raise ValueError(f"out is {out!r}. It must be the tensor to add to.")
    general_grouped_gemm(
        B, A, group_split, out, layout, group_type=2, group_list_type=group_list_type
    )


def _weight_gradient(
    a: GroupedTensor, b: GroupedTensor, ends: Tensor, out: Tensor | None, out_dtype: torch.dtype
) -> Tensor | None:
    tokens = a.shape[0]
    if len(b.shape) != 2 or b.shape[0] != tokens:
        raise _bad_right(a, b, "NT", f"({tokens}, K)")
    if a.recipe is not None and b.recipe is not None and a.recipe.with_rht != b.recipe.with_rht:
        raise ValueError("with_rht is set for only one of A and B. It must be for both or neither.")
    a._check_groups("A", ends)
    b._check_groups("B", ends)
    if not torch.compiler.is_compiling():
        _ops.check_over_tokens(tokens, ends.shape[0], a.shape[1], b.shape[1])
    target = None if out is None else _viewed(out, (ends.shape[0], a.shape[1], b.shape[1]))
    ends = _splits.on_device_of(a._rows.data, ends)
    left, right = a._along_tokens(ends), b._along_tokens(ends)
    if target is None:
        return _refusing(_operands.over_tokens(left, right, tokens, ends, out_dtype), a, b)
    _ops.wgrad_add(target, left, right, tokens, ends)
    _refusing(target, a, b)
    return None


def _refusing(result: Tensor, *operands: GroupedTensor) -> Tensor:
    for operand in operands:
        if operand._refusal is not None:
            result.add_(operand._refusal)
    return result


def _viewed(out: Tensor, shape: tuple[int, int, int]) -> Tensor:
    if not isinstance(out, Tensor):
        raise checks.bad_type("out", out, "one tensor")
    flatter = out.dim() < 3 and out.numel() == shape[0] * shape[1] * shape[2]
    if out.shape != shape and not (flatter and (out.is_contiguous() or out.shape[-1] == shape[2])):
        raise checks.bad_shape("out", out, f"shape {shape}, or be such a tensor flattened")
    return (out.detach() if out.is_leaf and out.requires_grad else out).view(shape)


def _pair(A: object, B: object) -> tuple[GroupedTensor, GroupedTensor]:
    if isinstance(A, GroupedTensor) and isinstance(B, GroupedTensor):
        a, b = A, B
    elif isinstance(A, GroupedTensor) or isinstance(B, GroupedTensor):
        raise ValueError("Only one of A and B is a GroupedTensor. Both must be, or neither.")
    else:
        a, b = _plain("A", A), _plain("B", B)
    formats = [None if each.recipe is None else each.recipe.format for each in (a, b)]
    if formats[0] != formats[1]:
        of_a, of_b = (f"quantized to {name!r}" if name else "not quantized" for name in formats)
        raise ValueError(f"A is {of_a}, and B is {of_b}. They must have one format.")
    checks.same_device("B", b._rows.data, "A", a._rows.data)
    if a.recipe is None:
        checks.dtype("B", b._rows.data, (a._rows.data.dtype,), ", to match A")
    if len(a.shape) != 2:
        raise ValueError(
            f"A has shape {tuple(a.shape)}. It must have rank 2: a row for each token."
        )
    return a, b


def _plain(name: str, given: object) -> GroupedTensor:
    tensor = _stacked(name, given)
    checks.dtype(name, tensor, checks.FLOATS)
    if tensor.dim() not in (2, 3):
        raise checks.bad_shape(name, tensor, "rank 2, or 3 for weights")
    return GroupedTensor(tensor)


def _bad_right(a: GroupedTensor, b: GroupedTensor, layout: str, wanted: str) -> ValueError:
    return ValueError(
        f"B has shape {tuple(b.shape)}. For layout {layout!r} and A of shape {tuple(a.shape)} it "
        f"must have shape {wanted}."
    )


def _alone(given: Any, rank: int) -> Any:
    """The operand in a list of one, if it has this `rank`, or else `given`."""
    if isinstance(given, _LISTS) and len(given) == 1:
        (only,) = given
        if isinstance(only, Tensor | GroupedTensor) and len(only.shape) == rank:
            return only
    return given


def _stacked(name: str, given: object) -> Tensor:
    if isinstance(given, Tensor):
        return given
    parts = list(given) if isinstance(given, _LISTS) else []
    if not parts or any(not isinstance(p, Tensor) or p.shape != parts[0].shape for p in parts):
        raise checks.bad_type(name, given, "a tensor, or a list of one or more of one shape")
    for index, part in enumerate(parts):
        checks.same_device(f"{name}[{index}]", part, f"{name}[0]", parts[0])
    return torch.stack(parts)


def _unpadded(codes: Tensor, ends: Tensor, tokens: int, length: int) -> Tensor:
    """Columns padded to blocks of `length`, with each token back in its own place."""
    group, ends = _splits.groups_of_rows(ends, tokens)
    group, token = group.clamp(max=len(ends) - 1), torch.arange(tokens, device=ends.device)
    start = torch.cat((ends.new_zeros(1), ends))[group]
    places = (start // length + group) * length + token - start
    return codes.view(torch.uint8).index_select(1, places).view(codes.dtype)
