"""How groups of tokens are laid out once they are quantized along the tokens.

No block may mix two groups, so each group starts a new one. With blocks of B tokens, group g starts
at block `start // B + g`, of `T // B + G`. That takes no sum over the groups before it, and the
host knows the size. Codes are padded to whole blocks with zeros, as are the blocks left over.
"""

from qgemm._backends.encodings import MX_BLOCK

HADAMARD = 16  # tokens that the transform mixes
HADAMARD_SIGNS = 0xD7E8  # bit i negates token i


def block_length(scaling: str | None) -> int:
    """B. Formats whose scales cover more than a block use that of "fp8_block"."""
    return MX_BLOCK if scaling == "mx" else 128


def padded_length(scaling: str | None, tokens: int, groups: int) -> int:
    length = block_length(scaling)
    return (tokens // length + groups) * length
