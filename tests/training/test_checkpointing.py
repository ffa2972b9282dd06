"""Checkpointing gives the bits of the same passes without it, wherever backward runs."""

import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from qgemm import training
from qgemm.training import Recipe, autocast
from tests.support.operands import Draw

FP8, MXFP4 = Recipe("fp8"), Recipe("mxfp4")
each_kind = pytest.mark.parametrize("reentrant", [False, True])


def directly(function, *arguments):
    return function(*arguments)


def in_a_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


@pytest.fixture
def model(device):
    torch.manual_seed(0)
    layers = nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 32), nn.GELU()
    return training.convert(nn.Sequential(*layers).to(device))


def assert_changes_nothing(model, reentrant, step, checkpoint=checkpoint):
    """`step(run, x)` runs both passes, with `run(function, x)` for what may be recomputed."""
    gradients = []
    for run in (directly, functools.partial(checkpoint, use_reentrant=reentrant)):
        x = Draw().normal(40, 32).to(model[0].weight.device).requires_grad_()
        model.zero_grad()
        step(run, x)
        gradients.append([each.grad for each in (x, *model.parameters()) if each.requires_grad])
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@each_kind
@pytest.mark.parametrize("where", [directly, in_a_thread])
@pytest.mark.parametrize(
    ("forward", "backward"), [(FP8, FP8), (FP8, None), (FP8, MXFP4), (None, FP8)]
)
@pytest.mark.parametrize("function", [checkpoint, training.checkpoint], ids=["torch", "qgemm"])
def test_it_recomputes_under_the_forward_recipe(
    model, function, reentrant, where, forward, backward
):
    def step(run, x):
        with autocast(forward):
            loss = run(model, x).square().sum()
        where(autocast(backward)(loss.backward))

    assert_changes_nothing(model, reentrant, step, function)


@each_kind
@pytest.mark.parametrize("block", [None, MXFP4])
def test_a_bound_recipe_is_recomputed_as_it_ran(model, reentrant, block):
    """One pass runs in a block and one outside, and so does their backward pass."""

    def step(run, x):
        for backward in (directly, autocast(block)(directly)):
            with autocast(block):
                inside = run(model, x)
            backward(inside.square().sum().backward)
            backward(run(model, x).square().sum().backward)

    assert_changes_nothing(training.convert(model, recipe=FP8), reentrant, step)


class Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, x):
        ctx.function = function
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.function(x).backward(grad)
        return None, x.grad


def another_librarys(function, x, use_reentrant):
    """The two ways in which DeepSpeed and Megatron recompute."""
    if use_reentrant:
        return Recomputed.apply(function, x)
    saved, count = [], itertools.count()

    def unpack(index):
        if not saved:
            with torch.enable_grad(), saved_tensors_hooks(lambda t: saved.append(t.detach()), id):
                function(x)
        return saved[index]

    with saved_tensors_hooks(lambda _: next(count), unpack):
        return function(x)


@each_kind
@pytest.mark.parametrize("where", [directly, in_a_thread])
@pytest.mark.parametrize(("forward", "backward"), [(FP8, None), (FP8, MXFP4), (None, FP8)])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_another_library_recomputes_under_it(
    model, is_compiled, reentrant, where, forward, backward
):
    def step(run, x):
        with autocast(forward):
            loss = run(function, x).square().sum()
        where(autocast(backward)(loss.backward))

    torch.compiler.reset()
    function = torch.compile(model, fullgraph=True, backend="aot_eager") if is_compiled else model
    assert_changes_nothing(model, reentrant, step, another_librarys)


@each_kind
@pytest.mark.parametrize("function", [checkpoint, another_librarys], ids=["torch", "another"])
def test_it_does_so_around_a_graph_break(model, reentrant, function):
    block = torch.compiler.disable(lambda x: model(x))

    def step(run, x):
        torch.compiler.reset()
        with autocast(FP8):
            loss = torch.compile(lambda x: run(block, x + 1), backend="eager")(x).square().sum()
        loss.backward()

    assert_changes_nothing(model, reentrant, step, function)


@each_kind
@pytest.mark.parametrize("where", [directly, in_a_thread])
def test_each_forward_pass_keeps_its_own_recipe(model, reentrant, where):
    def step(run, x):
        for recipe in (FP8, None, MXFP4):
            x = where(autocast(recipe)(run), model, x)
        x.square().sum().backward()

    model.requires_grad_(False)  # a sum of three weight gradients would depend on their order
    assert_changes_nothing(model, reentrant, step)


@each_kind
def test_checkpoints_and_recipes_nest(model, reentrant):
    def step(run, x):
        def block(x):
            x = model[:2](x)
            with autocast(MXFP4):
                return run(model[2:], x)

        with autocast(FP8):
            loss = run(block, x).square().sum()
        loss.backward()

    assert_changes_nothing(model, reentrant, step)


@each_kind
def test_a_compiled_model_is_recomputed_under_it_too(model, reentrant):
    def step(run, x):
        with autocast(FP8):
            loss = run(compiled, x).square().sum()
        loss.backward()

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_changes_nothing(model, reentrant, step)


@each_kind
def test_a_recomputation_leaves_no_recipe_in_force(model, reentrant, device):
    x = torch.ones(4, 32, device=device, requires_grad=True)
    plain = model(x)
    autocast(MXFP4)(checkpoint)(model, x, use_reentrant=reentrant).sum().backward()
    assert torch.equal(model(x), plain)


@each_kind
def test_transformers_recomputes_under_it(reentrant, device):
    def gradients():
        model.zero_grad()
        with autocast(FP8):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        return [parameter.grad for parameter in model.model.layers.parameters()]

    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "vocab_size": 64}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, attn_implementation="eager")
    model = training.convert(transformers.LlamaForCausalLM(config).to(device))
    ids = torch.arange(24, device=device)[None]
    expected = gradients()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(gradients(), expected)
