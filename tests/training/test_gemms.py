"""The GEMMs that `qgemm.training` offers without autograd, and `GroupedTensor`."""

import itertools

import pytest
import torch

import qgemm
from qgemm.training import (
    GroupedTensor,
    Recipe,
    general_gemm,
    general_gemm_add,
    general_grouped_gemm,
    general_grouped_gemm_add_,
    general_grouped_gemm_for_grouped_tensor,
    matmul_add,
    out_add_biases,
)
from tests.support import format_oracles, oracles
from tests.support.format_cases import draw_operand
from tests.support.operands import BF16, FP16, FP32, Draw, raw
from tests.training import training_oracles
from tests.training.training_cases import COUNTS, PLAIN_TOO, Problem, some_recipes, values

NT = {"layout": "NT", "group_type": 2}


def operand(kind, tensor):
    return tensor.to(kind) if isinstance(kind, torch.dtype) else qgemm.quantize_dual(tensor, kind)


def oriented(given, usage):
    side = given if isinstance(given, torch.Tensor) else given[usage in ("LT", "RN")]
    return format_oracles.values(side).t() if usage[1] == "T" else format_oracles.values(side)


@pytest.mark.parametrize("usages", [*itertools.product(["LN", "LT"], ["RN", "RT"])], ids="".join)
@pytest.mark.parametrize("kinds", [("mxfp8_e5m2", "mxfp4"), (BF16, BF16), (FP32, "mxfp4")], ids=str)
def test_general_gemm_takes_every_usage_and_operand(device, usages, kinds):
    draw = Draw()  # the operands are square, so only the result shows a wrong axis
    a, b = (operand(kind, draw.normal(48, 48).to(device)) for kind in kinds)
    bias, before = draw.normal(48).to(device), draw.normal(48, 48).to(device)
    sides = oriented(a, usages[0]), oriented(b, usages[1])
    result = general_gemm(a, b, *usages, FP16, bias)
    assert result.dtype == FP16
    oracles.assert_rounded_once(result.cpu(), *format_oracles.gemm(*sides, bias))
    general_gemm_add(main_grad := before.clone(), a, b, *usages, BF16)
    oracles.assert_rounded_once(main_grad.cpu(), *format_oracles.gemm(*sides, before))


def assert_as_in_float64(function, reference, *inputs):
    """The result and each gradient. They are sums of small integers, so they round only once."""
    inputs = [each.requires_grad_() for each in inputs]
    exact = [each.detach().cpu().double().requires_grad_() for each in inputs]
    result, expected = function(*inputs), reference(*exact)
    dy = Draw(9).integers(-1, 1, *expected.shape).double()
    found = result, *torch.autograd.grad(result, inputs, dy.to(result))
    wanted = expected, *torch.autograd.grad(expected, exact, dy)
    for mine, other in zip(found, wanted, strict=True):
        assert torch.equal(mine.cpu(), other.to(mine.dtype))
    return result


@pytest.mark.parametrize("dtypes", [(BF16, BF16), (FP32, FP32), (FP16, BF16)], ids=str)
@pytest.mark.parametrize(
    ("usages", "a_shape", "b_shape"),
    [
        (("LN", "RT"), (2, 3, 5, 16), (8, 16)),
        (("LT", "RN"), (3, 16, 5), (16, 8)),
        (("LN", "RN"), (3, 8, 8), (3, 8, 8)),
        (("LT", "RT"), (2, 1, 16, 5), (3, 8, 16)),
        (("LN", "RT"), (5, 16), (3, 8, 16)),
        (("LN", "RN"), (16,), (3, 16, 8)),
        (("LN", "RN"), (0, 5, 16), (0, 16, 8)),
        (("LN", "RN"), (3, 0, 16), (3, 16, 8)),
        (("LN", "RN"), (3, 5, 0), (3, 0, 8)),
    ],
)
def test_general_gemm_has_matmuls_batches_and_gradients(device, dtypes, usages, a_shape, b_shape):
    def reference(a, b, bias):
        return (a.mT if usages[0] == "LT" else a) @ (b.mT if usages[1] == "RT" else b) + bias

    def gemm(a, b, bias):
        return general_gemm(a, b, *usages, FP16, bias)

    draw, kinds = Draw(), zip((a_shape, b_shape, (8,)), (*dtypes, BF16), strict=True)
    inputs = [draw.integers(-3, 3, *shape).to(device, dtype) for shape, dtype in kinds]
    assert assert_as_in_float64(gemm, reference, *inputs).dtype == FP16


@pytest.mark.parametrize("split", [list, torch.tensor])
@pytest.mark.parametrize(("dtype", "promoted"), [(BF16, BF16), (FP32, FP32), (FP16, FP32)])
def test_out_add_biases_gives_each_group_its_own(device, split, dtype, promoted):
    def reference(out, biases):
        *groups, spare = out.split([*COUNTS, 2])
        return torch.cat([*map(torch.add, groups, biases), spare])

    def add(out, biases):
        return out_add_biases(out, list(biases), split(COUNTS))

    out = Draw().integers(-9, 9, sum(COUNTS) + 2, 5).to(device, BF16)
    biases = Draw(1).integers(-9, 9, len(COUNTS), 5).to(device, dtype)
    assert assert_as_in_float64(add, reference, out, biases).dtype == promoted


@pytest.mark.parametrize("dtypes", [(BF16, FP32), (FP16, FP16), (FP32, BF16)], ids=str)
@pytest.mark.parametrize("tokens", [0, 21])
def test_matmul_add_sums_over_every_leading_axis(backend, dtypes, tokens):
    x, dy = (values(Draw(n), 2, tokens, n, dtype=dtypes[0]).to(backend.device) for n in (144, 80))
    before = Draw().normal(80, 144, dtype=dtypes[1]).to(backend.device)
    matmul_add(main_grad := before.clone(), x, dy)
    expected = format_oracles.gemm(dy.flatten(0, 1).t(), x.flatten(0, 1), before)
    oracles.assert_rounded_once(main_grad.cpu(), *expected)


def test_matmul_add_takes_pairs_of_blocks(backend):
    draw = Draw()  # the codes are exact, so that no sum of them rounds
    x, dy = (draw_operand("fp8_block", n, 160, draw, backend.device).t() for n in (144, 48))
    before = draw.normal(48, 144).to(backend.device)
    matmul_add(main_grad := before.clone(), x, dy)
    oracles.assert_rounded_once(main_grad.cpu(), *format_oracles.gemm(dy.t(), x, before))


def grouped_operands(problem, recipe, *split, **options):
    if recipe is None:
        return problem.x, list(problem.weight), problem.dy
    return (
        GroupedTensor(problem.x, *split or [None], recipe, **options),
        GroupedTensor(list(problem.weight), recipe=recipe),
        GroupedTensor(problem.dy, *split or [None], recipe, gradient=True, **options),
    )


@some_recipes(*PLAIN_TOO)
@pytest.mark.parametrize("form", ["counts", "ends", "late"])
def test_the_three_layouts_match_the_oracle(device, recipe, form):
    problem = Problem.draw(COUNTS, 48, 144, device, spare=3)
    split = torch.tensor(COUNTS).cumsum(0).int() if form == "ends" else COUNTS
    kind = {"group_list_type": int(form != "ends")}
    x, w, dy = grouped_operands(problem, recipe, *[split][: form != "late"], **kind)
    results = (
        general_grouped_gemm(w, x, split, use_bias=True, biases=list(problem.bias), **kind),
        general_grouped_gemm(w, dy, split, layout="NN", split_item=2, **kind),
        general_grouped_gemm(x, dy, split, **NT, **kind),
    )
    training_oracles.assert_matches(results, problem.expected(recipe))


@pytest.mark.parametrize("counts", [[7], [3, 0, 4]])
@pytest.mark.parametrize("biases", [None, []])
def test_an_operand_may_be_alone_in_a_list_and_biases_may_be_missing(device, counts, biases):
    problem = Problem.draw(counts, 16, 16, device)._replace(bias=None)
    x, w, _, dy, _ = problem
    options = {"use_bias": True, "biases": biases}
    for weights in [[w], [w[0]], w[0]][: 3 if len(counts) == 1 else 1]:
        results = (
            general_grouped_gemm(weights, [x], counts, **options),
            general_grouped_gemm(weights, dy, counts, layout="NN", **options),
            general_grouped_gemm([x], (dy,), counts, **NT, **options),
        )
        training_oracles.assert_matches(results, problem.expected(None))


@some_recipes("mxfp8", "plain")
def test_the_function_for_grouped_tensors_takes_the_ports_order(device, recipe):
    problem, ends = Problem.draw([3, 0, 4], 16, 48, device), [3, 3, 7]
    x, w = GroupedTensor(problem.x, None, recipe), GroupedTensor([problem.weight], None, recipe)
    dy = GroupedTensor(problem.dy, None, recipe, gradient=True)
    gemm = general_grouped_gemm_for_grouped_tensor
    results = (
        gemm(w, x, ends, "TN", True, [problem.bias], 0, 0, 2, FP32),
        gemm(w, dy, problem.counts, "NN"),
        gemm(x, dy, problem.counts, "NT", True, None, 2),
    )
    assert [result.dtype for result in results] == [FP32, BF16, BF16]
    training_oracles.assert_matches(results, problem.expected(recipe))


@some_recipes("mxfp4_rht", "fp8", "fp8_block", "plain")
def test_gradients_are_added_into_out_and_empty_groups_leave_it(backend, recipe):
    problem = Problem.draw([0, 37, 0, 2], 48, 144, backend.device)
    x, _, dy = grouped_operands(problem, recipe, problem.counts)
    before = Draw().normal(4, 48, 144).to(backend.device)
    before[0, 0] = -0.0
    first, second = before.flatten(0, 1).clone(), before.flatten().clone()
    assert general_grouped_gemm(x, dy, problem.counts, first, **NT) is None
    general_grouped_gemm_add_(second, x, dy, problem.counts)
    training_oracles.assert_matches([first, second], 2 * problem.expected(recipe, before)[2:])
    oracles.assert_same(first.view_as(before)[::2], before[::2])


def test_a_gradient_of_one_element_may_be_added_to_a_scalar(device):
    out, x = torch.tensor(1.0, device=device), torch.full((4, 1), 2.0, device=device)
    general_grouped_gemm_add_(out, x, x, [4])
    assert out == 17


@some_recipes("mxfp8", "mxfp4", "fp8_block")
def test_each_groups_blocks_start_at_its_first_row(backend, recipe):
    counts = [0, 37, 1, 0, 95]
    x = Problem.draw(counts, 1, 48, backend.device).x
    format, block = {"mxfp8": "mxfp8_e4m3"}.get(recipe.format, recipe.format), 32
    if format == "fp8_block":
        block = 128
    data, scales = GroupedTensor(x, counts, recipe).get_data("LT")
    assert scales.shape == (len(x) // block + len(counts), 48)
    for group, start in enumerate([0, *itertools.accumulate(counts[:-1])]):
        matrix, first = x[start : start + counts[group]].t(), start // block + group
        if format == "fp8_block":
            codes, own = oracles.tile_codes(matrix, data.dtype, (1, block))
        else:
            codes, own = format_oracles.mx_codes(matrix, format)
        oracles.assert_same(scales[first:][: own.shape[1]], own.t())
        row = 16 * first if format == "mxfp4" else start
        oracles.assert_same(raw(data)[row:][: codes.shape[1]], raw(codes).t())


def test_get_data_gives_rows_and_weights_as_quantize_does(device):
    problem = Problem.draw([3, 4], 48, 144, device)
    x, w, _ = grouped_operands(problem, Recipe("mxfp4"), problem.counts)
    for given, tensor, usage in (
        (x, problem.x, "LN"),
        *((w, problem.weight, u) for u in ("RT", "RN")),
    ):
        axis = -2 if usage == "RN" else -1
        q = qgemm.QuantizedTensor(*given.get_data(usage), "mxfp4", axis, tensor.shape)
        format_oracles.assert_quantized(q, tensor)
    data, scales = GroupedTensor(problem.x, problem.counts).get_data("LT")
    assert torch.equal(data, problem.x) and scales is None


X, W, DY = torch.ones(4, 8), torch.ones(2, 6, 8), torch.ones(4, 6)


def coded(tensor, format="mxfp4", split=(1, 3), **options):
    return GroupedTensor(tensor, split, Recipe(format, **options))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda: {"layout": "TT"}, "layout is 'TT'"),
        (lambda: {"group_type": 2}, "group_type is 2. For layout 'TN' it must be 0"),
        (lambda: {"group_list_type": 2}, "group_list_type is 2"),
        (lambda: {"split_item": 0}, "split_item is 0"),
        (lambda: {"out_dtype": torch.int8}, "out_dtype is torch.int8"),
        (lambda: {"out": DY}, "out is given"),
        (lambda: {"layout": "NN"}, r"B has shape \(2, 6, 8\).*\(G, 8, K\)"),
        (lambda: {"B": W.half()}, "B has dtype torch.float16"),
        (lambda: {"B": [X, DY]}, "B has type list"),
        (lambda: {"B": W.to("meta")}, "B is on device meta.*as A is"),
        (lambda: {"B": [W[0], W[1].to("meta")]}, r"B\[1\] is on device meta"),
        (lambda: {"use_bias": True, "biases": DY[:2].to("meta")}, "biases is on device meta"),
        (lambda: {"A": W}, r"A has shape \(2, 6, 8\)"),
        (lambda: {"B": [W, W]}, r"B has shape \(2, 2, 6, 8\)"),
        (lambda: {"B": W[0]}, "has 2 groups. It must have 1"),
        (lambda: {"use_bias": True, "biases": X}, r"biases has shape \(4, 8\)"),
        (lambda: {"group_split": [4]}, "has 1 groups. It must have 2"),
        (lambda: {"group_split": [3, 2]}, r"group_split\[1\] is 2. It must be from 0 to 1"),
        (lambda: {"group_split": [3, 2], "group_list_type": 0}, "It must be from 3 to 4"),
        (lambda: {"group_split": [1.0, 3.0]}, "a list of integers"),
        (lambda: {"group_split": list(torch.tensor([1.5, 2.5]))}, "a list of integers"),
        (lambda: {"group_split": torch.ones(2)}, "group_split has dtype torch.float32"),
        (lambda: {"group_split": torch.tensor([3, 2])}, "ends group 1 before row 5"),
        (lambda: {"A": coded(X)}, "Only one of A and B"),
        (lambda: {"A": coded(X), "B": GroupedTensor(W)}, "B is not quantized"),
        (lambda: {"A": coded(X), "B": coded(W, "fp8")}, "must have one format"),
        (lambda: {"A": coded(X, split=[2, 2]), "B": coded(W)}, r"at \[2, 4\], as when A"),
        (lambda: {**NT, "A": coded(DY), "B": coded(X, with_rht=True)}, "with_rht is set for only"),
        (lambda: {**NT, "A": DY, "B": X[1:]}, r"B has shape \(3, 8\).*\(4, K\)"),
        (lambda: {**NT, "A": DY, "B": X, "use_bias": True, "biases": DY[:2]}, "use_bias is True"),
        (lambda: {**NT, "A": DY, "B": X, "out": W.mT}, r"out has shape \(2, 8, 6\)"),
        (lambda: {**NT, "A": DY, "B": W[0, :4], "out": W}, "out overlaps B"),
    ],
)
def test_a_bad_grouped_argument_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        general_grouped_gemm(**{"B": W, "A": X, "group_split": [1, 3]} | changes())
    assert (W == 1).all() and (DY == 1).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: general_gemm(X, X, "RN", "RT", FP32), "usage_a is 'RN'"),
        (lambda: general_gemm(X, X, "LN", "RN", FP32), "as many rows as A has columns"),
        (lambda: general_gemm(W, qgemm.quantize(X, "fp8"), "LT", "RT", FP32), "A has .* rank 2"),
        (lambda: general_gemm(W, W.repeat(2, 1, 1), "LN", "RT", FP32), r"\(4,\). They must broad"),
        (lambda: general_gemm(W, W, "LN", "RT", FP32, X[0]), r"bias has shape \(8,\)"),
        (lambda: general_gemm_add(W[..., :6], W, W, "LN", "RT", FP32), "B has .* rank 2"),
        (lambda: general_grouped_gemm_for_grouped_tensor(W, X, [1, 3]), "B has type Tensor"),
        (lambda: out_add_biases(W, DY, [1, 1]), r"out has shape \(2, 6, 8\)"),
        (lambda: out_add_biases(X, DY[:2], [1, 3]), r"biases has shape \(2, 6\).*\(2, 8\)"),
        (lambda: out_add_biases(X, X[:2], torch.tensor([3, 2])), r"group_split\[1\] is 2"),
        (lambda: out_add_biases(X, X[:2].to("meta"), [1, 3]), "biases is on device meta"),
        (lambda: general_gemm(X, [X], "LN", "RT", FP32), "B has type list"),
        (lambda: matmul_add(X, X, DY), r"main_grad has shape \(4, 8\).*\(6, 8\)"),
        (lambda: matmul_add(W[0], qgemm.quantize(X, "fp8"), DY), "quantized along axis -1"),
        (lambda: general_gemm(X, X.to("meta"), "LN", "RT", FP32), "B is on device meta.*as A is"),
        (lambda: general_gemm(X, X, "LN", "RT", FP32, [1.0] * 4), "bias has type list"),
        (lambda: matmul_add(None, X, DY), "main_grad is None"),
        (lambda: matmul_add(W[0].to("meta"), X, DY), "main_grad is on device meta"),
        (lambda: matmul_add(W[0], X.double(), DY), "inp has dtype torch.float64"),
        (lambda: matmul_add(W[0], X, DY[1:]), "inp must have as many rows as grad_out"),
        (lambda: GroupedTensor(X).get_data("N"), "usage is 'N'"),
    ],
)
def test_a_bad_dense_argument_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_tokens_that_change_before_they_are_quantized_in_groups_are_refused():
    x = X.clone()
    operands = coded(x, split=None), coded(DY)
    x += 1
    with pytest.raises(RuntimeError, match="changed in place"):
        general_grouped_gemm(*operands, [1, 3], layout="NT", group_type=2)
