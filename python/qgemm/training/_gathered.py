"""A weight that FSDP2 gathers as FP8 codes, through its extension of the all-gather."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from qgemm._core.sizes import ceil_div
from qgemm.training import _operands
from qgemm.training._recipe import WEIGHT, Recipe, format_of

# Only its weights have the same codes along both axes, so that one byte serves both passes.
RECIPE = Recipe("fp8_block")
_FORMAT = format_of(RECIPE, WEIGHT)

_aten = torch.ops.aten
_ALIASES = _aten.detach, _aten.alias, _aten.view, _aten.as_strided
# What a parameter goes through as it is sharded, padded, copied, moved and materialized.
_KEEP_CLASS = (
    *(*_ALIASES, _aten.slice, _aten.new_zeros, _aten.empty_like),
    *(_aten.clone, _aten._to_copy, _aten._pin_memory),
)


def _wrapper(cls: type[Tensor], inner: Tensor, dtype: torch.dtype) -> Any:
    layout = inner.shape, inner.stride(), inner.storage_offset()
    # A view shares its base's version counter, which inference tensors lack.
    with torch.inference_mode(inner.is_inference()):
        return Tensor._make_wrapper_subclass(cls, *layout, dtype=dtype, device=inner.device)


class ShardedWeight(Tensor):
    """A float weight, or a rank's shard of one. Only FSDP2 treats it as anything else."""

    floats: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, floats: Tensor) -> "ShardedWeight":
        self: ShardedWeight = _wrapper(cls, floats, floats.dtype)
        self.floats = floats
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, lambda each: each.floats, (args, kwargs or {}))
        result = func(*args, **kwargs)
        return cls(result) if func.overloadpacket in _KEEP_CLASS else result

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["floats"], None

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], *_: Any) -> "ShardedWeight":
        return ShardedWeight(parts["floats"])

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardedWeight({self.floats})"

    def fsdp_pre_all_gather(
        self, mesh: Any, whole: torch.Size, stride: Any, module: Any, policy: Any
    ) -> tuple[tuple[Tensor, ...], None]:
        """Codes and scales if every rank holds as many whole blocks, or else the values."""
        shard, ranks = self.floats.to(policy.param_dtype or self.dtype), mesh.size()
        if ranks == 1 or shard.shape[1:] != whole[1:]:
            return (shard,), None
        if whole[0] % (ranks * (_FORMAT.block_rows if len(whole) == 2 else 1)):
            missing = ceil_div(whole[0], ranks) - shard.shape[0]
            return (functional.pad(shard, (0, 0) * (len(whole) - 1) + (0, missing)),), None
        rows = _operands.along_rows(shard, RECIPE, WEIGHT)
        assert rows.scales is not None
        return (rows.data.view(torch.uint8), rows.scales), None

    def fsdp_post_all_gather(
        self, parts: Sequence[Tensor], _: None, dtype: torch.dtype, *, out: Tensor | None = None
    ) -> tuple[Tensor, tuple[()]] | None:
        if out is not None:  # it is a view of `parts`, which FSDP2 frees and fills again
            return None
        if len(parts) == 1:
            return parts[0], ()
        return GatheredWeight(parts[0].view(_FORMAT.dtype), parts[1], dtype), ()


class GatheredWeight(Tensor):
    """A whole weight's codes and scales. To autograd it is the float weight."""

    codes: Tensor
    scales: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> "GatheredWeight":
        self: GatheredWeight = _wrapper(cls, codes, dtype)
        self.codes, self.scales = codes, scales
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # Under inference mode `mT` arrives whole.
        if (result := func.decompose(*args, **kwargs or {})) is not NotImplemented:
            return result
        op, (self, *rest) = func.overloadpacket, args
        if op is _aten.t or (op is _aten.transpose and sorted(rest) == [-2, -1]):
            return cls(self.codes.mT, self.scales.mT, self.dtype)
        if op in _ALIASES and (not rest or rest[0] == list(self.shape)):
            return cls(self.codes, self.scales, self.dtype)
        if op is _aten.zeros_like:  # the gradient of a layer that was not called
            return func(self.codes, **{"dtype": self.dtype} | (kwargs or {}))
        raise refusal(str(func))

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return ["codes", "scales"], self.dtype

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], dtype: Any, *_: Any) -> "GatheredWeight":
        return GatheredWeight(parts["codes"], parts["scales"], dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"GatheredWeight(shape={tuple(self.shape)}, dtype={self.dtype})"


def refusal(reader: str) -> RuntimeError:
    return RuntimeError(
        f"{reader} needs the values of a weight that FSDP2 gathered in FP8. Run its layer under "
        f"Recipe({RECIPE.format!r}), or name the layer in the skip of enable_fp8_all_gather."
    )
