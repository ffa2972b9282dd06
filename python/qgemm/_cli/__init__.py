"""The `qgemm` command."""

import importlib
import sys
from collections.abc import Sequence

import torch

from qgemm._cli.arguments import grammar
from qgemm._cli.console import CommandError, first_line

_INTERRUPTED = 130  # the shell's status for Ctrl-C


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    arguments = grammar().parse_args(argv)
    try:
        # Each command is imported when it is asked for, as each needs different extras.
        importlib.import_module(f"qgemm._cli.{arguments.command}").run(arguments)
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        message = f"this needs {package}: pip install {package}" if package else first_line(error)
    except (CommandError, OSError, torch.OutOfMemoryError) as error:
        message = first_line(error)
    except KeyboardInterrupt:
        return _INTERRUPTED
    else:
        return 0
    print(f"qgemm {arguments.command}: {message}", file=sys.stderr)
    return 1
