"""`addmm` beside `torch.addmm` and float64: its two paths, its bias and its gradients."""

import dataclasses
import random

import pytest
import torch

import qgemm
from tests.support import oracles
from tests.support.addmm_cases import ADDMM, ADDMM_FLOAT32, Addmm, exact_addmm
from tests.support.cases import OPS, each
from tests.support.operands import (
    BF16,
    E4M3,
    E5M2,
    FP16,
    FP32,
    Draw,
    is_poisoned,
    map_tensors,
    place,
    poisoned,
)

ALIGNED = (72, 136, 200)
INPUTS = ("bias", "mat1", "mat2")


def kernel_of(case, arguments):
    (call,) = qgemm.explain(case.verify, arguments).calls
    return call.kernels[0]


def verify_with_gradients(bias, mat1, mat2, **scalars):
    result = qgemm.addmm(bias, mat1, mat2, **scalars)
    oracles.assert_rounded_once(result, *exact_addmm(bias, mat1, mat2, **scalars))
    grad = Draw().normal(*result.shape).to(result)
    found = torch.autograd.grad(result, (bias, mat1, mat2), grad)

    exact = [each.detach().double().requires_grad_() for each in (bias, mat1, mat2)]
    wanted = torch.autograd.grad(torch.addmm(*exact, **scalars), exact, grad.double())
    alpha, beta = scalars.get("alpha", 1), scalars.get("beta", 1)
    relative = (grad.numel() + 2) * oracles.ROUNDOFF
    errors = [
        abs(beta) * relative * grad.double().abs().sum_to_size(bias.shape),
        exact_addmm(bias, grad, mat2.t(), 0, alpha)[1],
        exact_addmm(bias, mat1.t(), grad, 0, alpha)[1],
    ]
    for each_gradient in zip(found, wanted, errors, strict=True):
        oracles.assert_rounded_once(*each_gradient)


def test_torchs_own_samples_pass_forward_and_backward(backend):
    from torch.testing._internal.common_methods_invocations import op_db

    samples = [
        sample
        for info in op_db
        if info.name == "addmm"
        for dtype in (FP32, FP16, BF16)
        for sample in info.sample_inputs(backend.device, dtype, requires_grad=True)
    ]
    assert len(samples) >= 24
    for sample in samples:
        verify_with_gradients(sample.input, *sample.args, **sample.kwargs)


@each([ADDMM, ADDMM_FLOAT32])
def test_gradients_of_random_operands(backend, case):
    arguments = case.build(ALIGNED, backend.device, exact=False)
    verify_with_gradients(
        *(arguments[name].requires_grad_() for name in INPUTS), beta=3, alpha=-0.7
    )


@pytest.mark.parametrize("shape", [(), (2,), (1, 2), (257, 1), (257, 2)], ids=str)
@pytest.mark.parametrize(
    ("dtype", "bias_dtype", "beta"),
    [(BF16, FP32, 1), (BF16, FP32, 257), (FP16, FP32, 1), (FP16, FP16, 0.25), (FP16, FP16, 0)],
    ids=str,
)
def test_the_bias_gradient_is_rounded_only_to_its_own_dtype(device, dtype, bias_dtype, beta, shape):
    # A column sums to 257 * 256, which bfloat16 rounds and float16 cannot hold.
    grad = torch.full((257, 2), 256, dtype=dtype, device=device)
    bias = torch.zeros(shape, dtype=bias_dtype, device=device, requires_grad=True)
    qgemm.addmm(bias, grad, grad[:2], beta=beta).backward(grad)
    oracles.assert_same(bias.grad, (beta * grad.double().sum_to_size(shape)).to(bias_dtype))


def test_a_gradient_has_a_gradient():
    arguments = ADDMM_FLOAT32.build((3, 4, 5), "cpu")
    inputs = [arguments[name].requires_grad_() for name in INPUTS]

    def second(addmm):
        first = torch.autograd.grad(
            addmm(*inputs, alpha=2).square().sum(), inputs, create_graph=True
        )
        return torch.autograd.grad(sum(each.sum() for each in first), inputs)

    assert all(map(torch.equal, second(qgemm.addmm), second(torch.addmm)))


@pytest.mark.parametrize("name", INPUTS)
def test_one_input_alone_may_need_a_gradient(name):
    arguments = ADDMM_FLOAT32.build((3, 4, 5), "cpu")
    arguments[name].requires_grad_()
    ours, torchs = (
        torch.autograd.grad(addmm(*arguments.values()).sum(), arguments[name])[0]
        for addmm in (qgemm.addmm, torch.addmm)
    )
    assert torch.equal(ours, torchs)


@pytest.mark.parametrize("layout", ["rr", "rc", "cr", "cc"])
@pytest.mark.parametrize("shape", [ALIGNED, (67, 131, 203)], ids=["aligned", "odd"])
def test_each_layout_is_read_in_place(backend, layout, shape):
    case = Addmm(layout, FP16, layout)
    kernel = kernel_of(case, case.build(shape, backend.device, exact=False))
    if backend.name != "reference":
        from qgemm._backends.triton.runtime import traits

        described = shape == ALIGNED and traits.of(backend.device).descriptors
        assert kernel.startswith("addmm_by_descriptors" if described else "addmm_by_pointers")


@pytest.mark.parametrize(
    ("layout", "dtypes"),
    [
        ("rc", (E4M3, E4M3, BF16)),
        ("rc", (E5M2, E4M3, E4M3)),
        ("rr", (E4M3, E5M2, FP32)),
        ("cr", (E5M2, E5M2, E5M2)),
        ("cc", (E4M3, E4M3, FP16)),
    ],
    ids=str,
)
@pytest.mark.parametrize("shape", [(80, 144, 272), (67, 131, 203)], ids=["aligned", "odd"])
def test_fp8_operands_give_the_dtype_of_the_bias(backend, layout, dtypes, shape):
    case = Addmm("fp8", dtypes[0], layout, "mn", 0.5, -8, (), None, *dtypes[1:])
    case.verify(case.build(shape, backend.device))


def test_an_out_of_fp8_operands_keeps_its_dtype_and_may_be_the_bias(backend):
    case = Addmm("fp8", E4M3, bias="mn")
    arguments = case.build((40, 48, 64), backend.device)
    wide = torch.empty_like(arguments["out"], dtype=FP32)
    dataclasses.replace(case, out=FP32).verify(arguments | {"out": wide})
    out = arguments["out"].copy_(arguments["bias"])
    case.check(arguments, case.call(**arguments | {"bias": out}))


def test_a_long_sum_of_fp8_keeps_its_small_terms(backend):
    ones = torch.ones(16, 2**15, device=backend.device).to(E4M3)
    result = qgemm.addmm(torch.ones((), device=backend.device), ones, ones.t())
    assert (result == 2**15 + 1).all()


def test_beside_fp8_operands_only_the_bias_has_a_gradient(device):
    bias, mat1, mat2 = Addmm("fp8", E4M3, writes=(), out=FP32).build((3, 16, 32), device).values()
    result = qgemm.addmm(bias.requires_grad_(), mat1, mat2, beta=2)
    oracles.assert_same(torch.autograd.grad(result.sum(), bias)[0], torch.full((16,), 6.0))
    with pytest.raises(NotImplementedError, match="no gradient for mat1"):
        qgemm.addmm(bias, mat1.requires_grad_(), mat2).sum().backward()


@pytest.mark.parametrize("kernel", ["descriptors", "pointers"])
@pytest.mark.parametrize("dtype", [BF16, FP32, E4M3], ids=str)
@pytest.mark.parametrize("shape", [(48, 64, 80), (1, 35, 41)], ids=["aligned", "odd"])
def test_the_kernel_that_is_asked_for_runs_whatever_the_layouts(backend, kernel, dtype, shape):
    case = Addmm(kernel, dtype, "rr", kernel=kernel)
    arguments = case.build(shape, backend.device)
    if backend.name == "reference":
        case.verify(arguments)
        return
    from qgemm._backends.triton.runtime import traits

    if kernel == "pointers" or traits.of(backend.device).descriptors:
        assert kernel_of(case, arguments).startswith(f"addmm_by_{kernel}")
    else:
        with pytest.raises(ValueError, match=r"^kernel is 'descriptors', but"):
            case.call(**arguments)


def test_a_column_major_out_is_written_in_place(backend):
    arguments = ADDMM.build(ALIGNED, backend.device)
    ADDMM.verify(arguments | {"out": place(arguments["out"], "transposed")})


@pytest.mark.parametrize("bias", ["", "1", "n", "1n", "m1", "11", "mn"])
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_any_bias_that_broadcasts_is_added_along_its_axis(backend, dtype, bias):
    case = Addmm(bias, dtype, bias=bias)
    case.verify(case.build((40, 40, 40), backend.device))


def test_a_float32_bias_is_added_before_the_one_rounding(backend):
    arguments = ADDMM.build(ALIGNED, backend.device)
    ADDMM.verify(arguments | {"bias": Draw().normal(ALIGNED[1]).to(backend.device)})


@each([ADDMM, ADDMM_FLOAT32])
def test_a_beta_of_zero_keeps_the_bias_out(backend, case):
    arguments = case.build(ALIGNED, backend.device)
    arguments["bias"].fill_(torch.nan)
    (result,) = dataclasses.replace(case, beta=0).verify(arguments)
    assert result.isfinite().all()


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_out_may_be_the_bias(backend, dtype):
    case = Addmm("in_place", dtype, bias="mn")
    arguments = case.build(ALIGNED, backend.device)
    out = arguments["out"].copy_(arguments["bias"])
    results = case.call(**arguments | {"bias": out[:]})
    assert results[0] is out
    case.check(arguments, results)
    with pytest.raises(ValueError, match="out overlaps bias"):
        case.call(**arguments | {"bias": out[0]})


@pytest.mark.parametrize("seed", range(6))
def test_drawn_shapes_and_values(backend, seed):
    pick = random.Random(seed)
    layout, bias = pick.choice(["rr", "rc", "cr", "cc"]), pick.choice(["n", "m1", "mn"])
    scalars = (pick.uniform(-2, 2), pick.uniform(-2, 2))
    case = Addmm("drawn", pick.choice([BF16, FP16, FP32]), layout, bias, *scalars)
    grain = pick.choice([1, 8])
    shape = [grain * pick.randint(1, 200 // grain) for _ in range(3)]
    case.verify(case.build(shape, backend.device, seed, exact=False))


def test_autocast_lowers_it_as_it_does_torchs(device):
    arguments = ADDMM_FLOAT32.build((40, 40, 40), device)
    with torch.autocast(device.type, BF16):
        (result,) = ADDMM_FLOAT32.call(**arguments)
    lowered = map_tensors(lambda tensor: tensor.to(BF16), arguments)
    dataclasses.replace(ADDMM_FLOAT32, dtype=BF16).check(lowered, [result])


def test_the_op_has_torchs_defaults_and_an_out_overload(backend):
    case = dataclasses.replace(ADDMM, beta=1, alpha=1)
    arguments = case.build(ALIGNED, backend.device)
    *inputs, out = arguments.values()
    case.check(arguments, [OPS.addmm(*inputs)])
    assert OPS.addmm(*inputs, beta=ADDMM.beta, alpha=ADDMM.alpha, out=out) is out
    ADDMM.check(arguments, [out])


def test_out_cannot_spoil_a_gradient_unnoticed():
    bias, mat1, mat2 = ADDMM_FLOAT32.build((4, 4, 4), "cpu").values()
    out = poisoned(4, 4, dtype=FP32)
    with pytest.raises(ValueError, match=r"^mat1 requires grad"):
        qgemm.addmm(bias, mat1.requires_grad_(), mat2, out=out)
    assert is_poisoned(out)
    loss = (mat1 * out).sum()
    with torch.no_grad():
        qgemm.addmm(bias, mat1, mat2, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mat1": torch.ones(5)}, "^mat1 has shape.*rank 2"),
        ({"mat2": torch.ones(4, 4)}, r"^mat2 has shape.*\(5, N\)"),
        ({"mat2": torch.ones(5)}, "^mat2 has shape"),
        ({"mat2": torch.ones(5, 4).half()}, "^mat2 has dtype.*as mat1 is"),
        ({"bias": torch.ones(3)}, r"^bias has shape.*broadcasts to \(3, 4\)"),
        ({"bias": torch.ones(1, 3, 4)}, "^bias has shape"),
        ({"out": torch.ones(4, 3)}, "^out has shape"),
        ({"out": torch.ones(3, 4).half()}, "^out has dtype"),
        ({"alpha": 1j}, "^alpha is 1j"),
        ({"kernel": "tma"}, "^kernel is 'tma'.*'descriptors' or 'pointers'"),
        ({"mat1": torch.ones(3, 5).to(E4M3)}, "^mat2 has dtype.*float8_e5m2, as mat1 is"),
        ({"bias": torch.ones(4).to(E4M3)}, "^bias has dtype"),
    ],
)
def test_a_bad_argument_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        qgemm.addmm(**ADDMM_FLOAT32.build((3, 4, 5), "cpu") | changes)
