"""Quantized layers, and the functions that put them into a model."""

# The names outside `__all__` are for qgemm's other packages.
from qgemm.nn._block import QKV as QKV
from qgemm.nn._block import FusedBlock as FusedBlock
from qgemm.nn._block import Fusion as Fusion
from qgemm.nn._block import fuse_block as fuse_block
from qgemm.nn._block import unfuse_block as unfuse_block
from qgemm.nn._experts import Experts
from qgemm.nn._experts import adapt_parent as adapt_parent
from qgemm.nn._float_layers import DOWN as DOWN
from qgemm.nn._float_layers import GATE_UP as GATE_UP
from qgemm.nn._float_layers import NORM as NORM
from qgemm.nn._float_layers import Arithmetic as Arithmetic
from qgemm.nn._float_layers import check_weight as check_weight
from qgemm.nn._float_layers import has_own_forward as has_own_forward
from qgemm.nn._float_layers import is_float_linear as is_float_linear
from qgemm.nn._float_layers import is_parallel_wrapper as is_parallel_wrapper
from qgemm.nn._float_layers import only_multiplies as only_multiplies
from qgemm.nn._float_layers import take_over as take_over
from qgemm.nn._float_layers import unwrap as unwrap
from qgemm.nn._float_layers import with_parameters as with_parameters
from qgemm.nn._linear import Linear
from qgemm.nn._model import dequantize_model, quantize_model
from qgemm.nn._model import is_sharded as is_sharded
from qgemm.nn._model import parallel as parallel
from qgemm.nn._model import quantize_layer as quantize_layer
from qgemm.nn._model import to_float as to_float
from qgemm.nn._recognize import holds_stacked_experts as holds_stacked_experts
from qgemm.nn._recognize import recognize as recognize
from qgemm.nn._static import StaticLinear as StaticLinear

__all__ = ["ExpertParallel", "Experts", "Linear", "dequantize_model", "quantize_model"]


def __getattr__(name: str) -> object:
    if name == "ExpertParallel":
        return parallel().ExpertParallel
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
