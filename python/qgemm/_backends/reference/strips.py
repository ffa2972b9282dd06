"""Cuts work into strips, so that float32 copies of 8-bit operands stay small."""

STRIP_ELEMENTS = 2**24  # 64 MiB in float32


def strips(length: int, width: int, multiple: int = 1) -> list[slice]:
    """Slices that cover `length` lines of `width` elements, each starting on a `multiple`."""
    step = max(STRIP_ELEMENTS // max(width * multiple, 1), 1) * multiple
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]
