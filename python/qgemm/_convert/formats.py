"""Which format each layer gets, where `format` maps patterns of names to formats."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from qgemm._core import checks
from qgemm._core.formats import SCHEMES

Formats = str | Mapping[str, str | None]


def format_patterns(format: Formats) -> dict[str, str | None]:
    """`format` as a checked mapping. `"*"` goes last, so that it hides no other pattern."""
    if not isinstance(format, Mapping):
        checks.one_of("format", format, tuple(SCHEMES))
        return {"*": format}
    if not any(format.values()) or not all(isinstance(pattern, str) for pattern in format):
        raise ValueError(
            f"format is {format!r}. It must be a format, or map patterns of names to formats, "
            "such as {'experts': 'w4a16', '*': 'fp8'}."
        )
    for pattern, name in format.items():
        checks.one_of(f"format[{pattern!r}]", name, (*SCHEMES, None))
    return dict(sorted(format.items(), key=lambda item: item[0] == "*"))


def format_of(patterns: Mapping[str, str | None], names: Iterable[str]) -> str | None:
    """That of the first pattern to match the end of one of a layer's names. None is floats."""
    splits = [name.split(".") for name in names]
    ends = [".".join(parts[depth:]) for parts in splits for depth in range(len(parts))]
    matching = (key for key in patterns if any(fnmatchcase(end, key) for end in ends))
    return next((patterns[key] for key in matching), None)
