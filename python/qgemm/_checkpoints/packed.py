"""Integer codes as files hold them: unsigned, and packed in int32 words from the low bits up.

A signed code is stored with half its range added, and so is its zero point.
"""

import torch
from torch import Tensor
from torch.nn import functional

from qgemm._checkpoints.tensors import ORDER, ZERO_POINT, State, Stored
from qgemm._core.formats import UINT4, Format, pack_nibbles, unpack_nibbles
from qgemm._core.sizes import ceil_div

WORD = (torch.int32,)


def words(count: int, format: Format) -> int:
    return ceil_div(count * format.element.bits, 32)


def middle(format: Format) -> int:
    """The unsigned value that stands for zero where there is no zero point."""
    return 1 << format.element.bits - 1


def unpack(packed: Tensor, count: int, format: Format) -> Tensor:
    """The first `count` unsigned values of each row of words."""
    data = packed.flatten().contiguous().view(torch.uint8).view(len(packed), -1)
    return unpack_nibbles(data, count) if format.element.bits == 4 else data[:, :count]


def pack(values: Tensor, format: Format) -> Tensor:
    data = pack_nibbles(values) if format.element.bits == 4 else values
    return functional.pad(data, (0, -data.shape[1] % 4)).flatten().view(*WORD).view(len(data), -1)


def from_unsigned(state: State, format: Format) -> State:
    """A matrix's tensors as a layer has them, from unsigned codes in the weight's own order."""
    codes, offset = state["weight"], _offset(format)
    codes = (codes[:, state[ORDER]] if ORDER in state else codes) ^ offset
    made = {"weight": pack_nibbles(codes) if format.element.bits == 4 else codes.view(format.dtype)}
    if ZERO_POINT in state:
        made[ZERO_POINT] = (state[ZERO_POINT].int() - offset).to(format.zero_point_dtype)
    return state | made


def to_unsigned(state: State, format: Format, k: int) -> State:
    """The inverse. In place of an order it gives each column's group, as "g_idx"."""
    state, offset = dict(state), _offset(format)
    codes = state["weight"].view(torch.uint8)
    state["weight"] = (unpack_nibbles(codes, k) if format.element.bits == 4 else codes) ^ offset
    if ZERO_POINT in state:
        state[ZERO_POINT] = (state[ZERO_POINT].int() + offset).byte()
    if ORDER in state:
        places = state.pop(ORDER).argsort()
        state |= {"weight": state["weight"][:, places], "g_idx": places.int() // _group(format, k)}
    return state


def order(stored: Stored, key: str, format: Format, k: int) -> State:
    """The columns sorted by the group that `key` gives each, unless they lie so already."""
    groups, columns = stored.read([key], (*WORD, torch.int64), [(k,)]).sort(stable=True)
    places, length = torch.arange(k, device="cpu"), _group(format, k)
    if (groups != places // length).any():
        raise ValueError(
            f"{stored.path(key)} has groups from {groups[0]} to {groups[-1]}. It must put {length} "
            f"of its {k} columns in each group from 0, and the rest in the last."
        )
    return {} if columns.equal(places) else {ORDER: columns.int()}


def _offset(format: Format) -> int:
    return 0 if format.element is UINT4 else middle(format)


def _group(format: Format, k: int) -> int:
    return format.block[1] if format.block else k
