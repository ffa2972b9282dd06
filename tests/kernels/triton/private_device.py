"""Calls every op on a PrivateUse1 device, as torch_musa and torch_npu make, and prints the routes.

Its arguments are NAME and before|after, the latter being when qgemm is imported. It is a
script because a process names that device once. Its tensors lie in the CPU's memory, torch's own
ops on them run there, and Triton's launches do nothing.
"""

import functools
import importlib
import json
import sys
from unittest import mock

import torch
from torch.utils import _pytree, backend_registration

CPU_KERNELS = torch.DispatchKeySet(torch.DispatchKey.CPU)
_set_storage = torch.ops.aten.set_.source_Storage_storage_offset
_owners = []  # of the memory that the aliases borrow


def alias(tensor, device):
    """`tensor`'s memory, as a tensor on `device`."""
    _owners.append(tensor)
    held = tensor.untyped_storage()
    if device.type == "cpu":
        result = torch.empty(0, dtype=tensor.dtype)
    else:
        result = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    storage = torch._C._construct_storage_from_data_pointer(
        held.data_ptr(), result.device, held.nbytes()
    )
    layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
    return _set_storage.redispatch(CPU_KERNELS, result, storage, *layout)


def register(name):
    backend_registration._setup_privateuseone_for_python_backend(name)
    device, cpu = torch.device(name, 0), torch.device("cpu")

    def to_cpu(value):
        if isinstance(value, torch.Tensor):
            return alias(value, cpu)
        return cpu if isinstance(value, torch.device) else value

    def on_the_cpu(op, *args, **kwargs):
        if op.is_view:
            return op.redispatch(CPU_KERNELS, *args, **kwargs)
        if op is torch.ops.aten._copy_from.default:
            to_cpu(args[1]).copy_(to_cpu(args[0]))
            return args[1]
        # A number that stood for a tensor arrives as a number, which another overload takes.
        call = op.overloadpacket if "bitwise" in op.name() else op
        results = call(*_pytree.tree_map(to_cpu, args), **_pytree.tree_map(to_cpu, kwargs))
        if op._schema.is_mutable:
            return kwargs.get("out", args[0])
        return _pytree.tree_map_only(torch.Tensor, lambda result: alias(result, device), results)

    library = torch.library.Library("_", "IMPL")
    library.fallback(on_the_cpu, "PrivateUse1")
    # torch's own `arange` would resize an alias.
    aten = torch.library.Library("aten", "IMPL")
    aten.impl("arange", functools.partial(on_the_cpu, torch.ops.aten.arange.default), "PrivateUse1")
    return device, (library, aten)


def main(name, order):
    if order == "before":
        importlib.import_module("qgemm")
    device, _libraries = register(name)

    import triton

    import qgemm
    from qgemm._backends.triton.runtime import traits
    from tests.support.every_op import BY_OP, EVERY_OP, SMALL

    routes = []
    with mock.patch.object(triton.JITFunction, "run") as run:
        for case in EVERY_OP:
            if case is BY_OP["cutlass_sparse_compress"]:  # it is plain torch on every device
                continue
            run.reset_mock()
            for call in qgemm.explain(case.call, **case.build(SMALL, device)).calls:
                routes.append((call.op, call.backend, run.called))
    print(json.dumps({"row": traits.row(device), "routes": routes}))


if __name__ == "__main__":
    main(*sys.argv[1:])
