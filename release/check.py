"""Checks the installed manylinux wheel beside the installed CUDA build of torch. It needs no GPU.

A wheel holds a C++ runtime of its own, so most checks are of what passes between it and torch's.
"""

import ctypes
import importlib
import unittest

import torch

import qgemm
from qgemm._backends import native


class InstalledWheel(unittest.TestCase):
    def test_the_library_loads_without_starting_cuda(self) -> None:
        self.assertIsNone(native.load())
        self.assertFalse(torch.cuda.is_initialized())

    def test_a_native_error_keeps_its_type_and_message(self) -> None:
        with self.assertRaisesRegex(ValueError, "the device is not a Hopper card"):
            torch.ops.qgemm_hopper.device_clusters(-1)

    def test_torchs_runtime_counts_a_native_error_as_caught(self) -> None:
        uncaught_exceptions = ctypes.CDLL("libstdc++.so.6")._ZSt19uncaught_exceptionsv
        with self.assertRaises(ValueError):
            torch.ops.qgemm_hopper.device_clusters(-1)
        self.assertEqual(uncaught_exceptions(), 0)

    def test_a_call_that_the_library_declines_gets_pythons_error(self) -> None:
        # Under this key even CPU tensors start in C++.
        cuda = torch.DispatchKeySet(torch.DispatchKey.CUDA)
        quantize = torch.ops.qgemm.dynamic_scaled_fp8_quant.default
        with self.assertRaisesRegex(ValueError, "^result is None. It must be a tensor"):
            quantize.redispatch(cuda, None, torch.ones(2, 16), torch.ones(1))

    def test_the_planner_writes_numbers_to_a_stream_and_raises(self) -> None:
        plan = importlib.import_module("qgemm._plan")
        problem = plan.Problem(16, 4096, 4096)
        device = plan.Device([132 // size for size in range(1, 9)])
        self.assertRegex(str(plan.choose(problem, device)), r"\d+ stages, \d+ CTAs")
        with self.assertRaisesRegex(ValueError, "no plan for this GEMM matches the pin"):
            plan.choose(problem, device, plan.Pin(split=99))

    def test_it_computes_on_the_cpu(self) -> None:
        weight = qgemm.quantize(torch.full((8, 16), 448.0), "fp8")
        result = qgemm.linear(torch.full((2, 16), 448.0), weight.data, weight.scales)
        self.assertTrue(result.eq(16 * 448**2).all())


if __name__ == "__main__":
    unittest.main()
