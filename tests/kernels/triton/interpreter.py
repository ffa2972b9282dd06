"""Runs Triton on the CPU: its interpreter, with 16-bit and FP8 arithmetic put right.

The interpreter holds bfloat16 and FP8 as raw bits, which its dot product takes for integers and
its casts round wrongly. `enable` routes both through ml_dtypes.
"""

import dataclasses
import os

import ml_dtypes
import numpy as np

_BIT_TYPES = {
    "bf16": ml_dtypes.bfloat16,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e5": ml_dtypes.float8_e5m2,
}


def enable():
    """Call before anything imports Triton, which reads the variable as it defines its library."""
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime import interpreter

    def numbers(handle):
        held_as = _BIT_TYPES.get(handle.dtype.scalar.name)
        return handle.data if held_as is None else handle.data.view(held_as).astype(np.float32)

    def convert(builder, handle, dtype, rounding=None):
        storage = interpreter._get_np_dtype(dtype.scalar)
        held_as = _BIT_TYPES.get(dtype.scalar.name, storage)
        return interpreter.TensorHandle(numbers(handle).astype(held_as).view(storage), dtype.scalar)

    def dot(builder, a, b, total, *precision):
        wide = total.data.dtype
        # It has BLAS behind it, and rounding hides that BLAS sums each row in another order.
        product = numbers(a).astype(np.float64) @ numbers(b).astype(np.float64)
        return interpreter.TensorHandle(total.data + product.astype(wide), total.dtype.scalar)

    def fma(builder, x, y, z):
        # It would round the product, which float64 holds exactly.
        total = x.data.astype(np.float64) * y.data + z.data
        return interpreter.TensorHandle(total.astype(z.data.dtype), z.dtype.scalar)

    def splat(builder, *args):
        # A scalar comparison keeps its operands' type, so its mask would become integers.
        result = plain_splat(builder, *args)
        if any(
            isinstance(arg, interpreter.TensorHandle) and arg.data.dtype == bool for arg in args
        ):
            return interpreter.TensorHandle(result.data.astype(bool), interpreter.tl.int1)
        return result

    def store(builder, pointers, value, *rest):
        # Triton 3.2 lets numpy widen a cumsum of int32, and would store eight bytes of each.
        data = value.data.astype(interpreter._get_np_dtype(value.dtype.scalar), copy=False)
        return plain_store(builder, pointers, interpreter.TensorHandle(data, value.dtype), *rest)

    builder = interpreter.InterpreterBuilder
    plain_store, builder.create_masked_store = builder.create_masked_store, store
    plain_splat, builder.create_splat = builder.create_splat, splat
    builder.cast_impl = builder.create_fp_to_fp = convert
    builder.create_dot, builder.create_fma = dot, fma
    # It works out whether each int32 sum overflows, and then ignores the answer.
    running = interpreter.interpreter_builder
    running.options = dataclasses.replace(running.options, sanitize_overflow=False)
    _patch_once_a_launch(interpreter)
    if not hasattr(interpreter.InterpretedFunction, "run"):
        _share_run(interpreter.InterpretedFunction)


def _share_run(kind):
    """Triton 3.2 gives each function a `run` of its own, which tests could not patch."""
    initialise = kind.__init__

    def without_run(function, *args, **kwargs):
        initialise(function, *args, **kwargs)
        function.own_run = vars(function).pop("run")

    kind.__init__ = without_run
    kind.run = lambda function, *args, **kwargs: function.own_run(*args, **kwargs)


def _patch_once_a_launch(interpreter):
    """The interpreter patches the language at every call of a device function, which is slow."""
    launch, patched = interpreter.GridExecutor.__call__, set()

    def fresh_launch(executor, *args, **kwargs):
        patched.clear()
        return launch(executor, *args, **kwargs)

    def call(function, *args, **kwargs):
        if function.fn.__module__ not in patched:
            patched.add(function.fn.__module__)
            interpreter._patch_lang(function.fn)
        return function.rewrite()(*args, **kwargs)

    interpreter.GridExecutor.__call__ = fresh_launch
    interpreter.InterpretedFunction.__call__ = call
