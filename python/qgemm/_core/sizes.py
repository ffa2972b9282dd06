"""Arithmetic on sizes."""

ALIGNMENT = 16  # bytes: of the widest load, and of the rows that TMA or a descriptor follows
STRIP_ELEMENTS = 2**24  # 64 MiB in float32


def ceil_div(size: int, step: int) -> int:
    return (size + step - 1) // step


def aligned(count: int, itemsize: int = 1) -> int:
    """The stride, in elements, that starts each run of `count` on `ALIGNMENT` bytes."""
    return count + -count % (ALIGNMENT // itemsize)


def strips(rows: int, width: int, multiple: int = 1) -> list[slice]:
    """Slices of `rows`, each starting on a `multiple`, whose float32 copies stay small."""
    step = max(STRIP_ELEMENTS // max(width * multiple, 1), 1) * multiple
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]
