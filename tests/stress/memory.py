"""Where a trial's tensors lie: between guard bytes, or in allocations of their exact size."""

import contextlib
import functools
from unittest import mock

import torch

from tests.support.operands import POISON, laid_out, map_results, poisoned

_GUARD = 512  # bytes on each side of a tensor, and the alignment of its start
_CAPACITY = 96 * 2**20
_ALLOCATORS = {
    torch: ("empty", "empty_like", "empty_strided"),
    torch.Tensor: ("new_empty", "new_empty_strided", "new_zeros"),
}


def _extent(shape, strides):
    """The elements from the first to the last."""
    pairs = zip(shape, strides, strict=True)
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in pairs)


class Arena:
    """One poisoned buffer for the arguments of several trials, and for all that their ops allocate.

    Processes that share a card take turns at it, so the trials go there and back in one copy.
    """

    def __init__(self, device):
        self.device = device
        self.memory = poisoned(_CAPACITY, dtype=torch.uint8, device=device)
        pinned = device.type == "cuda"
        self.before, self.after = (
            torch.empty(_CAPACITY, dtype=torch.uint8, pin_memory=pinned) for _ in range(2)
        )
        self.before.fill_(POISON)
        self.used = 0

    @property
    def is_full(self):
        return self.used > _CAPACITY // 16

    def _take(self, like, strides, offset, spans, name):
        """A tensor in `memory`. `spans` gets its bytes, with the guards, under `name`."""
        size = (offset + _extent(like.shape, strides)) * like.itemsize
        start, end = self.used, self.used + size + -size % _GUARD + 2 * _GUARD
        assert end <= _CAPACITY, "the trials outgrew the arena"
        first = (start + _GUARD) // like.itemsize + offset
        tensor = self.memory.view(like.dtype).as_strided(like.shape, strides, first)
        spans.append((name, start, end, tensor))
        self.used = end
        return tensor

    @staticmethod
    def _mirror(tensor, buffer):
        layout = tensor.shape, tensor.stride(), tensor.storage_offset()
        return buffer.view(tensor.dtype).as_strided(*layout)

    def place(self, trial, spans):
        """The trial's arguments, which `upload` will fill."""
        placed = {}
        for name, tensor in trial.arguments.items():
            offset, strides = laid_out(tensor, trial.layouts[name])
            placed[name] = self._take(tensor, strides, offset, spans, name)
            self._mirror(placed[name], self.before).copy_(tensor)
        return placed

    def upload(self):
        self.memory[: self.used].copy_(self.before[: self.used], non_blocking=True)

    def call(self, case, placed, spans):
        def allocate(original, *args, device=None, **options):
            like = original(*args, **options, device="meta")
            where = torch.device(device or getattr(args[0], "device", "cpu"))
            if where.type != self.device.type or not like.numel():
                return original(*args, **options, device=device)
            tensor = self._take(like, like.stride(), 0, spans, None)
            return tensor.zero_() if original.__name__ == "new_zeros" else tensor

        def inside(result):
            if result.untyped_storage().data_ptr() == self.memory.data_ptr():
                return result
            strides = torch.empty(result.shape, device="meta").stride()
            return self._take(result, strides, 0, spans, None).copy_(result)

        with contextlib.ExitStack() as stack:
            for owner, names in _ALLOCATORS.items():
                for name in names:
                    guarded = functools.partial(allocate, getattr(owner, name))
                    if owner is torch.Tensor:
                        guarded = functools.partialmethod(_as_method, guarded)
                    stack.enter_context(mock.patch.object(owner, name, guarded))
            results = case.call(**placed)
        return map_results(inside, results)

    def download(self):
        self.after[: self.used].copy_(self.memory[: self.used])

    def check(self, trial, results, spans):
        trial.case.check(trial.arguments, map_results(self._fetched, results))
        for name, start, end, tensor in spans:
            before, after = (buffer[start:end].numpy() for buffer in (self.before, self.after))
            if name is None:  # the padding between its rows is the op's own too
                after[_GUARD:][: _extent(tensor.shape, tensor.stride()) * tensor.itemsize] = POISON
            elif name in trial.case.writes:
                self._fetched(tensor).copy_(trial.arguments[name])
            (changed,) = (before != after).nonzero()
            if len(changed):
                first = start + changed[0] - tensor.storage_offset() * tensor.itemsize
                raise AssertionError(
                    f"{len(changed)} bytes in or around {name or 'a tensor that the op allocated'} "
                    f"have changed, the first at byte {first} from its start. It has shape "
                    f"{tuple(tensor.shape)}, strides {tensor.stride()} and dtype {tensor.dtype}."
                )

    def _fetched(self, tensor):
        return self._mirror(tensor, self.after)

    def clear(self):
        self.before[: self.used].fill_(POISON)
        self.memory[: self.used].fill_(POISON)
        self.used = 0


def _as_method(tensor, function, *args, **options):
    return function(tensor, *args, **options)


class Exact:
    """An allocation for each tensor, which ends where it does, so that memcheck sees past it."""

    is_full = True

    def __init__(self, device):
        self.device = device

    def place(self, trial, spans):
        placed = {}
        for name, tensor in trial.arguments.items():
            offset, strides = laid_out(tensor, trial.layouts[name])
            buffer = poisoned(offset + _extent(tensor.shape, strides), dtype=tensor.dtype)
            buffer.as_strided(tensor.shape, strides, offset).copy_(tensor)
            placed[name] = buffer.to(self.device).as_strided(tensor.shape, strides, offset)
        return placed

    def call(self, case, placed, spans):
        return map_results(torch.Tensor.cpu, case.call(**placed))

    def check(self, trial, results, spans):
        trial.case.check(trial.arguments, results)

    def upload(self):
        """`place` has done so."""

    def download(self):
        """`call` has done so."""

    def clear(self):
        """Nothing outlives a trial."""
