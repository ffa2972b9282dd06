"""Saves experts as their values, for models whose experts transformers reads only as float stacks.

No scales go with them. Quantizing the values again gives the same codes and scales, if each scale
came from an amax in the model's dtype.
"""

import itertools
import logging
import re
from collections.abc import Iterator

import torch

from qgemm._checkpoints import Matrix, Outline, State, float_experts, quantized, values
from qgemm._core.formats import ALL_SCHEMES, SCHEMES, Scheme
from qgemm._core.sparsity import bits
from qgemm._integrations.transformers.names import Names
from qgemm._integrations.transformers.placement import Read
from qgemm.nn import Experts

logger = logging.getLogger("qgemm.hf")


class RoundedExperts:
    """Of the `stacked` experts, all if qgemm could get them back from their values, or else none.

    Attributes:
        formats: their formats, by their names in the model.
    """

    def __init__(
        self, names: Names, stacked: dict[str, Experts], read: Read, dtype: torch.dtype
    ) -> None:
        self._names, self._read, self._dtype = names, read, dtype
        schemes = {name: ALL_SCHEMES[each.down_proj._scheme_name] for name, each in stacked.items()}
        is_exact = all(itertools.starmap(self._survives, schemes.items()))
        self.formats = {name: scheme.name for name, scheme in schemes.items() if is_exact}
        if self.formats:
            logger.warning(
                "transformers reads these experts only in floats, so they are saved as their "
                "values, in %s. With compact=True they keep their size, but need qgemm to load.",
                dtype,
            )

    def states(self) -> Iterator[State]:
        """Their float tensors, a decoder layer's at a time, since files may mix those."""
        for _, group in itertools.groupby(self.formats, lambda name: re.findall(r"\.\d+\.", name)):
            yield {key: tensor for name in group for key, tensor in self._state(name).items()}

    def _state(self, name: str) -> State:
        outline = Outline.of(self._names.model.get_submodule(name))
        assert outline is not None
        matrices, format = [*itertools.starmap(Matrix, self._read(name))], self.formats[name]
        outline = outline._replace(dtype=self._dtype)
        stacks = float_experts(matrices, SCHEMES[format].weight, outline, "cpu")
        return {f"{name}.{key}": tensor for key, tensor in stacks.items()}

    def _survives(self, name: str, scheme: Scheme) -> bool:
        if scheme.searches or scheme.variant_of:
            return False
        for state, k in self._read(name):
            weight = values(Matrix(state, k), scheme.weight, self._dtype, state["weight"].device)
            again = quantized(weight, scheme).items()
            if not all(torch.equal(bits(part), bits(state[key])) for key, part in again):
                return False
        return True
