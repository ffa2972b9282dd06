"""What the commands print: errors and tables."""

from collections.abc import Sequence


class CommandError(Exception):
    """A fault in what the user asked for. It is shown as one line, without a traceback."""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def table(rows: Sequence[Sequence[str]]) -> str:
    """Align the first column to the left, and the others, which hold figures, to the right."""
    label_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([label.ljust(label_width), *map(str.rjust, cells, widths)]).rstrip()
        for label, *cells in rows
    )
