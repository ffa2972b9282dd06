"""public.txt lists the interface that releases keep. `python -m tests.test_public` prints it.

A new name or optional argument is a new line, or the end of one. Any other change breaks callers.
"""

import argparse
import inspect
from pathlib import Path

import torch

import qgemm
from qgemm._cli.arguments import grammar

MODULES = (qgemm, qgemm.hf, qgemm.nn, qgemm.sparse, qgemm.training)


def signature(function):
    """Without annotations, which each version of Python prints in its own way."""
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(bare))


def is_ours(thing):
    return thing.__module__.partition(".")[0] == "qgemm"


def python_names(module):
    for name in sorted(module.__all__):
        thing, path = getattr(module, name), f"{module.__name__}.{name}"
        yield path + signature(thing) if callable(thing) else path
        if inspect.isclass(thing):
            base = next(base for base in thing.__mro__ if not is_ours(base))
            if issubclass(base, torch.nn.Module):
                yield f"{path} is a torch.nn.{base.__name__}"
            members = {key for base in filter(is_ours, thing.__mro__) for key in vars(base)}
            for key in sorted(members):
                if not key.startswith("_") and callable(method := getattr(thing, key)):
                    yield f"{path}.{key}{signature(method)}"


def schema_argument(argument):
    written = "!" if argument.alias_info and argument.alias_info.is_write else ""
    default = f"={argument.default_value!r}" if argument.has_default_value() else ""
    keyword = "*, " if argument.kwarg_only else ""
    return f"{keyword}{argument.real_type}{written} {argument.name}{default}".strip()


def schemas():
    for qualified in sorted(torch._C._dispatch_get_all_op_names()):
        namespace, _, full_name = qualified.partition("::")
        if namespace == "qgemm" and not full_name.startswith("_"):
            name, _, overload = full_name.partition(".")
            schema = getattr(getattr(torch.ops.qgemm, name), overload or "default")._schema
            taken, returned = (
                ", ".join(map(schema_argument, part)) for part in (schema.arguments, schema.returns)
            )
            yield f"torch.ops.qgemm.{full_name}({taken}) -> ({returned})"


def flags(parser):
    yield parser.prog
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from flags(command)
        elif not isinstance(action, argparse._HelpAction):
            value = f"{{{','.join(action.choices)}}}" if action.choices else action.metavar
            words = [parser.prog, *action.option_strings, value, action.nargs == "+" and "..."]
            if action.default not in (None, argparse.SUPPRESS):
                words.append(f"(default {action.default})")
            yield " ".join(filter(None, words))


def listing():
    parts = (*map(python_names, MODULES), schemas(), flags(grammar()))
    return "\n\n".join("\n".join(part) for part in parts)


def test_the_interface_is_the_listed_one():
    assert listing().splitlines() == Path(__file__).with_name("public.txt").read_text().splitlines()


def test_every_module_that_is_not_listed_is_private():
    root = Path(qgemm.__file__).parent
    paths = (path.relative_to(root.parent).with_suffix("") for path in root.rglob("*.py"))
    names = {".".join(path.parts).removesuffix(".__init__") for path in paths}
    assert {name for name in names if "._" not in name} == {module.__name__ for module in MODULES}


if __name__ == "__main__":
    print(listing())
