"""Tells whether a module's forward pass reads a parameter, such as `.weight`, of a layer below it.

Such a module would take 8-bit codes for the weights' values, or for the dtype to cast its input
to. The answer comes from bytecode, which needs neither an example input nor the source file.
"""

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

from torch import nn

_CONTAINERS = (nn.ModuleDict, nn.ModuleList, nn.Sequential)


class _Read(NamedTuple):
    path: str  # "a.b" for self.a.b.weight, "b" for block.b.weight, "" for layers[0].weight
    from_self: bool


def reads_weight(module: nn.Module, path: str, name: str = "weight") -> bool:
    """Whether `module` may read the parameter `name` of its descendant at the dotted `path`."""
    cls: type = type(module)
    return any(_may_reach(read, module, path) for read in _reads(cls, name))


def _may_reach(read: _Read, module: nn.Module, path: str) -> bool:
    if read.from_self:
        return path == read.path
    if read.path:
        return f".{path}".endswith(f".{read.path}")
    # A variable or an item: it may be any layer that the module holds, itself or in containers.
    for part in path.split(".")[:-1]:
        module = module.get_submodule(part)
        if not isinstance(module, _CONTAINERS):
            return False
    return True


@functools.lru_cache(maxsize=256)
def _reads(cls: type, name: str) -> frozenset[_Read]:
    return frozenset(read for code in _forward_code(cls) for read in _reads_in(code, name))


def _forward_code(cls: type) -> set[CodeType]:
    """`forward` and the methods that it leads to. Initializers read weights too, harmlessly."""
    found: set[CodeType] = set()
    pending = list(_definitions(cls, "forward"))
    while pending:
        code = pending.pop()
        if code not in found:
            found.add(code)
            pending += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
            pending += [method for name in code.co_names for method in _definitions(cls, name)]
    return found


def _definitions(cls: type, name: str) -> Iterator[CodeType]:
    """The code of a method or property in every base class, since `super()` can reach them all."""
    for base in cls.__mro__:
        member = vars(base).get(name)
        function = member.fget if isinstance(member, property) else member
        function = getattr(function, "__func__", function)
        if inspect.isfunction(function):
            for version in (function, inspect.unwrap(function)):
                if inspect.isfunction(version):
                    yield version.__code__


def _reads_in(code: CodeType, name: str) -> Iterator[_Read]:
    attributes: list[str] = []
    from_self = False
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_ATTR":
            if instruction.argval == name:
                yield _Read(".".join(attributes), from_self)
            attributes.append(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            attributes = []
            # From Python 3.13 on, one instruction may load two variables: "x, self".
            from_self = instruction.argrepr.rpartition(" ")[2] == "self"
