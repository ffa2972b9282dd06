"""Builds seeded tensors on the CPU, and lays them out in memory in awkward ways."""

import dataclasses
import operator

import torch

E4M3, E5M2, INT8 = torch.float8_e4m3fn, torch.float8_e5m2, torch.int8
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32

POISON = 0xFF  # a NaN in every float dtype, and -1 in the integer ones
_GUARD = 256  # elements on each side of a placed tensor; a multiple of every alignment


def blocks(size, block=128):
    return -(-size // block)


class Draw:
    """A seeded source. With `exact`, FP8 codes are integers so small that no sum of them rounds."""

    def __init__(self, seed=0, exact=True):
        self.generator = torch.Generator().manual_seed(seed)
        self.exact = exact

    def normal(self, *shape, dtype=FP32):
        return torch.randn(shape, generator=self.generator).to(dtype)

    def integers(self, low, high, *shape, dtype=torch.int32):
        return torch.randint(low, high + 1, shape, generator=self.generator, dtype=dtype)

    def scales(self, *shape):
        """Spread over a factor of 16, so that a scale taken from the wrong place shows."""
        return 2 ** (4 * torch.rand(shape, generator=self.generator) - 8)

    def codes(self, rows, columns, dtype):
        if dtype == INT8:
            return self.integers(-128, 127, rows, columns, dtype=INT8)
        if self.exact:
            return self.integers(-2, 2, rows, columns).float().to(dtype)
        return (16 * self.normal(rows, columns)).to(dtype)

    def activations(self, rows, columns, dtype):
        """Off-centre values, of another size in each row."""
        return ((self.normal(rows, columns) + 0.5) * 64 * self.scales(rows, 1)).to(dtype)


def raw(tensor):
    """The tensor's bits, as integers of the same width."""
    return tensor.view(
        {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize]
    )


def poisoned(*shape, dtype, device="cpu"):
    tensor = torch.empty(shape, dtype=dtype, device=device)
    storage_bytes(tensor).fill_(POISON)
    return tensor


def is_poisoned(tensor):
    return bool((raw(tensor).flatten().contiguous().view(torch.uint8) == POISON).all())


def poison_allocator(device):
    """Leave NaNs in the free blocks that the next allocations will get."""
    held = [poisoned(2**power, dtype=torch.uint8, device=device) for power in range(6, 22)]
    del held


def map_tensors(function, arguments):
    return {
        name: function(value) if isinstance(value, torch.Tensor) else value
        for name, value in arguments.items()
    }


def to_device(arguments, device):
    return map_tensors(lambda tensor: tensor.to(device), arguments)


def is_column_major(tensor):
    return tensor.dim() >= 2 and tensor.stride(-2) == 1 and tensor.stride(-1) != 1


# Each maps a matrix's (rows, columns) to its (offset, row stride, column stride). A column-major
# matrix is laid out as its transpose, and a vector as one row.
LAYOUTS = {
    "dense": lambda rows, columns: (0, columns, 1),
    "column_slice": lambda rows, columns: (16, 16 * blocks(columns, 16) + 32, 1),
    "every_other_row": lambda rows, columns: (0, 2 * columns, 1),
    "every_other_column": lambda rows, columns: (0, 2 * columns, 2),
    "offset_by_one": lambda rows, columns: (1, columns, 1),
    "transposed": lambda rows, columns: (0, 1, rows),
}


def laid_out(tensor, layout):
    """The offset and the strides of a vector, a matrix or a stack in `layout`."""
    if is_column_major(tensor):
        offset, (*outer, down, right) = laid_out(tensor.mT, layout)
        return offset, (*outer, right, down)
    rows, columns = (1, 1, *tensor.shape)[-2:]
    offset, down, right = LAYOUTS[layout](rows, columns)
    pitch = max(rows * down, columns * right) + (0 if layout == "dense" else _GUARD)
    return offset, (pitch, down, right)[3 - tensor.dim() :]


def place(tensor, layout):
    """A copy of `tensor` in `layout`, with poison around it and within it."""
    offset, strides = laid_out(tensor, layout)
    size = 2 * _GUARD + offset + sum(map(operator.mul, tensor.shape, strides))
    buffer = poisoned(size, dtype=tensor.dtype, device=tensor.device)
    return buffer.as_strided(tensor.shape, strides, _GUARD + offset).copy_(tensor)


def map_results(function, results):
    """`results`, with `function` applied to each tensor, those in a `QuantizedTensor` too."""

    def mapped(q):
        parts = {field.name: getattr(q, field.name) for field in dataclasses.fields(q)}
        return dataclasses.replace(q, **map_tensors(function, parts))

    return [function(each) if torch.is_tensor(each) else mapped(each) for each in results]


def storage_bytes(tensor):
    """Every byte of the buffer that `tensor` lies in."""
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def verify_in_layout(case, arguments, layout, device, **changes):
    """The results are right, and no byte outside them has changed.

    The call also gets `changes`, which must make no difference to its results.
    """
    placed = map_tensors(lambda tensor: place(tensor, layout), arguments | changes)
    before = map_tensors(lambda tensor: storage_bytes(tensor).clone(), placed)
    poison_allocator(device)
    case.check(arguments, case.call(**placed))
    for name in case.writes:
        placed[name].copy_(arguments[name])
    for name, tensor in placed.items():
        assert torch.equal(storage_bytes(tensor), before[name]), name
