"""Reads a checkpoint's tensors one at a time, and keeps none of its files in memory."""

from pathlib import Path
from typing import Any

import safetensors
from torch import Tensor

from qgemm._checkpoints.files import check_same, read_tensors

_MAPPED_SHARE = 8  # a mapping is dropped once this fraction of a shard has been read through it


class Stream:
    """A page that is read through a mapping stays in the process, so tensors are read to copies.

    Attributes:
        outlines: every tensor, on the meta device if it has more than one axis.
        shard_bytes: the size of the largest file.
    """

    def __init__(self, files: list[Path]) -> None:
        self._handles: dict[str, Any] = {}  # by the key of each tensor: its file, and that opened
        self.outlines: dict[str, Tensor] = {}
        for file in files:
            outlines = {key: tensor.to("meta") for key, tensor in read_tensors([file]).items()}
            handle = safetensors.safe_open(file, "pt", backend="pread")
            for key, outline in outlines.items():
                if key in self._handles:
                    check_same(file, key, self.read(key), handle.get_tensor(key))
                self._handles[key] = file, handle
                self.outlines[key] = outline if outline.dim() > 1 else self.read(key)
        self.shard_bytes = max(file.stat().st_size for file in files)
        self._keys = {id(t.untyped_storage()): key for key, t in self.outlines.items()}
        self._mappings: dict[Path, Any] = {}
        self._mapped_bytes = 0

    def read(self, key: str) -> Tensor:
        tensor: Tensor = self._handles[key][1].get_tensor(key)
        return tensor

    def read_view(self, view: Tensor) -> Tensor:
        """The values of a view of one of the `outlines`, such as one expert of a stack."""
        if not view.is_meta:
            return view
        key = self._keys[id(view.untyped_storage())]
        if view.numel() == self.outlines[key].numel():
            return self.read(key).as_strided(view.shape, view.stride())
        # safetensors reads a whole tensor for any slice of it, unless it maps the file.
        if self._mapped_bytes > self.shard_bytes // _MAPPED_SHARE:
            self._mappings, self._mapped_bytes = {}, 0
        if (file := self._handles[key][0]) not in self._mappings:
            self._mappings[file] = safetensors.safe_open(file, "pt")
        self._mapped_bytes += view.nbytes
        whole: Tensor = self._mappings[file].get_tensor(key)
        offset = whole.storage_offset() + view.storage_offset()
        return whole.as_strided(view.shape, view.stride(), offset)
