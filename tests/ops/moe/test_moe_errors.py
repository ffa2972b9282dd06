"""Bad arguments to the grouped GEMMs and the MoE layer. test_errors.py tries every dtype."""

import pytest
import torch

from tests.support.expert_cases import (
    GROUPED_BF16,
    GROUPED_BLOCK,
    GROUPED_FP8,
    MOE_BF16,
    MOE_BLOCK,
    MOE_FP8,
    PROBLEMS,
    Layer,
)
from tests.support.mixed_cases import MOE_MXFP4
from tests.support.operands import BF16, E4M3, E5M2, FP16, FP32, INT8, is_poisoned

SHAPE = (5, 144, 272)


def label(value):
    return getattr(value, "name", str(value))


def assert_refused(case, changes, message):
    """Each change is a new value, or a function of the old one."""
    arguments = case.build(SHAPE, "cpu")
    changes = {
        name: new(arguments[name]) if callable(new) else new for name, new in changes.items()
    }
    with pytest.raises(ValueError, match=message):
        case.call(**arguments | changes)
    assert all(is_poisoned(arguments[name]) for name in case.writes)


@pytest.mark.parametrize(
    ("case", "name", "shape"),
    [
        (GROUPED_FP8, "a", (1, 5, 272)),
        (GROUPED_FP8, "b", (272, 144)),
        (GROUPED_FP8, "b", (4, 144, 272)),
        (GROUPED_FP8, "offsets", (5,)),
        (GROUPED_FP8, "offsets", (4, 1)),
        (GROUPED_FP8, "out", (4, 144)),
        (GROUPED_FP8, "a_scales", (4,)),
        (GROUPED_FP8, "b_scales", (144,)),
        (GROUPED_FP8, "bias", (144,)),
        (GROUPED_BLOCK, "a_scales", (3, 5)),
        (GROUPED_BLOCK, "b_scales", (4, 2, 3)),
        (PROBLEMS, "a_tensors", (272,)),
        (PROBLEMS, "b_tensors", (4, 144, 256)),
        (PROBLEMS, "out_tensors", (5, 272)),
        (PROBLEMS, "a_scales", (5, 3)),
        (PROBLEMS, "b_scales", (144,)),
        (PROBLEMS, "expert_offsets", (3,)),
        (PROBLEMS, "problem_sizes", (3, 4)),
        (PROBLEMS, "c_strides", (1,)),
        (MOE_FP8, "x", (5, 256)),
        (MOE_FP8, "x", (1, 5, 272)),
        (MOE_FP8, "w13", (288, 272)),
        (MOE_FP8, "w13", (3, 289, 272)),
        (MOE_FP8, "w2", (3, 144, 272)),
        (MOE_FP8, "w13_scales", (3, 144)),
        (MOE_FP8, "w2_scales", (272,)),
        (MOE_FP8, "w13_bias", (3, 144)),
        (MOE_FP8, "w2_bias", (272,)),
        (MOE_FP8, "topk_ids", (10,)),
        (MOE_FP8, "topk_ids", (6, 2)),
        (MOE_FP8, "topk_weights", (5, 3)),
        (MOE_BLOCK, "w2_scales", (3, 2, 3)),
        (MOE_MXFP4, "x", (5, 136)),
        (MOE_MXFP4, "w2", (3, 272, 144)),
        (MOE_MXFP4, "w2", (272,)),
        (MOE_MXFP4, "w13_scales", (3, 288, 8)),
        (MOE_MXFP4, "w2_scales", (3, 272)),
    ],
    ids=label,
)
def test_an_argument_of_a_wrong_shape_is_named(case, name, shape):
    assert_refused(case, {name: lambda old: old.new_empty(shape)}, f"^{name} has shape")


def to(dtype):
    return lambda old: old.float().to(dtype)


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        (GROUPED_FP8, {"b": to(INT8)}, "^b has dtype torch.int8.*to match a"),
        (GROUPED_BF16, {"b": to(FP16)}, "^b has dtype torch.float16.*to match a"),
        (GROUPED_BF16, {"a": to(FP32)}, "^a has dtype torch.float32"),
        (GROUPED_BF16, {"b_scales": torch.ones(4)}, "^b_scales is given. It must be None"),
        (GROUPED_FP8, {"a_scales": None}, "^a_scales is None. It must be a tensor"),
        (GROUPED_FP8, {"out": None, "out_dtype": E4M3}, "^out_dtype is"),
        (GROUPED_BLOCK, {"a": to(INT8), "b": to(INT8)}, "^a has dtype torch.int8.*block scales"),
        (GROUPED_BLOCK, {"a_scales": torch.ones(5, 1)}, "only one holds block scales"),
        (MOE_FP8, {"x": to(FP32)}, "^x has dtype torch.float32"),
        (MOE_FP8, {"w2": to(E5M2)}, "^w2 has dtype .*to match w13"),
        (MOE_BF16, {"x": to(FP16)}, "^w13 has dtype torch.bfloat16"),
        (MOE_FP8, {"w13": to(BF16), "w2": to(BF16)}, "^w13_scales is given"),
        (MOE_FP8, {"w2_scales": None}, "^w2_scales is None"),
        (MOE_BLOCK, {"w13": to(INT8), "w2": to(INT8)}, "^w13 has dtype torch.int8.*block scales"),
        (MOE_BLOCK, {"w2_scales": torch.ones(3)}, "only one holds block scales"),
        (MOE_MXFP4, {"w2": to(E4M3)}, "^w2 has dtype .*to match w13"),
        (MOE_MXFP4, {"w13_scales": to(FP32)}, "^w13_scales has dtype torch.float32.*MXFP4"),
        (MOE_MXFP4, {"w2_scales": None}, "^w2_scales is None.*MXFP4"),
        (MOE_FP8, {"expert_map": torch.ones(5)}, "^expert_map has dtype"),
        (MOE_FP8, {"expert_map": torch.ones(5, 1).int()}, "^expert_map has shape"),
        (MOE_FP8, {"topk_ids": lambda ids: ids[:1, :1].expand(5, 2**29)}, r"at most 2\^31"),
        (Layer("relu", activation="relu"), {}, "^activation is 'relu'.*'swiglu_oai'"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_arguments_that_do_not_go_together_are_refused(case, changes, message):
    assert_refused(case, changes, message)


def test_an_int8_layer_whose_sums_could_overflow_is_refused():
    case = Layer("int8", INT8, experts=2)
    with pytest.raises(ValueError, match=r"^w13 has K = 131072"):
        case.call(**case.build((1, 1, 2**17), "cpu"))
