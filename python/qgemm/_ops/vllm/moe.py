"""vLLM's grouped GEMM, and the three ops that prepare its arguments."""

import torch
from torch import Tensor

from qgemm import _backends
from qgemm._core import checks, limits
from qgemm._core.epilogue import NO_EPILOGUE
from qgemm._core.formats import BLOCK
from qgemm._core.groups import GroupLayout
from qgemm._core.operand import Operand
from qgemm._core.problems import Gemm, Route, Sort
from qgemm._ops import arguments, outputs
from qgemm._ops.library import op

_SWAPPED_ROWS = 64  # up to which vLLM's own GEMM wants (N, m, K)
_PROBLEMS = "Tensor! problem_sizes1, Tensor! problem_sizes2"


@op(
    "cutlass_moe_mm(Tensor! out_tensors, Tensor a_tensors, Tensor b_tensors, Tensor a_scales, "
    "Tensor b_scales, Tensor expert_offsets, Tensor problem_sizes, Tensor a_strides, "
    "Tensor b_strides, Tensor c_strides, bool? per_act_token=None, bool? per_out_ch=None) -> ()"
)
def cutlass_moe_mm(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    expert_offsets: Tensor,
    problem_sizes: Tensor,
    a_strides: Tensor,
    b_strides: Tensor,
    c_strides: Tensor,
    per_act_token: bool | None = None,
    per_out_ch: bool | None = None,
) -> None:
    weights = _checked_weights(out, a, b)
    m, (count, n, k) = a.shape[0], weights.shape
    token_scales = _token_scales(a_scales, m, per_act_token)
    weight_scales = _weight_scales(b_scales, count, n, per_out_ch)
    _check_indices("expert_offsets", expert_offsets, (count,))
    _check_indices("problem_sizes", problem_sizes, (count, 3), checks.INT32)
    strides = {"a_strides": a_strides, "b_strides": b_strides, "c_strides": c_strides}
    for name, tensor in strides.items():
        _check_indices(name, tensor, (count,))
    outputs.check_writable(
        {"out_tensors": out},
        a_tensors=a,
        b_tensors=b,
        a_scales=a_scales,
        b_scales=b_scales,
        expert_offsets=expert_offsets,
        problem_sizes=problem_sizes,
        **strides,
    )
    dispatcher = _backends.select("cutlass_moe_mm", out.device)
    if not (count and out.numel()):
        return
    a, a_strides = _contiguous(a, a_strides)
    weights, b_strides = _contiguous(weights, b_strides)
    target, c_strides = _contiguous(out, c_strides)
    left = Operand(arguments.BY_ROW[a.dtype], a, token_scales, k)
    right = Operand(arguments.BY_ROW[b.dtype], weights, weight_scales, k)
    steps = a_strides, b_strides, c_strides
    groups = GroupLayout("problem_sizes", expert_offsets, problem_sizes, steps)
    dispatcher.run(Gemm(target, left, right, NO_EPILOGUE, groups, True))
    outputs.write_back(out, target)


def _contiguous(tensor: Tensor, strides: Tensor) -> tuple[Tensor, Tensor]:
    """`tensor` and its groups' strides, or a contiguous copy and those of the same rows in it.

    A stride may count a view's rows by their length, or by the distance between them in memory.
    """
    if tensor.is_contiguous():
        return tensor, strides
    length, pitch = tensor.shape[-1], tensor.stride(-2)
    if pitch > length:
        strides = torch.where(strides % pitch == 0, strides // pitch * length, strides)
    else:
        strides = torch.where(strides == pitch, length, strides)
    return tensor.contiguous(), strides


@op(
    f"get_cutlass_moe_mm_data(Tensor topk_ids, Tensor! expert_offsets, {_PROBLEMS}, "
    "Tensor! input_permutation, Tensor! output_permutation, int num_experts, int n, int k, "
    "Tensor!? blockscale_offsets=None, bool is_gated=True, "
    "Tensor!? sorted_expert_ids=None) -> ()"
)
def get_cutlass_moe_mm_data(
    topk_ids: Tensor,
    expert_offsets: Tensor,
    problem_sizes1: Tensor,
    problem_sizes2: Tensor,
    input_permutation: Tensor,
    output_permutation: Tensor,
    num_experts: int,
    n: int,
    k: int,
    blockscale_offsets: Tensor | None = None,
    is_gated: bool = True,
    sorted_expert_ids: Tensor | None = None,
) -> None:
    choices = arguments.choices(topk_ids)
    _check_count("num_experts", num_experts, limits.MOST_EXPERTS)
    sizes = _sizes(n, k, is_gated)
    written = _checked_problems(problem_sizes1, problem_sizes2, num_experts)
    for name, vector, length in (
        ("expert_offsets", expert_offsets, num_experts + 1),
        ("input_permutation", input_permutation, choices),
        ("output_permutation", output_permutation, choices),
        ("blockscale_offsets", blockscale_offsets, num_experts + 1),
        ("sorted_expert_ids", sorted_expert_ids, choices),
    ):
        if vector is not None:
            _check_indices(name, vector, (length,))
            written[name] = vector
    outputs.check_writable(written, topk_ids=topk_ids)

    dispatcher = _backends.select("get_cutlass_moe_mm_data", topk_ids.device)
    sort = None
    if choices and num_experts:
        ids, topk = topk_ids.reshape(-1), topk_ids.shape[1]
        sort = Sort(
            expert_offsets, input_permutation, output_permutation, ids, topk, sorted_expert_ids
        )
    else:
        expert_offsets.zero_()
        input_permutation.fill_(-1)
        output_permutation.fill_(choices)
    starts, ends = expert_offsets[:-1], expert_offsets[1:]
    if num_experts:
        swap = choices <= _SWAPPED_ROWS and blockscale_offsets is None
        dispatcher.run(Route(problem_sizes1, problem_sizes2, starts, ends, sizes, swap, sort))
    if blockscale_offsets is not None:
        blockscale_offsets[:1].zero_()
        blockscale_offsets[1:] = ((ends - starts + (BLOCK - 1)) // BLOCK * BLOCK).cumsum(0)


@op(
    "get_cutlass_moe_mm_problem_sizes_from_expert_offsets(Tensor expert_first_token_offset, "
    f"{_PROBLEMS}, int n, int k, bool swap_ab) -> ()"
)
def get_cutlass_moe_mm_problem_sizes_from_expert_offsets(
    offsets: Tensor, problem_sizes1: Tensor, problem_sizes2: Tensor, n: int, k: int, swap_ab: bool
) -> None:
    checks.dtype("expert_first_token_offset", offsets, checks.INDICES)
    if offsets.dim() != 1 or not len(offsets):
        wanted = "shape (E + 1,): each group's start, then the total"
        raise checks.bad_shape("expert_first_token_offset", offsets, wanted)
    limits.experts("expert_first_token_offset", len(offsets) - 1)
    sizes, written = (
        _sizes(n, k),
        _checked_problems(problem_sizes1, problem_sizes2, len(offsets) - 1),
    )
    outputs.check_writable(written, expert_first_token_offset=offsets)
    name = "get_cutlass_moe_mm_problem_sizes_from_expert_offsets"
    dispatcher = _backends.select(name, offsets.device)
    if len(offsets) > 1:
        starts, ends = offsets[:-1], offsets[1:]
        dispatcher.run(Route(problem_sizes1, problem_sizes2, starts, ends, sizes, swap_ab))


@op(
    f"get_cutlass_batched_moe_mm_data(Tensor! expert_offsets, {_PROBLEMS}, "
    "Tensor expert_num_tokens, int num_local_experts, int padded_m, int n, int k) -> ()"
)
def get_cutlass_batched_moe_mm_data(
    expert_offsets: Tensor,
    problem_sizes1: Tensor,
    problem_sizes2: Tensor,
    expert_num_tokens: Tensor,
    count: int,
    padded_m: int,
    n: int,
    k: int,
) -> None:
    _check_count("num_local_experts", count, limits.MOST_EXPERTS)
    _check_count("padded_m", padded_m, limits.LARGEST_SIZE // max(count, 1))
    _check_indices("expert_offsets", expert_offsets, (count,))
    _check_indices("expert_num_tokens", expert_num_tokens, (count,))
    sizes, written = _sizes(n, k), _checked_problems(problem_sizes1, problem_sizes2, count)
    written["expert_offsets"] = expert_offsets
    outputs.check_writable(written, expert_num_tokens=expert_num_tokens)
    dispatcher = _backends.select("get_cutlass_batched_moe_mm_data", expert_offsets.device)
    if count:
        swap = count * padded_m <= _SWAPPED_ROWS
        dispatcher.run(Route(problem_sizes1, problem_sizes2, None, expert_num_tokens, sizes, swap))
    if padded_m:
        torch.arange(0, count * padded_m, padded_m, out=expert_offsets)
    else:
        expert_offsets.zero_()


def _checked_weights(out: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`b` as [E, N, K]. Where N = K, its strides tell which of the two forms it has."""
    checks.dtype("out_tensors", out, checks.FLOATS)
    checks.dtype("a_tensors", a, checks.FP8)
    checks.dtype("b_tensors", b, checks.FP8)
    if a.dim() != 2:
        raise checks.bad_shape("a_tensors", a, "rank 2: (rows, K)")
    m, k = limits.matrix("a_tensors", a.shape)
    _, first, second = arguments.stack_sizes("b_tensors", b, "(E, N, K) or (E, K, N)")
    if k not in (first, second):
        raise checks.bad_shape("b_tensors", b, f"shape (E, N, {k}) or (E, {k}, N)", a_tensors=a)
    if second != k or (first == k and b.stride(2) > b.stride(1)):
        b = b.mT
    limits.result("a_tensors", m, "b_tensors", b.shape[1])
    if out.shape != (m, b.shape[1]):
        raise checks.bad_shape("out_tensors", out, f"shape {(m, b.shape[1])}", a_tensors=a)
    return b


def _token_scales(given: Tensor, m: int, per_token: bool | None) -> Tensor:
    checks.dtype("a_scales", given, checks.FLOATS)
    view = arguments.row_scales(arguments.float32(given), m)
    if view is None:
        raise checks.bad_shape("a_scales", given, f"one element, or shape ({m},) or ({m}, 1)")
    if per_token is not None and given.numel() != (m if per_token else 1):
        wanted = f"{m} elements" if per_token else "one element"
        raise checks.bad_shape("a_scales", given, f"{wanted}, as per_act_token is {per_token}")
    return view


def _weight_scales(given: Tensor, count: int, n: int, per_channel: bool | None) -> Tensor:
    checks.dtype("b_scales", given, checks.FLOATS)
    scales = arguments.float32(given)
    flat = scales.shape == (count * n,)
    view = scales.view(count, n) if flat else arguments.channel_scales(scales, count, n)
    if view is None:
        raise checks.bad_shape("b_scales", given, f"shape ({count},) or ({count}, {n})")
    if per_channel is not None and given.numel() != count * (n if per_channel else 1):
        wanted = f"shape {(count, n) if per_channel else (count,)}"
        raise checks.bad_shape("b_scales", given, f"{wanted}, as per_out_ch is {per_channel}")
    return view


def _check_indices(
    name: str,
    tensor: Tensor,
    shape: tuple[int, ...],
    allowed: tuple[torch.dtype, ...] = checks.INDICES,
) -> None:
    checks.dtype(name, tensor, allowed)
    if tensor.shape != shape:
        raise checks.bad_shape(name, tensor, f"shape {shape}")


def _check_count(name: str, value: int, most: int = limits.LARGEST_SIZE) -> None:
    if not 0 <= value <= most:
        raise ValueError(f"{name} is {value}. It must be from 0 to {most}.")


def _sizes(n: int, k: int, gated: bool = True) -> tuple[int, int, int]:
    _check_count("n", n, limits.LARGEST_SIZE // 2)
    _check_count("k", k)
    return 2 * n if gated else n, n, k


def _checked_problems(first: Tensor, second: Tensor, count: int) -> dict[str, Tensor | None]:
    _check_indices("problem_sizes1", first, (count, 3), checks.INT32)
    _check_indices("problem_sizes2", second, (count, 3), checks.INT32)
    return {"problem_sizes1": first, "problem_sizes2": second}
